"""Where and why a comparison failed."""
