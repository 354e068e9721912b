"""Content pairs tensors under any names. These ask whether the pairs are those of one model."""
