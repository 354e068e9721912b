"""How far a result is from the exact one: as a whole, in each slice, and by the size of its values.

One large value can outweigh all others in a figure for the whole. So a part of the tensor is also
measured against its own size, or against that of the median part if it is smaller: a right kernel
may leave errors of the usual size in a row that cancels to nothing.

csrc/core/accuracy.h reads the tensors, and csrc/cpu/accuracy_judge.cpp draws the conclusions.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from .devices import HOST, device_for, has_kernel
from .indexing import Block, blocks
from .precision import Precision, precision_of
from .readings import on_host
from .records import MAXIMA, SUMS
from .sharding import is_sharded

_fold = torch.ops.torchclose._accuracy.default
_judge = torch.ops.torchclose._judge_accuracy.default

# So many elements at a time go to the host from a device that has no kernel.
PIECE_ELEMENTS = 1 << 20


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


class Accuracy(NamedTuple):
    """The errors range over the selected elements that are finite in all the tensors.

    A mask's fill, as csrc/core/accuracy.h defines it, hides none of them.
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


class Compared(NamedTuple):
    actual: torch.Tensor
    expected: torch.Tensor
    baseline: torch.Tensor | None
    mask: torch.Tensor | None

    def operands(self) -> tuple[torch.Tensor | None, ...]:
        """For the operator, actual stands in for a baseline that is not given."""
        return self._replace(baseline=self.actual) if self.baseline is None else self

    def part(self, shape: Sequence[int], block: Block) -> "Compared":
        return Compared(*(x if x is None else x.expand(shape)[block] for x in self))  # type: ignore[arg-type]

    def to(self, device: torch.device) -> "Compared":
        return Compared(*(x if x is None else x.to(device) for x in self))  # type: ignore[arg-type]


def merged(parts: Iterable[torch.Tensor]) -> torch.Tensor:
    """The cells of a tensor, from those of one or more parts of it."""
    parts = iter(parts)
    total = next(parts)
    for part in parts:
        total[:, SUMS] += part[:, SUMS]
        total[:, MAXIMA] = total[:, MAXIMA].maximum(part[:, MAXIMA])
    return total


class Fold(NamedTuple):
    equal_nan: bool
    eps: float
    shape: Sequence[int]

    def cells(self, inputs: Compared, origin: Sequence[int] = ()) -> torch.Tensor:
        """Of the whole tensor, or of the part that begins at `origin`."""
        device = device_for(*inputs)
        if device.type == "cpu" or is_sharded(inputs.actual) or is_sharded(inputs.expected):
            return _fold(*inputs.operands(), *self, origin)  # type: ignore[no-any-return]
        shape = inputs.actual.shape or inputs.expected.shape
        if has_kernel(device):
            return _fold(*inputs.to(device).operands(), *self, origin)  # type: ignore[no-any-return]
        if not shape.numel():
            return self.cells(inputs.to(HOST), origin)
        corner = origin or [0] * len(shape)
        return merged(
            self.cells(
                inputs.part(shape, block).to(HOST),
                [at + part.start for at, part in zip(corner, block, strict=True)],
            )
            for block in blocks(shape, PIECE_ELEMENTS)
        )


class Pending(NamedTuple):
    """The cells of one tensor, still on its device."""

    cells: torch.Tensor
    shape: Sequence[int]
    precision: Precision
    has_baseline: bool

    def judged(self, cells_on_host: torch.Tensor) -> Accuracy:
        _, eps, tiny = self.precision
        numbers = _judge(cells_on_host, self.shape, eps, tiny, self.has_baseline)
        selected, nonfinite, baseline_nonfinite, largest, typical, evened, fills, *rest = numbers
        fields = [iter(rest)] * len(Finding._fields)
        findings = [
            Finding(error, baseline, unit, int(dim), start, stop)
            for error, baseline, unit, dim, start, stop in zip(*fields, strict=True)
        ]
        counts = int(selected), int(nonfinite), int(baseline_nonfinite)
        return Accuracy(*counts, largest, typical, evened, int(fills), *findings)


Measurement = Accuracy | Pending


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

    Any of them may instead be a 0-d tensor on the host. `precision` is that of the result, by
    default of actual's dtype.
    """
    precision = precision or precision_of(actual.dtype)
    shape = actual.shape or expected.shape
    cells = Fold(equal_nan, precision.eps, shape).cells(Compared(actual, expected, baseline, mask))
    pending = Pending(cells, shape, precision, baseline is not None)
    return pending.judged(cells) if cells.is_cpu else pending


def read(measurements: Sequence[Measurement]) -> list[Accuracy]:
    """Waits once for each device, however many measurements there are."""
    cells = iter(on_host([x.cells for x in measurements if isinstance(x, Pending)]))
    return [x.judged(next(cells)) if isinstance(x, Pending) else x for x in measurements]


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
    found = measure(actual, expected, baseline, mask=mask, equal_nan=equal_nan, precision=precision)
    return found.judged(found.cells.cpu()) if isinstance(found, Pending) else found
