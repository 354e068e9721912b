"""Where tensors are compared, and what that device can do. Every feature asks here."""

import functools
from typing import Any

import torch

from .library import BUILD

HOST = torch.device("cpu")
# Every device of these types has the kernels. Of the CUDA devices, each is asked.
TYPES_WITH_KERNELS = {"cpu", "meta"}
# Their matmuls and convolutions follow torch.backends.cuda and torch.backends.cudnn.
TYPES_WITH_TF32 = {"cuda"}


def device_for(*values: Any) -> torch.device:
    """Returns the device of the first tensor among the values that is not on the CPU, or HOST.

    Tensors are compared there, so that nothing large goes to the host.
    """
    return next((x.device for x in values if isinstance(x, torch.Tensor) and not x.is_cpu), HOST)


def moved_to(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor on `device`, but leaves a 0-d one on the host, where operators read it."""
    return tensor if tensor.is_cpu and tensor.dim() == 0 else sent_to(device, tensor)


def sent_to(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor on `device`.

    It does not wait for a device with the kernels, whose runtime keeps what the host sends it.
    """
    return tensor.to(device, non_blocking=tensor.is_cpu and has_kernel(device))


@functools.cache
def why_no_kernel(device: torch.device) -> str | None:
    """Returns a sentence that tells the user why a device has no kernel, or None if it has one."""
    if device.type in TYPES_WITH_KERNELS:
        return None
    if device.type != "cuda" or torch.version.hip is not None:
        return "The fast path needs tensors on the CPU or on an NVIDIA GPU."
    if not BUILD.CUDA_ARCHITECTURES:
        cause = "This build is CPU-only."
    elif of_cuda := torch.ops.torchclose._why_on_host(device):
        cause = f"This build is for {BUILD.CUDA_ARCHITECTURES}, and CUDA says: {of_cuda}."
    else:
        return None
    return (
        f"{cause} For the fast path, install torchclose from source on this machine, with "
        "TORCHCLOSE_CUDA=1 and the nvcc of a CUDA toolkit that the driver supports."
    )


def has_kernel(device: torch.device) -> bool:
    return why_no_kernel(device) is None


@functools.cache
def has_float64(device: torch.device) -> bool:
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def device_with_float64(device: torch.device) -> torch.device:
    return device if has_float64(device) else HOST
