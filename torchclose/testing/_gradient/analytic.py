"""Autograd's side of the check, and all else that the check of one input needs."""

import itertools
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import torch

from ..._core.judge import gradient as limits
from ..._core.memory import same_bits
from ..._running.wider import Widening
from .backward import Gradients
from .differences import Differences, Slopes
from .function import Function
from .inputs import Input
from .reference import Reference, roundings
from .rows import Numeric, Rows

__tracebackhide__ = True

Jacobians = dict[Input, torch.Tensor]


class UserChoices(NamedTuple):
    """The options of `check_numeric_gradient`. None leaves the choice to the check."""

    numeric_eps: float | None
    rtol: float | None
    atol: float | None


def _stacked(batches: Iterable[Gradients], rows: int) -> Gradients:
    """Joins batches that have this many rows in all. It holds only one of them at a time."""
    wholes: Gradients = []
    start = 0
    for batch in batches:
        wholes = wholes or [x.new_empty(rows, x.shape[1]) for x in batch]
        for whole, part in zip(wholes, batch, strict=True):
            whole[start : start + part.shape[0]] = part
        start += batch[0].shape[0]
    return wholes


class Analytic:
    """Autograd's gradient of each row, and how far rounding may have moved it.

    Each Jacobian is a float64 matrix, with one row for each of `rows` and one column for each real
    element of its input. Only `given` is computed at once, and the others if a verdict needs them.
    """

    def __init__(self, function: Function, reference: Reference, rows: Rows) -> None:
        self.function, self.reference, self.rows = function, reference, rows
        # In the user's dtypes, where a backward may have faults that it has in no other.
        self.given = self._jacobians(None)

    def _by_replay(self, widening: Widening | None) -> Gradients:
        """All rows but the first come from a replay, many at a time.

        It records a row with few terms, and must then reproduce the sum of all terms with each
        of the two gains. So plain passes have seen every incoming gradient of every output.
        """
        rows = self.rows
        # The scatter is measured only for what is in doubt, and is to be that of plain passes.
        if rows.count < limits.LEAST_REPLAYED_PASSES or (widening and widening.grid):
            raise RuntimeError("these passes are made one at a time")
        backward = self.function.backward(widening, keeps_graph=True)
        (total,), (recorded,) = rows.weights(0), rows.weights(1)
        first = backward.gradients(total)
        replayed = backward.replayed(recorded, torch.cat([total, total * limits.GAIN]))
        later = map(replayed, rows.weights(*range(1, rows.count)))
        found = _stacked(itertools.chain([first], later), rows.count)
        # A zero times an infinity spoils other entries in one kernel than in another.
        if not all(x.sum().isfinite() for x in found):
            raise RuntimeError("the replay is not finite")
        return found

    def _of_one_call(self, widening: Widening | None) -> Gradients:
        """All passes share a graph. The first is repeated last, to show that none changed it."""
        if self.rows.count <= 2:
            raise RuntimeError("a second call costs no more than a third pass")
        backward = self.function.backward(widening, keeps_graph=True)
        weights = self.rows.weights(*range(self.rows.count), 0)
        found = _stacked(map(backward.gradients, weights), self.rows.count + 1)
        if not all(same_bits(x[0], x[-1]) for x in found):
            raise RuntimeError("a pass depends on those before")
        return [x[:-1] for x in found]

    def _gradients(self, widening: Widening | None) -> Gradients:
        """Returns the gradients of all rows, in the quickest way that does not raise."""
        for shortcut in (self._by_replay, self._of_one_call):
            with suppress(Exception):  # the passes that take its place raise any true error again
                return shortcut(widening)
        weights = (x for row in range(self.rows.count) for x in self.rows.weights(row))
        passes = (self.function.backward(widening).gradients(x) for x in weights)
        return _stacked(passes, self.rows.count)

    def _jacobians(self, widening: Widening | None) -> Jacobians:
        jacobians = self._gradients(widening)
        for jacobian in jacobians:
            jacobian[1:].div_(limits.GAIN)
        return dict(zip(self.function.checked, jacobians, strict=True))

    def _attempt(self, widening: Widening | None) -> Jacobians:
        """Returns the Jacobians in more precision, or none if the backward does not run in that."""
        with suppress(Exception):  # A backward may refuse a dtype that its forward takes.
            return self._jacobians(widening) if widening else {}
        return {}

    @cached_property
    def wide(self) -> Jacobians:
        """The Jacobians in the reference's precision, or none if the backward refuses that."""
        return self._attempt(self.reference.widening)

    @cached_property
    def is_precise(self) -> dict[Input, bool]:
        """Whether each `wide` Jacobian truly has its precision.

        A kernel may take float64, and compute in 16 bits out of sight.
        """
        factor = limits.GRID_FACTORS[1]
        (weights,) = self.rows.weights(0)
        scaled = self.function.backward(self.reference.widening).gradients(weights * factor)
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
        """Returns every row's slope along each of these elements, per unit of the element."""
        steps = self.differences.steps[elements]
        return Numeric(*(part / steps for part in self.rows.project(slopes)))
