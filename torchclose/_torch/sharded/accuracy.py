"""Accuracy for DTensors: each rank folds its own shards, and all get the merged cells."""

import itertools
from typing import Any

import torch

from ..._core.accuracy_fold import Compared, Fold, merged
from ..._core.records import MAXIMA, SUMS
from .placement import align, beside, sharded_dim
from .transfer import all_reduce


def _stretches(runs: list[range]) -> list[tuple[slice, int]]:
    """Each run's place in the shard, and its start in the whole tensor."""
    stops = itertools.accumulate(map(len, runs))
    found = [
        (slice(stop - len(run), stop), run.start) for stop, run in zip(stops, runs, strict=True)
    ]
    return found or [(slice(0), 0)]


def cells(
    actual: torch.Tensor,
    expected: torch.Tensor,
    baseline: torch.Tensor,
    mask: torch.Tensor | None,
    *options: Any,
) -> torch.Tensor:
    """`options` are the fields of a Fold, and then an origin, which is empty."""
    aligned, fold = align(actual, expected, mask), Fold(*options[:-1])
    own_baseline = None if baseline is actual else beside(aligned, baseline)
    shards = Compared(aligned.a, aligned.b, own_baseline, aligned.mask)
    shard_shape = aligned.layout.local_shape(aligned.coordinate)
    total = merged(
        fold.cells(shards.part(shard_shape, tuple(x for x, _ in box)).placed(), [x for _, x in box])
        for box in itertools.product(*map(_stretches, aligned.runs()))
    )
    is_sharded = [sharded_dim(placement) is not None for placement in aligned.placements]
    # Of replicas the worst counts, so they meet before any shards are added up.
    for dim in sorted(range(len(is_sharded)), key=is_sharded.__getitem__):
        sums = all_reduce(total[:, SUMS], "sum" if is_sharded[dim] else "max", aligned.mesh, dim)
        total = torch.cat([sums, all_reduce(total[:, MAXIMA], "max", aligned.mesh, dim)], 1)
    return total
