"""Links the calls of two Runs, as a Plan."""
