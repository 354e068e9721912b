"""Operands on a device that has no kernel, folded on the host a bounded piece at a time."""

from collections.abc import Sequence
from typing import Any

import torch

from .._core.devices import HOST
from .._core.indexing import index_in, ravel
from .._core.tolerance import Tolerance
from .._torch.host import pieces
from .boxes import Box, as_slices
from .operands import Operands, Window
from .profile import Outputs, Request


class HostOperands(Operands):
    def __init__(self, actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> None:
        super().__init__(actual, expected, tolerance)
        self.fold_device = HOST

    def fold(self, box: Box, request: Request, numbers: Sequence[Any] = ()) -> Outputs:
        inputs = self.actual, self.expected, *self.tolerance
        a, b, *rest = (x[as_slices(box)] if isinstance(x, torch.Tensor) else x for x in inputs)
        total: list[Outputs] = []
        for block, *piece in pieces(a, b, Tolerance(*rest)):
            windows = [Window(range(part.stop - part.start), part.start) for part in block]
            found = Operands(*piece)._fold(box, windows, request, numbers)
            for row, position in enumerate(found.notable[:, 1].tolist()):
                if position >= 0:
                    index = map(range.__getitem__, box, index_in(block, position))
                    found.notable[row, 1] = ravel(list(index), self.shape)
            total = [Outputs.merged([*total, found])]
        return total[0]
