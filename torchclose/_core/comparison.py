"""The compare operator's statistics as a Python value."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch.compiler import is_dynamo_compiling

from .. import _native
from .dtypes import both_integer
from .indexing import unravel
from .sharding import is_sharded
from .tolerance import Tolerance, tolerance_for


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """What `compare` found; truthy when close. The figures range over the finite pairs."""

    close: bool
    numel: int
    mismatches: int
    nonfinite_mismatches: int
    max_abs_error: float
    max_rel_error: float
    tolerance_used: float
    worst_index: tuple[int, ...] | None
    required_atol: float
    max_ulp: int
    relative_l2: float
    cosine: float

    def __bool__(self) -> bool:
        return self.close

    def __str__(self) -> str:
        if self.close:
            lines = [f"close: all {self.numel} elements"]
        else:
            lines = [f"not close: {self.mismatches} of {self.numel} elements"]
        if self.nonfinite_mismatches:
            lines[0] += f", {self.nonfinite_mismatches} with a NaN or an infinity"
        if self.worst_index is not None:
            lines += [
                f"  tolerance used  {self.tolerance_used:.4g} at {self.worst_index}",
                f"  required atol   {round_up(self.required_atol)}",
                f"  max error       {self.max_abs_error:.4g} absolute, "
                f"{self.max_rel_error:.4g} relative, {self.max_ulp} ulp",
                f"  relative L2     {self.relative_l2:.4g}",
                f"  cosine          {self.cosine:.8g}",
            ]
        return "\n".join(lines)


def round_up(tolerance: float) -> str:
    """Three digits, never less than `tolerance`, so that what is copied from a message passes."""
    text = f"{tolerance:.3g}"
    if float(text) < tolerance:
        last_digit = 10.0 ** (int(f"{tolerance:e}".split("e")[1]) - 2)
        text = f"{float(text) + last_digit:.3g}"
    return text


def compare(
    actual: torch.Tensor,
    expected: torch.Tensor,
    *,
    rtol: float | None = None,
    atol: float | torch.Tensor | None = None,
    equal_nan: bool = False,
    symmetric: bool = False,
    mask: torch.Tensor | None = None,
) -> Comparison:
    """Measures in one pass how far `actual` is from `expected`.

    A tolerance that is left out is that of `torch.testing.assert_close` for the looser dtype.
    `atol` may be a tensor. Elements where the bool `mask` is False count in no figure.
    """
    return compare_under(
        actual, expected, tolerance_for(actual, expected, rtol, atol, equal_nan, symmetric, mask)
    )


def compare_under(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> Comparison:
    if not is_dynamo_compiling() and (quick := _native.compare(actual, expected, *tolerance)):
        return _from_numbers(*quick, actual, expected)
    counts, figures = torch.ops.torchclose.compare(actual, expected, *tolerance)
    if is_sharded(counts):
        counts, figures = counts.to_local(), figures.to_local()
    return read_statistics(counts, figures, actual, expected)


def read_statistics(
    counts: torch.Tensor, figures: torch.Tensor, actual: torch.Tensor, expected: torch.Tensor
) -> Comparison:
    return _from_numbers(counts.tolist(), figures.tolist(), actual, expected)


def _from_numbers(
    counts: list[int], figures: list[float], actual: torch.Tensor, expected: torch.Tensor
) -> Comparison:
    numel, mismatches, nonfinite, worst, max_ulp, excess = counts
    max_abs_error, max_rel_error, used, required_atol, relative_l2, cosine = figures
    max_ulp %= 1 << 64
    if both_integer(actual, expected):
        max_abs_error = max_ulp = int(max_abs_error) + excess
    fields = {
        "close": mismatches == 0,
        "numel": numel,
        "mismatches": mismatches,
        "nonfinite_mismatches": nonfinite,
        "max_abs_error": max_abs_error,
        "max_rel_error": max_rel_error,
        "tolerance_used": used,
        "worst_index": unravel(worst, _broadcast(actual.shape, expected.shape))
        if worst >= 0
        else None,
        "required_atol": required_atol,
        "max_ulp": max_ulp,
        "relative_l2": relative_l2,
        "cosine": cosine,
    }
    # The constructor of a frozen class takes longer than comparing a small pair.
    found = object.__new__(Comparison)
    object.__setattr__(found, "__dict__", fields)
    return found


def _broadcast(a: Sequence[int], b: Sequence[int]) -> Sequence[int]:
    """For shapes without a 0. torch.broadcast_shapes would import sympy."""
    if a == b:
        return a
    return [max(pair) for pair in zip_longest(reversed(a), reversed(b), fillvalue=1)][::-1]
