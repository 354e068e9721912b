"""Finds the counterparts of tensors by what they hold, where keys do not tell."""
