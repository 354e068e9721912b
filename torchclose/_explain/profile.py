"""What the fold of csrc/core/profile.h takes and returns."""

import ctypes
import math
from array import array
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch

from .boxes import Box, volume

# A longer dimension is pooled into bins of several positions.
MAX_BINS = 8192


class Term(IntEnum):
    MASKED_OUT = 0
    MISMATCHES = 1
    MARGINAL = 2
    ACTUAL_NONFINITE = 3
    EXPECTED_NONFINITE = 4
    BOTH_NONFINITE = 5
    CONSTANT = 6
    UNSUMMED = 7
    ERROR = 8
    ABS_ERROR = 9
    OUTWARD_ERROR = 10
    SIZE = 11
    MOST_USED = 12


NONFINITE = (Term.ACTUAL_NONFINITE, Term.EXPECTED_NONFINITE, Term.BOTH_NONFINITE)


class Levels(NamedTuple):
    """An error is graded as a share of abs(expected) + typical."""

    typical: float = 0.0
    gross: float = 0.0  # a mismatch up to this is marginal
    wild: float = math.inf  # a pair above this is left out of the sums
    constant: float = 0.0  # the value of actual that Term.CONSTANT counts


class Axis(NamedTuple):
    """Gives an element of a box the bin (base + the sum of weight * position) // width."""

    base: int
    width: int
    bins: int
    weights: Sequence[int]

    @staticmethod
    def over(box: Box, dims: Sequence[int], max_bins: int) -> "Axis":
        """Goes through the positions of `dims` in row-major order."""
        weights, count = [0] * len(box), 1
        for dim in reversed(dims):
            weights[dim] = count
            count *= len(box[dim])
        width = -(-count // max_bins)
        return Axis(0, width, -(-count // width), weights)


class Request(NamedTuple):
    """What is wanted beyond the counts of the whole box."""

    along_dims: bool = False
    sums: bool = False
    notable: bool = False
    picture: bool = False
    grid: tuple[Axis, Axis] | None = None
    levels: Levels = Levels()
    max_bins: int = MAX_BINS


class Outputs(NamedTuple):
    cells: torch.Tensor
    notable: torch.Tensor  # rows of a score's bits and a row-major index, or -1
    histogram: torch.Tensor


def bin_widths(box: Box, request: Request) -> list[int]:
    """0 for a dimension that gets no profile."""
    most = request.max_bins
    return [-(-len(run) // most) if request.along_dims and len(run) > 1 else 0 for run in box]


class Profile:
    """`dim=None` stands for the whole box, as a profile of one bin."""

    def __init__(self, box: Box, request: Request, outputs: Outputs) -> None:
        self.box = box
        self.outputs = outputs
        self.widths = bin_widths(box, request)
        self.dims = [dim for dim, width in enumerate(self.widths) if width]
        self._cells: dict[int | None, range] = {None: range(1)}
        self._first_tile = 1
        for dim in self.dims:
            stop = self._first_tile + -(-len(box[dim]) // self.widths[dim])
            self._cells[dim], self._first_tile = range(self._first_tile, stop), stop
        # One copy, since most of the numbers are never read, and each slice would be an operator.
        cells = outputs.cells.cpu()
        self._numbers = array("d", ctypes.string_at(cells.data_ptr(), cells.nbytes))
        self._row = cells.shape[1]

    def total(self, *terms: Term) -> float:
        return sum(self._numbers[term * self._row] for term in terms)

    def _read(self, term: Term, cells: range) -> list[float]:
        start = term * self._row
        return self._numbers[start + cells.start : start + cells.stop].tolist()

    def along(self, term: Term, dim: int | None) -> list[float]:
        return self._read(term, self._cells[dim])

    def tiles(self, term: Term) -> list[float]:
        return self._read(term, range(self._first_tile, self._row))

    def tile_tensor(self) -> torch.Tensor:
        """A row for each term, on the fold's device."""
        return self.outputs.cells[:, self._first_tile :]

    def population(self, dim: int | None, without: Term = Term.MASKED_OUT) -> list[float]:
        """How many elements each bin has, less those that `without` counts."""
        sizes: list[float] = [volume(self.box)]
        if dim is not None:
            length, width = len(self.box[dim]), self.widths[dim]
            section = sizes[0] // length
            sizes = [section * width] * len(self._cells[dim])
            sizes[-1] = section * (length - width * (len(sizes) - 1))
        if self.total(without):
            return [size - out for size, out in zip(sizes, self.along(without, dim), strict=True)]
        return sizes

    @property
    def compared(self) -> int:
        return int(self.population(None)[0])

    @property
    def mismatches(self) -> int:
        return int(self.total(Term.MISMATCHES))
