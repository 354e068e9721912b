"""Measures a check without waiting for its device, and judges the few numbers that come back."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from .._core import accuracy
from .._core.comparison import Comparison, read_statistics, round_up
from .._core.devices import device_for, has_kernel
from .._core.dtypes import is_integer
from .._core.judge import Outcome
from .._core.operators import isclose
from .._core.precision import WORST_ERROR, precision_of
from .._core.tolerance import Tolerance
from .._torch import host
from ._accuracy_verdicts import CheckVerdict, SliceNamer, against_baseline, against_limit
from ._check import EVERY_ELEMENT, Check, Criteria
from ._readings import Readings, local, scalar

__tracebackhide__ = True

_PASSES = CheckVerdict(Outcome.RIGHT)
ELEMENTS_FAIL = CheckVerdict(
    Outcome.WRONG, "elements are beyond their tolerance", elements_fail=True
)
_NOTHING_SELECTED = CheckVerdict(
    Outcome.CANNOT_TELL, "expected `mask` to select an element, but it selects none"
)


@dataclass
class Measurement(Readings):
    """The operators' results for one check. Those that its criteria do not need stay None.

    They are tensors on the check's device at first, and lists of numbers after `read`.
    """

    criteria: Criteria
    namer: SliceNamer
    mask_is_empty: Any = None
    is_close: Any = None
    atol_is_valid: Any = None
    counts: Any = None
    beside_baseline: Any = None  # these two become an Accuracy
    relative: Any = None


def comparison(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> Comparison:
    """Returns the statistics of two tensors on any device, after waiting for that device."""
    counts, figures = map(local, host.compare(actual, expected, tolerance))
    return read_statistics(counts, figures, actual, expected)


def of_integers(check: Check) -> Check | None:
    """Returns an exact check in place of one that would judge integers by size, or else None.

    The size of an index or a code says nothing. Each integer must equal that of expected or of the
    baseline, which may have broken a tie another way.
    """
    if check.criteria.elementwise or not (
        is_integer(check.dtype) and is_integer(check.expected.dtype)
    ):
        return None
    exact = Tolerance(0, 0, mask=check.tolerance.mask)
    if check.baseline is not None:
        is_baselines = isclose(check.actual, check.baseline, 0, 0)
        exact = exact._replace(atol_tensor=is_baselines.float().masked_fill(is_baselines, math.inf))
    return replace(check, tolerance=exact, criteria=EVERY_ELEMENT)


def measure(check: Check) -> Measurement:
    """Starts the folds that a check's criteria need, and does not wait for their results."""
    check = of_integers(check) or check
    actual, expected, tolerance = check.actual, check.expected, check.tolerance
    criteria, mask = check.criteria, tolerance.mask
    found = Measurement(criteria, SliceNamer(len(check.shape), check.dims))
    if mask is not None:
        found.mask_is_empty = host.allclose(mask, scalar(False), Tolerance(0, 0))
    if criteria == EVERY_ELEMENT:
        found.is_close = host.allclose(actual, expected, tolerance)
        return found
    if criteria.elementwise:
        found.counts, _ = host.compare(actual, expected, tolerance)
    if tolerance.atol_tensor is not None and criteria.max_mismatch_fraction:
        # Only a negative or NaN atol keeps a value from being close to itself.
        found.atol_is_valid = host.allclose(expected, expected, tolerance._replace(equal_nan=True))
    if not has_kernel(device := device_for(actual, expected)):
        host.warn_of_copies(device)
    measure_accuracy = functools.partial(
        accuracy.measure,
        mask=mask,
        equal_nan=tolerance.equal_nan,
        precision=precision_of(check.dtype),
    )
    if check.baseline is not None:
        found.beside_baseline = measure_accuracy(actual, expected, check.baseline)
    if criteria.max_relative_l2 is not None:
        found.relative = measure_accuracy(actual, expected, limit=criteria.max_relative_l2)
    return found


def _elements_fail(found: Measurement) -> bool:
    numel, mismatches, nonfinite = map(int, found.counts[:3])
    too_many = mismatches > 0 and mismatches / numel > found.criteria.max_mismatch_fraction
    return too_many or nonfinite > 0 or found.atol_is_valid == [False]


def judge(found: Measurement) -> CheckVerdict:
    """Returns the verdict on a measurement that has been read. It touches no tensor."""
    criteria = found.criteria
    if found.mask_is_empty == [True]:
        return _NOTHING_SELECTED
    if criteria == EVERY_ELEMENT:
        return _PASSES if found.is_close[0] else ELEMENTS_FAIL
    of_elements = ELEMENTS_FAIL if criteria.elementwise and _elements_fail(found) else _PASSES
    if not (measured := found.beside_baseline or found.relative):
        return of_elements
    verdicts = []
    if criteria.baseline_factor is not None:
        verdicts.append(against_baseline(measured, criteria.baseline_factor, found.namer))
    if criteria.max_relative_l2 is not None:
        verdicts.append(against_limit(found.relative, criteria.max_relative_l2, found.namer))
    if verdicts[0].outcome is Outcome.CANNOT_TELL:
        return verdicts[0]
    nonfinite = 0 if criteria.elementwise else measured.nonfinite
    reasons = [verdict.reason for verdict in (of_elements, *verdicts) if not verdict]
    if nonfinite:
        reasons = [f"Mismatches with a NaN or an infinity: {nonfinite}"]
    return CheckVerdict(
        Outcome.WRONG if reasons else Outcome.RIGHT,
        "; ".join(reasons),
        of_elements.elements_fail,
        nonfinite,
        tuple(x for verdict in verdicts for x in verdict.excesses),
        max(verdict.share_used for verdict in verdicts),
        measured.typical_size,
    )


def _tolerances_to_try(
    check: Check, verdict: CheckVerdict, bare: Tolerance
) -> Iterator[tuple[float, float]]:
    """Yields pairs of rtol and atol, of which the first passes all errors of the allowed size."""
    factor, size = check.criteria.baseline_factor, verdict.typical_size
    if check.baseline is None or factor is None:
        rtol = check.criteria.max_relative_l2 or 0.0
        atol = rtol * size
    else:
        rtol = WORST_ERROR * precision_of(check.dtype).eps
        needed = comparison(check.baseline, check.expected, bare._replace(rtol=rtol))
        rtol, atol = factor * rtol, factor * max(needed.required_atol, rtol * size)
    yield rtol, atol
    used = comparison(
        check.actual, check.expected, bare._replace(rtol=rtol, atol=atol)
    ).tolerance_used
    yield (rtol * used / 2, atol * used / 2) if 0 < used <= 2 else (0.0, 0.0)


def locate(check: Check, verdict: CheckVerdict) -> tuple[Tolerance, Comparison] | None:
    """Finds a tolerance that tells the wrong elements from the right ones, for the diagnosis.

    It is for a check that has failed a bound on the whole tensor. It returns the tolerance and the
    comparison under it, or None if no tolerance singles out wrong elements.
    """
    bare = Tolerance(0, 0, check.tolerance.equal_nan, mask=check.tolerance.mask)
    for rtol, atol in _tolerances_to_try(check, verdict, bare):
        tolerance = bare._replace(rtol=float(round_up(rtol)), atol=float(round_up(atol)))
        found = comparison(check.actual, check.expected, tolerance)
        # Among uneven values, a tolerance may only find the large values' ordinary errors.
        ordinary = 0
        if check.baseline is not None and not found.close and not found.nonfinite_mismatches:
            ordinary = comparison(check.baseline, check.expected, tolerance).mismatches
        if found.mismatches > 2 * ordinary:
            return tolerance, found
    return None
