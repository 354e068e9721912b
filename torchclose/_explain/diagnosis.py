"""All that is said of a failure, below PyTorch's lines."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .._core.comparison import Comparison, round_up
from .._core.dtypes import is_integer
from .._core.sharding import is_sharded
from .._core.tolerance import Tolerance
from .elements import Notable, find_notable
from .pattern import Names, pattern_lines, swap_line

__all__ = ["Diagnosis", "Names", "diagnose", "excess", "swap_line"]


@dataclass(frozen=True)
class Diagnosis:
    notable: Notable
    lines: list[str]
    pattern: list[str]  # the last of those lines, which say where and why


def diagnose(
    actual: torch.Tensor,
    expected: torch.Tensor,
    tolerance: Tolerance,
    found: Comparison,
    names: Names,
    dims: Sequence[str] | None = None,
) -> Diagnosis:
    """For tensors of one shape that `found` says are not close."""
    actual, expected = actual.detach(), expected.detach()
    if is_sharded(actual):
        from .sharded import find_notable_across_ranks

        notable, pattern = find_notable_across_ranks(actual, expected, tolerance), []
    else:
        notable = find_notable(actual, expected, tolerance)
        pattern = pattern_lines(actual, expected, tolerance, found, names)
    return Diagnosis(
        notable, _lines(actual, expected, tolerance, found, names, notable) + pattern, pattern
    )


def _lines(
    actual: torch.Tensor,
    expected: torch.Tensor,
    tolerance: Tolerance,
    found: Comparison,
    names: Names,
    notable: Notable,
) -> list[str]:
    lines = []
    if notable.by_tolerance_used and actual.dim() > 0:
        lines.append("Worst elements:")
        lines += [
            f"  {element.index}: {names[0]} {_shown(element.actual, actual.dtype)}, "
            f"{names[1]} {_shown(element.expected, expected.dtype)}, "
            f"{excess(element.score)}"
            for element in notable.by_tolerance_used
        ]
    if found.nonfinite_mismatches:
        lines.append(f"Mismatches with a NaN or an infinity: {found.nonfinite_mismatches}")
    if found.mismatches > found.nonfinite_mismatches:
        subject = "The finite pairs would" if found.nonfinite_mismatches else "Would"
        atol = round_up(found.required_atol)
        lines.append(f"{subject} pass with atol={atol} at rtol={tolerance.rtol}.")
    return lines


def excess(used: float) -> str:
    return f"{used:.3g}x the tolerance" if used < math.inf else "beyond all tolerance"


def _shown(value: complex, dtype: torch.dtype) -> str:
    """With enough digits to tell neighbouring values of the dtype apart."""
    if is_integer(dtype) or dtype.to_real().itemsize == 8:
        return str(value)
    return f"{value:.9g}" if dtype.to_real().itemsize == 4 else f"{value:.5g}"
