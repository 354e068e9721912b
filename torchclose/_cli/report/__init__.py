"""From a `Result` to text, JSON or a picture."""
