"""Where a tensor's values lie, and which bits they have."""

import contextlib
from collections.abc import Sequence

import torch

# For each size in bytes, a dtype that shows an element's bits and that every device can index.
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def has_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values lie in one strided storage."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_special = is_wrapper or torch.nn.parameter.is_lazy(tensor) or tensor.is_nested
    return not (is_special or tensor.is_quantized or tensor.is_meta) and (
        tensor.layout == torch.strided
    )


def strided(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the values of a sparse, nested or quantized tensor as an ordinary tensor.

    A nested tensor's parts are flattened and joined. An ordinary tensor is returned as it is.
    """
    if tensor.is_nested:
        return torch.cat([part.reshape(-1) for part in tensor.unbind()])
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Returns the number of elements from a tensor's first in memory to its last."""
    return 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True)) if all(shape) else 0


def addresses(tensor: torch.Tensor) -> range:
    """Returns the addresses from the first byte of a tensor with plain memory to its last."""
    start = tensor.data_ptr()
    return range(start, start + span(tensor.shape, tensor.stride()) * tensor.itemsize)


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether two elements of a tensor may lie at one address, as after `expand`."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return tensor.numel() > 0
        reach += stride * (size - 1)
    return False


def share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether an element of one lies on an element of the other.

    The parts of `qkv.chunk(3, -1)` alternate in memory, and share none.
    """
    if not (has_plain_memory(a) and has_plain_memory(b) and a.device == b.device):
        return False
    of_a, of_b = addresses(a), addresses(b)
    if max(of_a.start, of_b.start) >= min(of_a.stop, of_b.stop):
        return False
    if of_a.start == of_b.start or (a.is_contiguous() and b.is_contiguous()):
        return True
    start = min(of_a.start, of_b.start)
    is_used = torch.zeros(max(of_a.stop, of_b.stop) - start, dtype=torch.bool, device="cpu")

    def bytes_of(x: torch.Tensor) -> torch.Tensor:
        strides = [step * x.itemsize for step in x.stride()]
        return is_used.as_strided((*x.shape, x.itemsize), (*strides, 1), x.data_ptr() - start)

    bytes_of(a).fill_(True)
    return bool(bytes_of(b).any())


def write(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Copies `values` into `tensor` without autograd seeing it.

    Unlike `copy_`, it also accepts an inference tensor and an expanded one.
    """
    target, values = tensor.data, values.data
    if target.layout == torch.strided and 0 in target.stride():
        once = tuple(slice(None if step else 1) for step in target.stride())
        target, values = target[once], values.expand(target.shape)[once]
    # Only where it must, since an interrupt can keep the mode from ending.
    with torch.inference_mode() if tensor.is_inference() else contextlib.nullcontext():
        target.copy_(values)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(BITS[tensor.itemsize])


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two strided tensors have one dtype, device and shape, and the same bits.

    So a NaN equals itself, and 0.0 differs from -0.0. It waits for the device.
    """
    is_alike = a.dtype == b.dtype and a.device == b.device
    return is_alike and torch.equal(_bits(a.data), _bits(b.data))
