"""Saves what a user's code may change as we run it, and puts that back whatever happens."""

import contextlib
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import nn

from .arrays import is_plain_array
from .trees import Walk, slots_of

__tracebackhide__ = True

_P = ParamSpec("_P")
_R = TypeVar("_R")

# Generators, flags and a model's hooks belong to the process, so threads take turns.
_TURN = threading.RLock()

_BACKEND_FLAGS = (
    *((torch.backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
    (torch.backends.mkldnn, "enabled"),
)
_FLAGS: tuple[tuple[Callable[[], Any], Callable[[Any], Any]], ...] = (
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
)
_UNSET = object()


class State:
    """Steps that undo changes, run last to first.

    A step is added before its change is made, and must do no harm if it runs twice, or without
    that change: an interrupt may come between any two lines.
    """

    def __init__(self) -> None:
        self._steps: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []

    def on_restore(self, step: Callable[..., Any], *args: Any) -> None:
        self._steps.append((step, args))

    def restore(self) -> None:
        """Runs every step, and only then raises the first error or interrupt."""
        errors: list[BaseException] = []
        while self._steps:
            step, args = self._steps[-1]
            try:
                step(*args)
            except KeyboardInterrupt as interrupt:
                errors.insert(0, interrupt)
                continue
            except Exception as error:
                errors.append(error)
            self._steps.pop()
        if errors:
            raise errors[0]

    def rewind(self) -> None:
        """Undoes the changes so far, and keeps the steps for the next ones."""
        for step, args in reversed(self._steps):
            step(*args)

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        self.on_restore(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def save_flags(self) -> None:
        for read, write in _FLAGS:
            self.on_restore(_restore_flag, read, write, read())
        for owner, name in _BACKEND_FLAGS:
            self.on_restore(_restore_attribute, owner, name, getattr(owner, name))
        backends: Any = torch.backends
        for owner in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul):
            self.on_restore(_restore_attribute, owner, "fp32_precision", owner.fp32_precision)

    def save_generators(self, devices: Iterable[torch.device] = ()) -> None:
        """Python's, NumPy's, the host's, those of `devices`, and of every GPU once one is used."""
        self.on_restore(random.setstate, random.getstate())
        if numpy_random := sys.modules.get("numpy.random"):
            self.on_restore(numpy_random.set_state, numpy_random.get_state())
        self.on_restore(torch.set_rng_state, torch.get_rng_state())
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        for device in {*devices, *(torch.device("cuda", index) for index in gpus)}:
            backend = getattr(torch, device.type, None)
            if backend and hasattr(backend, "get_rng_state"):
                self.on_restore(backend.set_rng_state, backend.get_rng_state(device), device)

    def save_tree(self, tree: Any, name: str = "the tree", parameters: bool = False) -> None:
        """All that `tree` holds, the global flags, and the generators of the tree's devices.

        A module's hooks, buffers and training flag are among what it holds. The values of
        parameters are copied only on request, since a model may fill most of the memory.
        """
        found = Walk(tree, name).met.values()
        self.save_flags()
        self.save_generators(x.device for x in found if isinstance(x, torch.Tensor))
        for value in found:
            if isinstance(value, torch.Tensor):
                self.save_tensor(value, parameters or not isinstance(value, nn.Parameter))
            else:
                self._save_object(value)
            # The one kind of parameter that PyTorch's own layers change as they run.
            if isinstance(value, nn.Embedding | nn.EmbeddingBag) and value.max_norm is not None:
                self.save_tensor(value.weight)

    def save_tensor(self, tensor: torch.Tensor, values: bool = True) -> None:
        """Its memory, shape and dtype, what autograd keeps on it, and its values if asked."""
        if tensor.is_leaf or tensor.retains_grad:
            self.on_restore(_restore_attribute, tensor, "grad", tensor.grad)
            if tensor.grad is not None and values:
                self.save_tensor(tensor.grad)
        if tensor.is_leaf:
            self.on_restore(_restore_attribute, tensor, "requires_grad", tensor.requires_grad)
        if has_plain_memory(tensor):
            memory = tensor.data
            self.on_restore(_restore_tensor, tensor, memory, memory.clone() if values else None)

    def _save_object(self, value: Any) -> None:
        numpy_random = sys.modules.get("numpy.random")
        if isinstance(value, torch.Generator) or (
            numpy_random and isinstance(value, numpy_random.RandomState)
        ):
            self.on_restore(value.set_state, value.get_state())
        elif numpy_random and isinstance(value, numpy_random.Generator):
            self.on_restore(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif type(value) is random.Random:
            self.on_restore(value.setstate, value.getstate())
        elif is_plain_array(value) and value.flags.writeable:
            self.on_restore(value.__setitem__, ..., value.copy())
        elif isinstance(value, dict):
            self.on_restore(_restore_dict, value, dict(value))
        elif isinstance(value, list | set | deque):
            self.on_restore(_restore_collection, value, list(value))
        if isinstance(value, nn.Module) or not (callable(value) or isinstance(value, ModuleType)):
            if type(getattr(value, "__dict__", None)) is dict:
                self.on_restore(_restore_dict, vars(value), dict(vars(value)))
            for name, slot in slots_of(value):
                if (held := getattr(value, name, _UNSET)) is not _UNSET:
                    self.on_restore(_restore_slot, value, name, slot, held)


def restoring(
    work: Callable[Concatenate[State, _P], _R], *args: _P.args, **kwargs: _P.kwargs
) -> _R:
    """Calls `work` with a new State, and restores that afterwards.

    It is no context manager, because an interrupt can skip all of an `__exit__`.
    """
    state = State()
    with _TURN:
        try:
            try:
                return work(state, *args, **kwargs)
            finally:
                state.restore()
        finally:
            state.restore()  # what an interrupt kept the first call from doing


def has_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether its values lie in one strided storage."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_special = is_wrapper or nn.parameter.is_lazy(tensor) or tensor.is_nested
    return not (is_special or tensor.is_quantized or tensor.is_meta) and (
        tensor.layout == torch.strided
    )


def write(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Unseen by autograd, which may have saved the tensor, and allowed for inference tensors."""
    # Only where it must, since an interrupt can keep the mode from ending.
    with torch.inference_mode() if tensor.is_inference() else contextlib.nullcontext():
        tensor.data.copy_(values.data)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(
        {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    )


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dtype == b.dtype and torch.equal(_bits(a.data), _bits(b.data))


def _restore_tensor(
    tensor: torch.Tensor, memory: torch.Tensor, values: torch.Tensor | None
) -> None:
    def place(x: torch.Tensor) -> object:
        return x.data_ptr(), x.dtype, x.shape, x.stride()

    if place(tensor) != place(memory):
        tensor.data = memory
    # Memory that was not changed may be read-only.
    if values is not None and not same_bits(memory, values):
        once = tuple(slice(None if step else 1) for step in memory.stride())  # if it is expanded
        write(memory[once], values[once])


def _restore_flag(read: Callable[[], Any], write: Callable[[Any], Any], value: Any) -> None:
    if read() != value:
        write(value)


def _restore_attribute(owner: Any, name: str, value: Any) -> None:
    now = getattr(owner, name)
    if now is not value and not (isinstance(now, str) and now == value):
        setattr(owner, name, value)


def _restore_slot(owner: Any, name: str, slot: Any, value: Any) -> None:
    # Read-only slots of built-in types make a new number each time that they are read.
    now = getattr(owner, name, _UNSET)
    if now is not value and not (isinstance(now, int | float) and now == value):
        slot.__set__(owner, value)


def _is_same(now: Iterable[Any], before: Iterable[Any]) -> bool:
    return list(map(id, now)) == list(map(id, before))


def _restore_collection(collection: Any, items: list[Any]) -> None:
    # Some subclasses refuse every change.
    if not _is_same(collection, items):
        collection.clear()
        (collection.update if isinstance(collection, set) else collection.extend)(items)


def _restore_dict(container: dict[Any, Any], items: dict[Any, Any]) -> None:
    if not (_is_same(container, items) and _is_same(container.values(), items.values())):
        container.clear()
        for key, item in items.items():
            container[key] = item
