"""The arguments that every operator takes after its two tensors, and their defaults."""

import functools
from typing import NamedTuple

import torch

from .dtypes import is_float8

# The rtol and atol of torch.testing.assert_close. It compares any other dtype exactly.
_DEFAULTS = {
    torch.bfloat16: (1.6e-2, 1e-5),
    **dict.fromkeys((torch.float16, torch.complex32), (1e-3, 1e-5)),
    **dict.fromkeys((torch.float32, torch.complex64), (1.3e-6, 1e-5)),
    **dict.fromkeys((torch.float64, torch.complex128), (1e-7, 1e-7)),
}


class Tolerance(NamedTuple):
    """The arguments of allclose, isclose and compare after their two tensors, in that order."""

    rtol: float
    atol: float
    equal_nan: bool = False
    symmetric: bool = False
    mask: torch.Tensor | None = None  # True means compare
    atol_tensor: torch.Tensor | None = None  # replaces `atol`


def _own_default(dtype: torch.dtype, other: torch.dtype) -> tuple[float, float]:
    if is_float8(dtype) and dtype != other:
        # PyTorch has none that allows for rounding to float8, whose subnormals are far apart too.
        info = torch.finfo(dtype)
        return max(0.25, info.eps / 2), max(1e-5, info.tiny * info.eps)
    return _DEFAULTS.get(dtype, (0.0, 0.0))


@functools.cache
def default_tolerances(a: torch.dtype, b: torch.dtype) -> tuple[float, float]:
    """Returns the default rtol and atol for a pair of dtypes, which are those of the looser."""
    rtol, atol = map(max, _own_default(a, b), _own_default(b, a))
    return rtol, atol


def _check_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(
            f"torchclose: expected `{name}` to be a tensor, but got {type(value).__name__}"
        )


def tolerance_for(
    actual: torch.Tensor,
    expected: torch.Tensor,
    rtol: float | None,
    atol: float | torch.Tensor | None,
    equal_nan: bool,
    symmetric: bool,
    mask: torch.Tensor | None = None,
) -> Tolerance:
    """Turns the keywords of a public function into a Tolerance, with defaults for missing ones.

    A tensor `atol` goes to `atol_tensor`, and leaves 0. It raises TypeError if `actual`, `expected`
    or `mask` is no tensor.
    """
    _check_tensor("actual", actual)
    _check_tensor("expected", expected)
    if mask is not None:
        _check_tensor("mask", mask)
    default_rtol, default_atol = default_tolerances(actual.dtype, expected.dtype)
    rtol = default_rtol if rtol is None else rtol
    if isinstance(atol, torch.Tensor):
        return Tolerance(rtol, 0.0, equal_nan, symmetric, mask, atol)
    return Tolerance(rtol, default_atol if atol is None else atol, equal_nan, symmetric, mask)
