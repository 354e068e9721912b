"""The torchclose command."""
