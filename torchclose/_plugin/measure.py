"""Measures one call for the audit."""

import contextlib
import functools
import math
from dataclasses import replace

import torch

from .._core.comparison import Comparison
from .._core.tolerance import Tolerance, default_tolerances
from .._torch import adapter, host
from .._torch.context import has_own_operators
from ..testing._check import Check, comparison, read
from ..testing._tree import hold
from .operands import Operands
from .sites import FLAKY_SHARE, MARGIN, NO_ADVICE, Site, Tolerances, loosest


class Unmeasurable(Exception):
    """The call compared values, but not in a way that the audit can measure."""


def _atols(tolerance: Tolerance) -> set[float]:
    """Of a tensor, the least and the greatest that apply."""
    if tolerance.atol_tensor is None:
        return {float(tolerance.atol)}
    atols = tolerance.atol_tensor.double()
    if tolerance.mask is not None:
        atols = atols.masked_select(tolerance.mask)
    return {float(atols.min()), float(atols.max())} if atols.numel() else set()


@functools.cache
def _scalar(value: float, dtype: torch.dtype) -> torch.Tensor:
    return torch.full((), value, dtype=dtype, device="cpu")


def _zeros_would_pass(check: Check) -> bool:
    tolerance, zero = check.tolerance, _scalar(0, check.expected.dtype)
    if check.criteria.needs_statistics():
        (passes,) = hold([[replace(check, actual=zero)]])
    else:
        passes = bool(host.allclose(zero, check.expected, tolerance))
    return passes and not host.allclose(zero, check.expected, Tolerance(0, 0, mask=tolerance.mask))


def _is_itself(a: torch.Tensor, b: torch.Tensor) -> bool:
    def view(x: torch.Tensor) -> object:
        steps = [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1]
        return x.device, x.dtype, steps, x.is_conj(), x.is_neg()

    return a.data_ptr() == b.data_ptr() and view(a) == view(b)


def _is_all_nan(check: Check) -> bool:
    both_nan = Tolerance(0, 0, equal_nan=True, mask=check.tolerance.mask)
    return bool(host.allclose(check.expected, _scalar(math.nan, torch.float32), both_nan))


def _warnings(check: Check, found: Comparison) -> list[str]:
    """For a check that passed."""
    names = []
    if _zeros_would_pass(check):
        names.append("zeros_would_pass")
    if _is_itself(check.actual, check.expected):
        names.append("compared_with_itself")
    if found.worst_index is None and found.close and _is_all_nan(check):
        names.append("all_nan")
    return names


def _sufficient(check: Check, used: float) -> Tolerances:
    """The check's own, scaled down, but no further than the dtype's: other machines round too."""
    given = float(check.tolerance.rtol), float(check.tolerance.atol)
    is_plain = check.tolerance.atol_tensor is None and not check.criteria.needs_statistics()
    if not is_plain or math.inf in given:
        return NO_ADVICE
    floors = default_tolerances(check.dtype, check.expected.dtype)
    rtol, atol = (min(x, max(low, x * used * MARGIN)) for x, low in zip(given, floors, strict=True))
    return rtol, atol


def _checks(operands: Operands) -> tuple[list[Check], bool]:
    """Also whether it compared anything besides them, such as two bools."""
    if check := operands.plain_check():
        return [check], False
    checks, others = [], False
    with contextlib.suppress(adapter.Rejection):  # a failure without figures
        for leaf in operands.leaves():
            tensors = [x for x in (leaf.pair.actual, leaf.pair.expected) if torch.is_tensor(x)]
            # A subclass would see its operators run a second time.
            if any(map(has_own_operators, tensors)):
                raise Unmeasurable
            with contextlib.suppress(adapter.Rejection):
                own = [check for check in leaf.checks() if not check.of_indices]
                checks += own
                others |= not own and not any(x.is_meta for x in tensors)
    return checks, others


def _used_as_a_whole(check: Check) -> float:
    if not check.criteria.bounds_the_whole():
        return 0.0
    (readings,) = read([check.measure()])
    return check.criteria.share_used(readings, check.dtype)


def _measure_check(site: Site, check: Check, passed: bool, test: str) -> bool:
    """Whether it has any element."""
    tolerance, criteria = check.tolerance, check.criteria
    if criteria.elementwise:
        site.tolerances |= {(float(tolerance.rtol), atol) for atol in _atols(tolerance)}
    is_exact = tolerance.rtol == tolerance.atol == 0 and not tolerance.equal_nan
    is_bare = tolerance.mask is tolerance.atol_tensor is None and not criteria.needs_statistics()
    if passed and is_exact and is_bare:  # every figure is 0, and only zeros equal zeros
        if check.actual.numel() and _is_itself(check.actual, check.expected):
            site.warnings["compared_with_itself"] = test
        return check.actual.numel() > 0
    # The host's fallback warns, which could fail the test.
    if not host.has_kernel(check.expected.device):
        raise Unmeasurable
    found = comparison(check.actual, check.expected, tolerance)
    used, as_a_whole = 0.0, _used_as_a_whole(check)
    if criteria.elementwise:
        used = found.tolerance_used
        site.required_atol = max(site.required_atol, found.required_atol)
    site.tolerance_used = max(site.tolerance_used, used, as_a_whole)
    site.nonfinite_mismatches += found.nonfinite_mismatches
    if passed and found.numel:
        site.warnings |= dict.fromkeys(_warnings(check, found), test)
        site.near_limit |= used > FLAKY_SHARE and not criteria.max_mismatch_fraction
        site.near_limit |= as_a_whole > FLAKY_SHARE
        site.sufficient = loosest([site.sufficient, _sufficient(check, used)])
    return found.numel > 0


def measure(site: Site, compared: list[Operands] | None, passed: bool, test: str) -> None:
    """Fills in the figures and warnings of a new site. None is a check that has no operands."""
    if compared is None:
        site.without_figures, site.sufficient = 1, NO_ADVICE
        return
    has_elements = has_others = False
    for operands in compared:
        checks, others = _checks(operands)
        has_others |= others
        for check in checks:
            has_elements |= _measure_check(site, check, passed, test)
    if passed and not has_elements:
        if has_others:
            raise Unmeasurable
        site.warnings["nothing_compared"] = test
