"""Brings two DTensors into placements under which each rank can compare its own shards."""

from dataclasses import dataclass

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from ..._core.indexing import Index


def _chunk(size: int, parts: int, part: int) -> range:
    """As torch.chunk cuts: the last parts may be short or empty."""
    step = -(-size // parts)
    return range(min(part * step, size), min((part + 1) * step, size))


def _held(size: int, placement: Placement, ranks: int, rank: int) -> list[range]:
    """The positions that a rank holds. FSDP2 over tensor parallelism chunks each chunk."""
    groups = getattr(placement, "split_factor", 1)
    outer = (_chunk(size, groups, group) for group in range(groups))
    inner = ((group, _chunk(len(group), ranks, rank)) for group in outer)
    return [group[part.start : part.stop] for group, part in inner]


def sharded_dim(placement: Placement) -> int | None:
    return getattr(placement, "dim", None)


@dataclass(frozen=True)
class Aligned:
    a: torch.Tensor  # this rank's shards
    b: torch.Tensor
    mesh: DeviceMesh
    placements: tuple[Placement, ...]  # of the broadcast result
    shape: torch.Size

    def global_index(self, local: Index) -> Index:
        sizes = list(self.shape)
        cuts = []
        for mesh_dim, placement in enumerate(self.placements):
            if (dim := sharded_dim(placement)) is not None:
                ranks, rank = self.mesh.size(mesh_dim), self.mesh.get_local_rank(mesh_dim)
                held = _held(sizes[dim], placement, ranks, rank)
                sizes[dim] = sum(map(len, held))
                cuts.append((dim, held))
        index = list(local)
        for dim, held in reversed(cuts):
            for run in held:
                if index[dim] < len(run):
                    index[dim] = run[index[dim]]
                    break
                index[dim] -= len(run)
        return tuple(index)


def _common_mesh(a: torch.Tensor, b: torch.Tensor) -> DeviceMesh:
    """Every rank sees the same metadata, so every rank raises, and before any collective."""
    for name, tensor in (("a", a), ("b", b)):
        if not isinstance(tensor, DTensor) and tensor.dim() > 0:
            raise RuntimeError(
                f"torchclose: expected `{name}` to be a DTensor like the other operand, or 0-d, "
                f"but got a plain tensor of shape {tuple(tensor.shape)}"
            )
    meshes = [x.device_mesh for x in (a, b) if isinstance(x, DTensor)]
    first, last = meshes[0], meshes[-1]
    if first.device_type != last.device_type or first.mesh.tolist() != last.mesh.tolist():
        raise RuntimeError(
            "torchclose: expected `a` and `b` on one device mesh, but got "
            f"{first.device_type} ranks {first.mesh.tolist()} and "
            f"{last.device_type} ranks {last.mesh.tolist()}"
        )
    if first.get_coordinate() is None:
        raise RuntimeError(
            f"torchclose: expected to be called on the mesh's ranks {first.mesh.tolist()}, "
            f"but this is rank {torch.distributed.get_rank()}"
        )
    return first


def _own_dim(tensor: torch.Tensor, shape: torch.Size, dim: int) -> int | None:
    """The tensor's dimension that spans `dim` of the result; None if it is broadcast along it."""
    own = dim - (len(shape) - tensor.dim())
    return own if own >= 0 and tensor.shape[own] == shape[dim] else None


def _result_placement(operands: list[DTensor], shape: torch.Size, mesh_dim: int) -> Placement:
    for tensor in operands:
        own = sharded_dim(tensor.placements[mesh_dim])
        dim = None if own is None else own + len(shape) - tensor.dim()
        if dim is None or _own_dim(tensor, shape, dim) is None:
            continue
        # Cutting a replica down to the other operand's shard would leave most of it unchecked.
        if not any(
            other.placements[mesh_dim].is_replicate() and _own_dim(other, shape, dim) is not None
            for other in operands
        ):
            return Shard(dim)
    return Replicate()


def _local(tensor: torch.Tensor, shape: torch.Size, result: tuple[Placement, ...]) -> torch.Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    dims = (sharded_dim(placement) for placement in result)
    own_dims = (None if dim is None else _own_dim(tensor, shape, dim) for dim in dims)
    wanted = [Replicate() if own is None else Shard(own) for own in own_dims]
    return tensor.redistribute(placements=wanted).to_local()


@torch.no_grad()
def align(a: torch.Tensor, b: torch.Tensor) -> Aligned:
    mesh = _common_mesh(a, b)
    operands = [x for x in (a, b) if isinstance(x, DTensor)]
    first, last = operands[0], operands[-1]
    if (
        first.shape == last.shape
        and first.placements == last.placements
        and not any(placement.is_partial() for placement in first.placements)
    ):
        a, b = (x.to_local() if isinstance(x, DTensor) else x for x in (a, b))
        return Aligned(a, b, mesh, tuple(first.placements), first.shape)
    # The operator's own check of the shapes, and its message.
    shape = torch.ops.torchclose.isclose(
        *(torch.empty(x.shape, device="meta") for x in (a, b))
    ).shape
    result = tuple(_result_placement(operands, shape, mesh_dim) for mesh_dim in range(mesh.ndim))
    return Aligned(_local(a, shape, result), _local(b, shape, result), mesh, result, shape)
