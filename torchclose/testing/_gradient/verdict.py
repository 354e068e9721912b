"""Decides, entry by entry, between right, wrong and not to be told."""

from typing import NamedTuple

import torch

from ..._core.precision import precision_of
from . import messages
from .rows import GAIN, Numeric
from .subject import InputCheck

__tracebackhide__ = True

# Of its tensor's largest slope, below which a row's own is not the scale of its errors.
_LEAST_SHARE = 1e-3


def largest(values: torch.Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).abs().max())


def _by_row(values: torch.Tensor) -> torch.Tensor:
    return values.nan_to_num(0, 0, 0).abs().amax(1)


class _Rounding(NamedTuple):
    """What rounding in the backward may add to an entry's error."""

    likely: torch.Tensor | float = 0.0
    possible: torch.Tensor | float = 0.0


class Judgement:
    """On the `elements` of an input, whose slopes are the columns of `numeric`."""

    def __init__(self, subject: InputCheck, elements: slice, numeric: Numeric) -> None:
        self._subject, self._elements, self._numeric = subject, elements, numeric
        self._given = subject.given[:, elements]
        self._error = (self._given - numeric.value).abs().nan_to_num(torch.inf, torch.inf)
        self._uncertainty = numeric.noise + numeric.spread
        slopes = _by_row(numeric.value)
        if elements != slice(None):  # most have no slope of their own, so autograd's give the scale
            slopes = slopes.maximum(_by_row(subject.given))
        self._largest = float(slopes.max())
        # Each output tensor has its own scale, so that a large one does not hide a small one.
        peaks = subject.rows.peaks(slopes)
        self._peak = peaks.where(peaks > 0, self._largest)
        self._floor = self._default_atol(slopes[:, None].maximum(self._peak * _LEAST_SHARE))
        self._explicit = subject.settings.atol is not None
        if subject.settings.atol is None:
            self._tolerance = subject.rtol * numeric.size + self._floor
        else:
            self._tolerance = subject.rtol * numeric.value.abs() + subject.settings.atol
        noise = 0 if self._explicit else numeric.noise
        self._agrees = (self._error <= self._tolerance + noise) & numeric.value.isfinite()

    def _default_atol(self, slope: torch.Tensor) -> torch.Tensor:
        """It shrinks with the gradient so that it cannot swallow it.

        Where `fn` is flat there is none to swallow, and a backward may leave a trace of rounding.
        """
        subject = self._subject
        atol = (min(subject.rtol, 1e-3) * slope).clamp(max=subject.default_atol)
        return atol.where(slope > 0, subject.negligible)

    def doubtful_elements(self) -> torch.Tensor:
        """Those that better steps might decide."""
        doubtful = (~self._agrees | self._blind()).any(0)
        zero = self._is_flat() and largest(self._numeric.noise) <= self._subject.negligible
        decided = self._explicit or zero or self._resolves(0.0)
        return doubtful if decided else torch.ones_like(doubtful)

    def _blind(self) -> torch.Tensor:
        """Where noise could hide an error as large as the gradient."""
        numeric, subject = self._numeric, self._subject
        blind = numeric.noise > (self._peak / 2).clamp(min=subject.negligible)
        if subject.negligible:
            blind &= (numeric.value != 0) | (self._given != 0)
        blind[0] = False  # the other rows hold its terms
        return blind & (not self._explicit)

    def _resolves(self, rounding: torch.Tensor | float) -> bool:
        """Whether a zero or a doubled gradient would fail."""
        numeric, subject = self._numeric, self._subject
        slack = subject.default_rtol * numeric.size + self._floor + self._uncertainty + rounding
        return bool((numeric.value.abs() > 2 * slack).any())

    def _is_flat(self) -> bool:
        return not (self._numeric.value.any() or self._given.any())

    def _is_zero(self) -> bool:
        """Whether the gradient truly is, as far as float64 can show."""
        value, negligible = self._numeric.value, self._subject.negligible
        flat = (value == 0) & (self._given == 0)
        hidden = (value.abs() <= 3 * self._uncertainty) & (self._uncertainty <= negligible)
        return negligible > 0 and bool((flat | hidden).all())

    def _rounding(self) -> _Rounding:
        subject, numeric = self._subject, self._numeric
        eps, least = subject.reference.rounding.eps, 2 * precision_of(subject.dtype).rounding(0)
        # A kernel's own sums round in proportion to their other results.
        sizes = subject.given.nan_to_num(0, 0, 0).abs()
        nearby = sizes.amax(1, keepdim=True).minimum(sizes.amax(0, keepdim=True))
        scatter = subject.analytic.scatter[subject.entry]
        overall = 4 * subject.rows.peaks(_by_row(scatter)) + 8 * eps * self._peak + least
        local = (32 * scatter + 4 * eps * nearby + least)[:, self._elements]
        # A small row keeps a trace of the rounding of its tensor's large ones.
        trace = (self._default_atol(self._peak) - self._floor) * (eps > 1e-10)
        likely, possible = local.minimum(overall) + trace, overall + trace
        # A few entries may jump when rounding crosses a kink, but not the gradient as a whole.
        excess = (self._error - self._tolerance - self._uncertainty).clamp(min=0).nan_to_num(0)
        if excess.norm() > 4 * scatter.norm() + 8 * eps * sizes.norm():
            possible = likely
        if subject.analytic.wide:
            # What is as wrong in more precision is no matter of rounding.
            wide = subject.analytic.wide[subject.entry][:, self._elements]
            wide_error = (wide - numeric.value).abs()
            stays = (wide_error > self._tolerance + 3 * self._uncertainty) & (
                (self._given - wide).abs() < wide_error
            )
            likely, possible = likely.where(~stays, 0), possible.where(~stays, 0)
        return _Rounding(likely, possible)

    def enforce(self, whole: bool = True, against: str = "numeric") -> None:
        """Raises unless the gradient is right. A `whole` check must also be one that could fail."""
        subject, numeric, error = self._subject, self._numeric, self._error
        rounding = _Rounding() if self._explicit or self._agrees.all() else self._rounding()
        settled = numeric.value.isfinite() & (numeric.rough <= numeric.size / 4)
        if self._explicit:
            allowed = certain = self._tolerance
            settled &= (numeric.rough < error / 3) | (error == 0)
        else:
            allowed = self._tolerance + self._uncertainty + rounding.likely
            certain = self._tolerance + 3 * self._uncertainty + rounding.possible
        # One infinite slope or output spoils other entries, through no fault of the backward.
        singular = (~settled | (numeric.size > torch.finfo(subject.dtype).max / abs(GAIN))).any(0)
        spoiled = ~self._given.isfinite() & (singular | subject.function.centre.isinf().any())
        wrong = settled & (error > certain) & ~spoiled
        if wrong.any():
            raise messages.wrong(subject, self._elements, numeric.value, wrong, certain, against)
        # At a kink, any slope between those of the two sides will do, but gradcheck takes none.
        tolerated = self._largest if subject.dtype != torch.float64 else numeric.size / 100
        between = (error <= allowed) & (numeric.rough <= tolerated)
        causes = (
            (~numeric.value.isfinite(), messages.EDGE),
            (spoiled, messages.OVERFLOW),
            (~self._agrees & ~between & (numeric.rough > 0), messages.KINK),
            (self._blind(), messages.FLAT if self._is_flat() else messages.NOISE),
            (~self._agrees & ~between & (error <= 3 * self._uncertainty), messages.NOISE),
            (~self._agrees & ~between, messages.ROUNDING),
        )
        for where, cause in causes:
            if where.any():
                element = (self._elements.start or 0) + int(where.any(0).nonzero()[0])
                raise messages.cannot_tell(subject, cause, element)
        if whole and not (self._explicit or self._resolves(rounding.likely) or self._is_zero()):
            raise messages.cannot_tell(subject, self._weakness())

    def _weakness(self) -> str:
        """Why a zero gradient would pass too."""
        if largest(self._numeric.rough) > self._largest / 8:
            return messages.KINK
        return messages.ROUNDING if self._resolves(0.0) else messages.NOISE


def check_every_element(subject: InputCheck) -> None:
    """The default check, which steps each element in turn."""
    differences = subject.differences
    table = subject.given.new_empty(len(Numeric._fields), *subject.given.shape)
    for i in range(subject.given.shape[1]):
        table[:, :, i] = torch.stack(subject.in_rows(i, differences.first(slice(i, i + 1), 1.0)))
    doubtful = Judgement(subject, slice(None), Numeric(*table)).doubtful_elements()
    if not doubtful.any():
        return
    differences.measure_noise(subject.rows.sloped(subject.given))
    for i in doubtful.nonzero()[:, 0].tolist():
        table[:, :, i] = torch.stack(subject.in_rows(i, differences.refined(slice(i, i + 1), 1.0)))
    Judgement(subject, slice(None), Numeric(*table)).enforce()
