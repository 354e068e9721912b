"""The first look at a failure: a sample, a profile, and the place where the errors stand out."""

import math
from collections.abc import Iterator

from .._core.precision import precision_of
from . import thresholds
from .boxes import spread, volume
from .notable import read_notable
from .operands import Operands
from .profile import NONFINITE, Levels, Profile, Request, Term
from .regions import Place, locate
from .sample import Sample, quantile, reach_of, sums_in_itself


class Overview:
    """What is known of a failure before a cause is sought. Making one runs the first folds.

    `root` is the whole tensor's profile under `request`, and `sample` is spread over the whole
    tensor. `notable` has the worst elements. `place` is where the errors stand out, or None if they
    do so nowhere. `reach` is the level that rounding alone can give an element.
    """

    def __init__(self, operands: Operands) -> None:
        self.operands, box = operands, operands.box
        self.precision = precision = precision_of(operands.actual.dtype, operands.expected.dtype)
        count = thresholds.SAMPLE if operands.tolerance.mask is None else thresholds.MASKED_SAMPLE
        self.sample = sample = Sample(operands, spread([box], operands.shape, count))
        self.reach, self.typical = reach_of(precision), sample.typical + precision.tiny
        # Most errors of a right result are below this level.
        self._rounding = self.reach if sums_in_itself(precision) else precision.eps
        bins = max(volume(box) // thresholds.PAIRS_PER_BIN, thresholds.FEWEST_BINS)
        levels = Levels(self.typical, self.reach, sample.stray_level)
        self.request = Request(
            along_dims=True, levels=levels, max_bins=min(bins, thresholds.MOST_BINS)
        )
        self.root = operands.profile(box, self.request._replace(notable=True))
        self.notable = read_notable(operands, self.root)
        self.place: Place | None = None
        self.inside: list[Profile] | None = None  # of its boxes, if its hits are not the mismatches
        self._find_place()

    def _cuts(self) -> Iterator[float]:
        """Yields levels above which an error stands out: from noise, then from rounding alone."""
        given, levels = self.operands.tolerance, self.sample.levels
        leaders = self.notable.by_tolerance_used + self.notable.by_absolute
        errors = [(abs(x.actual - x.expected), abs(x.expected) + self.typical) for x in leaders]
        worst = max([0, *levels[-1:], *(x / size for x, size in errors if 0 < size < math.inf)])
        allowed = given.rtol + given.atol / self.typical if self.typical else 0
        noise = thresholds.NOISE_CEILING * quantile(levels, 0.25)
        noise = min(noise, max(thresholds.MOST_NOISE, allowed))
        usual = max(self._rounding, 2 * quantile(levels, 0.25))  # the median level of noise
        if thresholds.CUT_MARGIN * usual < noise < worst / thresholds.CUT_MARGIN:
            yield noise
        if worst > self._rounding or self.root.total(*NONFINITE):
            yield self._rounding

    def _find_place(self) -> None:
        """Sets `place`, from the mismatches if the tolerance cuts as cleanly as any level does."""
        root, sample, given = self.root, self.sample, self.operands.tolerance
        mostly_rounding = root.total(Term.MARGINAL) > thresholds.NEARLY_ALL * root.mismatches
        first = locate(self.operands, self.request, [Term.MISMATCHES], root)
        missed = sample.beyond(given.rtol, given.atol)
        purity = min(first.density, first.hits / first.everywhere) if first else 0
        is_crisp = purity > thresholds.NEARLY_ALL
        if first and is_crisp and not mostly_rounding and 2 * first.compared < root.compared:
            self.place = first
            return
        for cut in self._cuts() if root.mismatches else ():
            is_same = sample.share(missed != (sample.level > cut)) < thresholds.SAME_CUT
            is_settled = is_crisp or (not first and root.mismatches >= thresholds.ERRORS_WANTED)
            if not (is_same and is_settled and cut == self._rounding) and self._place_above(cut):
                return
        # Rounding follows the size of the values, so where it crosses the tolerance is no clue.
        self.place = None if mostly_rounding else first

    def _place_above(self, cut: float) -> bool:
        """Sets `place` from the errors above the level `cut`, and returns whether it found one."""
        operands = self.operands.under(cut, cut * self.typical, self.operands.tolerance.equal_nan)
        root = operands.profile(operands.box, self.request)
        place = locate(operands, self.request, [Term.MISMATCHES], root)
        if place is None:
            return False
        inside = self._counts(place)
        share = (
            sum(profile.mismatches for profile in inside) / self.root.mismatches if inside else 0
        )
        # A thin place with few of the mismatches is only the tail of errors that lie all over.
        is_strong = 2 * place.hits > place.everywhere and 2 * place.density > 1
        if is_strong and share <= 0.5 and cut > self._rounding:  # a tail ends just above the cut
            above = thresholds.CUT_MARGIN * cut
            higher = self.operands.under(above, above * self.typical, equal_nan=False)
            is_strong = 2 * higher.mismatches(place.boxes) > place.hits
        if share > 0.5 or (share and is_strong):
            self.place, self.inside = place, inside
        return self.place is not None

    def _counts(self, place: Place) -> list[Profile]:
        request = Request(levels=self.request.levels)
        if place.band is None or place.band.diagonals is None:
            return self.operands.profiles(place.boxes, request)
        if not self.operands.can_mask_diagonals:
            return []
        return self.operands.on_diagonals(place.band.diagonals).profiles([place.band.box], request)

    def nonfinite_place(self) -> Place | None:
        """Returns the place of the mismatches that have a NaN or an infinity, if they have one."""
        if self.root.total(*NONFINITE) == self.root.mismatches and self.inside is None:
            return self.place
        return locate(self.operands, self.request, NONFINITE, self.root)
