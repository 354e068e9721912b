"""Which positions of a sharded tensor each rank holds. Plain arithmetic, with no communication."""

from collections.abc import Sequence
from typing import NamedTuple

from ..._core.indexing import Index

NOT_SHARDED = -1


def _chunk(size: int, parts: int, part: int) -> range:
    """Returns the positions of one part as torch.chunk cuts. The last may be short or empty."""
    step = -(-size // parts)
    return range(min(part * step, size), min((part + 1) * step, size))


def _cut(runs: list[range], part: range) -> list[range]:
    """Returns the positions in `runs` whose indices, counted through all runs, are in `part`."""
    kept, passed = [], 0
    for run in runs:
        kept.append(run[max(part.start - passed, 0) : max(part.stop - passed, 0)])
        passed += len(run)
    return [run for run in kept if run]


def _share(runs: list[range], groups: int, ranks: int, rank: int) -> list[range]:
    """Returns a rank's positions: `runs` is cut into groups, and the rank gets a chunk of each.

    Shard has one group. FSDP2 over tensor parallelism has more.
    """
    size = sum(map(len, runs))
    share = []
    for group in (_chunk(size, groups, group) for group in range(groups)):
        share += _cut(_cut(runs, group), _chunk(len(group), ranks, rank))
    return share


class Layout(NamedTuple):
    """How a tensor of `shape` is cut. The other fields have an entry for each mesh dimension."""

    shape: Sequence[int]
    ranks: Sequence[int]
    dims: Sequence[int]  # the tensor's dimension that is cut, or NOT_SHARDED
    groups: Sequence[int]

    def runs(self, coordinate: Index) -> list[list[range]]:
        """Returns for each dimension the global positions that a rank holds, in local order."""
        runs = [[range(size)] for size in self.shape]
        for ranks, dim, groups, rank in zip(*self[1:], coordinate, strict=True):  # type: ignore[call-overload]
            if dim != NOT_SHARDED:
                runs[dim] = _share(runs[dim], groups, ranks, rank)
        return runs

    def shard_of(self, coordinate: Index) -> Index:
        """Returns a key that is the same for all ranks that hold replicas of one shard."""
        return tuple(
            at for at, dim in zip(coordinate, self.dims, strict=True) if dim != NOT_SHARDED
        )
