"""Finds the worst errors in a tensor's cells: in the whole, in each slice, and by size of value.

One large value can outweigh all others in a figure for the whole, so each part is judged too.
baseline.py and relative.py say what an error is held against.
"""

import math
from collections.abc import Sequence

import torch

from ..accuracy_cells import BASELINE, ERROR, SIZE, Cells, Parts, Population, quotients
from ..precision import Precision
from . import baseline, fills, relative
from .findings import NOTHING, Accuracy, Finding

# A band's median should rest on this many sampled values, and a full sample gives it 64.
_LEAST_IN_BAND = 8
_MOST_BANDS = 16
# Sums in float32 differ by far less than this share from one layout or device to another. Of
# figures that are closer, the first counts.
_TIE = 1e-4


def first_near(ratios: torch.Tensor, wanted: torch.Tensor) -> int:
    is_near = (ratios >= wanted * (1 - _TIE)) & (ratios <= wanted * (1 + _TIE))
    return int(is_near.byte().argmax())


def _worst(findings: Sequence[Finding]) -> Finding:
    most = max((x.ratio for x in findings), default=0.0)
    return next(x for x in findings if x.ratio >= most * (1 - _TIE)) if most else NOTHING


def _bands(sample: torch.Tensor) -> Parts | None:
    """Medians, since a band also holds large values that have cancelled, and their errors."""
    length = sample.shape[1]
    if not (count := min(length // _LEAST_IN_BAND, _MOST_BANDS)):
        return None
    # Where the sample does not divide evenly, a value between two bands is in neither.
    width = length // count
    firsts = torch.arange(count, device=sample.device) * length // count
    bands = sample.unfold(1, width, 1).index_select(1, firsts)
    medians = bands.median(2).values[:, None]
    return Parts(
        sample.new_full((count,), width), medians, -1, bands[SIZE, :, 0], bands[SIZE, :, -1]
    )


class _WorstErrors:
    def __init__(self, precision: Precision, has_baseline: bool) -> None:
        self.precision, self.has_baseline = precision, has_baseline
        self.yardstick = baseline if has_baseline else relative
        self.evened = 0.0
        self.means: list[Finding] = []
        self.maxima: list[Finding] = []
        self.middles: list[Finding] = []
        self.bands: list[Finding] = []

    def whole(self, cells: Cells) -> tuple[int, Population, tuple[Finding, Finding]]:
        """Without a fill, unless it is worse with it. The number is of the elements left out."""
        everything = cells.rest.joined(cells.fills)
        with_fills = self.yardstick.of_whole(everything, self.precision)
        if fills.is_fill(cells):
            without = self.yardstick.of_whole(cells.rest, self.precision)
            if self._badness(*without) >= self._badness(*with_fills) * (1 - _TIE):
                return cells.fills.elements, cells.rest, without
        return 0, everything, with_fills

    def _badness(self, largest: Finding, l2: Finding) -> float:
        return max(largest.ratio, l2.ratio) if self.has_baseline else l2.ratio

    def _finding(self, parts: Parts, units: torch.Tensor, figure: int, at: int) -> Finding:
        own = parts.figures[:, figure, at].tolist()
        place = parts.dim, parts.starts[at].item(), parts.stops[at].item()
        other = own[BASELINE] if self.has_baseline else 0.0
        return Finding(own[ERROR], other, float(units[figure, at]), *place)

    def add_slices(self, slices: Parts) -> None:
        units = self.yardstick.units_of(slices, self.precision)
        of_means, of_maxima = quotients(slices.figures[ERROR], units)
        self.evened = max(self.evened, float(of_means.norm()) / math.sqrt(len(of_means)))
        worst = units * self.yardstick.ROOM_OF_WORST
        self.means.append(self._finding(slices, worst, 0, first_near(of_means, of_means.max())))
        self.maxima.append(self._finding(slices, worst, 1, first_near(of_maxima, of_maxima.max())))
        usual = units * self.yardstick.ROOM_OF_MEDIAN
        self.middles.append(
            self._finding(slices, usual, 0, first_near(of_means, of_means.median()))
        )

    def add_bands(self, bands: Parts) -> None:
        units = self.yardstick.units_of(bands, self.precision) * self.yardstick.ROOM_OF_WORST
        (ratios,) = quotients(bands.figures[ERROR], units)
        self.bands.append(self._finding(bands, units, 0, first_near(ratios, ratios.max())))


def accuracy_in(cells: Cells, precision: Precision, has_baseline: bool) -> Accuracy:
    worst = _WorstErrors(precision, has_baseline)
    left_out, counted, (largest, l2) = worst.whole(cells)
    sample = cells.sample()
    if cells.fills.elements and not cells.has_other_values:
        # All values but zeros have one size, so none hides another. And the parts lack them.
        typical = cells.fills.largest[SIZE]
        if not has_baseline:
            worst.maxima = [largest]
            worst.means = worst.middles = worst.bands = [l2]
    else:
        typical = float(sample[SIZE].median()) if sample.shape[1] else 0.0
        for family in cells.families if cells.rest.elements else ():
            worst.add_slices(cells.slices(family))
        if bands := _bands(sample):
            worst.add_bands(bands)
    return Accuracy(
        cells.selected,
        cells.nonfinite,
        cells.baseline_nonfinite if has_baseline else 0,
        counted.largest[SIZE],
        typical,
        worst.evened,
        left_out,
        largest,
        l2,
        *map(_worst, (worst.means, worst.maxima, worst.middles, worst.bands)),
    )
