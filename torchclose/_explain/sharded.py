"""DTensors as operands. Profiles merge, so every rank scattered the same conclusions in step."""

from collections.abc import Sequence
from typing import Any

import torch

from .._core.indexing import ravel
from .._core.tolerance import Tolerance
from .._torch.gather import take
from .._torch.sharded.operators import counted_positions
from .._torch.sharded.placement import align
from .._torch.sharded.transfer import all_gather
from .boxes import Box, whole
from .operands import Operands, Pairs
from .profile import Outputs, Request


class ShardedOperands(Operands):
    """Operands that are DTensors. Every rank must make the same calls, and gets the same results.

    `shape` and `box` are those of the whole tensors, while `actual` and `expected` are shards.
    """

    is_whole = False

    def __init__(self, actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> None:
        self._aligned = aligned = align(actual, expected, tolerance.mask, tolerance.atol_tensor)
        super().__init__(aligned.a, aligned.b, aligned.local(tolerance))
        self.shape, self.box = aligned.shape, whole(aligned.shape)
        self.given = actual, expected, tolerance.mask
        # Of replicas, only the one that compare counts is read.
        self._counted = counted_positions(aligned, tolerance)
        self._is_counted = ravel(aligned.coordinate, aligned.mesh.shape) in self._counted
        self._held = aligned.runs()

    def fold(self, box: Box, request: Request, coefficients: Sequence[Any] = ()) -> Outputs:
        own = self._fold(box, request, coefficients, self._held)
        words = torch.cat([x.view(torch.int64).flatten() for x in own])
        gathered = all_gather(words, self._aligned.mesh)[self._counted]
        ranks = gathered.split([x.numel() for x in own], 1)
        fields = (x.view(y.dtype).view(-1, *y.shape) for x, y in zip(ranks, own, strict=True))
        total = Outputs.merged(map(Outputs, *fields))
        return Outputs(*(x.to(self.device) for x in total))

    def at(self, positions: torch.Tensor) -> Pairs:
        """Returns the elements at row-major positions, on every rank."""
        local, stride = torch.zeros_like(positions), 1
        is_here = torch.full_like(positions, self._is_counted, dtype=torch.bool)
        for size, runs in zip(reversed(self.shape), reversed(self._held), strict=True):
            index, positions = positions % size, positions // size
            is_held, passed = torch.zeros_like(is_here), 0
            for run in runs:
                is_inside = (run.start <= index) & (index < run.stop)
                local += is_inside * (index - run.start + passed) * stride
                is_held, passed = is_held | is_inside, passed + len(run)
            is_here, stride = is_here & is_held, stride * passed
        mesh, count = self._aligned.mesh, local.numel()
        owners = all_gather(is_here, mesh).byte().argmax(0).cpu()
        chosen = owners * count + torch.arange(count, device="cpu").view_as(owners)
        tensors = (x for x in (self.actual, self.expected, self.tolerance.mask) if x is not None)
        own = (take(x, local * is_here) if x.numel() else x.new_empty(local.shape) for x in tensors)
        return Pairs(*(take(all_gather(x, mesh), chosen) for x in own))
