"""One interface to every place where the kernels can run. Tensors come and go on the CPU."""

import torch

import torchclose
from torchclose._core.comparison import compare_under
from torchclose._core.tolerance import Tolerance


def moved(tensor, device):
    """With the same strides, alignment and lazy flags, which Tensor.to would tidy away."""
    if tensor.device == torch.device(device):
        return tensor
    memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).to(device)
    view = torch.empty(0, dtype=tensor.dtype, device=device)
    view.set_(memory.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    view = view.conj() if tensor.is_conj() else view
    return torch._neg_view(view) if tensor.is_neg() else view


class Operators:
    def __init__(self, device):
        self.device = device

    def _moved(self, a, b, tolerance):
        def beside_a(x):
            # A 0-d tensor stays behind, to be read as a scalar from the host.
            return moved(x, self.device) if isinstance(x, torch.Tensor) and x.dim() else x

        return moved(a, self.device), beside_a(b), *map(beside_a, tolerance)

    def allclose(self, a, b, tolerance):
        return bool(torchclose.allclose(*self._moved(a, b, tolerance)))

    def isclose(self, a, b, tolerance):
        return torchclose.isclose(*self._moved(a, b, tolerance)).cpu()

    def compare(self, a, b, tolerance):
        a, b, *rest = self._moved(a, b, tolerance)
        return compare_under(a, b, Tolerance(*rest))
