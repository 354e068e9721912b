"""The arguments that every operator takes after its two tensors, and their defaults."""

from typing import NamedTuple

import torch
from torch.testing._comparison import default_tolerances


class Tolerance(NamedTuple):
    rtol: float
    atol: float
    equal_nan: bool = False
    symmetric: bool = False


def tolerance_for(
    actual: torch.Tensor,
    expected: torch.Tensor,
    rtol: float | None,
    atol: float | None,
    equal_nan: bool,
    symmetric: bool,
) -> Tolerance:
    """Fills in each missing tolerance as torch.testing.assert_close would."""
    for name, value in (("actual", actual), ("expected", expected)):
        if not isinstance(value, torch.Tensor):
            raise TypeError(
                f"torchclose: expected `{name}` to be a tensor, but got {type(value).__name__}"
            )
    default_rtol, default_atol = default_tolerances(actual.dtype, expected.dtype)
    return Tolerance(
        default_rtol if rtol is None else rtol,
        default_atol if atol is None else atol,
        equal_nan,
        symmetric,
    )
