"""Quantized weights: how they are stored, what values they stand for, and how exactly."""
