"""Saves what a user's code may change as we run it, and puts that back whatever happens."""

import contextlib
import os
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import nn

from .._core.arrays import is_plain_array
from .._core.memory import has_plain_memory, same_bits, write
from .._core.trees import Walk, slots_of
from . import flags

__tracebackhide__ = True

_P = ParamSpec("_P")
_R = TypeVar("_R")

# Generators, flags and a model's hooks belong to the process, so threads take turns.
_turn = threading.RLock()


def _renew_turn() -> None:
    """A forked child does not have the thread whose turn it was."""
    global _turn
    _turn = threading.RLock()


os.register_at_fork(after_in_child=_renew_turn)

_UNSET = object()


class State:
    """Steps that undo changes, run last to first.

    A step is added before its change is made, and must do no harm if it runs twice, or without
    that change: an interrupt may come between any two lines.
    """

    def __init__(self) -> None:
        self._steps: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []

    def on_restore(self, step: Callable[..., Any], *args: Any) -> None:
        """Adds `step(*args)` to what `restore` and `rewind` run."""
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
        """Sets an attribute until the state is restored."""
        self.on_restore(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def _has_step(self, wanted: Callable[..., Any]) -> bool:
        """The earliest step runs last, so a later one that restores the same would be wasted."""
        return any(step is wanted for step, _ in self._steps)

    def save_flags(self) -> None:
        """Saves PyTorch's global switches."""
        if not self._has_step(flags.restore):
            self.on_restore(flags.restore, flags.read())

    def save_generators(self, devices: Iterable[torch.device] = ()) -> None:
        """Saves the generators of Python, NumPy, the host, `devices`, and any started GPUs."""
        if not self._has_step(torch.set_rng_state):
            self.on_restore(random.setstate, random.getstate())
            if numpy_random := sys.modules.get("numpy.random"):
                self.on_restore(numpy_random.set_state, _numpy_state(numpy_random))
            self.on_restore(torch.set_rng_state, torch.get_rng_state())
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        for device in {*devices, *(torch.device("cuda", index) for index in gpus)}:
            backend = getattr(torch, device.type, None)
            if backend and hasattr(backend, "get_rng_state"):
                self.on_restore(backend.set_rng_state, backend.get_rng_state(device), device)

    def save_tree(self, tree: Any, name: str = "the tree", parameters: bool = False) -> None:
        """Saves all that `tree` holds, the global flags, and the generators of its devices.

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
                self.save_object(value)

    def save_tensor(self, tensor: torch.Tensor, values: bool = True) -> None:
        """Saves a tensor's memory, shape and dtype, what autograd keeps on it, and its `values`."""
        if tensor.is_leaf or tensor.retains_grad:
            self.on_restore(_restore_attribute, tensor, "grad", tensor.grad)
            if tensor.grad is not None and values:
                self.save_tensor(tensor.grad)
        if tensor.is_leaf:
            self.on_restore(_restore_leaf, tensor, tensor.requires_grad)
        if has_plain_memory(tensor):
            memory = tensor.data
            self.on_restore(_restore_tensor, tensor, memory, memory.clone() if values else None)

    def save_object(self, value: Any) -> None:
        """Saves which items and attributes an object has, or where a generator stands."""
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


def _numpy_state(numpy_random: ModuleType) -> dict[str, Any]:
    """The state of NumPy's global generator, with lists, which it reads far faster than arrays."""
    state: dict[str, Any] = numpy_random.get_state(legacy=False)
    words = {key: x.tolist() for key, x in state["state"].items() if is_plain_array(x)}
    return state | {"state": state["state"] | words}


def is_generator(value: Any) -> bool:
    """Whether this is a generator of random numbers: PyTorch's, NumPy's or Python's."""
    is_of_numpy = str(type(value).__module__).startswith("numpy.random")
    return is_of_numpy or isinstance(value, torch.Generator | random.Random)


def restoring(
    work: Callable[Concatenate[State, _P], _R], *args: _P.args, **kwargs: _P.kwargs
) -> _R:
    """Calls `work` with a new State, and restores that afterwards.

    It is no context manager, because an interrupt can skip all of an `__exit__`.
    """
    state = State()
    with _turn:
        try:
            try:
                return work(state, *args, **kwargs)
            finally:
                state.restore()
        finally:
            state.restore()  # what an interrupt kept the first call from doing


def with_gradients(work: Callable[[State], None]) -> None:
    """Calls `work` as `restoring` does, with autograd on."""

    def run(state: State) -> None:
        state.save_flags()
        # An interrupt may keep that context from ending, so it is entered only where needed.
        is_inferring = torch.is_inference_mode_enabled()
        with torch.inference_mode(False) if is_inferring else contextlib.nullcontext():
            torch.set_grad_enabled(True)
            restoring(work)

    restoring(run)


def _restore_tensor(
    tensor: torch.Tensor, memory: torch.Tensor, values: torch.Tensor | None
) -> None:
    def place(x: torch.Tensor) -> object:
        return x.data_ptr(), x.dtype, x.shape, x.stride()

    if place(tensor) != place(memory):
        tensor.data = memory
    # On the host, memory that was not changed may be read-only. Elsewhere, to ask is to wait.
    if values is not None and not (memory.is_cpu and same_bits(memory, values)):
        write(memory, values)


def _restore_leaf(tensor: torch.Tensor, requires_grad: bool) -> None:
    """Writing a tensor with a history into a cache gives the cache a history too."""
    if not tensor.is_leaf:
        with contextlib.suppress(RuntimeError):  # a view follows its base
            tensor.detach_()
    if tensor.is_leaf:
        _restore_attribute(tensor, "requires_grad", requires_grad)


def _restore_attribute(owner: Any, name: str, value: Any) -> None:
    if getattr(owner, name) is not value:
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
