"""The arguments that every operator takes after its two tensors, and their defaults."""

from typing import NamedTuple

import torch
from torch.testing._comparison import default_tolerances


class Rule(NamedTuple):
    rtol: float
    atol: float
    equal_nan: bool = False
    symmetric: bool = False


def rule_for(
    actual: torch.Tensor,
    expected: torch.Tensor,
    rtol: float | None,
    atol: float | None,
    equal_nan: bool,
    symmetric: bool,
) -> Rule:
    """Fills in each missing tolerance as torch.testing.assert_close would."""
    for name, value in (("actual", actual), ("expected", expected)):
        if not isinstance(value, torch.Tensor):
            raise TypeError(
                f"torchclose: expected `{name}` to be a tensor, but got {type(value).__name__}"
            )
    default_rtol, default_atol = default_tolerances(actual.dtype, expected.dtype)
    return Rule(
        default_rtol if rtol is None else rtol,
        default_atol if atol is None else atol,
        equal_nan,
        symmetric,
    )


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def both_integer(a: torch.Tensor, b: torch.Tensor) -> bool:
    return is_integer(a.dtype) and is_integer(b.dtype)


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def wide_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """A dtype that holds the values of these, and in which PyTorch can do arithmetic."""
    if any(dtype.is_complex for dtype in dtypes):
        return torch.complex128
    narrow = all(dtype.is_floating_point and dtype.itemsize <= 4 for dtype in dtypes)
    return torch.float32 if narrow else torch.float64
