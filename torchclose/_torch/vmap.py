"""Batching rules: one result for each sample."""

from typing import Any

import torch

from .._core import library  # noqa: F401 - the rules need its operators
from .._core.devices import device_for
from .private import has_registered_kernel

_ops = torch.ops.torchclose

# Small samples share verdicts of at most this many bytes; large ones need none.
_VERDICT_BYTES = 1 << 18
_LARGE_SAMPLE = 1 << 15

_BatchDims = tuple[int | None, ...]


def _batch_first(size: int, dims: _BatchDims, arguments: tuple[Any, ...]) -> list[Any]:
    """Returns the arguments, each tensor as a view with the batch first and the operands' rank."""
    operands = arguments[:2]
    rank = max(x.dim() + (dim is None) for x, dim in zip(operands, dims, strict=False))
    device = device_for(*operands)

    def batched(tensor: torch.Tensor, dim: int | None) -> torch.Tensor:
        if dim is not None:
            tensor = tensor.movedim(dim, 0)
        else:
            # A CPU scalar may stand beside a tensor on any device, but only while it is 0-d.
            tensor = tensor.to(device) if tensor.is_cpu and tensor.dim() == 0 else tensor
            tensor = tensor.expand(size, *tensor.shape)
        return tensor[(slice(None),) + (None,) * (rank - tensor.dim())]

    return [
        batched(x, dim) if isinstance(x, torch.Tensor) else x
        for x, dim in zip(arguments, dims, strict=True)
    ]


def _part(arguments: list[Any], samples: int | slice) -> list[Any]:
    return [x[samples] if isinstance(x, torch.Tensor) else x for x in arguments]


def _isclose(info: Any, dims: _BatchDims, *given: Any) -> tuple[torch.Tensor, int]:
    return _ops.isclose(*_batch_first(info.batch_size, dims, given)), 0


def _allclose(info: Any, dims: _BatchDims, *given: Any) -> tuple[torch.Tensor, int]:
    size = info.batch_size
    arguments = _batch_first(size, dims, given)
    sample = torch.broadcast_tensors(*arguments[:2])[0].shape[1:].numel()
    if sample >= _LARGE_SAMPLE and size > 0:
        return torch.stack([_ops.allclose(*_part(arguments, i)) for i in range(size)]), 0
    step = max(_VERDICT_BYTES // max(sample, 1), 1)
    groups = (_part(arguments, slice(i, i + step)) for i in range(0, max(size, 1), step))
    verdicts = [_ops.isclose(*group).reshape(len(group[0]), sample).all(1) for group in groups]
    return torch.cat(verdicts), 0


def _compare(info: Any, dims: _BatchDims, *given: Any) -> tuple[tuple[Any, ...], tuple[int, int]]:
    arguments = _batch_first(info.batch_size, dims, given)
    if info.batch_size == 0:
        return tuple(x.new_empty(0, len(x)) for x in _ops.compare(*arguments)), (0, 0)
    samples = [_ops.compare(*_part(arguments, i)) for i in range(info.batch_size)]
    return tuple(map(torch.stack, zip(*samples, strict=True))), (0, 0)


for _name, _rule in {"allclose": _allclose, "isclose": _isclose, "compare": _compare}.items():
    # The dispatcher keeps the rules of an earlier import of this package.
    if not has_registered_kernel(f"torchclose::{_name}", "FuncTorchBatched"):
        torch.library.register_vmap(f"torchclose::{_name}", _rule)
