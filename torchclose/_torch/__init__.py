"""All that leans on the private names of PyTorch, or extends it."""
