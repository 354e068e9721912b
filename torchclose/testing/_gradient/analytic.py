"""Autograd's side of the check, and all else that the check of one input needs."""

from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import torch

from ..._core.judge import gradient as limits
from ..._core.memory import same_bits
from ..._running.wider import Widening
from .differences import Differences, Slopes
from .function import Function
from .inputs import Input
from .reference import Reference, roundings
from .rows import Numeric, Rows

__tracebackhide__ = True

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

    def _of_one_call(
        self, widening: Widening | None, first: list[torch.Tensor]
    ) -> list[list[torch.Tensor]]:
        """All rows but the `first`, or none if a backward pass spoils the graph for the next."""
        if len(later := range(1, self.rows.count)) > 1:
            with suppress(Exception):  # the passes that take its place raise any true error again
                found = self.function.gradients(widening, self.rows.weights(*later, 0), keeps=True)
                if all(same_bits(x, y[-1:]) for x, y in zip(first, found, strict=True)):
                    return [[x[:-1] for x in found]]
        return []

    def _jacobians(self, widening: Widening | None) -> Jacobians:
        function, rows = self.function, self.rows
        first = function.gradients(widening, rows.weights(0))
        later = self._of_one_call(widening, first) or [
            function.gradients(widening, rows.weights(row)) for row in range(1, rows.count)
        ]
        jacobians = [torch.cat(parts) for parts in zip(first, *later, strict=True)]
        for jacobian in jacobians:
            jacobian[1:] /= limits.GAIN
        return dict(zip(function.checked, jacobians, strict=True))

    def _attempt(self, widening: Widening | None) -> Jacobians:
        with suppress(Exception):  # A backward may refuse a dtype that its forward takes.
            return self._jacobians(widening) if widening else {}
        return {}

    @cached_property
    def wide(self) -> Jacobians:
        """From the same backward in the reference's precision. Empty if it does not run in that."""
        return self._attempt(self.reference.widening)

    @cached_property
    def is_precise(self) -> dict[Input, bool]:
        """Whether `wide` is. A kernel may take float64, and compute in 16 bits out of sight."""
        factor = limits.GRID_FACTORS[1]
        weights = (x * factor for x in self.rows.weights(0))
        scaled = self.function.gradients(self.reference.widening, weights)
        firsts = (self.wide[entry][0].nan_to_num(0, 0, 0) for entry in self.function.checked)
        return {
            entry: bool((x.nan_to_num(0, 0, 0) / factor - row).norm() <= limits.LINEAR * row.norm())
            for entry, x, row in zip(self.function.checked, scaled, firsts, strict=True)
        }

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
    """All that the verdict on one input is drawn from.

    Attributes:
        own: The tolerances that suit the input's dtype.
        defaults: Those that apply, which are stricter if the differences have more precision.
        factor_rtol: The tolerance of a factor that all entries share.
        negligible: Noise below which a gradient that does not show counts as zero.
    """

    def __init__(
        self, entry: Input, settings: UserChoices, analytic: Analytic, differences: Differences
    ) -> None:
        self.entry, self.settings, self.analytic = entry, settings, analytic
        self.function, self.reference = analytic.function, analytic.reference
        self.rows, self.differences, self.given = analytic.rows, differences, analytic.given[entry]
        self.dtype = entry.tensor.dtype.to_real()
        self.own = limits.TOLERANCES[self.dtype]
        self.defaults = min(
            self.own, limits.TOLERANCES.get(self.reference.precision.dtype, self.own)
        )
        self.rtol = self.defaults.rtol if settings.rtol is None else settings.rtol
        is_free = settings == UserChoices(None, None, None)
        self.factor_rtol = limits.FACTOR_RTOL if is_free else self.rtol
        is_float64 = self.reference.precision.dtype == torch.float64
        self.negligible = self.defaults.atol if is_float64 else 0.0

    def in_rows(self, elements: slice, slopes: Slopes) -> Numeric:
        """Every row's slope along each of these elements."""
        steps = self.differences.steps[elements]
        return Numeric(*(part / steps for part in self.rows.project(slopes)))
