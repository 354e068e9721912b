"""Brings tensors into the form that the kernels read."""

import functools
from collections.abc import Sequence

import torch

from .._core.sharding import is_sharded
from .._torch import host
from .._torch.context import isolated


@functools.cache
def readable_dtype(dtype: torch.dtype) -> torch.dtype | None:
    """This one if the kernels read it, else one that holds its values, if it has any."""
    with isolated():
        try:
            described = torch.empty(1, dtype=dtype, device="meta")
            torch.ops.torchclose.allclose(described, described)
        except RuntimeError:
            wide = torch.complex64 if dtype.is_complex else torch.float32
            try:
                return torch.empty(1, dtype=dtype, device="cpu").to(wide).dtype
            except RuntimeError:
                return None
    return dtype


def strided(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout == torch.jagged:
        return tensor.values()
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def readable(tensors: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """On one device and in dtypes that the kernels read. Only those that need it are copied."""
    present = [x for x in tensors if x is not None]
    first, second, *companions = present
    apart = first.device != second.device or any(
        x.device != first.device and not (x.is_cpu and x.dim() == 0) for x in companions
    )
    to_host = apart or (is_sharded(first) and not host.has_kernel(first.device))

    def converted(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.cpu() if to_host else tensor
        dtype = readable_dtype(tensor.dtype)
        return tensor if dtype in (None, tensor.dtype) else tensor.to(dtype)

    return [None if x is None else converted(x) for x in tensors]
