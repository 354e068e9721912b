"""Reads the cells of csrc/core/accuracy.h that are of a whole tensor, or of its sample."""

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
UNSTEADY_BITS = 32


def quotient(x: float, y: float) -> float:
    """Never NaN. An error that has overflowed stays infinite."""
    if x in (0, math.inf):
        return x
    return x / y if y else math.inf


def _steady(total: float) -> float:
    if total == math.inf:
        return total
    return total - math.remainder(total, math.ulp(total) * 2**UNSTEADY_BITS)


class Population(NamedTuple):
    """Some of a tensor's finite elements. Both lists have an entry for each quantity."""

    elements: int
    rms: list[float]  # unlike a norm, it cannot overflow
    largest: list[float]

    @staticmethod
    def of(squares: list[float], *rescaled: tuple[list[float], float]) -> "Population":
        """`rescaled` has further cells, each with the unit of the values that it has squared."""
        rms, count = [0.0, 0.0, 0.0], max(squares[0], 1)
        for cell, unit in (squares, 1.0), *rescaled:
            for quantity, total in enumerate(cell[_QUANTITY_SUMS]):
                if total:
                    own = math.sqrt(_steady(total) / count) * unit
                    rms[quantity] = math.hypot(rms[quantity], own)
        return Population(int(squares[0]), rms, squares[MAXIMA])

    def joined(self, other: "Population") -> "Population":
        if not other.elements:
            return self
        count = self.elements + other.elements
        own, others = (math.sqrt(x.elements / count) for x in (self, other))
        rms = [math.hypot(own * x, others * y) for x, y in zip(self.rms, other.rms, strict=True)]
        return Population(count, rms, list(map(max, self.largest, other.largest)))


def sample_count(cells: torch.Tensor) -> int:
    """Of cells that end with the sample's."""
    return cells.shape[0] - _WHOLE_CELLS


def sample_in(cells: torch.Tensor) -> torch.Tensor:
    """A row for each quantity, from cells that end with the sample's. Waits for no device."""
    return cells[_WHOLE_CELLS:, MAXIMA].T


class Cells:
    """Those of a whole tensor, on the host."""

    def __init__(self, cells: torch.Tensor, shape: Sequence[int]) -> None:
        self.tensor, self.shape, self.numel = cells, shape, math.prod(shape)
        squares, fills, tiny, huge, tallies = cells[:_WHOLE_CELLS].tolist()
        self.selected, _, self.nonfinite, self.baseline_nonfinite = map(int, tallies[SUMS])
        self.fills = Population.of(fills)
        # The rest may also hold elements where a result has missed the fill.
        self.rest = Population.of(squares, (tiny, 1 / _RESCALE), (huge, _RESCALE))
        self.has_other_values = self.rest.largest[SIZE] > 0
        self.rest.largest[SIZE] = max(self.rest.largest[SIZE], tallies[MAXIMA][SIZE])
