"""DTensors as operands. Profiles merge, so every rank draws the same conclusions in step."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from .._core.indexing import ravel, unravel
from .._core.tolerance import Tolerance
from .._torch.gather import take
from .._torch.sharded.operators import is_counted
from .._torch.sharded.placement import align
from .._torch.sharded.transfer import all_gather
from .boxes import Box, whole
from .operands import Operands, Pairs, Window
from .profile import Outputs, Request


def _windows(wanted: range, held: Sequence[range]) -> list[Window]:
    windows, passed = [], 0
    for run in held:
        first, stop = (bisect.bisect_left(wanted, end) for end in (run.start, run.stop))
        if part := wanted[first:stop]:
            moved = passed - run.start
            windows.append(Window(range(part.start + moved, part.stop + moved, part.step), first))
        passed += len(run)
    return windows


class ShardedOperands(Operands):
    is_whole = False

    def __init__(self, actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> None:
        self._aligned = aligned = align(actual, expected, tolerance.mask, tolerance.atol_tensor)
        super().__init__(aligned.a, aligned.b, aligned.local(tolerance))
        self.shape, self.box = aligned.shape, whole(aligned.shape)
        self.given = actual, expected, tolerance.mask
        # Of replicas, only the one that compare counts holds anything.
        self._is_counted = is_counted(aligned, tolerance)
        self._held = aligned.runs()

    def fold(self, box: Box, request: Request, numbers: Sequence[Any] = ()) -> Outputs:
        pieces = list(itertools.product(*map(_windows, box, self._held))) * self._is_counted
        nothing = (Window(range(0), 0),) * len(box)
        fold = self._fold
        own = Outputs.merged([fold(box, piece, request, numbers) for piece in pieces or [nothing]])
        if not box and not self._is_counted:  # a 0-d window cannot be empty
            own = Outputs(own.cells * 0, own.notable.fill_(-1), own.histogram * 0)
        for row, index in enumerate(own.notable[:, 1].tolist()):
            if index >= 0:
                local = unravel(index, self.actual.shape)
                own.notable[row, 1] = ravel(self._aligned.global_index(local), self.shape)
        words = torch.cat([x.view(torch.int64).flatten() for x in own])
        ranks = all_gather(words, self._aligned.mesh).split([x.numel() for x in own], 1)
        fields = (x.view(y.dtype).view(-1, *y.shape) for x, y in zip(ranks, own, strict=True))
        total = Outputs.merged(list(map(Outputs, *fields)))
        return Outputs(*(x.to(self.device) for x in total))

    def at(self, positions: torch.Tensor) -> Pairs:
        """Every rank gets them all."""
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
