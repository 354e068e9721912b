"""The operators on DTensors: a local call, then one small collective for each mesh dimension."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate

from ..._core.dtypes import both_integer
from ..._core.indexing import ravel, unravel
from .placement import Aligned, align, sharded_dim

_ops = torch.ops.torchclose

# The leading fields of a record in csrc/core/record.h. As integers, the bits of a float that is
# not negative keep its order.
_WORST_INDEX, _MISMATCHES, _NONFINITE_MISMATCHES, _MAX_ULP, _TOLERANCE_USED = range(5)


def _replicated(tensor: torch.Tensor, aligned: Aligned) -> DTensor:
    return DTensor.from_local(tensor, aligned.mesh, [Replicate()] * aligned.mesh.ndim)


def allclose(a: torch.Tensor, b: torch.Tensor, *tolerance: Any, **named: Any) -> DTensor:
    aligned = align(a, b)
    verdict = _ops.allclose(aligned.a, aligned.b, *tolerance, **named).to(torch.uint8)
    # Over replicas too: one that is wrong on one rank must fail on all.
    for group in aligned.mesh.get_all_groups():
        dist.all_reduce(verdict, dist.ReduceOp.MIN, group)
    return _replicated(verdict.bool(), aligned)


def isclose(a: torch.Tensor, b: torch.Tensor, *tolerance: Any, **named: Any) -> DTensor:
    aligned = align(a, b)
    return DTensor.from_local(
        _ops.isclose(aligned.a, aligned.b, *tolerance, **named).contiguous(),
        aligned.mesh,
        aligned.placements,
        shape=aligned.shape,
        stride=torch.empty(aligned.shape, device="meta").stride(),
    )


def _gather_records(aligned: Aligned, *tolerance: Any, **named: Any) -> torch.Tensor:
    """Every rank's record with a global index, on the CPU, in the row-major order of the mesh."""
    records = _ops._record(aligned.a, aligned.b, *tolerance, **named)
    worst = int(records[0, _WORST_INDEX])
    if worst >= 0:
        local = unravel(worst, torch.broadcast_tensors(aligned.a, aligned.b)[0].shape)
        records[0, _WORST_INDEX] = ravel(aligned.global_index(local), aligned.shape)
    for group in reversed(aligned.mesh.get_all_groups()):
        parts = [torch.empty_like(records) for _ in range(group.size())]
        dist.all_gather(parts, records, group)
        records = torch.cat(parts)
    return records.cpu()  # type: ignore[no-any-return]


def _worst_replicas(aligned: Aligned, records: torch.Tensor) -> list[int]:
    """For each shard, the position in the mesh of the one replica that counts."""
    badness = records[:, [_NONFINITE_MISMATCHES, _MISMATCHES, _TOLERANCE_USED]].tolist()
    is_sharded = [sharded_dim(placement) is not None for placement in aligned.placements]
    replicas: dict[tuple[int, ...], list[int]] = {}
    for position in range(len(records)):
        coordinate = unravel(position, aligned.mesh.shape)
        shard = tuple(at for at, keep in zip(coordinate, is_sharded, strict=True) if keep)
        replicas.setdefault(shard, []).append(position)
    return [max(positions, key=badness.__getitem__) for positions in replicas.values()]


def compare(a: torch.Tensor, b: torch.Tensor, *tolerance: Any, **named: Any) -> tuple[DTensor, ...]:
    aligned = align(a, b)
    records = _gather_records(aligned, *tolerance, **named)
    statistics = _ops._summarize(
        records[_worst_replicas(aligned, records)],
        aligned.shape.numel(),
        both_integer(a, b),
    )
    return tuple(_replicated(x.to(aligned.mesh.device_type), aligned) for x in statistics)
