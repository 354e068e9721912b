"""Checks the arguments of compare_modules and record."""

import math
import os
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._core.dtypes import is_integer
from .trace.inputs import Inputs


def check_model(name: str, model: object, wanted: str = "an nn.Module") -> None:
    """Raises unless the argument `name` is a module whose weights all have values."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"torchclose: expected `{name}` to be {wanted}, but got {type(model).__name__}"
        )
    for key, weight in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(weight) or weight.is_meta:
            state = "on the meta device" if weight.is_meta else "not initialized"
            raise ValueError(
                f"torchclose: expected `{name}` to have its weights, but {key!r} is {state}"
            )


def checked_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"torchclose: expected `path` to be a path, but got {type(path).__name__}")
    return Path(os.fsdecode(path))


def checked_inputs(args: object, kwargs: object) -> Inputs:
    """Returns `args` as a tuple and `kwargs` as a dict. One tensor stands for a tuple of one."""
    # A named tuple, such as a PackedSequence, is one argument.
    if isinstance(args, torch.Tensor) or hasattr(args, "_fields"):
        args = (args,)
    if not isinstance(args, tuple | list):
        hint = "; pass it as `kwargs`" * isinstance(args, Mapping)
        raise TypeError(
            "torchclose: expected `args` to be a tuple, a list or a tensor, "
            f"but got {type(args).__name__}{hint}"
        )
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(
            f"torchclose: expected `kwargs` to be a mapping, but got {type(kwargs).__name__}"
        )
    return tuple(args), dict(kwargs or {})


def checked_limit(limit: object) -> float:
    message = f"torchclose: expected `max_roundings` to be a finite number >= 0, but got {limit!r}"
    if not isinstance(limit, Real):
        raise TypeError(message)
    if not 0 <= float(limit) < math.inf:
        raise ValueError(message)
    return float(limit)


def checked_mask(mask: object) -> torch.Tensor | None:
    """Returns the mask as bools. It needs a dimension, and at least one True."""
    if mask is None:
        return None
    wanted = "torchclose: expected `mask` to be a tensor of bools, or of the integers 0 and 1"
    if not isinstance(mask, torch.Tensor) or not is_integer(mask.dtype):
        kind = mask.dtype if isinstance(mask, torch.Tensor) else type(mask).__name__
        raise TypeError(f"{wanted}, but got {kind}")
    if (mask != mask.bool()).any():
        raise ValueError(f"{wanted}, but got other integers")
    if not (mask.dim() and mask.any()):
        raise ValueError(
            "torchclose: expected `mask` to have a dimension and to be True at the positions to "
            f"compare, but got the shape {tuple(mask.shape)} with {int(mask.sum())} True"
        )
    return mask.bool()
