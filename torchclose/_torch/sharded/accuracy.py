"""Accuracy for DTensors: each rank folds its own shards, and all get the merged cells."""

from typing import Any

import torch

from ..._core.accuracy_fold import Compared, Fold
from ..._core.records import MAXIMA, SUMS
from .placement import align, beside, sharded_dim
from .transfer import all_reduce


def cells(
    actual: torch.Tensor,
    expected: torch.Tensor,
    baseline: torch.Tensor,
    mask: torch.Tensor | None,
    *options: Any,
) -> torch.Tensor:
    """Runs the operator _accuracy on DTensors, and returns the same plain cells on every rank.

    `options` are the fields of a Fold, and then an origin, which is empty.
    """
    aligned, fold = align(actual, expected, mask), Fold(*options[:-1])
    own_baseline = None if baseline is actual else beside(aligned, baseline)
    shards = Compared(aligned.a, aligned.b, own_baseline, aligned.mask)
    total = fold.cells(shards.placed(), aligned.runs())
    is_sharded = [sharded_dim(placement) is not None for placement in aligned.placements]
    # Of replicas the worst counts, so they meet before any shards are added up.
    for dim in sorted(range(len(is_sharded)), key=is_sharded.__getitem__):
        sums = all_reduce(total[:, SUMS], "sum" if is_sharded[dim] else "max", aligned.mesh, dim)
        total = torch.cat([sums, all_reduce(total[:, MAXIMA], "max", aligned.mesh, dim)], 1)
    return total
