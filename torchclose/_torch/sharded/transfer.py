"""Moves data between ranks, whatever dtypes and devices the backend lacks.

The collectives are the functional ones, which torch.compile can trace.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from ..._core.dtypes import is_float8
from ..private import required

_collectives = torch.ops._c10d_functional

# Every backend sends these. Any other dtype travels as bytes.
_SENT_AS_THEY_ARE = (torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64)
# Neither gloo nor NCCL can reduce the dtypes on the left.
_REDUCED_AS = {
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.complex32: torch.complex64,
}


def _groups(mesh: DeviceMesh) -> list[dist.ProcessGroup]:
    """Looks up the mesh's groups by name, since torch.compile's stand-in for a mesh has none."""
    resolve = required("torch._C._distributed_c10d._resolve_process_group", "a DTensor")
    return [resolve(name) for name in mesh._dim_group_names]


def _sendable(tensor: torch.Tensor, mesh: DeviceMesh, group: dist.ProcessGroup) -> torch.Tensor:
    """Returns the tensor on a device that the group serves. Every rank picks the same device."""
    served = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
    return tensor.to(mesh.device_type if mesh.device_type in served else served[0])


def all_reduce(tensor: torch.Tensor, reduction: str, mesh: DeviceMesh, dim: int) -> torch.Tensor:
    """Reduces a tensor over the ranks along one dimension of the mesh."""
    group = _groups(mesh)[dim]
    sent = _sendable(tensor, mesh, group).contiguous()
    return _collectives.wait_tensor(_collectives.all_reduce(sent, reduction, group.group_name))  # type: ignore[no-any-return]


def all_true(verdict: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """Whether a 0-d bool tensor is True on every rank of the mesh."""
    least = verdict.to(torch.uint8)
    for dim in range(mesh.ndim):
        least = all_reduce(least, "min", mesh, dim)
    return least.bool()


def _pack(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor that any backend can send, if need be with bytes as a last dimension."""
    if tensor.dtype in _SENT_AS_THEY_ARE:
        return tensor.resolve_neg().contiguous()
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1, 1)
    return flat.view(torch.uint8).view(*tensor.shape, tensor.itemsize)


def _unpack(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype in _SENT_AS_THEY_ARE:
        return data
    return data.contiguous().view(-1).view(dtype).view(data.shape[:-1])


def all_gather(tensor: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """Returns every rank's tensor, stacked on the CPU in the row-major order of the mesh.

    All ranks must give one shape and dtype, on any device.
    """
    stack = _pack(tensor[None])
    for group in reversed(_groups(mesh)):
        pending = _collectives.all_gather_into_tensor(
            _sendable(stack, mesh, group), group.size(), group.group_name
        )
        stack = _collectives.wait_tensor(pending)
    return _unpack(stack.cpu(), tensor.dtype)


def from_shard(
    shard: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]
) -> DTensor:
    """Returns the DTensor of `shape` that has this shard, which is copied to the mesh's device."""
    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(
        shard.contiguous(), mesh, placements, shape=whole.shape, stride=whole.stride()
    )


def _reduction_dtype(dtype: torch.dtype, reductions: set[str]) -> torch.dtype:
    if dtype == torch.uint64 and reductions == {"sum"}:
        return torch.int64  # which wraps around to the same bits
    return torch.float32 if is_float8(dtype) else _REDUCED_AS.get(dtype, dtype)


def shard_under(tensor: DTensor, placements: Sequence[Placement]) -> torch.Tensor:
    """Returns this rank's shard under other placements, on the device of the shard that it has."""
    shard: torch.Tensor = tensor.to_local()
    if tuple(placements) == tuple(tensor.placements):
        return shard

    def moved(carrier: torch.Tensor) -> torch.Tensor:
        shape = (*tensor.shape, *carrier.shape[tensor.dim() :])
        whole = from_shard(carrier, tensor.device_mesh, tensor.placements, shape)
        result = whole.redistribute(placements=placements).to_local()
        return _collectives.wait_tensor(result).to(shard.device)  # type: ignore[no-any-return]

    if reductions := {p.reduce_op for p in tensor.placements if p.is_partial()}:  # type: ignore[attr-defined]
        return moved(shard.to(_reduction_dtype(shard.dtype, reductions))).to(shard.dtype)
    return _unpack(moved(_pack(shard)), shard.dtype)
