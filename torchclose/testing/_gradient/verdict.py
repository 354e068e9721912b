"""Decides, entry by entry, between right, wrong and not to be told."""

from functools import cached_property
from typing import NamedTuple

import torch

from ..._core.judge import RIGHT, Verdict
from ..._core.judge import gradient as limits
from ..._core.precision import precision_of
from . import messages, refusals
from .analytic import InputCheck
from .rows import Numeric

__tracebackhide__ = True

EVERY = slice(None)


def largest(values: torch.Tensor) -> float:
    """Returns the largest size among the finite values."""
    return float(values.abs().nan_to_num_(0, 0, 0).max())


def _by_row(values: torch.Tensor) -> torch.Tensor:
    """Returns the largest size among the finite values of each row."""
    return values.abs().nan_to_num_(0, 0, 0).amax(1)


class _Rounding(NamedTuple):
    """What rounding in the backward may add to an entry's error."""

    likely: torch.Tensor | float = 0.0
    possible: torch.Tensor | float = 0.0


class Judgement:
    """Compares autograd's entries for some `elements` of an input with the columns of `numeric`.

    Making one applies only the tolerances. The backward runs in more precision, and with other
    roundings, only for entries that miss them.

    Attributes:
        is_within: Marks the entries that are within the tolerance and the noise.
    """

    def __init__(self, check: InputCheck, elements: slice, numeric: Numeric) -> None:
        self._check, self._elements, self._numeric = check, elements, numeric
        self._given = check.given[:, elements]
        self._error = (self._given - numeric.value).abs_().nan_to_num_(torch.inf, torch.inf)
        self._uncertainty = (
            numeric.noise + numeric.spread if numeric.spread.any() else numeric.noise
        )
        self._eps = check.reference.rounding.eps
        self._underflow = limits.UNDERFLOW_STEPS * precision_of(check.dtype).rounding(0)
        slopes = _by_row(numeric.value)
        if elements != EVERY:  # most have no slope of their own, so autograd's give the scale
            slopes = slopes.maximum(_by_row(check.given))
        self._largest = float(slopes.max())
        # Each output tensor has its own scale, so that a large one does not hide a small one.
        peaks = check.rows.peaks(slopes)
        self._peak = peaks.where(peaks > 0, self._largest)
        scale = slopes[:, None].maximum(self._peak * limits.LEAST_ROW_SHARE)
        self._floor = self._atol(scale, check.defaults)
        self._explicit = check.settings.atol is not None
        if check.settings.atol is None:
            self._tolerance = self._floor.add(numeric.size, alpha=check.rtol)
        else:
            atols = check.settings.atol * check.rows.least_weights()
            self._tolerance = check.rtol * numeric.value.abs() + atols
            self._tolerance[0] = self._tolerance[1:].sum(0)  # the other rows hold its terms
        self.is_within = self._within(self._error, 0.0 if self._explicit else numeric.noise)
        self._agrees = self.is_within
        if check.reference.widening and not (self._explicit or self.is_within.all()):
            self._agrees = self.is_within | self._is_only_rounded()

    def _within(self, error: torch.Tensor, slack: torch.Tensor | float) -> torch.Tensor:
        # An infinite slope has an infinite tolerance too, and the difference is then NaN.
        return (self._tolerance + slack).sub_(error) >= 0

    def _atol(self, slope: torch.Tensor, tolerances: limits.Tolerances) -> torch.Tensor:
        """Returns an atol that shrinks with the `slope`, so that it cannot swallow the gradient.

        Where `fn` is flat there is none to swallow, and a backward may leave a trace of rounding.
        """
        atol = (min(self._check.rtol, limits.ATOL_SHARE) * slope).clamp(max=tolerances.atol)
        return atol.where(slope > 0, self._check.negligible)

    @cached_property
    def _wide(self) -> torch.Tensor | None:
        wide = self._check.analytic.wide.get(self._check.entry)
        return None if wide is None else wide[:, self._elements]

    def _is_only_rounded(self) -> torch.Tensor:
        """Marks entries that are right in more precision, and too near for scatter to matter."""
        noise = self._numeric.noise
        is_near = self._within(self._error, noise + self._allowance(0.0, 0.0).likely)
        if self._wide is None:
            return is_near
        return is_near & self._within((self._wide - self._numeric.value).abs(), noise)

    def doubtful_elements(self) -> torch.Tensor:
        """Marks the elements that better steps might decide."""
        doubtful = (~self._agrees | self._too_noisy()).any(0)
        decided = self._explicit or self._resolves(0.0)
        if not decided and self._is_flat():
            decided = largest(self._numeric.noise) <= self._check.negligible
        if self._check.rtol > self._check.factor_rtol:  # a factor may hide within each entry's rtol
            decided = decided and self._wrong_factor(self._error.isfinite()) is None
        return doubtful if decided else torch.ones_like(doubtful)

    def _too_noisy(self) -> torch.Tensor:
        """Marks the entries whose noise could hide an error as large as the gradient."""
        numeric, check = self._numeric, self._check
        noisy = numeric.noise > (self._peak / limits.VISIBLE).clamp(min=check.negligible)
        if check.negligible and noisy.any():
            noisy &= (numeric.value != 0) | (self._given != 0)
        noisy[0] = False  # the other rows hold its terms
        return torch.zeros_like(noisy) if self._explicit else noisy

    def _resolves(self, rounding: torch.Tensor | float) -> bool:
        """Whether a zero or a doubled gradient would fail."""
        numeric = self._numeric
        slack = self._floor.add(numeric.size, alpha=self._check.defaults.rtol)
        slack.add_(self._uncertainty).add_(rounding).mul_(limits.VISIBLE)
        return bool((numeric.value.abs() > slack).any())

    def _is_flat(self) -> bool:
        return not (self._numeric.value.any() or self._given.any())

    def _is_zero(self) -> bool:
        """Whether the gradient truly is zero, as far as float64 can show."""
        value, negligible = self._numeric.value, self._check.negligible
        flat = (value == 0) & (self._given == 0)
        hidden = value.abs() <= limits.CERTAIN * self._uncertainty
        return negligible > 0 and bool((flat | (hidden & (self._uncertainty <= negligible))).all())

    def _allowance(self, scatter: torch.Tensor | float, peak: torch.Tensor | float) -> _Rounding:
        """Returns what rounding may add, from each entry's scatter and its output's largest."""
        check, entry, output = self._check, limits.OF_ENTRY, limits.OF_OUTPUT
        # A kernel's own sums round in proportion to their other results.
        sizes = check.given.nan_to_num(0, 0, 0).abs()
        nearby = sizes.amax(1, keepdim=True).minimum(sizes[:, self._elements].amax(0, keepdim=True))
        local = entry.scatters * scatter + entry.roundings * self._eps * nearby
        overall = output.scatters * peak + output.roundings * self._eps * self._peak
        # A small row keeps a trace of the rounding of its output's large ones.
        is_narrow = check.reference.rounding.dtype != torch.float64
        trace = (self._atol(self._peak, check.own) - self._floor) * is_narrow + self._underflow
        return _Rounding(local.minimum(overall) + trace, overall + trace)

    def _rounding(self) -> _Rounding:
        """Measures what rounding in the backward may add to each entry's error."""
        check, output = self._check, limits.OF_OUTPUT
        scatter = check.analytic.scatter[check.entry]
        peak = check.rows.peaks(_by_row(scatter))
        likely, possible = self._allowance(scatter[:, self._elements], peak)
        # A small entry may be what cancellation inside a kernel left, which no scatter shows.
        if check.reference.widening:
            likely = (check.own.rtol * self._numeric.size + likely).clamp(max=possible)
        # A few entries may jump when rounding crosses a kink, but not the gradient as a whole.
        excess = (self._error - self._tolerance - self._uncertainty).clamp(min=0).nan_to_num(0)
        size = check.given.nan_to_num(0, 0, 0).norm()
        if excess.norm() > output.scatters * scatter.norm() + output.roundings * self._eps * size:
            possible = likely
        return _Rounding(likely * ~self._stays_wrong, possible * ~self._stays_wrong)

    @cached_property
    def _stays_wrong(self) -> torch.Tensor:
        """Marks the entries that are as wrong in more precision, which rounding cannot excuse."""
        check, numeric = self._check, self._numeric
        if self._wide is None:
            return torch.zeros_like(self._agrees)
        error = (self._wide - numeric.value).abs()
        certain = self._tolerance + limits.CERTAIN * self._uncertainty
        stays = (error > certain) & ((self._given - self._wide).abs() < error)
        if stays.any() and not check.analytic.is_precise[check.entry]:
            stays &= error > certain + self._allowance(0.0, 0.0).possible
        return stays

    def _wrong_factor(self, settled: torch.Tensor) -> float | None:
        """The factor that best fits autograd's entries to the others, if it is no rounding."""
        check, allowance = self._check, limits.OF_FACTOR
        values = self._numeric.value.where(settled, 0) / (self._largest or 1)

        def share(amounts: torch.Tensor, signs: torch.Tensor) -> float:
            total = (amounts.where(settled, 0) * signs).sum() / (self._largest or 1)
            return float(total / values.square().sum())

        off = share(self._given - self._numeric.value, values)
        slack = check.factor_rtol * self._numeric.size + self._floor + self._underflow
        slack += limits.CERTAIN * self._uncertainty
        allowed = share(slack, values.abs()) + allowance.roundings * self._eps
        if abs(off) > allowed:
            scatter = check.analytic.scatter[check.entry]
            if abs(off) > allowed + allowance.scatters * share(scatter, values.abs()):
                return 1 + off
        return None

    def verdict(self, must_resolve: bool = True, against: str = "numeric") -> Verdict:
        """Decides whether the entries are right, wrong, or not to be told.

        With `must_resolve`, a gradient is right only if a zero or a doubled one would not be.
        `against` names the other side in messages.
        """
        check, numeric, error = self._check, self._numeric, self._error
        is_rounded = not (self._explicit or self._agrees.all())
        rounding = self._rounding() if is_rounded else _Rounding()
        settled = numeric.value.isfinite() & (numeric.rough <= numeric.size * limits.UNSETTLED)
        if self._explicit:
            allowed = certain = self._tolerance
            settled &= (limits.CERTAIN * numeric.rough < error) | (error == 0)
        else:
            allowed = self._tolerance + self._uncertainty + rounding.likely
            certain = self._tolerance + limits.CERTAIN * self._uncertainty + rounding.possible
        # One infinite slope or output spoils other entries, through no fault of the backward.
        most = torch.finfo(check.dtype).max / abs(limits.GAIN)
        singular = (~settled | (numeric.size > most)).any(0)
        overflowed = ~self._given.isfinite() & (singular | check.function.centre.isinf().any())
        wrong = settled & (error > certain) & ~overflowed & ~self._agrees
        if wrong.any():
            text = messages.of_entries(
                check, self._elements, numeric.value, wrong, certain, against
            )
            if is_rounded and (wrong & self._stays_wrong).any():
                text += f"\nThe backward is wrong in {check.reference.precision.name} too."
            return messages.wrong(check, text)
        may_be_scaled = self._elements == EVERY and not self._explicit
        if may_be_scaled and (factor := self._wrong_factor(settled & ~overflowed)) is not None:
            text = (
                f"autograd gives about {factor:.4g} times {against}, which is more than rounding."
            )
            return messages.wrong(check, text)
        if not (verdict := self._doubt(allowed, overflowed)):
            return verdict
        # Large scatter casts no doubt on a gradient that is near enough without it.
        is_near = self._within(error, check.own.rtol * numeric.size + numeric.noise).all()
        excused = 0.0 if is_near else rounding.likely
        if must_resolve and not (self._explicit or self._resolves(excused) or self._is_zero()):
            return messages.cannot_tell(check, self._why_unresolved())
        return RIGHT

    def _doubt(self, allowed: torch.Tensor, overflowed: torch.Tensor) -> Verdict:
        """Returns the first cause for doubt in entries of which none is wrong for certain."""
        check, numeric, error = self._check, self._numeric, self._error
        # At a kink, any slope between those of the two sides will do, but gradcheck takes none.
        is_float64 = check.dtype == torch.float64
        tolerated = numeric.size * limits.FLOAT64_KINK if is_float64 else self._largest
        is_off = ~self._agrees & ~((error <= allowed) & (numeric.rough <= tolerated))
        causes = (
            (~numeric.value.isfinite(), refusals.EDGE),
            (overflowed, refusals.OVERFLOW),
            (is_off & (numeric.rough > 0), refusals.KINK),
            (self._too_noisy(), refusals.FLAT if self._is_flat() else refusals.NOISE),
            (is_off & (error <= limits.CERTAIN * self._uncertainty), refusals.NOISE),
            (is_off, refusals.ROUNDING),
        )
        for where, cause in causes:
            if where.any():
                element = (self._elements.start or 0) + int(where.any(0).nonzero()[0])
                return messages.cannot_tell(check, cause, element)
        return RIGHT

    def _why_unresolved(self) -> str:
        """Returns the reason why a zero gradient would pass too."""
        if largest(self._numeric.rough) > self._largest * limits.MOSTLY_KINKS:
            return refusals.KINK
        return refusals.ROUNDING if self._resolves(0.0) else refusals.NOISE


def check_every_element(check: InputCheck) -> Verdict:
    """Judges one input by a step in each element, and refines the steps that leave a doubt."""
    differences = check.differences
    value, size, noise = (torch.empty_like(check.given) for _ in range(3))
    for elements, slopes in differences.of_each_element():
        found = check.in_rows(elements, slopes)
        value[:, elements], size[:, elements], noise[:, elements] = found[:3]
    zero = value.new_zeros(1, 1)
    numeric = Numeric(value, size, noise, spread=zero, rough=zero)
    judgement = Judgement(check, EVERY, numeric)
    doubtful = judgement.doubtful_elements()
    if not doubtful.any():
        return RIGHT if judgement.is_within.all() else judgement.verdict(must_resolve=False)
    differences.measure_noise(check.rows.sloped(check.given))
    table = Numeric(*(part.expand_as(value).clone() for part in numeric))
    for i in doubtful.nonzero()[:, 0].tolist():
        element = slice(i, i + 1)
        refined = check.in_rows(element, differences.refined(element, 1.0))
        for part, column in zip(table, refined, strict=True):
            part[:, element] = column
    return Judgement(check, EVERY, table).verdict()
