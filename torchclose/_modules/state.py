"""Undoes what a run does to a model and to the random generators."""

import random
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from .error import cast, is_same
from .tree import is_plain


def address(tensor: torch.Tensor) -> int:
    """Equal for tensors that share their memory."""
    return tensor.untyped_storage().data_ptr()


def _write(tensor: torch.Tensor, values: torch.Tensor) -> None:
    # Unseen by autograd, which may have saved the tensor, and allowed for inference tensors.
    with torch.inference_mode():
        tensor.data.copy_(values)


def _restore_tensor(tensor: torch.Tensor, memory: torch.Tensor, values: torch.Tensor) -> None:
    if (address(tensor), tensor.shape) != (address(memory), memory.shape):
        tensor.data = memory
    if not is_same(tensor, values):
        _write(tensor, values)


def _restore_container(container: Any, items: list[Any]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)


def _restore_dict(container: dict[Any, Any], items: dict[Any, Any]) -> None:
    # Some subclasses of dict refuse every change.
    if list(container) != list(items) or any(container[k] is not v for k, v in items.items()):
        container.clear()
        for key, item in items.items():
            container[key] = item


def _save_model(model: nn.Module, undo: ExitStack) -> None:
    """Attributes, the containers among them, and the values of all tensors but parameters."""
    pending: list[Any] = [vars(module) for module in model.modules()]
    # The one kind of parameter that PyTorch's own layers change as they run.
    pending += [m.weight.data for m in model.modules() if _is_renormed(m)]
    seen = {}
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            if not isinstance(value, nn.Parameter) and is_plain(value):
                undo.callback(_restore_tensor, value, value.data, value.detach().clone())
        elif isinstance(value, dict):
            undo.callback(_restore_dict, value, dict(value))
            pending += value.values()
        elif isinstance(value, list | set | deque | tuple):
            if type(value) in (list, set, deque):
                undo.callback(_restore_container, value, list(value))
            pending += value
        elif isinstance(value, torch.Generator):
            undo.callback(value.set_state, value.get_state())


def _is_renormed(module: Any) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None


def _save_generators(model: nn.Module, undo: ExitStack) -> None:
    undo.callback(random.setstate, random.getstate())
    if numpy := sys.modules.get("numpy"):
        undo.callback(numpy.random.set_state, numpy.random.get_state())
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    devices = {x.device for x in (*model.parameters(), *model.buffers()) if not x.is_cpu}
    if torch.cuda.is_initialized():
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    for device in devices:
        backend = torch.get_device_module(device)
        undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        _save_generators(model, undo)
        _save_model(model, undo)
        yield


class Overwriter:
    """Changes a run's tensors in place, and takes that back for those that outlive the run."""

    def __init__(self, model: nn.Module) -> None:
        weights = (*model.parameters(), *model.buffers())
        self._weights = {address(x) for x in weights if is_plain(x)}
        self._originals: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def write(self, tensor: torch.Tensor, values: torch.Tensor) -> bool:
        """Whether it could: weights and expanded tensors are left alone."""
        steps = zip(tensor.stride(), tensor.shape, strict=True)
        if address(tensor) in self._weights or any(not step and n > 1 for step, n in steps):
            return False
        if (storage := tensor.untyped_storage()) not in self._originals:
            self._originals[storage] = storage.clone()
        _write(tensor, cast(values, tensor.dtype))
        return True

    def undo(self) -> None:
        for storage, original in list(self._originals.items()):
            if storage.nbytes() == original.nbytes():
                storage.copy_(original)
        self._originals.clear()
