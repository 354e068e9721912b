"""Simple ways in which actual may derive from expected, each checked on all the data it claims."""

import itertools
import math
from collections.abc import Callable, Iterator

import torch

from .._core.comparison import compare_under
from .._core.dtypes import is_integer, wide_dtype
from .._core.operators import allclose
from .._core.tolerance import Tolerance
from .blocks import working_blocks

# With fewer elements, some factor or offset fits by accident.
_MIN_FITTED = 4

_Pairs = Iterator[tuple[torch.Tensor, torch.Tensor]]


def _block_pairs(actual: torch.Tensor, expected: torch.Tensor) -> _Pairs:
    return ((actual[block], expected[block]) for block in working_blocks(actual, expected))


def _agree_where_finite(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> bool:
    if allclose(actual, expected, *tolerance):  # quicker, and enough for most data
        return True
    found = compare_under(actual, expected, tolerance)
    return found.mismatches == found.nonfinite_mismatches


def _match(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> bool:
    """Whether some pairs are finite, and all of those are close."""
    # A transposed operand is read twice as fast whole as in blocks of a few rows.
    agree = allclose(actual, expected, *tolerance) or all(
        _agree_where_finite(*pair, tolerance) for pair in _block_pairs(actual, expected)
    )
    return bool(agree) and any(
        compare_under(*pair, tolerance).worst_index is not None
        for pair in _block_pairs(actual, expected)
    )


def swapped_dims(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance
) -> tuple[int, int] | None:
    """Two dimensions of `expected` which, swapped, give `actual`. The shapes may differ."""
    for i, j in itertools.combinations(range(expected.dim()), 2):
        swapped = expected.transpose(i, j)
        if swapped.shape == actual.shape:
            candidate = actual
        elif actual.shape == expected.shape and actual.is_contiguous():
            candidate = actual.view(swapped.shape)  # written transposed into a buffer of this shape
        else:
            continue
        if _match(candidate, swapped, tolerance):
            return i, j
    return None


def _sample(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance
) -> tuple[torch.Tensor, ...]:
    """The finite pairs of the first block that has a finite mismatch, in float64."""
    for pair in _block_pairs(actual, expected):
        if not _agree_where_finite(*pair, tolerance):
            a, b = (x.double().reshape(-1) for x in pair)
            finite = a.isfinite() & b.isfinite()
            return (a, b) if finite.all() else (a[finite], b[finite])
    return ()


def _verified(
    actual: torch.Tensor,
    expected: torch.Tensor,
    sample: tuple[torch.Tensor, ...],
    estimate: float,
    fits: Callable[[torch.Tensor, torch.Tensor, float], bool],
) -> float | None:
    """The estimate, to as few digits as fit all the data."""
    if math.isfinite(estimate) and fits(sample[0], sample[1], estimate):
        for value in sorted(
            {float(f"{estimate:.{n}g}") for n in (3, 6, 17)}, key=lambda x: len(str(x))
        ):
            if all(fits(a, b, value) for a, b in _block_pairs(actual, expected)):
                return value
    return None


def factor_or_offset(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance
) -> tuple[float | None, float | None]:
    """A uniform factor, or else a uniform offset, that takes `expected` to `actual`."""
    dtypes = actual.dtype, expected.dtype
    if any(dtype.is_complex or dtype == torch.bool for dtype in dtypes):
        return None, None
    # Scaling or shifting rounds once more, which even tolerances of zero must allow for.
    rounding = 2 * max(0.0 if is_integer(dtype) else torch.finfo(dtype).eps for dtype in dtypes)
    tolerance = tolerance._replace(rtol=max(tolerance.rtol, rounding))
    sample = _sample(actual, expected, tolerance)
    if not sample or len(sample[0]) < _MIN_FITTED:
        return None, None
    wide = wide_dtype(*dtypes)

    def is_multiple(a: torch.Tensor, b: torch.Tensor, factor: float) -> bool:
        scaled = tolerance._replace(atol=tolerance.atol * max(1, abs(factor)))
        return factor != 0 and _agree_where_finite(a, b.to(wide) * factor, scaled)

    def is_shifted(a: torch.Tensor, b: torch.Tensor, offset: float) -> bool:
        shifted = tolerance._replace(atol=tolerance.atol + tolerance.rtol * abs(offset))
        return offset != 0 and _agree_where_finite(a, b.to(wide) + offset, shifted)

    a, b = sample
    factor = _verified(actual, expected, sample, float(a.dot(b) / b.dot(b)), is_multiple)
    if factor is not None:
        return factor, None
    return None, _verified(actual, expected, sample, float((a - b).mean()), is_shifted)
