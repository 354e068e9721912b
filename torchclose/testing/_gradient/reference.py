"""The most precise way to run `fn` that still gives its results."""

import itertools
from dataclasses import dataclass, replace

import torch

from ..._core.text import printable
from ..._torch.precision import Grid
from .function import Function, Widening

__tracebackhide__ = True

# The first rounds as the dtype itself does, and so takes the same side of each kink.
_GRID_FACTORS = (1.0, 1.137, 1.419, 1.771)


@dataclass(frozen=True)
class Reference:
    """The run of `fn` that differences are taken of."""

    widening: Widening | None
    dtype: torch.dtype
    centre: torch.Tensor
    rounding: torch.dtype  # as coarse as `fn` turns out to be when run as it is
    obstacle: str  # why it is not in float64


def roundings(widening: Widening, precision: torch.dtype, like: torch.dtype) -> list[Widening]:
    """Runs that each round every result a little differently."""
    return [replace(widening, grid=Grid(precision, like, factor)) for factor in _GRID_FACTORS]


def _size(values: torch.Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).norm())


def _distance(a: torch.Tensor, b: torch.Tensor) -> float:
    same = (a == b) | (a.isnan() & b.isnan())
    return float((a - b).where(~same, 0).nan_to_num(torch.inf, torch.inf, torch.inf).norm())


def _rounding_between(function: Function, widening: Widening, centre: torch.Tensor) -> torch.dtype:
    """A dtype whose rounding explains how the results of `fn` differ from `centre`."""
    distance, size = _distance(centre, function.centre), _size(centre)
    if distance <= 4 * torch.finfo(function.rounding).eps * size or any(
        distance <= 16 * _size(function.values(rounded) - centre)
        for rounded in roundings(widening, function.rounding, function.dtype)
    ):
        return function.rounding
    # TF32, or a cast inside a kernel.
    for dtype in (torch.float16, torch.bfloat16):
        if distance <= torch.finfo(dtype).eps * size:
            return dtype
    raise RuntimeError("its results change by more than rounding")


def _widened(function: Function, widening: Widening, obstacle: str) -> Reference:
    centre = function.values(widening)
    # Sums on a GPU may differ from call to call.
    slack = 1e3 * torch.finfo(widening.dtype).eps * _size(centre)
    if _distance(centre, function.values_without_inputs(widening)) > slack:
        raise RuntimeError("it reads an input outside PyTorch's operators")
    rounding = _rounding_between(function, widening, centre)
    obstacle = "" if widening.dtype == torch.float64 else obstacle
    return Reference(widening, widening.dtype, centre, rounding, obstacle)


def choose_reference(function: Function) -> Reference:
    obstacle = ""
    wider = [d for d in (torch.float64, torch.float32) if d.itemsize > function.dtype.itemsize]
    for dtype, of_arguments in itertools.product(wider, (True, False)):
        try:
            return _widened(function, Widening(dtype, of_arguments, function.draws), obstacle)
        except Exception as error:  # A kernel may refuse a dtype in any way.
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            obstacle = obstacle or printable(reason[:200])
    return Reference(None, function.dtype, function.centre, function.rounding, obstacle)
