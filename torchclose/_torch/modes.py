"""Hands every operator that some code runs to a function of ours."""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .._core.state import State, restoring
from .._core.trees import Walk
from .context import has_own_operators, uncompiled
from .private import required

__tracebackhide__ = True

_R = TypeVar("_R")
_FEATURE = "watching the operators that a function runs"

# Takes an operator, its arguments and its keywords, and gives its result.
Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


@functools.cache
def _mode_class() -> Any:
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

        @uncompiled
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return self.handler(func, args, kwargs or {})

    return HandlerMode


def _depth() -> int:
    return int(required("torch._C._len_torch_dispatch_stack", _FEATURE)())


def _unwind(depth: int) -> None:
    while _depth() > depth:
        required("torch._C._pop_torch_dispatch_stack", _FEATURE)(None)


def _push(handler: Handler) -> None:
    required("torch._C._push_on_torch_dispatch_stack", _FEATURE)(_mode_class()(handler))


def intercepted(handler: Handler | None, work: Callable[[], _R], eager: bool = False) -> _R:
    """Calls `work`. With `eager`, compiled functions run as written, so their operators show."""

    def run(state: State, handler: Handler) -> _R:
        if eager and "torch._dynamo" in sys.modules:
            frames = required("torch._dynamo.eval_frame", _FEATURE)
            set_stance = required("torch._dynamo.eval_frame._set_stance", _FEATURE)
            state.on_restore(set_stance, frames._stance)
            torch.compiler.set_stance("force_eager")
        state.on_restore(_unwind, _depth())
        _push(handler)
        return work()

    return restoring(run, handler) if handler else work()


def run_from_inside(handler: Handler, func: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operator for a handler, which also gets those that a custom operator runs in turn."""
    if not hasattr(func, "redispatch") or func.namespace in ("aten", "prim", "prims", "profiler"):
        return func(*args, **kwargs)
    tensors = [leaf.value for leaf in Walk([args, kwargs]).tensors()]
    if not tensors or any(map(has_own_operators, tensors)):
        return func(*args, **kwargs)
    keys = functools.reduce(
        operator.or_, map(required("torch._C._dispatch_keys", _FEATURE), tensors)
    )
    python = required("torch._C.DispatchKey.Python", _FEATURE)
    below = required("torch._C._dispatch_keyset_full_after", _FEATURE)(python)
    # A backward has a thread of its own, in which `restoring` would wait for its turn for ever.
    depth = _depth()
    try:
        _push(handler)
        return func.redispatch(keys & below, *args, **kwargs)
    finally:
        _unwind(depth)


def was_written(tensor: torch.Tensor) -> bool:
    """Whether an operator has written to this fresh tensor, be it the values that it had."""
    return bool(required("torch.Tensor._version", _FEATURE).__get__(tensor))
