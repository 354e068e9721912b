"""How far a result is from the exact one: as a whole, in each slice, and by the size of its values.

One large value can outweigh all others in a figure for the whole. So a part of the tensor is also
measured against its own size, or against that of the median part if it is smaller: a right kernel
may leave errors of the usual size in a row that cancels to nothing.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from . import accuracy_slow
from .precision import Precision, precision_of


class Finding(NamedTuple):
    """One error of the result, beside the baseline's in the same place."""

    error: float
    baseline: float  # 0 without a baseline
    # What `error` is held against. With a baseline, the baseline's error after the allowances for
    # rounding and luck. Without one, the size of the values, so that `ratio` is a relative error.
    unit: float
    dim: int = -1  # of a slice
    start: float = 0  # a slice's range along `dim`, or a band's least and greatest size
    stop: float = 0

    @property
    def ratio(self) -> float:
        return self.error / self.unit if self.unit else float("inf") if self.error else 0.0


class Accuracy(NamedTuple):
    """The errors range over the selected elements that are finite in all the tensors."""

    selected: int  # by the mask
    nonfinite: int  # mismatches of actual with a NaN or an infinity
    baseline_nonfinite: int
    largest_size: float  # of expected
    typical_size: float  # the median of expected's sizes, without zeros and fills
    # The root mean square of the slices' ratios: the whole, had each slice the same weight.
    evened: float
    # These two count fills, as the fields of `compare` do. The error of `l2` is relative.
    largest: Finding
    l2: Finding
    # The rest leave fills out. Each is the worst of its kind, or all zeros if there is none.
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


class Measurement(NamedTuple):
    """The sums for one tensor, still on its device."""

    cells: object
    precision: Precision
    has_baseline: bool


def measure(
    actual: torch.Tensor,
    expected: torch.Tensor,
    baseline: torch.Tensor | None = None,
    *,
    mask: torch.Tensor | None = None,
    equal_nan: bool = True,
    precision: Precision | None = None,
) -> Measurement:
    """Does not wait for the device. The tensors have one shape, to which `mask` broadcasts.

    `precision` is that of the result, by default of actual's dtype.
    """
    precision = precision or precision_of(actual.dtype)
    cells = accuracy_slow.fold(actual, expected, baseline, mask, equal_nan, precision)
    return Measurement(cells, precision, baseline is not None)


def read(measurements: Sequence[Measurement]) -> list[Accuracy]:
    """Waits once for each device, however many measurements there are."""
    judged = (accuracy_slow.judge(*each) for each in measurements)
    return [Accuracy(*facts, *(Finding(*x) for x in findings)) for facts, findings in judged]


def accuracy_of(
    actual: torch.Tensor,
    expected: torch.Tensor,
    baseline: torch.Tensor | None = None,
    *,
    mask: torch.Tensor | None = None,
    equal_nan: bool = True,
    precision: Precision | None = None,
) -> Accuracy:
    """Measures and reads one tensor."""
    options = {"mask": mask, "equal_nan": equal_nan, "precision": precision}
    return read([measure(actual, expected, baseline, **options)])[0]  # type: ignore[arg-type]
