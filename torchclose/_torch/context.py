"""Gets out of what surrounds a call: the compiler, function transforms, and users' modes.

An assertion reads values and computes nothing that they should see, trace or change.
"""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import ParamSpec, TypeVar

import torch
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import _disable_current_modes

from .._core.indexing import Index
from .._core.sharding import is_sharded

_P = ParamSpec("_P")
_R = TypeVar("_R")

_INHERITED_FUNCTION_HOOKS = (
    vars(torch.Tensor)["__torch_function__"].__func__,
    torch._C._disabled_torch_function_impl,
)


def uncompiled(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """As torch.compiler.disable, which would take seconds to import the compiler."""
    disabled = torch._disable_dynamo(function)  # type: ignore[attr-defined]

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call


@contextlib.contextmanager
def _suspend_all() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        set_tracing_state = torch._C._set_tracing_state  # type: ignore[attr-defined]
        stack.callback(set_tracing_state, torch._C._get_tracing_state())
        set_tracing_state(None)
        stack.enter_context(torch._C.DisableTorchFunction())
        stack.enter_context(torch._C._DisableAutocast())
        stack.enter_context(temporarily_clear_interpreter_stack())
        if torch._C._len_torch_dispatch_stack():  # it imports much
            stack.enter_context(_disable_current_modes())
        yield


def isolated() -> contextlib.AbstractContextManager[None]:
    """Suspends modes (the default device is one), transforms, autocast and torch.jit.trace."""
    surrounded = (
        torch._C._is_torch_function_mode_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_any_autocast_enabled()
        or torch._C._is_tracing()
        or _functorch.peek_interpreter_stack() is not None
    )
    return _suspend_all() if surrounded else contextlib.nullcontext()


def is_transformed(tensor: torch.Tensor) -> bool:
    return _functorch.is_functorch_wrapped_tensor(tensor)


def _peeled(tensor: torch.Tensor) -> tuple[torch.Tensor, list[int | None]]:
    """What is inside the transforms' wrappers, and for each dimension the vmap that it is for."""
    levels: list[int | None] = [None] * tensor.dim()
    while is_transformed(tensor):
        if _functorch.is_batchedtensor(tensor):
            levels.insert(_functorch.maybe_get_bdim(tensor), _functorch.maybe_get_level(tensor))
        elif _functorch.is_functionaltensor(tensor):
            # Applies the writes that were made through its views.
            torch._sync(tensor)  # type: ignore[attr-defined]
        tensor = _functorch.get_unwrapped(tensor)
    return tensor, levels


def has_own_operators(tensor: torch.Tensor) -> bool:
    """Whether this is a subclass that overrides a dispatch hook: its data may mean anything."""
    kind = type(_peeled(tensor)[0] if is_transformed(tensor) else tensor)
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
    """The tensors without wrappers or graph: once, or under vmap once for each sample's index.

    Call it `isolated`, on tensors that have no operators of their own.
    """
    peeled = [(None, []) if tensor is None else _peeled(tensor) for tensor in tensors]
    batches = {
        level: tensor.shape[dim]
        for tensor, levels in peeled
        for dim, level in enumerate(levels)
        if tensor is not None and level is not None
    }
    order = sorted(batches)
    for index in itertools.product(*(range(batches[level]) for level in order)):
        sample: list[torch.Tensor | None] = []
        for tensor, levels in peeled:
            if tensor is not None and index:
                at = (slice(None) if each is None else index[order.index(each)] for each in levels)
                tensor = tensor[tuple(at)]
            sample.append(None if tensor is None else _plain(tensor))
        yield index, sample
