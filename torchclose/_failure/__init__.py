"""What is worked out only after a comparison has failed, a block at a time."""
