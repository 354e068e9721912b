"""Hands every operator that some code runs to a function of ours."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from .context import has_own_operators, uncompiled
from .private import MissingInTorch, required

__tracebackhide__ = True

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


def can_intercept() -> bool:
    """Whether this torch has the private names that `intercepted` needs."""
    try:
        _mode_class(), _depth()
    except MissingInTorch:
        return False
    return True


def intercepted(handler: Handler, work: Callable[[], Any]) -> Any:
    """Calls `work`, whose operators all go to `handler`, those of a backward pass too."""
    depth = _depth()
    try:
        try:
            _push(handler)
            return work()
        finally:
            _unwind(depth)
    finally:
        _unwind(depth)  # what an interrupt kept the first call from doing


def run_from_inside(handler: Handler, func: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operator for a handler, which also gets those that a custom operator runs in turn."""
    if not hasattr(func, "redispatch") or func.namespace in ("aten", "prim", "prims", "profiler"):
        return func(*args, **kwargs)
    tensors = tensors_in(*args, *kwargs.values())
    if not tensors or any(map(has_own_operators, tensors)):
        return func(*args, **kwargs)
    keys = functools.reduce(
        operator.or_, map(required("torch._C._dispatch_keys", _FEATURE), tensors)
    )
    python = required("torch._C.DispatchKey.Python", _FEATURE)
    below = required("torch._C._dispatch_keyset_full_after", _FEATURE)(python)
    return intercepted(handler, lambda: func.redispatch(keys & below, *args, **kwargs))


def run_plainly(func: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operator as it is. This is the handler that changes nothing."""
    return func(*args, **kwargs)


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Applies `change` to each leaf of an operator's arguments or results, keeping the nesting."""
    if type(value) in (list, tuple):
        return type(value)([mapped(change, item) for item in value])
    return change(value)


def tensors_in(*values: Any) -> list[torch.Tensor]:
    """Returns the tensors among an operator's arguments or results, also in lists and tuples."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
    return found


@functools.cache
def _places(func: Any) -> dict[str, tuple[int, bool]]:
    """Returns each argument's position by its name, and whether the schema says it is written."""
    schema = getattr(func, "_schema", None)  # a higher-order operator has none
    return {
        argument.name: (position, bool(argument.alias_info and argument.alias_info.is_write))
        for position, argument in enumerate(schema.arguments if schema else ())
    }


def argument_of(func: Any, args: Any, kwargs: Any, name: str, default: Any = None) -> Any:
    """Returns the argument that an operator's schema calls `name`, or else `default`."""
    position, _ = _places(func).get(name, (len(args), False))
    return args[position] if position < len(args) else kwargs.get(name, default)


@functools.cache
def _written_names(func: Any, is_training: bool) -> list[str]:
    # The schemas of the batch norms do not say that they write their statistics.
    statistics = ("running_mean", "running_var") if is_training else ()
    if not _places(func) or torch.Tag.inplace_view in func.tags:
        return []
    return [x for x, (_, is_written) in _places(func).items() if is_written or x in statistics]


def written_by(func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """Returns the tensors among its arguments whose values an operator may change."""
    names = _written_names(func, bool(argument_of(func, args, kwargs, "training")))
    return tensors_in(*(argument_of(func, args, kwargs, x) for x in names)) if names else []
