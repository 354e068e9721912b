"""Batching rules: one result for each sample."""

from typing import Any

import torch

from .._core import library  # noqa: F401 - the rules need its operators

_ops = torch.ops.torchclose

# Small samples share a mask of at most this many bytes; large ones need none.
_MASK_BYTES = 1 << 18
_LARGE_SAMPLE = 1 << 15

_BatchDims = tuple[int | None, ...]


def _batch_first(
    size: int, dims: _BatchDims, a: torch.Tensor, b: torch.Tensor
) -> list[torch.Tensor]:
    """Views with the batch in front, and samples of equal rank behind it."""
    moved = [
        x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)
        for x, dim in ((a, dims[0]), (b, dims[1]))
    ]
    rank = max(x.dim() for x in moved)
    views = [x[(slice(None),) + (None,) * (rank - x.dim())] for x in moved]
    # An unbatched CPU scalar may stand beside a tensor on any device, but only while it is 0-d.
    if a.device != b.device:
        if dims[0] is None and a.dim() == 0:
            views[0] = views[0].to(b.device)
        elif dims[1] is None and b.dim() == 0:
            views[1] = views[1].to(a.device)
    return views


@torch.library.register_vmap("torchclose::isclose")  # type: ignore[untyped-decorator]
def _isclose(
    info: Any, dims: _BatchDims, a: torch.Tensor, b: torch.Tensor, *tolerance: Any
) -> tuple[torch.Tensor, int]:
    return _ops.isclose(*_batch_first(info.batch_size, dims, a, b), *tolerance), 0


@torch.library.register_vmap("torchclose::allclose")  # type: ignore[untyped-decorator]
def _allclose(
    info: Any, dims: _BatchDims, a: torch.Tensor, b: torch.Tensor, *tolerance: Any
) -> tuple[torch.Tensor, int]:
    a, b = _batch_first(info.batch_size, dims, a, b)
    sample = torch.broadcast_tensors(a, b)[0].shape[1:].numel()
    if sample >= _LARGE_SAMPLE and info.batch_size > 0:
        return torch.stack([_ops.allclose(x, y, *tolerance) for x, y in zip(a, b, strict=True)]), 0
    group = _MASK_BYTES // max(sample, 1)
    verdicts = [
        _ops.isclose(x, y, *tolerance).reshape(len(x), sample).all(1)
        for x, y in zip(a.split(group), b.split(group), strict=True)
    ]
    return torch.cat(verdicts), 0


@torch.library.register_vmap("torchclose::compare")  # type: ignore[untyped-decorator]
def _compare(
    info: Any, dims: _BatchDims, a: torch.Tensor, b: torch.Tensor, *tolerance: Any
) -> tuple[tuple[torch.Tensor, torch.Tensor], tuple[int, int]]:
    samples = zip(*_batch_first(info.batch_size, dims, a, b), strict=True)
    counts, figures = zip(*(_ops.compare(x, y, *tolerance) for x, y in samples), strict=True)
    return (torch.stack(counts), torch.stack(figures)), (0, 0)
