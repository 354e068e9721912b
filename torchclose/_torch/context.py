"""Gets out of what surrounds a call: the compiler, function transforms, and users' modes.

An assertion reads values and computes nothing that they should see, trace or change.
"""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import torch

from .._core.indexing import Index
from .._core.sharding import is_sharded
from .private import optional, required

_P = ParamSpec("_P")
_R = TypeVar("_R")

_INHERITED_FUNCTION_HOOKS = (
    vars(torch.Tensor)["__torch_function__"].__func__,
    optional("torch._C._disabled_torch_function_impl"),
)


def uncompiled(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Keeps torch.compile out of a function, as torch.compiler.disable does.

    That one would take seconds to import the compiler.
    """
    disabled = (optional("torch._disable_dynamo") or torch.compiler.disable)(function)

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    feature = "an assertion inside torch.jit.trace"
    write = required("torch._C._set_tracing_state", feature)
    state = required("torch._C._get_tracing_state", feature)()
    try:
        write(None)
        yield
    finally:
        write(state)


def _suspender(name: str, surrounding: str) -> Callable[[], Any]:
    return lambda: required(name, f"an assertion inside {surrounding}")()


# What tells that each surrounding is there, and the context that suspends it.
_SURROUNDINGS = {
    "torch._C._is_tracing": _untraced,
    "torch._C._is_torch_function_mode_enabled": _suspender(
        "torch._C.DisableTorchFunction", "a function mode"
    ),
    "torch._C._is_any_autocast_enabled": _suspender("torch._C._DisableAutocast", "autocast"),
    "torch._C._functorch.peek_interpreter_stack": _suspender(
        "torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack", "torch.func"
    ),
    "torch._C._len_torch_dispatch_stack": _suspender(
        "torch.utils._python_dispatch._disable_current_modes", "a dispatch mode"
    ),
}


@contextlib.contextmanager
def _suspended(suspenders: list[Callable[[], Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for suspend in suspenders:
            stack.enter_context(suspend())
        yield


def isolated() -> contextlib.AbstractContextManager[None]:
    """Returns a context that suspends modes, transforms, autocast and torch.jit.trace.

    The default device is one such mode.
    """
    present = [x for name, x in _SURROUNDINGS.items() if (is_on := optional(name)) and is_on()]
    return _suspended(present) if present else contextlib.nullcontext()


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether a tensor is a wrapper that a transform of torch.func has made."""
    is_wrapped = optional("torch._C._functorch.is_functorch_wrapped_tensor")
    return bool(is_wrapped and is_wrapped(tensor))


def _functorch(name: str, tensor: torch.Tensor) -> Any:
    return required(f"torch._C._functorch.{name}", "an assertion inside torch.func")(tensor)


def _unwrapped(tensor: torch.Tensor) -> tuple[torch.Tensor, list[int | None]]:
    """Returns the tensor inside the transforms' wrappers, and the vmap level of each dimension.

    The level is None for a dimension that the wrapped tensor has too.
    """
    levels: list[int | None] = [None] * tensor.dim()
    while is_transformed(tensor):
        if _functorch("is_batchedtensor", tensor):
            level = _functorch("maybe_get_level", tensor)
            levels.insert(_functorch("maybe_get_bdim", tensor), level)
        elif _functorch("is_functionaltensor", tensor):
            # Applies the writes that were made through its views.
            required("torch._sync", "an assertion inside functionalize")(tensor)
        tensor = _functorch("get_unwrapped", tensor)
    return tensor, levels


def has_own_operators(tensor: torch.Tensor) -> bool:
    """Whether a tensor's class overrides a dispatch hook, so that its data may mean anything.

    A DTensor does not count, since the operators know it.
    """
    kind = type(_unwrapped(tensor)[0] if is_transformed(tensor) else tensor)
    if kind is torch.Tensor or is_sharded(tensor):
        return False
    hook = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
    return (
        kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or hook not in _INHERITED_FUNCTION_HOOKS
    )


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) is not torch.Tensor and not is_sharded(tensor):
        tensor = tensor.as_subclass(torch.Tensor)
    return tensor.detach() if tensor.requires_grad else tensor


def plain_samples(
    tensors: Sequence[torch.Tensor | None],
) -> Iterator[tuple[Index, list[torch.Tensor | None]]]:
    """Yields an index and the tensors without wrappers or graph, for each sample under vmap.

    Outside of vmap it yields once, with the index (). Call it `isolated`, on tensors that have no
    operators of their own.
    """
    unwrapped = [(None, []) if tensor is None else _unwrapped(tensor) for tensor in tensors]
    batches = {
        level: tensor.shape[dim]
        for tensor, levels in unwrapped
        for dim, level in enumerate(levels)
        if tensor is not None and level is not None
    }
    order = sorted(batches)
    for index in itertools.product(*(range(batches[level]) for level in order)):
        sample: list[torch.Tensor | None] = []
        for tensor, levels in unwrapped:
            if tensor is not None and index:
                at = (slice(None) if each is None else index[order.index(each)] for each in levels)
                tensor = tensor[tuple(at)]
            sample.append(None if tensor is None else _plain(tensor))
        yield index, sample
