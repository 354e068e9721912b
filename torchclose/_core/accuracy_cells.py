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
    """Returns x / y for two sizes, and never NaN. An error that has overflowed stays infinite."""
    if x in (0, math.inf):
        return x
    return x / y if y else math.inf


def _steady(total: float) -> float:
    if total == math.inf:
        return total
    return total - math.remainder(total, math.ulp(total) * 2**UNSTEADY_BITS)


class Population(NamedTuple):
    """The count, root mean square and maximum of some of a tensor's finite elements.

    Both lists have an entry for each of SIZE, ERROR and BASELINE.
    """

    elements: int
    rms: list[float]  # unlike a norm, it cannot overflow
    largest: list[float]

    @staticmethod
    def of(squares: list[float], *rescaled: tuple[list[float], float]) -> "Population":
        """Reads a population from its cell of squares.

        `rescaled` has further cells, each with the unit of the values that it has squared.
        """
        rms, count = [0.0, 0.0, 0.0], max(squares[0], 1)
        for cell, unit in (squares, 1.0), *rescaled:
            for quantity, total in enumerate(cell[_QUANTITY_SUMS]):
                if total:
                    own = math.sqrt(_steady(total) / count) * unit
                    rms[quantity] = math.hypot(rms[quantity], own)
        return Population(int(squares[0]), rms, squares[MAXIMA])

    def joined(self, other: "Population") -> "Population":
        """Returns the population that has the elements of both."""
        if not other.elements:
            return self
        count = self.elements + other.elements
        own, others = (math.sqrt(x.elements / count) for x in (self, other))
        rms = [math.hypot(own * x, others * y) for x, y in zip(self.rms, other.rms, strict=True)]
        return Population(count, rms, list(map(max, self.largest, other.largest)))


def sample_count(cells: torch.Tensor) -> int:
    """Returns the number of sampled elements, given cells that end with the sample's."""
    return cells.shape[0] - _WHOLE_CELLS


def sample_in(cells: torch.Tensor) -> torch.Tensor:
    """Returns the sampled elements, with a row for each quantity, and waits for no device.

    `cells` is the result of the task "sample", which ends with the sample's cells.
    """
    return cells[_WHOLE_CELLS:, MAXIMA].T


class Cells:
    """The accuracy fold's result for a whole tensor, on the host, with its totals read out.

    `fills` is the population that a mask has filled in, and `rest` is that of all other finite
    elements. `selected` counts the elements that the caller's mask lets through. `nonfinite` and
    `baseline_nonfinite` count the mismatches that have a NaN or an infinity.
    """

    def __init__(self, cells: torch.Tensor, shape: Sequence[int]) -> None:
        self.tensor, self.shape, self.numel = cells, shape, math.prod(shape)
        squares, fills, tiny, huge, tallies = cells[:_WHOLE_CELLS].tolist()
        self.selected, _, self.nonfinite, self.baseline_nonfinite = map(int, tallies[SUMS])
        self.fills = Population.of(fills)
        # The rest may also hold elements where a result has missed the fill.
        self.rest = Population.of(squares, (tiny, 1 / _RESCALE), (huge, _RESCALE))
        self.has_other_values = self.rest.largest[SIZE] > 0
        self.rest.largest[SIZE] = max(self.rest.largest[SIZE], tallies[MAXIMA][SIZE])
