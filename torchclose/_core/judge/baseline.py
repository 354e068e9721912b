"""What the error of a baseline counts as, which `baseline_factor` then multiplies."""

import math
from typing import NamedTuple

import torch

from ..accuracy_cells import BASELINE, ERROR, SIZE, Population, quotient
from ..precision import WORST_ERROR, Precision, precision_of
from . import RIGHT, Verdict, cannot_tell
from .findings import Accuracy, Finding

# Two right kernels differ by less, and a sum that is kept in 16 bits by more.
DEFAULT_FACTOR = 2.0

# The worst of many parts is worse than the whole by chance alone. Their median hardly is.
ROOM_OF_WORST = 2
ROOM_OF_MEDIAN = 1.1


class _Leeway(NamedTuple):
    """A baseline's error counts `times`, but as `least` to `most` roundings, and never as less."""

    times: float
    least: float
    most: float

    def towards(self, other: "_Leeway", share: float) -> "_Leeway":
        return _Leeway(
            self.times + share * (other.times - self.times),
            self.least + share * (other.least - self.least),
            self.most + share * (other.most - self.most),
        )

    def of(self, error: float, rounding: float) -> float:
        return max(error, self.least * rounding, min(self.times * error, self.most * rounding))


# Each pair is for many elements, and for one, where a baseline can be accurate by luck.
# A 16-bit kernel sums in float32, so it gets no more than what rounding its result once does: half
# a rounding at worst, and about a quarter in a mean or a norm.
_NARROW_LARGEST = _Leeway(1, WORST_ERROR, 4), _Leeway(4, 1, 4)
_NARROW_POOLED = _Leeway(1, 0.25, 4), _Leeway(4, 1, 4)
# In float32 and float64 a kernel has no wider accumulator to give it a lead, and another order of
# summation alone changes the error several times over. One sum that cancels is off by hundreds of
# roundings of what is left.
_WIDE = _Leeway(3, 2, 32), _Leeway(15, 32, 1032)
_FLOAT32 = precision_of(torch.float32)

# Where the baseline is off by so many roundings of a part's own size, the part has cancelled.
_CANCELLED = 16
# It also may have if its size rests on fewer peaks than this, as in a sharp softmax's gradient,
# where it takes only one element to cancel. In a short part, so few are no sign of anything.
_FEW_PEAKS = 4
_LEAST_BESIDE_PEAKS = 16
# A baseline's error that rests on fewer elements is a stray, as where a threshold is crossed.
_STRAY = 2.5
# An error that rests on n elements gets 1 + _LUCK / n times the room: four times for a single one.
_LUCK = 3
# A kernel that works in float32 may leave so many of its roundings of the large values anywhere, as
# in the tails of 1 + erf(x).
_NOISE_OF_FLOAT32 = 4
# Of the largest parts, one in so many may be an outlier, up to a few.
_PARTS_PER_OUTLIER = 16
_MOST_OUTLIERS = 3
_LEAST_PARTS_WITH_OUTLIER = 4

# Where nothing has cancelled, a part that is smaller than the median one gets the room of that one
# only until a rounding of it is this share of the part's own size.
_ROUNDING_OF_SMALL_PART = 1 / 8


def _leeway(precision: Precision, narrow: tuple[_Leeway, ...], count: float) -> _Leeway:
    many, one = _WIDE if 0 < precision.eps <= _FLOAT32.eps else narrow
    return many.towards(one, 1 / max(count, 1))


def of_whole(values: Population, precision: Precision) -> tuple[Finding, Finding]:
    """The largest error and the L2 error."""
    size, rms = values.largest[SIZE], values.rms[SIZE]
    # How many elements the figures effectively rest on.
    count = 2 * values.elements * quotient(rms, size) ** 2 - 1
    other = values.largest[BASELINE]
    unit = _leeway(precision, _NARROW_LARGEST, count).of(other, precision.rounding(size))
    largest = Finding(values.largest[ERROR], other, unit)
    other, unit = quotient(values.rms[BASELINE], rms), math.inf
    if size > 0:
        rounding = quotient(precision.rounding(rms), rms)
        unit = _leeway(precision, _NARROW_POOLED, count).of(other, rounding)
    return largest, Finding(quotient(values.rms[ERROR], rms), other, unit)


def rules_of_parts(precision: Precision) -> tuple[float, ...]:
    """BaselineRules of csrc/cpu/accuracy_survey.cpp, which applies them to each slice and band."""
    return (
        *_leeway(precision, _NARROW_POOLED, math.inf),
        _CANCELLED,
        _FEW_PEAKS,
        _LEAST_BESIDE_PEAKS,
        _STRAY,
        _LUCK,
        _NOISE_OF_FLOAT32 * min(precision.eps, _FLOAT32.eps),
        0 if precision.eps else WORST_ERROR,  # a result in integers has been rounded to them
        _PARTS_PER_OUTLIER,
        _MOST_OUTLIERS,
        _LEAST_PARTS_WITH_OUTLIER,
        _ROUNDING_OF_SMALL_PART,
    )


def fitness(found: Accuracy, factor: float) -> Verdict:
    """Whether the baseline is good enough that a pass would mean something."""
    if found.baseline_nonfinite:
        return cannot_tell(
            "expected `baseline` to have a NaN or an infinity only where `expected` has the same, "
            f"but {found.baseline_nonfinite} of its elements differ"
        )
    if 0 < found.largest_size <= factor * found.largest.unit and factor * found.l2.unit >= 1:
        return cannot_tell(
            "expected `baseline` to be accurate enough that zeros would fail, but its relative L2 "
            f"error counts as {found.l2.unit:.3g}, and `baseline_factor` is {factor:g}"
        )
    return RIGHT
