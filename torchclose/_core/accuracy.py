"""How far a result is from the exact one: as a whole, in each slice, and by the size of its values.

accuracy_fold.py reads the tensors, and judge/survey.py draws the conclusions.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch

from .accuracy_cells import ERROR, Cells
from .accuracy_fold import Compared, Fold, sample_cells
from .judge import fills
from .judge.findings import Accuracy as Accuracy
from .judge.findings import Slice as Slice
from .judge.survey import accuracy_in, worst_slices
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
        fill = fills.sizes_of_fill(sample_cells(inputs), nearness, shape.numel())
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


class InUnits(NamedTuple):
    """Errors as multiples of each element's unit. Equal values have none, whatever their unit."""

    largest: float
    nonfinite: int  # mismatches with a NaN or an infinity, whatever their unit; NaN equals NaN
    whole: Slice
    slices: tuple[Slice, ...]  # the worst of each dimension that has one with enough elements


def _in_units(cells: Cells, least: int) -> InUnits:
    whole = Slice(cells.rest.rms[ERROR], -1, 0, 0, cells.rest.elements)
    return InUnits(cells.rest.largest[ERROR], cells.nonfinite, whole, worst_slices(cells, least))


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
