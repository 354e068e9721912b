"""Finds out what one call touches, from the operators that it runs."""

from collections.abc import Iterable
from typing import Any

import torch

from .._core.memory import addresses, has_plain_memory
from .._torch.modes import Handler, run_plainly, tensors_in, written_by
from .state import State

__tracebackhide__ = True


def storage_of(tensor: torch.Tensor) -> int:
    """Returns the address of a tensor's storage, or 0 if it has none."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    if is_plain or has_plain_memory(tensor):
        try:
            return tensor.untyped_storage().data_ptr()
        except RuntimeError:  # a wrapper of torch.func, or a tensor of zeros with no memory
            pass
    return 0


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, of which any operator of ours would become a part."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Watch:
    """A handler of operators that passes each on to `inner`, and keeps an account by storage.

    A tensor that the call neither got nor made is an *outside* one. Unless it is among `saved`,
    it goes into `state` before its first use; without `saves_all`, only before an operator
    writes to it.
    """

    def __init__(
        self,
        state: State,
        saved: Iterable[torch.Tensor],
        saves_all: bool,
    ) -> None:
        self.inner: Handler = run_plainly
        self.outside: list[torch.Tensor] = []  # but for those among `saved`
        self.used: set[int] = set()  # the storages of all outside tensors that an operator took
        self.written: set[int] = set()
        self._state, self._saves_all = state, saves_all
        # For each storage that the call got or made: whether it depends on the arguments.
        self._own: dict[int, bool] = {}
        self._saved: dict[int, list[range]] = {}
        for tensor in saved:
            self._saved.setdefault(storage_of(tensor), []).append(addresses(tensor))

    def depends_on_arguments(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor was computed from the arguments, or its making was not seen."""
        return self._own.get(storage_of(tensor), True)

    def has_used(self, tensor: torch.Tensor) -> bool:
        """Whether an operator took this outside tensor, or another with its storage."""
        return storage_of(tensor) in self.used

    def has_written(self, tensor: torch.Tensor) -> bool:
        """Whether an operator wrote to the tensor's storage, be it the values that were there."""
        return storage_of(tensor) in self.written

    def note_given(self, tensors: Iterable[torch.Tensor]) -> None:
        """Counts these tensors as the call's arguments, which are not saved."""
        self._own |= dict.fromkeys(map(storage_of, tensors), True)

    def _meet(self, tensor: torch.Tensor, storage: int, is_written: bool) -> None:
        self.used.add(storage)
        if not (self._saves_all or is_written):
            return
        place, known = addresses(tensor), self._saved.setdefault(storage, [])
        if place and not any(x.start <= place.start and place.stop <= x.stop for x in known):
            known.append(place)
            self.outside.append(tensor)
            self._state.save_tensor(tensor)

    def __call__(self, func: Any, args: Any, kwargs: Any) -> Any:
        if is_capturing():
            return func(*args, **kwargs)
        written = set(map(storage_of, written_by(func, args, kwargs)))
        is_derived = False
        # This one is given a tensor that Python code has just made.
        is_lift = func is torch.ops.aten.lift_fresh.default
        for tensor in () if is_lift else tensors_in(*args, *kwargs.values()):
            if (storage := storage_of(tensor)) in self._own or not storage:
                is_derived = is_derived or self._own.get(storage, True)
            else:
                self._meet(tensor, storage, storage in written)
        result = self.inner(func, args, kwargs)
        self.written |= written - {0}
        # Memory that is not initialized may be filled by code that no handler sees.
        is_derived = is_derived or "empty" in func.__name__
        for storage in map(storage_of, tensors_in(result)):
            if storage not in self.used:
                self._own[storage] = is_derived
        return result
