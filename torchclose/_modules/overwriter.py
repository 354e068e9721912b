"""Changes a run's tensors in place, and takes that back for those that outlive the run."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .._core.memory import has_plain_memory, write
from .error import cast
from .leaves import TensorLeaf


def address(tensor: torch.Tensor) -> int:
    """Equal for tensors that share their memory."""
    return tensor.untyped_storage().data_ptr()


def shares_memory(tensor: torch.Tensor, leaves: Sequence[TensorLeaf]) -> bool:
    return any(address(tensor) == address(leaf.tensor) for leaf in leaves)


def _bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Overwriter:
    def __init__(self, model: nn.Module) -> None:
        weights = (*model.parameters(), *model.buffers())
        self._weights = {address(x) for x in weights if has_plain_memory(x)}
        self._originals: weakref.WeakKeyDictionary[Any, torch.Tensor] = weakref.WeakKeyDictionary()

    def write(self, tensor: torch.Tensor, values: torch.Tensor) -> bool:
        """Whether it could: weights and expanded tensors are left alone."""
        steps = zip(tensor.stride(), tensor.shape, strict=True)
        if address(tensor) in self._weights or any(not step and n > 1 for step, n in steps):
            return False
        if (storage := tensor.untyped_storage()) not in self._originals:
            self._originals[storage] = _bytes(storage).clone()
        write(tensor, cast(values, tensor.dtype))
        return True

    def undo(self) -> None:
        for storage, original in list(self._originals.items()):
            if storage.nbytes() == len(original):
                write(_bytes(storage), original)
        self._originals.clear()
