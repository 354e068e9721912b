"""Autograd's side: the gradient of each row, and how far rounding may have moved it."""

from collections.abc import Iterator
from functools import cached_property

import torch

from .function import Function, Widening
from .inputs import Input
from .reference import Reference, roundings
from .rows import Rows

__tracebackhide__ = True

Jacobians = dict[Input, torch.Tensor]


class Analytic:
    def __init__(self, function: Function, reference: Reference, rows: Rows) -> None:
        self._function, self._reference, self._rows = function, reference, rows
        # In the user's dtypes, where a backward may have faults that it has in no other.
        self.given = self._jacobians(None)

    def _jacobians(self, widening: Widening | None) -> Jacobians:
        checked, device = self._function.inputs.checked, self._function.device
        jacobians = {
            x: torch.zeros(self._rows.count, x.shape.numel(), dtype=torch.float64, device=device)
            for x in checked
        }
        tensors = [entry.tensor for entry in checked]
        for row in range(self._rows.count):
            gradients = self._function.gradients(widening, self._rows.weights(row), tensors)
            for entry, gradient in zip(checked, gradients, strict=True):
                if gradient is not None:
                    jacobians[entry][row] = gradient
        return jacobians

    def _attempt(self, widening: Widening | None) -> Jacobians | None:
        try:
            return self._jacobians(widening) if widening else None
        except Exception:  # A backward may refuse a dtype that its forward takes.
            return None

    @cached_property
    def wide(self) -> Jacobians | None:
        """From the same backward in the reference's precision, if it runs in that."""
        return self._attempt(self._reference.widening)

    def _rounded(self) -> Iterator[Jacobians]:
        reference = self._reference
        if self.wide and reference.widening:
            for widening in roundings(reference.widening, reference.rounding, self._function.dtype):
                if jacobians := self._attempt(widening):
                    yield jacobians

    @cached_property
    def scatter(self) -> Jacobians:
        """The most that rounding every result in other ways moves each entry."""
        scatter = {entry: torch.zeros_like(given) for entry, given in self.given.items()}
        for jacobians in self._rounded():
            for entry, wide in (self.wide or {}).items():
                moved = (jacobians[entry] - wide).abs().nan_to_num(0, 0, 0)
                scatter[entry] = scatter[entry].maximum(moved)
        return scatter
