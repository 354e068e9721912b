"""PyTorch's lines of a failure, which scripts parse."""

import math
from typing import Any, NamedTuple

import torch

from .._core.comparison import Comparison
from .._core.dtypes import both_integer, is_float8, is_integer, wide_dtype
from .._core.indexing import Index, index_in
from .._core.operators import isclose
from .._core.sharding import is_sharded
from .._core.tolerance import Tolerance
from .._torch import adapter, host
from ._check import Check

_PIECE_ELEMENTS = 1 << 17


class Mismatch(NamedTuple):
    at: Index
    score: float
    actual: Any
    expected: Any


# The first mismatch, and those with the greatest absolute and relative difference.
Leaders = tuple[Mismatch, Mismatch, Mismatch]


def find_leaders(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> Leaders:
    """Slowly, for where there is no diagnosis to take them from."""
    dtypes = actual.dtype, expected.dtype
    if any(is_integer(dtype) or is_float8(dtype) or dtype == torch.complex32 for dtype in dtypes):
        dtype = wide_dtype(*dtypes)
    else:
        dtype = torch.promote_types(*dtypes)
    candidates: tuple[list[Mismatch], ...] = [], [], []
    for block, a, b, part in host.pieces(actual, expected, tolerance, _PIECE_ELEMENTS):
        close = isclose(a, b, *part).flatten()
        if close.all():
            continue
        a, b = a.flatten(), b.flatten()
        absolute, size = (a.to(dtype) - b.to(dtype)).abs(), b.to(dtype).abs()
        relative = absolute.float() / size.float() if both_integer(a, b) else absolute / size
        for found, scores in zip(candidates, (size.new_zeros(()), absolute, relative), strict=True):
            score, position = torch.where(close, -1, scores).max(0)
            at = int(position)
            found.append(Mismatch(index_in(block, at), score.item(), a[at].item(), b[at].item()))
    # As in torch.max, NaN is the greatest and the first wins ties.
    first, by_absolute, by_relative = (
        max(found, key=lambda x: (True, 0) if math.isnan(x.score) else (False, x.score))
        for found in candidates
    )
    return first, by_absolute, by_relative


def count_line(mismatches: int, numel: int) -> str:
    return f"Mismatched elements: {mismatches} / {numel} ({mismatches / numel:.1%})"


def _atol_at(index: Index, shape: torch.Size, tolerance: Tolerance) -> object:
    if tolerance.atol_tensor is None:
        return tolerance.atol
    if is_sharded(tolerance.atol_tensor):
        return "its own atol"
    # As text, since PyTorch takes the number 0 to mean that all elements must be equal.
    return f"{tolerance.atol_tensor.expand(shape)[index].item():.6g}"


def first_lines(leaders: Leaders, check: Check, found: Comparison) -> str:
    shape, dtype, tolerance = check.shape, check.dtype, check.tolerance
    first, absolute, relative = leaders
    rtol, atol = tolerance.rtol, _atol_at(absolute.at, shape, tolerance)
    if not shape:
        return adapter.scalar_lines(first.actual, first.expected, rtol, atol, check.identifier)
    count = count_line(found.mismatches, found.numel)
    if is_float8(dtype) and rtol == atol == 0:
        return adapter.bitwise_lines(count, first.at, check.identifier)
    integers = isinstance(absolute.actual, int) and isinstance(absolute.expected, int)
    difference = abs(absolute.actual - absolute.expected) if integers else absolute.score
    return adapter.tensor_lines(
        count,
        (difference, absolute.at),
        (relative.score, relative.at),
        rtol,
        atol,
        check.identifier,
    )
