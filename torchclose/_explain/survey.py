"""The first look at a failure: how its errors are graded, its profile, and where they lie."""

import math

from .._core.comparison import Comparison
from .boxes import volume
from .operands import Operands
from .profile import MAX_BINS, NONFINITE, Levels, Request, Term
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
        rounding = self.precision.reach if self.precision.sums_in_itself else 2 * self.precision.eps
        gross = max(rounding, min(noise, _MOST_MARGINAL))
        self.levels = Levels(sample.typical, gross, sample.wild)
        # Sums cost as much as the counts, and serve only a cause that is nearly everywhere.
        self.has_sums = found.mismatches > found.numel / 20 or found.numel < 1 << 20
        # Python looks at every bin, which must not outweigh the rest of a small failure.
        max_bins = min(max(volume(operands.box) // 16, 256), MAX_BINS)
        self._request = Request(along_dims=True, levels=self.levels, max_bins=max_bins)
        self.root = operands.profile(
            operands.box, self._request._replace(sums=self.has_sums, notable=True)
        )
        self.is_of_gross = False
        self.place = self._place()

    def _locate(self, kind: dict[Term, int]) -> Place | None:
        return locate(self.operands, self._request, kind, self.root)

    def _place(self) -> Place | None:
        are_mixed = self.root.total(Term.MARGINAL) > self.root.mismatches / 10
        gross = self._locate({Term.MISMATCHES: 1, Term.MARGINAL: -1}) if are_mixed else None
        # Where the marginal ones lie with the gross, all of them draw the edges more sharply.
        place = self._locate({Term.MISMATCHES: 1})
        size = math.inf if place is None else sum(map(volume, place.boxes))
        if gross is not None and (
            place is None or size > 2 * sum(map(volume, gross.boxes)) or size < gross.compared / 2
        ):
            self.is_of_gross = True
            return gross
        # Marginal mismatches follow the size of the values, so a part that they spare is no clue.
        is_thin = place is not None and 4 * place.hits < place.compared > self.root.compared / 2
        if is_thin and self.root.total(Term.MARGINAL) > 0.9 * self.root.mismatches:
            return None
        return place

    def nonfinite_place(self) -> Place | None:
        if self.root.total(*NONFINITE) == self.root.mismatches:
            return self.place
        return self._locate(dict.fromkeys(NONFINITE, 1))
