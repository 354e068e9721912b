"""The most precise way to run `fn` that still gives its results."""

from functools import partial
from typing import NamedTuple

import torch

from ..._core.devices import has_float64
from ..._core.judge import gradient as limits
from ..._core.precision import Precision, precision_of
from ..._running.wider import Widening, widest
from .function import Function

__tracebackhide__ = True


class Reference(NamedTuple):
    """The run of `fn` that differences are taken of."""

    widening: Widening | None
    precision: Precision
    centre: torch.Tensor
    rounding: Precision  # as coarse as `fn` turns out to be when run as it is
    obstacle: str  # why it is not in float64


def roundings(widening: Widening, precision: Precision) -> list[Widening]:
    """Returns widenings that each round every result to `precision` a little differently."""
    return [widening._replace(grid=(precision, factor)) for factor in limits.GRID_FACTORS]


def _size(values: torch.Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).norm())


def _distance(a: torch.Tensor, b: torch.Tensor) -> float:
    same = (a == b) | (a.isnan() & b.isnan())
    return float((a - b).where(~same, 0).nan_to_num(torch.inf, torch.inf, torch.inf).norm())


def _rounding_between(function: Function, widening: Widening, centre: torch.Tensor) -> Precision:
    """Returns a precision that explains how far `fn` is from `centre`, or raises if none does."""
    distance, size = _distance(centre, function.centre), _size(centre)
    allowance = limits.OF_WIDER_RUN
    if distance <= allowance.roundings * function.rounding.eps * size or any(
        distance <= allowance.scatters * _size(function.values(rounded) - centre)
        for rounded in roundings(widening, function.rounding)
    ):
        return function.rounding
    # TF32, or a cast inside a kernel.
    for coarse in map(precision_of, (torch.float16, torch.bfloat16)):
        if distance <= coarse.eps * size:
            return coarse._replace(tiny=function.precision.tiny)
    raise RuntimeError("its results change by more than rounding")


def _widened(function: Function, widening: Widening) -> Reference:
    """Returns the reference for one widening, or raises if that changes what `fn` computes."""
    if widening.dtype == torch.float64 and not has_float64(function.own_device):
        raise RuntimeError("the device has no float64")
    centre, precision = function.values(widening), precision_of(widening.dtype)
    slack = limits.BETWEEN_RUNS * precision.rounding(_size(centre))
    if _distance(centre, function.values(widening, narrow_are_nan=True)) > slack:
        raise RuntimeError("it reads an input outside PyTorch's operators")
    rounding = _rounding_between(function, widening, centre)
    return Reference(widening, precision, centre, rounding, "")


def choose_reference(function: Function) -> Reference:
    """Returns the widest run that gives the results of `fn`, which may be `fn` as it is."""
    found, obstacle = widest(function.precision.dtype, partial(_widened, function))
    found = found or Reference(None, function.precision, function.centre, function.rounding, "")
    return found._replace(obstacle=obstacle)
