"""Measures a check without waiting for its device, and judges the few numbers that come back."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._core.comparison import Comparison, read_statistics, round_up
from .._core.precision import WORST_ERROR, precision_of
from .._core.tolerance import Tolerance
from .._torch import host
from ._check import EVERY_ELEMENT, Check, Criteria
from ._readings import Readings, local, scalar

__tracebackhide__ = True


@dataclass
class Measurement(Readings):
    criteria: Criteria
    dtype: torch.dtype
    mask_is_empty: Any = None
    is_close: Any = None
    atol_is_valid: Any = None
    counts: Any = None
    figures: Any = None
    baseline_counts: Any = None
    baseline_figures: Any = None
    zero_figures: Any = None


class Objection(NamedTuple):
    """An error of the tensor as a whole, beside what it may be."""

    name: str
    error: float
    limit: float
    baseline: float | None = None
    unit: float = 0.0  # the baseline's error, or the floor under it

    def share_used(self) -> float:
        if self.error == 0 or self.limit == math.inf:
            return 0.0
        return self.error / self.limit if self.limit else math.inf

    def summary(self) -> str:
        return f"{self.name}: {self.error:.4g}"

    def line(self) -> str:
        if self.baseline is None:
            return f"{self.summary()} (up to {self.limit:g} allowed)"
        if not self.unit:
            return f"{self.name}: {self.error:.3g}, against the baseline's (0; none allowed)"
        note = f", counted as {self.unit:.3g}" if self.unit > self.baseline else ""
        return (
            f"{self.name}: {self.error:.3g}, {self.error / self.unit:.4g}x the baseline's "
            f"({self.baseline:.3g}{note}; up to {self.limit / self.unit:g}x allowed)"
        )


class Verdict(NamedTuple):
    """Truthy for a pass."""

    elements_fail: bool = False  # under the tolerance that the user gave, or its default
    nonfinite: int = 0  # mismatches with a NaN or an infinity, where there is no such tolerance
    objections: tuple[Objection, ...] = ()
    share_used: float = 0.0  # the largest, among the bounds on the tensor as a whole

    def __bool__(self) -> bool:
        return not (self.elements_fail or self.nonfinite or self.objections)


def comparison(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> Comparison:
    """Waits for the device."""
    counts, figures = map(local, host.compare(actual, expected, tolerance))
    return read_statistics(counts, figures, actual, expected)


def measure(check: Check) -> Measurement:
    expected, tolerance = check.expected, check.tolerance
    found = Measurement(check.criteria, check.dtype)
    if tolerance.mask is not None:
        found.mask_is_empty = host.allclose(tolerance.mask, scalar(False), Tolerance(0, 0))
    if check.criteria == EVERY_ELEMENT:
        found.is_close = host.allclose(check.actual, expected, tolerance)
        return found
    found.counts, found.figures = host.compare(check.actual, expected, tolerance)
    if check.baseline is not None:
        statistics = host.compare(check.baseline, expected, tolerance)
        found.baseline_counts, found.baseline_figures = statistics
        _, found.zero_figures = host.compare(scalar(0.0), expected, tolerance)
    if tolerance.atol_tensor is not None and check.criteria.max_mismatch_fraction:
        # Only a negative or NaN atol keeps a value from being close to itself.
        found.atol_is_valid = host.allclose(expected, expected, tolerance._replace(equal_nan=True))
    return found


def _against_baseline(found: Measurement, factor: float) -> list[Objection]:
    size = found.zero_figures[0]
    floor = WORST_ERROR * precision_of(found.dtype).rounding(size)

    def bound(name: str, at: int, floor: float) -> Objection:
        unit = max(found.baseline_figures[at], floor)
        return Objection(name, found.figures[at], factor * unit, found.baseline_figures[at], unit)

    largest = bound("Largest error", 0, floor)
    l2 = bound("Relative L2 error", 4, floor / size if size else math.inf)
    # A NaN is wrong whatever the baseline is worth.
    if not found.counts[2] and found.baseline_counts[2]:
        raise ValueError(
            "torchclose: expected `baseline` to have a NaN or an infinity only where "
            f"`expected` has the same, but {found.baseline_counts[2]:.0f} of its elements differ"
        )
    if not found.counts[2] and 0 < size <= largest.limit and l2.limit >= 1:
        raise ValueError(
            "torchclose: expected `baseline` to be accurate enough that zeros would fail, but "
            f"its relative L2 error counts as {l2.unit:.3g}, and `baseline_factor` is {factor:g}"
        )
    # Against all zeros, no error has a relative size.
    return [largest, l2] if size else [largest]


def judge(found: Measurement) -> Verdict:
    """For a measurement that has been read. Raises ValueError if a pass would mean nothing."""
    criteria = found.criteria
    if found.mask_is_empty == [True]:
        raise ValueError("torchclose: expected `mask` to select an element, but it selects none")
    if criteria == EVERY_ELEMENT:
        return Verdict(not found.is_close[0])
    numel, mismatches, nonfinite = map(int, found.counts[:3])
    too_many = mismatches > 0 and mismatches / numel > criteria.max_mismatch_fraction
    elements_fail = too_many or nonfinite > 0 or found.atol_is_valid == [False]
    groups = []
    if criteria.baseline_factor is not None:
        groups.append(_against_baseline(found, criteria.baseline_factor))
    if criteria.max_relative_l2 is not None:
        groups.append([Objection("Relative L2 error", found.figures[4], criteria.max_relative_l2)])
    return Verdict(
        criteria.elementwise and elements_fail,
        0 if criteria.elementwise else nonfinite,
        tuple(x for group in groups if not all(x.error <= x.limit for x in group) for x in group),
        max((x.share_used() for group in groups for x in group), default=0.0),
    )


def _typical_size(check: Check, tolerance: Tolerance) -> float:
    """The root mean square of expected, where it is selected and finite."""
    largest = comparison(scalar(0.0), check.expected, tolerance).max_abs_error
    # A constant far above all values differs from each by about itself.
    far = 1024 * largest
    if not 0 < far < math.inf:
        return largest
    return far / comparison(scalar(far), check.expected, tolerance).relative_l2


def locate(check: Check, verdict: Verdict) -> tuple[Tolerance, Comparison]:
    """A tolerance that passes errors of the allowed size, but under which something fails."""
    tolerance = Tolerance(0, 0, check.tolerance.equal_nan, mask=check.tolerance.mask)
    factor, size = check.criteria.baseline_factor, _typical_size(check, tolerance)
    if check.baseline is None or factor is None:
        rtol = check.criteria.max_relative_l2 or 0.0
        atol = rtol * size
    else:
        rtol = WORST_ERROR * precision_of(check.dtype).eps
        needed = comparison(check.baseline, check.expected, tolerance._replace(rtol=rtol))
        rtol, atol = factor * rtol, factor * max(needed.required_atol, rtol * size)
    for _ in range(2):
        short = tolerance._replace(rtol=float(round_up(rtol)), atol=float(round_up(atol)))
        found = comparison(check.actual, check.expected, short)
        if not found.close:
            return short, found
        if not found.tolerance_used:
            break
        rtol, atol = (x * found.tolerance_used / 2 for x in (rtol, atol))
    return tolerance, comparison(check.actual, check.expected, tolerance)
