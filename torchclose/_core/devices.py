"""Where tensors are compared, and what that device can do. Every feature asks here."""

import functools
from typing import Any

import torch

from . import operators
from .library import BUILD

HOST = torch.device("cpu")


def device_for(*values: Any) -> torch.device:
    """The first accelerator among these tensors, so that nothing large goes to the host."""
    return next((x.device for x in values if isinstance(x, torch.Tensor) and not x.is_cpu), HOST)


def moved_to(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """The operators read a 0-d tensor from the host, whatever device the others are on."""
    return tensor if tensor.is_cpu and tensor.dim() == 0 else tensor.to(device)


@functools.cache
def has_kernel(device: torch.device) -> bool:
    if device.type != "cuda":
        return device.type in ("cpu", "meta")
    if not BUILD.CUDA_ARCHITECTURES or torch.version.hip is not None:
        return False
    # Only a launch tells whether the driver takes one of the architectures that were built.
    probe = torch.empty(1, device=device)
    try:
        operators.allclose(probe, probe)
    except RuntimeError as error:
        if any(cause in str(error) for cause in ("no kernel image", "PTX")):
            return False
        raise
    return True


@functools.cache
def has_float64(device: torch.device) -> bool:
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def device_with_float64(device: torch.device) -> torch.device:
    return device if has_float64(device) else HOST
