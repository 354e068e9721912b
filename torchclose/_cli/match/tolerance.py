"""The tolerance of a pair, and the flags under which a near miss would pass."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..._core.comparison import Comparison, compare_under, round_up
from ..._core.dtypes import is_integer
from ..._core.judge.conversion import NEAR_MISS, cast_tolerances
from ..._core.operators import allclose
from ..._core.tolerance import Tolerance, tolerance_for
from ..read.entries import Array, Dequantized, Entry, Opaque, dtype_of
from .flags import Flags
from .quantization import quantization_tolerances

EXACT = Tolerance(0.0, 0.0)
_MARGIN = 1 + 1e-6  # the operators round a tolerance, and its product, to float32


class NearMiss(NamedTuple):
    """The rtol or the atol under which a pair would pass. The other of the two is 0."""

    rtol: float
    atol: float


def _stored(array: Array) -> torch.Tensor:
    assert not isinstance(array, Opaque)
    return array if isinstance(array, torch.Tensor) else array.values


def _zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_zeros(())


def _has_zero_side(x: torch.Tensor, y: torch.Tensor) -> bool:
    """Tells whether a side is all zeros.

    A cast that leaves nothing of a tensor is no copy of it.
    """
    # The first elements spare nearly every tensor a pass.
    firsts = (side[(0,) * side.dim()].item() if side.numel() else 0 for side in (x, y))
    return any(
        first == 0 and allclose(side, _zeros_like(side), 0, 0)
        for first, side in zip(firsts, (x, y), strict=True)
    )


def tolerance_of(a: Array, b: Array, entries: tuple[Entry, Entry], flags: Flags) -> Tolerance:
    """Gives a pair's tolerance: that of the flags, or what its cast or quantization explains.

    A scale takes no --atol, since only its relative error matters. It raises ValueError if a
    quantization has no known bound and --atol is not given.
    """
    x, y, rtol = _stored(a), _stored(b), flags.rtol
    atol: torch.Tensor | float | None = flags.atol
    if isinstance(a, Dequantized) or isinstance(b, Dequantized):
        own_rtol, own_atol = quantization_tolerances(a, b)
        if atol is None and own_atol is None:
            dtypes = f"{dtype_of(a)} against {dtype_of(b)}"
            raise ValueError(f"no bound is known for the error of {dtypes}; give --atol")
    else:
        own_rtol, own_atol = cast_tolerances(x.dtype, y.dtype)
        if own_atol and _has_zero_side(x, y):
            own_atol = 0.0
        if any(entry.is_factor for entry in entries):
            rtol, atol = rtol if x.is_floating_point() else 0.0, None  # an integer is an exponent
    rtol, atol = own_rtol if rtol is None else rtol, own_atol if atol is None else atol
    return tolerance_for(x, y, rtol, atol, flags.equal_nan, flags.symmetric)


def near_miss(
    a: Array, b: Array, found: Comparison, entries: tuple[Entry, Entry]
) -> NearMiss | None:
    """Gives the tolerance that would pass a failed pair, if precision could explain its errors.

    Every error must be small beside its own value, or else beside the largest value. Integers and
    quantized tensors are never a near miss.
    """
    if found.nonfinite_mismatches or not found.relative_l2 <= NEAR_MISS:
        return None
    if any(isinstance(side, Dequantized) or is_integer(_stored(side).dtype) for side in (a, b)):
        return None
    if found.max_rel_error <= NEAR_MISS:
        return NearMiss(found.max_rel_error * _MARGIN, 0.0)
    if any(entry.is_factor for entry in entries):
        return None
    largest = compare_under(_stored(b), _zeros_like(_stored(b)), EXACT).max_abs_error
    is_near = found.max_abs_error <= NEAR_MISS * largest
    return NearMiss(0.0, found.required_atol * _MARGIN) if is_near else None


def flags_that_pass(misses: Sequence[NearMiss], in_use: Sequence[Tolerance]) -> list[str]:
    """Gives the arguments for --rtol and --atol under which all the misses would pass.

    A flag applies to every pair, so it is no tighter than any tolerance `in_use`.
    """
    flags = []
    for name in NearMiss._fields:
        if any(getattr(miss, name) for miss in misses):
            flags += [f"--{name}", round_up(max(getattr(x, name) for x in (*misses, *in_use)))]
    return flags
