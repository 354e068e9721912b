"""Reads single elements of any tensor."""

import torch

from .._core.devices import sent_to
from .._core.indexing import unravel
from .._core.memory import BITS
from .private import required

_INDEXED_AS_THEY_ARE = {
    *(torch.bool, *BITS.values(), torch.complex64, torch.complex128),
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64),
}


def take(tensor: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Returns the elements at row-major `positions`, on the tensor's device.

    Unlike torch.take, it serves every dtype and device, and does not copy a lazy view.
    """
    if tensor.is_conj():
        return take(tensor.conj(), positions).conj().resolve_conj()
    if tensor.is_neg():
        return -take(required("torch._neg_view", "reading a negated view")(tensor), positions)
    if tensor.dtype not in _INDEXED_AS_THEY_ARE:
        return take(tensor.view(BITS[tensor.itemsize]), positions).view(tensor.dtype)
    if tensor.is_contiguous():
        flat = sent_to(tensor.device, positions).flatten()
        return tensor.view(-1).index_select(0, flat).view(positions.shape)
    if tensor.device.type in ("cpu", "cuda"):
        return tensor.take(sent_to(tensor.device, positions))
    return tensor[tuple(sent_to(tensor.device, x) for x in unravel(positions, tensor.shape))]
