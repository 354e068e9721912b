"""The notable elements of DTensors."""

from typing import Any

import torch
import torch.distributed as dist

from .._core.tolerance import Tolerance
from .._torch.sharded.operators import counted_positions
from .._torch.sharded.placement import align
from .elements import Notable, find_notable


def find_notable_across_ranks(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance
) -> Notable:
    aligned = align(actual, expected)
    counted = counted_positions(aligned, tolerance)
    found = [find_notable(aligned.a, aligned.b, tolerance).moved(aligned.global_index)]
    for group in reversed(aligned.mesh.get_all_groups()):
        parts: list[Any] = [None] * group.size()
        dist.all_gather_object(parts, found, group)
        found = [notable for part in parts for notable in part]
    return Notable.merge(found[position] for position in counted)
