"""Finds the worst errors in a tensor's cells: in the whole, in each slice, and by size of value.

One large value can outweigh all others in a figure for the whole, so each part is judged too.
baseline.py and relative.py say what an error is held against, and csrc/cpu/accuracy_survey.cpp does
the arithmetic on the parts with their numbers.
"""

import functools

import torch

from ..accuracy_cells import SIZE, UNSTEADY_BITS, Cells, Population
from ..precision import Precision
from . import baseline, fills, relative
from .findings import NOTHING, Accuracy, Finding, Slice

_survey = torch.ops.torchclose._accuracy_survey.default
_worst_slices = torch.ops.torchclose._accuracy_worst_slices.default

# A band's median should rest on this many sampled values, and a full sample gives it 64.
_LEAST_IN_BAND = 8
_MOST_BANDS = 16
# Sums in float32 differ by far less than this share from one layout or device to another. Of
# figures that are closer, the first counts.
_TIE = 1e-4
_STEADINESS = UNSTEADY_BITS, _TIE


@functools.cache
def _rules(precision: Precision, has_baseline: bool) -> list[float]:
    """SurveyRules of accuracy_survey.cpp."""
    yardstick = baseline if has_baseline else relative
    rules = (
        *_STEADINESS,
        _LEAST_IN_BAND,
        _MOST_BANDS,
        precision.eps,
        precision.tiny,
        yardstick.ROOM_OF_WORST,
        yardstick.ROOM_OF_MEDIAN,
        has_baseline,
        *baseline.rules_of_parts(precision),
    )
    return list(map(float, rules))


def _whole(
    cells: Cells, precision: Precision, has_baseline: bool
) -> tuple[int, Population, tuple[Finding, Finding]]:
    """Without a fill, unless it is worse with it. The number is of the elements left out."""

    def badness(largest: Finding, l2: Finding) -> float:
        return max(largest.ratio, l2.ratio) if has_baseline else l2.ratio

    of_whole = baseline.of_whole if has_baseline else relative.of_whole
    everything = cells.rest.joined(cells.fills)
    with_fills = of_whole(everything, precision)
    if fills.is_fill(cells):
        without = of_whole(cells.rest, precision)
        if badness(*without) >= badness(*with_fills) * (1 - _TIE):
            return cells.fills.elements, cells.rest, without
    return 0, everything, with_fills


def _findings(numbers: list[float]) -> list[Finding]:
    rows = zip(*[iter(numbers)] * len(Finding._fields), strict=True)
    return [
        Finding(error, other, unit, int(dim), start, stop)
        for error, other, unit, dim, start, stop in rows
    ]


def accuracy_in(cells: Cells, precision: Precision, has_baseline: bool) -> Accuracy:
    left_out, counted, (largest, l2) = _whole(cells, precision, has_baseline)
    if cells.fills.elements and not fills.leaves_values(cells):
        # All values but zeros have one size, so none hides another. And the parts lack them.
        typical, evened = cells.fills.largest[SIZE], 0.0
        of_parts = [NOTHING] * 4 if has_baseline else [l2, largest, l2, l2]
    else:
        rules = _rules(precision, has_baseline)
        typical, evened, *numbers = _survey(cells.tensor, cells.shape, rules)
        of_parts = _findings(numbers)
    return Accuracy(
        cells.selected,
        cells.nonfinite,
        cells.baseline_nonfinite if has_baseline else 0,
        counted.largest[SIZE],
        typical,
        evened,
        left_out,
        largest,
        l2,
        *of_parts,
    )


def worst_slices(cells: Cells, least: int) -> tuple[Slice, ...]:
    """For errors in units: the worst of each dimension that has one of `least` elements."""
    numbers = _worst_slices(cells.tensor, cells.shape, [*_STEADINESS, least])
    rows = zip(*[iter(numbers)] * len(Slice._fields), strict=True)
    return tuple(Slice(rms, *map(int, place)) for rms, *place in rows)
