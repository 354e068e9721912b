"""Looks up PyTorch's private names, so that a missing one costs only the feature that needs it."""

import functools
import pkgutil
from typing import Any

import torch


class MissingInTorch(RuntimeError):
    """The installed torch lacks a private name that one feature needs."""


@functools.cache
def optional(name: str) -> Any:
    """Returns what a dotted name stands for, or None if this torch does not have it."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def missing(name: str, feature: str) -> MissingInTorch:
    """Returns the error which tells the user that `feature` needs `name`."""
    return MissingInTorch(
        f"torchclose: {feature} needs {name}, which torch {torch.__version__} does not have. "
        "Update torchclose; its other features still work."
    )


def required(name: str, feature: str) -> Any:
    """Returns what a dotted name stands for, or raises MissingInTorch in the name of `feature`.

    Call it where the feature is used, and never on import.
    """
    if (found := optional(name)) is None:
        raise missing(name, feature)
    return found


def has_registered_kernel(operator: str, key: str) -> bool:
    """Whether an operator has a kernel for a dispatch key; False if this torch cannot tell."""
    has_kernel = optional("torch._C._dispatch_has_kernel_for_dispatch_key")
    return bool(has_kernel and has_kernel(operator, key))
