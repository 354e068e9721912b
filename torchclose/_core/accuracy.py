"""How far a result is from the exact one: as a whole, in each slice, and by the size of its values.

accuracy_fold.py reads the tensors, and judge/survey.py draws the conclusions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .accuracy_cells import ERROR, Cells
from .accuracy_fold import Compared, Fold, sample_cells
from .judge import fills
from .judge.findings import Accuracy as Accuracy
from .judge.findings import Slice
from .judge.survey import accuracy_in, worst_slices
from .precision import Precision, precision_of


@dataclass(frozen=True)
class Pending:
    """An Accuracy that is not known yet, because the fold's cells are still on a device."""

    cells: torch.Tensor
    shape: Sequence[int]
    precision: Precision
    has_baseline: bool

    def judged(self, cells_on_host: torch.Tensor) -> Accuracy:
        """Returns the Accuracy, given a copy of `cells` on the host."""
        cells = Cells(cells_on_host, self.shape)
        return accuracy_in(cells, precision=self.precision, has_baseline=self.has_baseline)


def measure(
    actual: torch.Tensor,
    expected: torch.Tensor,
    baseline: torch.Tensor | None = None,
    *,
    mask: torch.Tensor | None = None,
    equal_nan: bool = True,
    precision: Precision | None = None,
    limit: float | None = None,
) -> Accuracy | Pending:
    """Measures how far `actual`, and the baseline if there is one, are from `expected`.

    The tensors have one shape, to which `mask` broadcasts, but any of them may instead be a 0-d
    tensor on the host. `precision` is that of the result, by default that of actual's dtype.
    `limit` is the relative error that the caller allows, if it has one.

    It does not wait for a device with the kernels, and returns a Pending for such a device.
    """
    precision = precision or precision_of(actual.dtype)
    inputs = Compared(actual, expected, baseline, mask).placed()
    shape, has_baseline = inputs.shape, baseline is not None
    fill, nearness = None, fills.nearness(precision, has_baseline, limit)
    if shape.numel() > fills.LEAST_REPEATS:
        fill = fills.sizes_of_fill(sample_cells(inputs), nearness, shape.numel())
    cells = Fold(fill, "errors", equal_nan, nearness, shape).cells(inputs)
    pending = Pending(cells, shape, precision, has_baseline)
    # Judged at once where that takes no wait, so that a tree's cells do not pile up.
    return pending.judged(cells) if cells.is_cpu else pending


def accuracy_of(
    actual: torch.Tensor,
    expected: torch.Tensor,
    baseline: torch.Tensor | None = None,
    *,
    mask: torch.Tensor | None = None,
    equal_nan: bool = True,
    precision: Precision | None = None,
) -> Accuracy:
    """Returns the Accuracy that `measure` finds, after waiting for the device."""
    found = measure(actual, expected, baseline, mask=mask, equal_nan=equal_nan, precision=precision)
    return found.judged(found.cells.cpu()) if isinstance(found, Pending) else found


class InUnits(NamedTuple):
    """Errors as multiples of each element's unit. Equal values have none, whatever their unit."""

    largest: float
    nonfinite: int  # mismatches with a NaN or an infinity, whatever their unit; NaN equals NaN
    whole: Slice
    slices: tuple[Slice, ...]  # the worst of each dimension that has one with enough elements


def in_units(
    actual: torch.Tensor, exact: torch.Tensor, unit: torch.Tensor, *, least_in_slice: int = 1
) -> InUnits:
    """Measures each error as a multiple of its element's `unit`, and waits for the device.

    The tensors are as for `measure`, and the units are real and positive. No fill is left out.
    Thin slices are joined with their neighbours until they have `least_in_slice` elements.
    """
    inputs = Compared(actual, exact, unit, None).placed()
    cells = Cells(Fold(None, "units", True, 0.0, inputs.shape).cells(inputs).cpu(), inputs.shape)
    whole = Slice(cells.rest.rms[ERROR], -1, 0, 0, cells.rest.elements)
    slices = worst_slices(cells, least_in_slice)
    return InUnits(cells.rest.largest[ERROR], cells.nonfinite, whole, slices)
