"""What was measured in a tensor: its errors, each beside the unit that it is held against."""

import math
from typing import NamedTuple


class Finding(NamedTuple):
    """One error of the result, beside the baseline's in the same place."""

    error: float
    baseline: float  # 0 without a baseline
    # What `error` is held against. With a baseline, the baseline's error after the allowances for
    # rounding and luck. Without one, the size of the values, so that `ratio` is a relative error.
    unit: float
    dim: int = -1  # of a slice; -1 in a tensor of one element
    start: float = 0  # a slice's range along `dim`, or a band's least and greatest size
    stop: float = 0

    @property
    def ratio(self) -> float:
        if self.error == 0 or self.unit == math.inf:
            return 0.0
        return self.error / self.unit if self.unit else math.inf


NOTHING = Finding(0.0, 0.0, 0.0)


class Slice(NamedTuple):
    rms: float  # of its elements' errors, each in its own unit
    dim: int  # -1 for the whole
    start: int
    stop: int
    elements: int  # the finite pairs whose unit is not infinite


class Accuracy(NamedTuple):
    """The errors range over the selected elements that are finite in all the tensors.

    A mask's fill, as fills.py defines it, hides none of them.
    """

    selected: int  # by the mask
    nonfinite: int  # mismatches of actual with a NaN or an infinity
    baseline_nonfinite: int
    largest_size: float  # of expected
    typical_size: float  # the median of expected's sizes, without zeros
    # The root mean square of the slices' ratios: the whole, had each slice the same weight.
    evened: float
    fills: int  # that the next two leave out; they keep the fills where that makes them worse
    largest: Finding
    l2: Finding  # its error is relative
    # Each of the rest is the worst of its kind, or all zeros if there is none.
    slice: Finding  # the mean error in a slice
    slice_largest: Finding  # the largest error in a slice
    median_slice: Finding  # the mean error in the slice whose ratio is the median
    band: Finding  # the median error among values of like size, from a sample

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.largest, self.l2, self.slice, self.slice_largest, self.median_slice, self.band

    @property
    def ratio(self) -> float:
        """The worst of all. With a baseline, `baseline_factor` bounds it."""
        return max(finding.ratio for finding in self.findings)
