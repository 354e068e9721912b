"""Autograd's side of the check, and all else that the check of one input needs."""

from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import torch

from ..._running.wider import Widening
from .differences import Differences, Slopes
from .function import Function
from .inputs import Input
from .reference import Reference, roundings
from .rows import Numeric, Rows

__tracebackhide__ = True

# The rtol, and the atol of a gradient that is not small. float64 has those of gradcheck.
_DEFAULTS = {
    torch.float64: (1e-3, 1e-5),
    torch.float32: (1e-2, 1e-5),
    torch.float16: (5e-2, 1e-3),
    torch.bfloat16: (1e-1, 1e-3),
}

Jacobians = dict[Input, torch.Tensor]


class UserChoices(NamedTuple):
    """The user's. None leaves the choice to the check."""

    numeric_eps: float | None
    rtol: float | None
    atol: float | None


class Analytic:
    """The gradient of each row, and how far rounding may have moved it."""

    def __init__(self, function: Function, reference: Reference, rows: Rows) -> None:
        self.function, self.reference, self.rows = function, reference, rows
        # In the user's dtypes, where a backward may have faults that it has in no other.
        self.given = self._jacobians(None)

    def _jacobians(self, widening: Widening | None) -> Jacobians:
        function, checked = self.function, self.function.inputs.checked
        jacobians = {
            x: function.centre.new_zeros(self.rows.count, x.shape.numel()) for x in checked
        }
        for row in range(self.rows.count):
            found = function.gradients(
                widening, self.rows.weights(row), [x.tensor for x in checked]
            )
            for entry, gradient in zip(checked, found, strict=True):
                if gradient is not None:
                    jacobians[entry][row] = gradient / self.rows.gain(row)
        return jacobians

    def _attempt(self, widening: Widening | None) -> Jacobians:
        with suppress(Exception):  # A backward may refuse a dtype that its forward takes.
            return self._jacobians(widening) if widening else {}
        return {}

    @cached_property
    def wide(self) -> Jacobians:
        """From the same backward in the reference's precision. Empty if it does not run in that."""
        return self._attempt(self.reference.widening)

    @cached_property
    def scatter(self) -> Jacobians:
        """The most that rounding every result in other ways moves each entry."""
        scatter = {entry: torch.zeros_like(given) for entry, given in self.given.items()}
        widening = self.reference.widening
        for run in roundings(widening, self.reference.rounding) if widening and self.wide else ():
            for entry, rounded in self._attempt(run).items():
                moved = (rounded - self.wide[entry]).abs().nan_to_num(0, 0, 0)
                scatter[entry] = scatter[entry].maximum(moved)
        return scatter


class InputCheck:
    def __init__(
        self, entry: Input, settings: UserChoices, analytic: Analytic, differences: Differences
    ) -> None:
        self.entry, self.settings, self.analytic = entry, settings, analytic
        self.function, self.reference, self.rows = (
            analytic.function,
            analytic.reference,
            analytic.rows,
        )
        self.differences, self.given = differences, analytic.given[entry]
        self.dtype = entry.tensor.dtype.to_real()
        self.default_rtol, self.default_atol = _DEFAULTS[self.dtype]
        self.rtol = self.default_rtol if settings.rtol is None else settings.rtol
        # Noise below which a gradient that does not show counts as zero.
        is_float64 = self.reference.precision.dtype == torch.float64
        self.negligible = _DEFAULTS[torch.float64][1] if is_float64 else 0.0

    def in_rows(self, element: int, slopes: Slopes) -> Numeric:
        """Every row's slope along one element."""
        step = self.differences.steps[element]
        return Numeric(*(part / step for part in self.rows.project(slopes)))
