"""Brings DTensors into placements under which each rank can compare its own shards."""

from dataclasses import dataclass, replace

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from ..._core.indexing import Index
from ..._core.tolerance import Tolerance
from ..private import required
from .layout import NOT_SHARDED, Layout
from .transfer import shard_under


def sharded_dim(placement: Placement) -> int | None:
    """Returns the tensor dimension that a placement cuts, or None if it cuts none."""
    return getattr(placement, "dim", None)


def _groups(placement: Placement) -> int:
    return getattr(placement, "split_factor", 1)


@dataclass(frozen=True)
class Aligned:
    """This rank's shards of an operator's tensors, which hold the same positions of the result.

    The shards are plain tensors that broadcast with each other. No placement is Partial.
    """

    mesh: DeviceMesh
    placements: tuple[Placement, ...]  # of the broadcast result
    shape: torch.Size
    a: torch.Tensor  # this rank's shards
    b: torch.Tensor
    mask: torch.Tensor | None = None
    atol_tensor: torch.Tensor | None = None

    @property
    def layout(self) -> Layout:
        dims = [NOT_SHARDED if dim is None else dim for dim in map(sharded_dim, self.placements)]
        return Layout(self.shape, self.mesh.shape, dims, list(map(_groups, self.placements)))

    @property
    def coordinate(self) -> Index:
        """This rank's index in the mesh, by the order in which collectives list the ranks."""
        return tuple(map(self.mesh.get_local_rank, range(self.mesh.ndim)))

    def runs(self) -> list[list[range]]:
        """Returns for each dimension the global positions that this rank holds, in local order."""
        return self.layout.runs(self.coordinate)

    def local(self, tolerance: Tolerance) -> Tolerance:
        """Returns the tolerance with this rank's shards of the mask and of the atol."""
        return tolerance._replace(mask=self.mask, atol_tensor=self.atol_tensor)


def _common_mesh(tensors: dict[str, torch.Tensor]) -> DeviceMesh:
    """Returns the one mesh of the DTensors, or raises RuntimeError.

    Every rank sees the same metadata, so every rank raises, and before any collective.
    """
    meshes = {name: x.device_mesh for name, x in tensors.items() if isinstance(x, DTensor)}
    first, mesh = next(iter(meshes.items()))
    for name, tensor in tensors.items():
        if name not in meshes and tensor.dim() > 0:
            raise RuntimeError(
                f"torchclose: expected `{name}` to be a DTensor like `{first}`, or 0-d, "
                f"but got a plain tensor of shape {tuple(tensor.shape)}"
            )
    for name, other in meshes.items():
        if other != mesh and _describe(other) != _describe(mesh):
            raise RuntimeError(
                f"torchclose: expected `{first}` and `{name}` on one device mesh, but got "
                f"{_describe(mesh)} and {_describe(other)}"
            )
    if mesh.get_coordinate() is None:
        raise RuntimeError(
            f"torchclose: expected to be called on the mesh's {_describe(mesh)}, "
            f"but this is rank {torch.distributed.get_rank()}"
        )
    return mesh


def _describe(mesh: DeviceMesh) -> str:
    # The ranks are a tensor, which would have no values while torch.compile traces.
    with required("torch.utils._python_dispatch._disable_current_modes", "a DTensor")():
        return f"{mesh.device_type} ranks {mesh.mesh.tolist()}"


def _checked_shape(tensors: dict[str, torch.Tensor]) -> torch.Size:
    """Returns the broadcast shape. It makes the operator's own checks, and raises its errors."""
    blanks = {
        name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in tensors.items()
    }
    return torch.ops.torchclose.isclose(**blanks).shape  # type: ignore[no-any-return]


def _own_dim(tensor: torch.Tensor, shape: torch.Size, dim: int | None) -> int | None:
    """Returns the tensor's dimension that spans `dim` of the result, or None if it is broadcast."""
    own = -1 if dim is None else dim - (len(shape) - tensor.dim())
    return own if own >= 0 and tensor.shape[own] == shape[own - tensor.dim()] else None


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


def _operand(
    tensor: torch.Tensor, shape: torch.Size, result: tuple[Placement, ...]
) -> torch.Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    own_dims = (_own_dim(tensor, shape, sharded_dim(placement)) for placement in result)
    return shard_under(tensor, [Replicate() if own is None else Shard(own) for own in own_dims])


def _align_operands(
    a: torch.Tensor, b: torch.Tensor, mesh: DeviceMesh, shape: torch.Size
) -> Aligned:
    operands = [x for x in (a, b) if isinstance(x, DTensor)]
    if (
        len({x.placements for x in operands}) == 1
        and all(x.shape == shape for x in operands)
        and not any(placement.is_partial() for placement in operands[0].placements)
    ):
        a, b = (x.to_local() if isinstance(x, DTensor) else x for x in (a, b))
        return Aligned(mesh, tuple(operands[0].placements), shape, a, b)
    result = tuple(_result_placement(operands, shape, mesh_dim) for mesh_dim in range(mesh.ndim))
    return Aligned(mesh, result, shape, _operand(a, shape, result), _operand(b, shape, result))


def beside(aligned: Aligned, tensor: torch.Tensor | None) -> torch.Tensor | None:
    """Returns the part of a mask, an atol or a baseline that goes with this rank's shards."""
    if not isinstance(tensor, DTensor):
        return tensor

    def fits(own: Placement, wanted: Placement) -> bool:
        dim = _own_dim(tensor, aligned.shape, sharded_dim(wanted))
        if dim is None:
            return own.is_replicate()
        return (sharded_dim(own), _groups(own)) == (dim, _groups(wanted))

    if all(map(fits, tensor.placements, aligned.placements)):
        return tensor.to_local()
    part = shard_under(tensor, [Replicate()] * aligned.mesh.ndim)
    for dim, runs in enumerate(aligned.runs()):
        if (own := _own_dim(tensor, aligned.shape, dim)) is not None:
            pieces = [part.narrow(own, run.start, len(run)) for run in runs or [range(0)]]
            part = pieces[0] if len(pieces) == 1 else torch.cat(pieces, own)
    return part


@torch.no_grad()
def align(
    a: torch.Tensor,
    b: torch.Tensor,
    mask: torch.Tensor | None = None,
    atol_tensor: torch.Tensor | None = None,
) -> Aligned:
    """Returns this rank's shards under common placements. Every rank must call it.

    The operands decide the placements, and the mask and the atol follow them. Data moves between
    ranks only where the placements differ or are Partial.
    """
    named = {"a": a, "b": b, "mask": mask, "atol_tensor": atol_tensor}
    tensors = {name: x for name, x in named.items() if x is not None}
    aligned = _align_operands(a, b, _common_mesh(tensors), _checked_shape(tensors))
    return replace(aligned, mask=beside(aligned, mask), atol_tensor=beside(aligned, atol_tensor))
