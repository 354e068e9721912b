"""Plain lines on the pattern of a failure."""

import math

import torch

from .._core.comparison import Comparison
from .._core.indexing import blocks
from .._core.operators import allclose, isclose
from .._core.tolerance import Tolerance
from .footprint import Footprint
from .relations import factor_or_offset, swapped_dims

Names = tuple[str, str]

_ZERO = torch.zeros((), dtype=torch.float32, device="cpu")


def finite_pairs(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Unlike torch.isfinite, this works for every dtype, and in one pass over each operand."""
    return isclose(a, _ZERO, 0, math.inf) & isclose(b, _ZERO, 0, math.inf)


def _locate(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance, any_nonfinite: bool
) -> tuple[Footprint, Footprint, bool]:
    """The finite mismatches, the others, and whether actual is zero at all of the first."""
    finite, nonfinite = Footprint(actual.shape), Footprint(actual.shape)
    all_zero = True
    *others, last = blocks(actual.shape, 1 << 21)  # only masks are made, so they can be large
    # The two ends come first: they often show that there is no pattern left to find.
    for block in (last, *others):
        if finite.is_everywhere() and not all_zero and not any_nonfinite:
            break
        a, b = actual[block], expected[block]
        if allclose(a, b, *tolerance):
            continue
        misses = isclose(a, b, *tolerance).logical_not_()
        if any_nonfinite:
            are_finite = finite_pairs(a, b)
            nonfinite.add(block, misses & ~are_finite)
            misses &= are_finite
        finite.add(block, misses)
        all_zero = all_zero and not (misses & ~isclose(a, _ZERO, 0, 0)).any()
    return finite, nonfinite, all_zero


def swap_line(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance, names: Names
) -> list[str]:
    dims = swapped_dims(actual, expected, tolerance)
    if dims is None:
        return []
    return [f"What: {names[0]} matches {names[1]} with dimensions {dims[0]} and {dims[1]} swapped."]


def _what(
    actual: torch.Tensor,
    expected: torch.Tensor,
    tolerance: Tolerance,
    names: Names,
    finite: Footprint,
) -> list[str]:
    if lines := swap_line(actual, expected, tolerance, names):
        return lines
    region = finite.region()
    factor, offset = factor_or_offset(actual[region], expected[region], tolerance)
    place = " there" if finite.is_clustered() or finite.period_texts() else ""
    if factor is not None:
        return [f"What: {names[0]} is {factor:.12g} times {names[1]}{place}."]
    if offset is not None:
        sign = "plus" if offset > 0 else "minus"
        return [f"What: {names[0]} is {names[1]} {sign} {abs(offset):.12g}{place}."]
    return []


def pattern_lines(
    actual: torch.Tensor,
    expected: torch.Tensor,
    tolerance: Tolerance,
    found: Comparison,
    names: Names,
) -> list[str]:
    """For tensors of one shape that `found` says are not close."""
    if actual.dim() == 0:
        return []
    finite, nonfinite, all_zero = _locate(
        actual, expected, tolerance, found.nonfinite_mismatches > 0
    )
    lines = []
    if finite.count:
        mismatch = "finite mismatch" if nonfinite.count else "mismatch"
        periods = finite.period_texts()
        if finite.is_clustered():
            lines.append(f"Where: every {mismatch} is in {finite.box_text()}.")
        if periods:
            lines.append(f"Where: every {mismatch} is in {' and '.join(periods)}.")
        if all_zero:
            lines.append(f"What: {names[0]} is zero at every {mismatch}.")
        else:
            lines += _what(actual, expected, tolerance, names, finite)
    if nonfinite.count:
        places = " and ".join([nonfinite.box_text(), *nonfinite.period_texts()])
        lines.append(f"Where: every mismatch with a NaN or an infinity is in {places}.")
    return lines
