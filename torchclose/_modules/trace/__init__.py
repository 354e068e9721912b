"""Runs a model and follows the calls of its modules: a model becomes a Run."""
