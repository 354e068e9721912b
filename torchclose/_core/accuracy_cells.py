"""Reads the cells of csrc/core/accuracy.h: the whole, the sample and the slices of a tensor."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .records import MAXIMA, SUMS

# The quantities, in the order in which a cell has its sums and its maxima.
SIZE, ERROR, BASELINE = range(3)
_QUANTITY_SUMS = slice(1, SUMS.stop)  # after the count
_WHOLE_CELLS = 5
_RESCALE = 2.0**600  # kRescale

# Threads and atomic additions come in any order, which changes a sum's last bits. Of a double's 52,
# these are rounded away, so that no verdict or message changes from one run to the next.
_UNSTEADY_BITS = 32


def quotient(x: float, y: float) -> float:
    """Never NaN. An error that has overflowed stays infinite."""
    if x in (0, math.inf):
        return x
    return x / y if y else math.inf


def quotients(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Likewise, for tensors."""
    return (x / y).where(x < math.inf, x).nan_to_num_(0.0, math.inf)


class Population(NamedTuple):
    """Some of a tensor's finite elements. Both lists have an entry for each quantity."""

    elements: int
    rms: list[float]  # unlike a norm, it cannot overflow
    largest: list[float]

    @staticmethod
    def of(
        squares: list[float], tiny: Sequence[float] = (0, 0, 0), huge: Sequence[float] = (0, 0, 0)
    ) -> "Population":
        count = max(squares[0], 1)
        rms = [
            math.hypot(
                (x / count) ** 0.5, (y / count) ** 0.5 / _RESCALE, (z / count) ** 0.5 * _RESCALE
            )
            for x, y, z in zip(squares[_QUANTITY_SUMS], tiny, huge, strict=True)
        ]
        return Population(int(squares[0]), rms, squares[MAXIMA])

    def joined(self, other: "Population") -> "Population":
        if not other.elements:
            return self
        count = self.elements + other.elements
        own, others = (math.sqrt(x.elements / count) for x in (self, other))
        rms = [math.hypot(own * x, others * y) for x, y in zip(self.rms, other.rms, strict=True)]
        return Population(count, rms, list(map(max, self.largest, other.largest)))


class Family(NamedTuple):
    """The slices along one dimension: Layout::Family of csrc/cpu/accuracy_layout.h."""

    dim: int  # -1 in a tensor of one element
    size: int
    first_cell: int
    cells: int
    shift: int

    @property
    def width(self) -> int:
        return 1 << self.shift


@functools.lru_cache(maxsize=256)
def _families(shape: tuple[int, ...]) -> list[Family]:
    fields = [iter(torch.ops.torchclose._accuracy_families(shape))] * len(Family._fields)
    return [Family(*numbers) for numbers in zip(*fields, strict=True)]


class Parts(NamedTuple):
    """The slices along one dimension, or the bands of values of like size. None is empty."""

    counts: torch.Tensor
    # Indexed by quantity, figure and part. The figures of a slice are its mean and its maximum.
    # A band has only one, its median.
    figures: torch.Tensor
    dim: int
    starts: torch.Tensor  # a slice's range along `dim`, or a band's least and greatest size
    stops: torch.Tensor

    def usual(self, quantity: int) -> torch.Tensor:
        return self.figures[quantity, 0]

    def spreads(self) -> torch.Tensor:
        """How many elements each quantity effectively rests on, in each part."""
        usual, largest = self.figures[:, 0], self.figures[:, -1]
        return (usual / largest).nan_to_num_(1.0) * self.counts


def sample_in(cells: torch.Tensor) -> torch.Tensor:
    """A row for each quantity, from cells that end with the sample's. Waits for no device."""
    return cells[_WHOLE_CELLS:, MAXIMA].T


class Cells:
    """Those of a whole tensor, on the host."""

    def __init__(self, cells: torch.Tensor, shape: Sequence[int]) -> None:
        self.selected, _, self.nonfinite, self.baseline_nonfinite = map(
            int, cells[_WHOLE_CELLS - 1, SUMS].tolist()
        )
        self._cells = cells = cells.clone()
        bits = cells.view(torch.int64)[:, _QUANTITY_SUMS]
        bits.add_(1 << (_UNSTEADY_BITS - 1)).bitwise_and_(-1 << _UNSTEADY_BITS)
        self.numel, self.families = math.prod(shape), _families(tuple(shape))
        squares, fills, tiny, huge, tallies = cells[:_WHOLE_CELLS].tolist()
        self.fills = Population.of(fills)
        # The rest may also hold elements where a result has missed the fill.
        self.rest = Population.of(squares, tiny[_QUANTITY_SUMS], huge[_QUANTITY_SUMS])
        self.has_other_values = self.rest.largest[SIZE] > 0
        self.rest.largest[SIZE] = max(self.rest.largest[SIZE], tallies[MAXIMA][SIZE])

    def sample(self) -> torch.Tensor:
        """A row for each quantity, by size, without zeros, fills or what the mask leaves out."""
        sample = sample_in(self._cells[: self.families[0].first_cell if self.families else 0])
        sizes, order = sample[SIZE].sort(stable=True)
        return sample.index_select(1, order[len(order) - int(sizes.count_nonzero()) :])

    def slices(self, family: Family, joined: int = 1) -> Parts:
        """With each `joined` neighbours made into one."""
        cells = self._cells[family.first_cell : family.first_cell + family.cells]
        if joined > 1:
            padded = torch.nn.functional.pad(cells, (0, 0, 0, -len(cells) % joined))
            groups = padded.view(-1, joined, cells.shape[1])
            cells = torch.cat([groups[..., SUMS].sum(1), groups[..., MAXIMA].amax(1)], 1)
        (present,) = cells[:, 0].nonzero(as_tuple=True)
        fields = cells.index_select(0, present).T
        counts, maxima = fields[0], fields[MAXIMA]
        means = (fields[_QUANTITY_SUMS] / counts).minimum(maxima)  # a sum may have overflowed
        starts = present * (width := family.width * joined)
        stops = (starts + width).clamp_(max=family.size)
        return Parts(counts, torch.stack([means, maxima], 1), family.dim, starts, stops)
