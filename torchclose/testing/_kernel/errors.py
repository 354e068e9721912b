"""Tells a kernel's refusal from a failure of the device, and names the call in a crash."""

import faulthandler
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import torch

from ..._running.state import State
from .terms import Variation

__tracebackhide__ = True

_R = TypeVar("_R")

_DEVICE_ERRORS = (
    *("cuda error", "hip error", "triton error [", "cudnn_status_execution", "ur_result_error"),
    *("cublas_status_execution", "illegal memory access", "misaligned address"),
    "device-side assert",
)
_STANDARD_ERROR = 2  # `sys.stderr` may be no file, as in a notebook


class DeviceFailed(Exception):
    def __init__(self, error: Exception, variation: Variation) -> None:
        self.error, self.variation = error, variation


def is_of_the_device(error: BaseException | None) -> bool:
    """Extensions raise these as a plain RuntimeError, or wrap them in an error of their own."""
    while error is not None:
        if isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError):
            return True
        if isinstance(error, RuntimeError) and any(x in str(error).lower() for x in _DEVICE_ERRORS):
            return True
        error = error.__cause__
    return False


def show_crashes(state: State) -> None:
    """If the process dies, Python prints its stack, with the frame that `announced` adds."""
    if not faulthandler.is_enabled():
        state.on_restore(faulthandler.disable)
        faulthandler.enable(_STANDARD_ERROR, all_threads=False)


def _frame(work: Callable[[], Any]) -> Any:
    return work()


def announced(variation: Variation, work: Callable[[], _R]) -> _R:
    """Calls `work` from a frame whose name says what is being tried."""
    name = f"the call of the kernel {variation.circumstance or 'on the given arguments'}"
    name += f", which skip={(variation.name,)!r} leaves out" if variation.name else ""
    return FunctionType(_frame.__code__.replace(co_name=name), {})(work)  # type: ignore[no-any-return]
