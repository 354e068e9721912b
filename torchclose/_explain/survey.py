"""The first look at a failure: how its errors are graded, its profile, and where they lie."""

import math

from .._core.comparison import Comparison
from .boxes import volume
from .operands import Operands
from .profile import NONFINITE, Levels, Request, Term
from .regions import Place, locate
from .sample import Precision, Sample, quantile

# No error above this share of a value is marginal, however common it is.
_MOST_MARGINAL = 2**-6


class Survey:
    def __init__(self, operands: Operands, found: Comparison) -> None:
        self.operands = operands
        self.precision = Precision.of(operands.actual.dtype, operands.expected.dtype)
        self.sample = sample = Sample(operands, [operands.box])
        # Six standard deviations of the noise, if at least a quarter of the pairs show only that.
        noise = 20 * quantile(filter(None, sample.levels), 0.25)
        gross = max(2 * self.precision.eps, min(noise, _MOST_MARGINAL))
        self.levels = Levels(sample.typical, gross, sample.wild)
        # Sums cost as much as the counts, and serve only a cause that is nearly everywhere.
        self.has_sums = found.mismatches > found.numel / 20 or found.numel < 1 << 20
        self._request = Request(along_dims=True, levels=self.levels)
        self.root = operands.profile(
            operands.box, self._request._replace(sums=self.has_sums, notable=True)
        )
        self.is_of_gross = False
        self.place = self._place()

    def _locate(self, kind: dict[Term, int]) -> Place | None:
        return locate(self.operands, self._request, kind, self.root)

    def _place(self) -> Place | None:
        marginal = self.root.total(Term.MARGINAL)
        gross = self._locate({Term.MISMATCHES: 1, Term.MARGINAL: -1}) if marginal else None
        # Where the marginal ones lie with the gross, all of them draw the edges more sharply.
        place = self._locate({Term.MISMATCHES: 1})
        size = math.inf if place is None else sum(map(volume, place.boxes))
        if gross is not None and (
            place is None or size > 2 * sum(map(volume, gross.boxes)) or size < gross.compared / 2
        ):
            self.is_of_gross = True
            return gross
        return place

    def nonfinite_place(self) -> Place | None:
        if self.root.total(*NONFINITE) == self.root.mismatches:
            return self.place
        return self._locate(dict.fromkeys(NONFINITE, 1))
