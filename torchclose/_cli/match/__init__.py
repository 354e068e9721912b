"""From two sets of entries to a `Result`: which of them meet, and whether they are close."""
