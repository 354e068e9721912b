"""Decides, entry by entry, between right, wrong and not to be told."""

from typing import NamedTuple

import torch

from . import messages
from .rows import Numeric
from .subject import Subject

__tracebackhide__ = True


def largest(values: torch.Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).abs().max())


class _Rounding(NamedTuple):
    """What rounding in the backward may add to an entry's error."""

    likely: torch.Tensor | float = 0.0
    possible: torch.Tensor | float = 0.0


class Verdict:
    """On the `elements` of an input, whose slopes are the columns of `numeric`."""

    def __init__(self, subject: Subject, elements: slice, numeric: Numeric) -> None:
        self._subject, self._elements, self._numeric = subject, elements, numeric
        self._given = subject.given[:, elements]
        self._error = (self._given - numeric.value).abs().nan_to_num(torch.inf, torch.inf)
        self._uncertainty = numeric.noise + numeric.spread
        # Where most elements have no slope of their own, autograd's must give the scale.
        self._largest = largest(numeric.value if elements == slice(None) else subject.given)
        self._floor = subject.floor(self._largest)
        self._explicit = subject.settings.atol is not None
        if subject.settings.atol is None:
            self._tolerance = subject.rtol * numeric.size + self._floor
        else:
            self._tolerance = subject.rtol * numeric.value.abs() + subject.settings.atol
        noise = 0 if self._explicit else numeric.noise
        self._agrees = (self._error <= self._tolerance + noise) & numeric.value.isfinite()

    def doubtful_elements(self) -> torch.Tensor:
        """Those that better steps might decide."""
        doubtful = (~self._agrees | self._blind()).any(0)
        zero = self._is_flat() and largest(self._numeric.noise) <= self._subject.negligible
        decided = self._explicit or zero or self._resolves(0.0)
        return doubtful if decided else torch.ones_like(doubtful)

    def _blind(self) -> torch.Tensor:
        """Where noise could hide an error as large as the gradient."""
        numeric, subject = self._numeric, self._subject
        blind = numeric.noise > max(self._largest / 2, subject.negligible)
        if subject.negligible:
            blind &= (numeric.value != 0) | (self._given != 0)
        # The other rows hold the first one's terms.
        blind[0] &= len(blind) == 1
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
        finfo = torch.finfo(subject.reference.rounding)
        underflow = 2 * torch.finfo(subject.dtype).tiny * torch.finfo(subject.dtype).eps
        # A kernel's own sums round in proportion to their other results.
        sizes = subject.given.nan_to_num(0, 0, 0).abs()
        nearby = sizes.amax(1, keepdim=True).minimum(sizes.amax(0, keepdim=True))
        scatter = subject.analytic.scatter[subject.entry]
        overall = 4 * largest(scatter) + 8 * finfo.eps * self._largest + underflow
        local = (32 * scatter + 4 * finfo.eps * nearby + underflow)[:, self._elements]
        likely = local.clamp(max=overall)
        possible = torch.full_like(likely, overall)
        # A few entries may jump when rounding crosses a kink, but not the gradient as a whole.
        excess = (self._error - self._tolerance - self._uncertainty).clamp(min=0).nan_to_num(0)
        if excess.norm() > 4 * scatter.norm() + 8 * finfo.eps * sizes.norm():
            possible = likely
        if subject.wide is not None:
            # What is as wrong in more precision is no matter of rounding.
            wide = subject.wide[:, self._elements]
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
        singular = (~settled | (numeric.size > torch.finfo(subject.dtype).max)).any(0)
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
