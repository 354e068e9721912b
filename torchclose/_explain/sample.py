"""A few pairs on the host, from which causes are guessed, and what rounding could do to them."""

import bisect
import math
from collections.abc import Sequence
from functools import cached_property

import torch

from .._core.precision import Precision
from . import thresholds
from .operands import Operands

# A million such values can be added up in float64.
_LARGEST_SUMMABLE = torch.finfo(torch.float64).max / (1 << 20)


def sums_in_itself(precision: Precision) -> bool:
    """Whether a dtype is its own accumulator, so that the errors of a sum add up in it."""
    return precision.eps < thresholds.SUMS_IN_ITSELF


def reach_of(precision: Precision) -> float:
    """Returns the level that rounding can give one element of a right result."""
    if sums_in_itself(precision):
        return thresholds.SUMMED_REACH * precision.eps
    return min(thresholds.NARROW_REACH * precision.eps, max(precision.eps, thresholds.COARSE_REACH))


def quantile(ordered: Sequence[float], share: float) -> float:
    """Returns the value below which this share of the sorted values lie, or 0 if there are none."""
    return ordered[int(share * len(ordered))] if ordered else 0.0


def ordered(values: torch.Tensor) -> list[float]:
    return sorted(values.tolist())


def usual(values: torch.Tensor) -> torch.Tensor:
    """Returns the mean along the last dimension, without the largest few, which may be strays."""
    count = values.shape[-1]
    return values.topk(
        count - count // thresholds.STRAY_EVERY, largest=False, sorted=False
    ).values.mean(-1)


def shortest(low: float, high: float) -> float:
    """Returns the number between `low` and `high` that has the fewest digits."""
    middle = low / 2 + high / 2
    candidates = (float(f"{middle:.{digits}g}") for digits in range(1, 17))
    return 0.0 if low <= 0 <= high else next((x for x in candidates if low <= x <= high), middle)


def read_wide(operands: Operands, positions: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Returns actual and expected at some positions in double precision, and which are usable.

    A usable pair is selected by the mask, is finite, and is not about to overflow.
    """
    pairs = operands.read(positions)
    is_complex = pairs.actual.is_complex() or pairs.expected.is_complex()
    actual, expected = (x.to(torch.complex128 if is_complex else torch.float64) for x in pairs[:2])
    usable = actual.abs() + expected.abs() < _LARGEST_SUMMABLE
    return actual, expected, usable if pairs.mask is None else usable & pairs.mask


class Sample:
    """The usable pairs at some row-major positions, on the host and in double precision.

    `error`, `size` and `level` have an entry for each pair. `sizes` lists distinct sizes of
    expected in ascending order, and `typical` is their mean. Both leave out zero, and sizes above
    `outlying`.
    """

    def __init__(self, operands: Operands, positions: torch.Tensor) -> None:
        actual, expected, usable = read_wide(operands, positions)
        if not usable.all():
            positions, actual, expected = positions[usable], actual[usable], expected[usable]
        self.positions, self.actual, self.expected = positions, actual, expected
        self.count = len(positions)
        self.error, self.size = (actual - expected).abs(), expected.abs()
        # A value that repeats, such as zero or a mask's fill, counts once.
        self.sizes = sizes = self.size[: thresholds.LARGE_SAMPLE].unique().tolist()
        sizes = sizes[bisect.bisect_right(sizes, 0) :]
        self.outlying = thresholds.OUTLIER * quantile(sizes, 0.25)
        sizes = sizes[: bisect.bisect_right(sizes, self.outlying)]
        self.typical = sum(sizes) / max(len(sizes), 1)
        self.level = (self.error / (self.size + self.typical)).nan_to_num_(0, math.inf)

    @cached_property
    def levels(self) -> list[float]:
        """The pairs' levels in ascending order."""
        return ordered(self.level)

    @cached_property
    def order(self) -> torch.Tensor:
        """The indices that sort the pairs by the value of expected."""
        return self.expected.argsort()

    @cached_property
    def variety(self) -> float:
        """How much two values of expected usually differ."""
        return float(usual(self.expected.diff().abs())) if self.count > 1 else 0.0

    @property
    def stray_level(self) -> float:
        """The level above which an error is a stray, and is left out of sums."""
        return thresholds.STRAY_LEVEL * quantile(self.levels, thresholds.STRAY_QUANTILE) or math.inf

    def beyond(self, rtol: float, atol: float) -> torch.Tensor:
        """Returns which pairs are not close under a tolerance."""
        return self.error > self.size * rtol + atol

    def keeps_expected(self, among: torch.Tensor) -> bool:
        """Whether actual still follows expected in the pairs that `among` flags.

        Noise is added to a value, whereas a value from elsewhere owes nothing to the right one.
        """
        centred = self.expected.real - self.expected.real.median()
        weights = centred.sign() * among
        weights -= weights.sum() / among.sum() * among
        return bool(weights @ self.actual.real >= thresholds.KEPT * (weights @ centred))

    def share(self, flags: torch.Tensor) -> float:
        """Returns the share of the pairs that are flagged."""
        return int(flags.count_nonzero()) / max(self.count, 1)
