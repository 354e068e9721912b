"""Hands every operator that some code runs to a function of ours."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .._core.state import State, restoring
from .private import required

__tracebackhide__ = True

_R = TypeVar("_R")
_FEATURE = "watching the operators that a function runs"

# Takes an operator, its arguments and its keywords, and gives its result.
Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


@functools.cache
def _mode_class(has_compiler: bool) -> Any:
    base = required("torch.utils._python_dispatch.TorchDispatchMode", _FEATURE)

    class HandlerMode(base):  # type: ignore[misc, valid-type]
        supports_higher_order_operators = True

        def __init__(self, handler: Handler) -> None:
            super().__init__()
            self.handler = handler

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # it would import the compiler, which takes seconds

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True  # or a compiled function would never be compiled again

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return self.handler(func, args, kwargs or {})

    if has_compiler:
        uncompiled = torch.compiler.disable(HandlerMode.__torch_dispatch__)
        HandlerMode.__torch_dispatch__ = uncompiled  # type: ignore[method-assign]
    return HandlerMode


def _unwind(depth: int) -> None:
    while required("torch._C._len_torch_dispatch_stack", _FEATURE)() > depth:
        required("torch._C._pop_torch_dispatch_stack", _FEATURE)(None)


def _intercept(state: State, handler: Handler) -> None:
    state.on_restore(_unwind, required("torch._C._len_torch_dispatch_stack", _FEATURE)())
    mode = _mode_class("torch._dynamo" in sys.modules)(handler)
    required("torch._C._push_on_torch_dispatch_stack", _FEATURE)(mode)


def intercepted(handler: Handler | None, work: Callable[[], _R], eager: bool = False) -> _R:
    """Calls `work`. With `eager`, compiled functions run as written, so their operators show."""

    def run(state: State, handler: Handler) -> _R:
        if eager and "torch._dynamo" in sys.modules:
            frames = required("torch._dynamo.eval_frame", _FEATURE)
            set_stance = required("torch._dynamo.eval_frame._set_stance", _FEATURE)
            state.on_restore(set_stance, frames._stance)
            torch.compiler.set_stance("force_eager")
        _intercept(state, handler)
        return work()

    return restoring(run, handler) if handler else work()
