"""How far a result is from the exact one: as a whole, in each slice, and by the size of its values.

accuracy_fold.py reads the tensors, and judge/survey.py draws the conclusions.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch

from .accuracy_cells import BASELINE, ERROR, Cells, Family, sample_in
from .accuracy_fold import Compared, Fold, sample_cells
from .judge import fills
from .judge.findings import Accuracy as Accuracy
from .judge.survey import accuracy_in, first_near
from .precision import Precision, precision_of
from .readings import on_host

_Found = TypeVar("_Found")


@dataclass(frozen=True)
class Pending(Generic[_Found]):
    """The cells of one tensor, still on its device."""

    cells: torch.Tensor
    shape: Sequence[int]
    conclude: Callable[[Cells], _Found]

    def judged(self, cells_on_host: torch.Tensor) -> _Found:
        return self.conclude(Cells(cells_on_host, self.shape))

    def if_on_host(self) -> "_Found | Pending[_Found]":
        """Judged at once where that takes no wait, so that a tree's cells do not pile up."""
        return self.judged(self.cells) if self.cells.is_cpu else self


Measurement = Accuracy | Pending[Accuracy]


def read(measurements: Sequence[_Found | Pending[_Found]]) -> list[_Found]:
    """Waits once for each device, however many measurements there are."""
    cells = iter(on_host([x.cells for x in measurements if isinstance(x, Pending)]))
    return [x.judged(next(cells)) if isinstance(x, Pending) else x for x in measurements]


def measure(
    actual: torch.Tensor,
    expected: torch.Tensor,
    baseline: torch.Tensor | None = None,
    *,
    mask: torch.Tensor | None = None,
    equal_nan: bool = True,
    precision: Precision | None = None,
    limit: float | None = None,
) -> Measurement:
    """Does not wait for the device. The tensors have one shape, to which `mask` broadcasts.

    Any of them may instead be a 0-d tensor on the host. `precision` is that of the result, by
    default of actual's dtype. `limit` is the relative error that the caller allows, if it has one.
    """
    precision = precision or precision_of(actual.dtype)
    inputs = Compared(actual, expected, baseline, mask).placed()
    shape, has_baseline = inputs.shape, baseline is not None
    fill, nearness = None, fills.nearness(precision, has_baseline, limit)
    if shape.numel() > fills.LEAST_REPEATS:
        sample = sample_in(sample_cells(inputs))
        fill = fills.sizes_of_fill(sample, nearness, sample.shape[1] == shape.numel())
    cells = Fold(fill, "errors", equal_nan, nearness, shape).cells(inputs)
    conclude = functools.partial(accuracy_in, precision=precision, has_baseline=has_baseline)
    return Pending(cells, shape, conclude).if_on_host()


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


class Slice(NamedTuple):
    rms: float  # of its elements' errors, each in its own unit
    dim: int  # -1 for the whole
    start: int
    stop: int
    elements: int  # the finite pairs whose unit is not infinite


class InUnits(NamedTuple):
    """Errors as multiples of each element's unit. Equal values have none, whatever their unit."""

    largest: float
    nonfinite: int  # mismatches with a NaN or an infinity, whatever their unit; NaN equals NaN
    whole: Slice
    slices: tuple[Slice, ...]  # the worst of each dimension that has one with enough elements


def _worst_slice(cells: Cells, family: Family, least: int) -> Slice | None:
    in_each = cells.numel // family.size * family.width
    slices = cells.slices(family, joined=min(math.ceil(least / in_each), family.cells))
    is_enough = slices.counts >= least
    if family.dim < 0 or not is_enough.any():
        return None
    # The fold puts the error's square in the place of a baseline's error.
    squares = slices.usual(BASELINE).where(is_enough, -1.0)
    at = first_near(squares, squares.max())
    numbers = (int(x[at]) for x in (slices.starts, slices.stops, slices.counts))
    return Slice(math.sqrt(squares[at]), family.dim, *numbers)


def _in_units(cells: Cells, least: int) -> InUnits:
    whole = Slice(cells.rest.rms[ERROR], -1, 0, 0, cells.rest.elements)
    slices = filter(None, (_worst_slice(cells, family, least) for family in cells.families))
    return InUnits(cells.rest.largest[ERROR], cells.nonfinite, whole, tuple(slices))


def measure_in_units(
    actual: torch.Tensor,
    exact: torch.Tensor,
    unit: torch.Tensor,
    *,
    least_in_slice: int = 1,
    mask: torch.Tensor | None = None,
) -> InUnits | Pending[InUnits]:
    """Like `measure`, but with a real, positive unit for each element. No fill is left out.

    Thin slices are joined with their neighbours until they have `least_in_slice` elements.
    """
    inputs = Compared(actual, exact, unit, mask).placed()
    cells = Fold(None, "units", True, 0.0, inputs.shape).cells(inputs)
    conclude = functools.partial(_in_units, least=least_in_slice)
    return Pending(cells, inputs.shape, conclude).if_on_host()


def in_units(
    actual: torch.Tensor,
    exact: torch.Tensor,
    unit: torch.Tensor,
    *,
    least_in_slice: int = 1,
    mask: torch.Tensor | None = None,
) -> InUnits:
    """Measures and reads one tensor."""
    found = measure_in_units(actual, exact, unit, least_in_slice=least_in_slice, mask=mask)
    return found.judged(found.cells.cpu()) if isinstance(found, Pending) else found
