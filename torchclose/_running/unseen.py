"""Finds out whether some code may read a tensor's values without an operator."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch

from .state import State, restoring

__tracebackhide__ = True

_R = TypeVar("_R")

# Parts of the names of native functions that hand out a tensor's values or its address, that turn
# handlers off, or that wait for another thread, which has no handler.
_WAYS_OUT = ("tolist", "numpy", "data_ptr", "storage", "dlpack", "torch_dispatch_stack", "acquire")
# Native code from any other package is an extension, which may read anything.
_HARMLESS = {"torch", *sys.stdlib_module_names}


def _may_read(native: Any) -> bool:
    module = native.__module__ or type(native.__self__).__module__
    is_way_out = any(word in native.__name__ for word in _WAYS_OUT)
    return is_way_out or module.partition(".")[0] not in _HARMLESS


def with_unseen_reads(work: Callable[[], _R]) -> tuple[_R, bool]:
    """Calls `work`, and also returns whether a handler of operators may have missed a read.

    Every call from Python into native code is watched, except for torchclose's own. Under a
    profiler that is not possible, and the answer is True.
    """
    if sys.getprofile():
        return work(), True
    reads: list[Any] = []

    def note(frame: FrameType, event: str, native: Any) -> None:
        if event == "c_call":
            is_ours = frame.f_globals.get("__name__", "").startswith("torchclose.")
            if not is_ours and _may_read(native):
                reads.append(native)

    def run(state: State) -> _R:
        # A device's backward would otherwise run in a thread that is not watched.
        with torch.autograd.set_multithreading_enabled(False):
            state.on_restore(sys.setprofile, None)
            sys.setprofile(note)
            return work()

    return restoring(run), bool(reads)
