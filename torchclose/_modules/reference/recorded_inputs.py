"""The arguments of a recorded run, and whether others are the same."""

from collections.abc import Mapping
from enum import Enum
from numbers import Number
from typing import Any

import torch
from torch import nn

from ..._core.comparison import compare_under
from ..._core.devices import HOST
from ..._core.judge.layers import coarsest
from ..._core.text import printable
from ..._core.tolerance import Tolerance
from ..._core.trees import Walk, is_tensor_like
from ..tensors import cast, has_floats
from ..trace.inputs import Inputs
from ..trace.leaves import Path, model_leaves, own_numbers, path_text, plain_path

Described = dict[Path, torch.Tensor | str]


def _description(value: Any) -> torch.Tensor | str:
    if is_tensor_like(value):
        leaf = model_leaves(value)[0]
        return leaf.tensor.detach().to(HOST) if leaf.is_readable else "a tensor that is not dense"
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, Number | str | bytes | torch.dtype | None):
        return repr(value)
    return "an object"  # whose class may have another name in the port's environment


def described(inputs: Inputs) -> Described:
    """Gives each leaf of the arguments by its path, as a tensor on the host or as text.

    An object counts by its tensors and numbers.
    """
    tree = {"args": inputs[0], "kwargs": inputs[1]}
    walk = Walk(tree, "`args` and `kwargs`", lambda x: isinstance(x, nn.Module))
    found: Described = {}
    for steps, value, is_held in walk.leaves:
        if is_tensor_like(value) or isinstance(value, Number) or not is_held:
            found[path := plain_path(steps)] = _description(value)
            if not isinstance(value, torch.Tensor | Enum):
                found.update({(*path, name): repr(x) for name, x in own_numbers(value).items()})
    return found


def _shown(value: torch.Tensor | str | None) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return "missing" if value is None else printable(f"{value:.60}")


def _difference(given: torch.Tensor | str | None, recorded: torch.Tensor | str | None) -> str:
    """Words how an input differs from the recorded one, or returns "". None is a missing input."""
    if not (isinstance(given, torch.Tensor) and isinstance(recorded, torch.Tensor)):
        is_same = isinstance(given, str) and isinstance(recorded, str) and given == recorded
    elif is_same := given.shape == recorded.shape:
        # A port's inputs may already be in its dtype.
        if has_floats(given) and has_floats(recorded):
            dtype = coarsest(given.dtype, recorded.dtype)
            given, recorded = cast(given, dtype), cast(recorded, dtype)
        found = compare_under(given, recorded, Tolerance(0.0, 0.0, True))
        return "" if found else f"has other values in {found.mismatches} of {found.numel} elements"
    if isinstance(given, str) and isinstance(recorded, str):
        differing = (at for at, (a, b) in enumerate(zip(given, recorded, strict=False)) if a != b)
        start = next(differing, min(len(given), len(recorded))) - 20
        if start > 0:
            given, recorded = f"...{given[start:]}", f"...{recorded[start:]}"
    return "" if is_same else f"is {_shown(given)}, and was {_shown(recorded)}"


def check_inputs(inputs: Inputs, recorded: Mapping[Path, torch.Tensor | str], name: str) -> None:
    """Raises ValueError unless `inputs` are those that the recording `name` was made with."""
    given = described(inputs)
    for path in {**recorded, **given}:
        if text := _difference(given.get(path), recorded.get(path)):
            raise ValueError(
                f"torchclose: expected the inputs that {printable(name)} was recorded with, but "
                f"{path_text(path).lstrip('.')} {text}"
            )
