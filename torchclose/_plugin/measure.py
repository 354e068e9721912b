"""Measures one call for the audit, with one wait for each device."""

import contextlib
import math
from dataclasses import replace
from typing import Any

import torch

from .._core import devices
from .._core.dtypes import is_integer
from .._core.operators import allclose
from .._core.tolerance import default_tolerances
from .._torch import adapter
from .._torch.context import has_own_operators
from ..testing import _criteria
from ..testing._accuracy_verdicts import CheckVerdict
from ..testing._check import EVERY_ELEMENT, Check
from ..testing._prepare import prepare
from ..testing._readings import Readings, read, scalar
from .intent import ReferenceSide
from .operands import AssertCall
from .sites import FLAKY_SHARE, MARGIN, NO_ADVICE, Site, Tolerances, loosest

_COSINE = 5  # among the figures of compare; it is 0 if just one side is all zeros


class Unmeasurable(Exception):
    """The call compared values, but not in a way that the audit can measure."""


def _is_itself(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Tells whether two tensors of one shape are the same view of the same memory."""

    def view(x: torch.Tensor) -> object:
        steps = [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1]
        return x.device, x.dtype, steps, x.is_conj(), x.is_neg()

    return a.data_ptr() == b.data_ptr() and view(a) == view(b)


def _range(values: torch.Tensor | None, mask: torch.Tensor | None) -> torch.Tensor | None:
    """Gives the least and the greatest value that the mask selects, or None for no real values."""
    if values is None or not values.numel() or values.is_complex():
        return None
    if values.itemsize == 1 or not values.is_floating_point():
        values = values.float()
    if mask is None:
        return torch.stack(values.aminmax())
    return torch.stack([values.where(mask, math.inf).min(), values.where(mask, -math.inf).max()])


def _best_constant(ends: torch.Tensor, rtol: float) -> torch.Tensor:
    """Gives the constant that is likeliest to pass for all values between these two ends."""
    low, high = (ends if ends.itemsize > 2 else ends.float()).unbind()
    return (low + high + min(rtol, 1) * (low.abs() - high.abs())) / 2


def _varies(ends: list[float] | None, dtype: torch.dtype) -> bool:
    """Tells whether a range is wider than rounding.

    A constant rightly passes for values that are not, such as the sums of a softmax's rows.
    """
    rtol, _ = default_tolerances(dtype, dtype)
    return ends is not None and ends[1] - ends[0] > 2 * rtol * max(map(abs, ends))


class _AuditedCheck(Readings):
    """The figures of one check, and of that check with zeros and with a constant as `actual`.

    It keeps no operand. Its figures stay on their device until `read` fetches them, and `fill_in`
    then adds them to a site.
    """

    def __init__(self, check: Check, passed: bool, reference: ReferenceSide) -> None:
        actual, expected, tolerance = check.actual, check.expected, check.tolerance
        self.criteria, self.dtypes = check.criteria, (check.dtype, expected.dtype)
        self.given = float(tolerance.rtol), float(tolerance.atol)
        self.is_itself, self.numel = _is_itself(actual, expected), check.shape.numel()
        self.has_atol_tensor = tolerance.atol_tensor is not None
        self.atol_range: Any = _range(tolerance.atol_tensor, tolerance.mask)
        self.counts: Any = None
        self.measurements: dict[str, _criteria.Measurement] = {}
        # A scalar is no kernel's result.
        self.reference = reference if any(expected.stride()) else ReferenceSide.SECOND
        is_bare = tolerance.mask is tolerance.atol_tensor is None and not tolerance.equal_nan
        if passed and is_bare and self.given == (0, 0) and check.criteria == EVERY_ELEMENT:
            return  # every figure is 0, and only zeros equal zeros
        # The way through the host is slow, and its warning could fail the test.
        if not devices.has_kernel(devices.device_for(actual, expected)):
            raise Unmeasurable
        self.counts, self.figures = torch.ops.torchclose.compare(actual, expected, *tolerance)
        zero, nan = scalar(0.0), scalar(math.nan)
        self.is_zero: Any = allclose(zero, expected, 0, 0, mask=tolerance.mask)
        self.is_nan: Any = allclose(nan, expected, 0, 0, True, mask=tolerance.mask)
        self.measurements["zeros"] = _criteria.measure(replace(check, actual=zero))
        if check.criteria != EVERY_ELEMENT:
            self.measurements["actual"] = _criteria.measure(check)
        self.expected_range: Any = _range(expected, tolerance.mask) if passed else None
        if self.expected_range is not None:
            constant = _best_constant(self.expected_range, self.given[0])
            self.measurements["constant"] = _criteria.measure(replace(check, actual=constant))
        self.actual_range: Any = None
        if passed and self.reference is ReferenceSide.FIRST:
            self.actual_range = _range(actual, tolerance.mask)

    def _verdict(self, name: str) -> CheckVerdict:
        """Judges the measurement of that name. One that was not taken counts as a failure."""
        if name in self.measurements:
            return _criteria.judge(self.measurements[name])
        return _criteria.ELEMENTS_FAIL

    def _trivial_result(self) -> tuple[str | None, bool]:
        """Returns the warning that zeros or a constant would pass, or None.

        The second item tells whether the test's own result is just such a tensor.
        """
        if not self.is_zero[0] and self._verdict("zeros"):
            return "zeros_would_pass", self.figures[_COSINE] == 0
        if _varies(self.expected_range, self.dtypes[1]):
            return "constant_would_pass" if self._verdict("constant") else None, False
        # Many tests give the reference first, and then the result stands in the place of expected.
        only_expected_is_zero = self.is_zero[0] and self.figures[_COSINE] == 0
        if only_expected_is_zero and self.reference != ReferenceSide.SECOND:
            return "zeros_would_pass", True
        if self.reference is ReferenceSide.FIRST and _varies(self.actual_range, self.dtypes[0]):
            return "constant_would_pass", True
        return None, False

    def _sufficient(self, used: float) -> Tolerances:
        """Scales the check's tolerances down to what it used, times the margin.

        They go no lower than the defaults of the dtype, since every machine rounds.
        """
        if self.has_atol_tensor or self.criteria != EVERY_ELEMENT or math.inf in self.given:
            return NO_ADVICE
        limits = zip(self.given, default_tolerances(*self.dtypes), strict=True)
        rtol, atol = (min(given, max(floor, given * used * MARGIN)) for given, floor in limits)
        return rtol, atol

    def fill_in(self, site: Site, passed: bool, test: str) -> bool:
        """Adds its figures and warnings to the site, and tells whether it compared any element."""
        rtol, atol = self.given
        if self.criteria.elementwise:
            atols = (self.atol_range or []) if self.has_atol_tensor else [atol]
            site.tolerances |= {(rtol, x) for x in atols if atols[0] <= atols[-1]}
        numel = self.counts[0] if self.counts else self.numel
        if passed and numel and self.is_itself:
            site.warnings["compared_with_itself"] = test
        if not self.counts:
            return numel > 0
        used, required_atol = self.figures[2:4] if self.criteria.elementwise else (0.0, 0.0)
        as_a_whole = self._verdict("actual").share_used
        site.required_atol = max(site.required_atol, required_atol)
        site.tolerance_used = max(site.tolerance_used, used, as_a_whole)
        site.nonfinite_mismatches += int(self.counts[2])
        if passed and numel:
            warning, has_passed = self._trivial_result()
            if warning:
                site.warnings[warning] = test
            if self.is_nan[0]:
                site.warnings["all_nan"] = test
            # Integers are often one apart under an atol of one, and as often on every run.
            is_steady = self.criteria.max_mismatch_fraction or all(map(is_integer, self.dtypes))
            site.near_limit |= used > FLAKY_SHARE and not is_steady
            site.near_limit |= as_a_whole > FLAKY_SHARE
            # The error of such a result is no guide to a tolerance.
            sufficient = NO_ADVICE if has_passed else self._sufficient(used)
            site.sufficient = loosest([site.sufficient, sufficient])
        return bool(numel)


def _audited_checks(
    operands: AssertCall, passed: bool, reference: ReferenceSide
) -> tuple[list[_AuditedCheck], bool]:
    """Measures each check of a call, and tells whether it compared more, such as two bools."""
    if check := operands.plain_check():
        return [_AuditedCheck(check, passed, reference)], False
    audited, others = [], False
    with contextlib.suppress(adapter.Rejection):  # a failure without figures
        for item in operands.items():
            tensors = [x for x in (item.pair.actual, item.pair.expected) if torch.is_tensor(x)]
            # A subclass would see its operators run a second time.
            if any(map(has_own_operators, tensors)):
                raise Unmeasurable
            with contextlib.suppress(adapter.Rejection):
                checks = (check for check in prepare(item) if not check.of_indices)
                own = [_AuditedCheck(check, passed, reference) for check in checks]
                audited += own
                is_none = item.pair.actual is None  # as two gradients are, if no backward ran
                others |= not own and not is_none and not any(x.is_meta for x in tensors)
    return audited, others


def measure(
    site: Site, compared: list[AssertCall] | None, passed: bool, test: str, reference: ReferenceSide
) -> None:
    """Fills in the figures and the warnings of a new site, for one call of `test`.

    `compared` is None for a check that has no operands. It raises `Unmeasurable` for values that it
    cannot measure, such as those of a tensor subclass with its own operators.
    """
    if compared is None:
        site.without_figures, site.sufficient = 1, NO_ADVICE
        return
    found = [_audited_checks(operands, passed, reference) for operands in compared]
    audited = [one for each, _ in found for one in each]
    read([*audited, *(x for one in audited for x in one.measurements.values())])
    has_elements = [one.fill_in(site, passed, test) for one in audited]
    if passed and not any(has_elements):
        if any(has_others for _, has_others in found):
            raise Unmeasurable
        site.warnings["nothing_compared"] = test
    if passed and any(operands.broadcasts for operands in compared):
        site.warnings["shapes_broadcast"] = test
