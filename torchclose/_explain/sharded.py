"""DTensors as operands. Profiles merge, so every rank draws the same conclusions in step."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from .._core.indexing import ravel, unravel
from .._core.tolerance import Tolerance
from .._torch.sharded.operators import is_counted
from .._torch.sharded.placement import align
from .._torch.sharded.transfer import all_gather
from .boxes import Box, whole
from .operands import Operands, Pair, Window, take
from .profile import Outputs, Request, Term

# The rows of a Notable in csrc/core/profile_notable.h that compete with each other.
_CONTESTS = range(0, 1), range(1, 2), range(2, 3), range(3, 6)


def _merged(parts: Sequence[Outputs]) -> Outputs:
    cells, notable, histogram = map(torch.stack, zip(*parts, strict=True))
    total = cells.sum(0)
    total[Term.MOST_USED] = cells[:, Term.MOST_USED].amax(0)
    rows, leaders = notable.tolist(), []
    for contest in _CONTESTS:
        entries = [part[row] for part in rows for row in contest]
        leaders += sorted(entries, key=lambda entry: (-entry[0], entry[1]))[: len(contest)]
    return Outputs(total, notable.new_tensor(leaders), histogram.sum(0))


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
        # Of replicas, only the one that compare counts holds anything.
        self._is_counted = is_counted(aligned, tolerance)
        self._held = aligned.runs()

    def _fold_box(self, box: Box, request: Request, coefficients: Sequence[Any]) -> Outputs:
        pieces = list(itertools.product(*map(_windows, box, self._held))) * self._is_counted
        nothing = (Window(range(0), 0),) * len(box)
        fold = self._fold
        own = _merged([fold(box, piece, request, coefficients) for piece in pieces or [nothing]])
        if not box and not self._is_counted:  # a 0-d window cannot be empty
            own = Outputs(own.cells * 0, own.notable.fill_(-1), own.histogram * 0)
        for row, index in enumerate(own.notable[:, 1].tolist()):
            if index >= 0:
                local = unravel(index, self.actual.shape)
                own.notable[row, 1] = ravel(self._aligned.global_index(local), self.shape)
        words = torch.cat([x.view(torch.int64).flatten() for x in own])
        parts = [
            Outputs(
                *(
                    x.view(like.dtype).view(like.shape)
                    for x, like in zip(rank.split([x.numel() for x in own]), own, strict=True)
                )
            )
            for rank in all_gather(words, self._aligned.mesh)
        ]
        return Outputs(*(x.to(self.device) for x in _merged(parts)))

    def _local_position(self, position: int) -> int | None:
        index = unravel(position, self.shape)
        found = [
            _windows(range(at, at + 1), held) for at, held in zip(index, self._held, strict=True)
        ]
        if not self._is_counted or not all(found):
            return None
        return ravel([windows[0].positions.start for windows in found], self.actual.shape)

    def pairs_at(self, positions: Sequence[int]) -> list[Pair]:
        local, mesh = list(map(self._local_position, positions)), self._aligned.mesh
        is_here = torch.tensor([at is not None for at in local], device="cpu")
        owners = all_gather(is_here, mesh).byte().argmax(0).tolist()
        indices = torch.tensor([at or 0 for at in local], dtype=torch.int64, device=self.device)
        columns = []
        for x in (self.actual, self.expected, self.tolerance.mask):
            if x is not None:
                values = all_gather(
                    take(x, indices) if x.numel() else x.new_empty(len(local)), mesh
                ).tolist()
                columns.append([values[owner][i] for i, owner in enumerate(owners)])
        return list(map(Pair, *columns))
