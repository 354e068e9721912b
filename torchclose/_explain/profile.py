"""What the fold of csrc/core/profile.h takes and returns."""

import itertools
import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from .._core.readings import on_host
from . import thresholds
from .boxes import Box, volume

# The rows of a Notable in csrc/core/profile_notable.h, by its fields' names.
NOTABLE_ROWS = {
    "first": slice(0, 1),
    "by_absolute": slice(1, 2),
    "by_relative": slice(2, 3),
    "by_tolerance_used": slice(3, 6),
}


class Term(IntEnum):
    """What a row of a profile's cells counts or adds up, as Term in csrc/core/profile.h defines."""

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
SUMS = (Term.UNSUMMED, Term.ERROR, Term.ABS_ERROR, Term.OUTWARD_ERROR, Term.SIZE)


class Levels(NamedTuple):
    """The limits by which the fold grades an error, as a share of abs(expected) + typical."""

    typical: float = 0.0
    gross: float = 0.0  # a mismatch up to this is marginal
    wild: float = math.inf  # a pair above this is left out of the sums
    constant: float = 0.0  # the value of actual that Term.CONSTANT counts


class Axis(NamedTuple):
    """One axis of a grid of tiles.

    An element of a box gets the bin (base + the sum of weight * position) // width.
    """

    base: int
    width: int
    bins: int
    weights: Sequence[int]

    @staticmethod
    def over(box: Box, dims: Sequence[int], max_bins: int) -> "Axis":
        """Returns the axis that goes through the positions of `dims` in row-major order."""
        weights, count = [0] * len(box), 1
        for dim in reversed(dims):
            weights[dim] = count
            count *= len(box[dim])
        width = -(-count // max_bins)
        return Axis(0, width, -(-count // width), weights)


class Request(NamedTuple):
    """What a profile is to have beyond the counts of the whole box."""

    along_dims: bool = False
    sums: bool = False
    notable: bool = False
    picture: bool = False
    grid: tuple[Axis, Axis] | None = None
    levels: Levels = Levels()
    max_bins: int = thresholds.MOST_BINS  # a longer dimension has several positions in a bin


COUNTS = Request()


class Outputs(NamedTuple):
    """The operator's results. `cells` has a row for each Term.

    Its first column is the whole box. Each dimension's bins follow, and then the grid's tiles.
    """

    cells: torch.Tensor
    notable: torch.Tensor  # rows of a score's bits and a row-major index, or -1
    histogram: torch.Tensor

    @staticmethod
    def merged(of_parts: Iterator["Outputs"]) -> "Outputs":
        """Returns the outputs of a box, from those of one or more parts of it."""
        cells, notable, histogram = next(of_parts)
        of_each = [notable]
        for part in of_parts:
            most_used = cells[Term.MOST_USED].maximum(part.cells[Term.MOST_USED])
            cells, histogram = cells + part.cells, histogram + part.histogram
            cells[Term.MOST_USED] = most_used
            of_each.append(part.notable)
        tables, leaders = torch.stack(of_each).tolist(), []
        for rows in NOTABLE_ROWS.values():
            entries = [entry for table in tables for entry in table[rows]]
            entries.sort(key=lambda entry: (-entry[0], entry[1]))
            leaders += entries[: rows.stop - rows.start]
        return Outputs(cells, notable.new_tensor(leaders), histogram)


def binning(box: Box, request: Request) -> list[tuple[int, int]]:
    """Returns the width and the number of each dimension's bins, or zeros if it gets none."""
    widths = [
        -(-len(run) // request.max_bins) * (request.along_dims and len(run) > 1) for run in box
    ]
    return [
        (width, width and -(-len(run) // width)) for run, width in zip(box, widths, strict=True)
    ]


def run_profile(
    arguments: Sequence[Any],
    window: Box,
    origin: Sequence[int],
    box: Box,
    request: Request,
    coefficients: Sequence[torch.Tensor] = (),
) -> Outputs:
    """Calls the operator once, and does not wait for the device.

    Args:
        arguments: Actual, expected and the fields of a Tolerance. Their tensors have one shape.
        window: The positions of those tensors that are read.
        origin: The index, within `box`, of the window's first element.
        box: The box whose bins are filled. The window is all of it, or a part.
        request: What is wanted.
        coefficients: Nothing, or a factor and an offset for expected that broadcast to `box`.
    """
    layout: list[int] = []
    for run, first, bins in zip(window, origin, binning(box, request), strict=True):
        layout += run.start, len(run), run.step, first, *bins
    grid = [n for axis in request.grid or () for n in (*axis[:3], *axis.weights)]
    inputs = *arguments, *(coefficients or (None, None))
    detail = request.sums, request.notable, request.picture
    fold = torch.ops.torchclose._profile.default
    return Outputs(*fold(*inputs, layout, grid, request.levels, *detail))


class Profile:
    """The counts and sums of one box: in total, in bins along each of `dims`, and in tiles.

    It can be read after `fetch`. `dim=None` stands for the whole box, as a profile of one bin.
    """

    notable_rows: list[list[int]]  # Outputs.notable
    _totals: list[float]
    _rows: dict[Term, list[float]]

    def __init__(self, box: Box, request: Request, outputs: Outputs) -> None:
        self.box, self.outputs, bins = box, outputs, binning(box, request)
        self.widths = [width for width, _ in bins]
        self.dims = [dim for dim, width in enumerate(self.widths) if width]
        # Where each dimension's cells begin, and last, where the tiles do.
        self._starts = list(itertools.accumulate((count for _, count in bins), initial=1))
        # The rows that nearly every reader wants come along with the totals.
        cells, usual = outputs.cells, SUMS if request.sums else (Term.MISMATCHES,)
        self._usual = () if cells.is_cpu or not self.dims else usual
        self._wanted = [cells[:, 0], outputs.notable, *(cells[term] for term in self._usual)]

    @staticmethod
    def fetch(profiles: Sequence["Profile"]) -> None:
        """Makes new profiles readable, with one wait for the device."""
        copies = iter(on_host([x for profile in profiles for x in profile._wanted]))
        for profile in profiles:
            profile._totals, profile.notable_rows = next(copies).tolist(), next(copies).tolist()
            profile._rows = {term: next(copies).tolist() for term in profile._usual}

    def total(self, *terms: Term) -> float:
        """Returns the sum of these terms over the whole box."""
        return sum(map(self._totals.__getitem__, terms))

    def _row(self, term: Term) -> list[float]:
        if term not in self._rows:
            self._rows[term] = self.outputs.cells[term].tolist()
        return self._rows[term]

    def along(self, term: Term, dim: int | None) -> list[float]:
        """Returns a term's value in each bin along a dimension."""
        if dim is None:
            return [self._totals[term]]
        return self._row(term)[self._starts[dim] : self._starts[dim + 1]]

    def tiles(self, term: Term) -> list[float]:
        """Returns a term's value in each tile of the grid, in row-major order."""
        return self._row(term)[self._starts[-1] :]

    def population(self, dim: int | None, without: Term = Term.MASKED_OUT) -> list[float]:
        """Returns how many elements each bin has, less those that the term `without` counts."""
        sizes: list[float] = [volume(self.box)]
        if dim is not None:
            length, width = len(self.box[dim]), self.widths[dim]
            section = sizes[0] // length
            sizes = [section * width] * -(-length // width)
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
