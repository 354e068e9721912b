"""Lets the pytest plugin see comparisons without being seen by the suite."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any, TypeVar
from unittest import mock

import torch
from torch._C._dynamo import eval_frame
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_leaves, tree_map_only

from . import adapter, vmap
from .context import has_own_operators, is_transformed, isolated

TEST_CASE_MODULE = "torch.testing._internal.common_utils"

_F = TypeVar("_F", bound=Callable[..., Any])

# Runs an operator on the device's own kernel: below(operator, *args).
Below = Callable[..., Any]

_KEY = torch._C.DispatchKey.BackendSelect
_COPIED_BYTES = 16 << 20


def never_compiled(function: _F) -> _F:
    """Unlike torch.compiler.disable, this adds no frame and breaks no graph."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def listen(operator: Any, kernel: Callable[..., Any], undo: contextlib.ExitStack) -> None:
    """Has `kernel(below, *args)` serve an operator on every device, after modes and subclasses.

    Unlike a patched name it also serves methods, and TorchScript, torch.compile and tensor
    subclasses still see the function that they know.
    """

    @never_compiled
    def run(keys: torch.DispatchKeySet, *args: Any) -> Any:
        rest = keys.remove(_KEY)
        with torch._C.DisableTorchFunction():
            if keys.has(torch._C.DispatchKey.Meta):  # there are no values, as when compiling
                return operator.redispatch(rest, *args)
            return kernel(lambda each, *given: each.redispatch(rest, *given), *args)

    library = torch.library.Library(operator.namespace, "IMPL")
    undo.callback(library._destroy)
    library.impl(operator, run, _KEY.name, with_keyset=True)


def listen_under_vmap(note: Callable[[FrameType], None], undo: contextlib.ExitStack) -> None:
    """Calls `note` with the caller of each batching rule of ours that runs.

    A kernel at vmap's dispatch key would change what a subclass hears of.
    """
    first_step = vmap._batch_first

    @never_compiled
    def noting(*args: Any) -> Any:
        note(sys._getframe(2))
        return first_step(*args)

    undo.enter_context(mock.patch.object(vmap, "_batch_first", noting))


def is_profiled() -> bool:
    """Whether a test would notice an added kernel or a wait for the GPU, even `isolated`."""
    return torch._C._autograd._profiler_enabled() or (
        torch.cuda.is_initialized()
        and (torch.cuda.is_current_stream_capturing() or torch.cuda.get_sync_debug_mode() > 0)
    )


def is_watched(*operands: Any) -> bool:
    """Whether a test can tell which operators an assertion calls on these trees."""
    modes = _get_current_function_mode_stack()
    return (
        is_profiled()
        or torch._C._len_torch_dispatch_stack() > 0
        or any(not isinstance(mode, DeviceContext) for mode in modes)
        or any(
            isinstance(leaf, torch.Tensor) and has_own_operators(leaf)
            for tree in operands
            if type(tree) is not torch.Tensor and tree is not None
            for leaf in tree_leaves(tree)
        )
    )


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """As `isolated`, and no subclass hears of an attribute that is read."""
    with isolated(), torch._C.DisableTorchFunctionSubclass():
        yield


def as_the_kernel_saw(args: tuple[Any, ...]) -> list[Any]:
    """By then a subclass has had its turn, and only its data counts."""
    return [
        x.as_subclass(torch.Tensor) if isinstance(x, torch.Tensor) and has_own_operators(x) else x
        for x in args
    ]


class Snapshot:
    """A tree whose tensors are to be read later. Small ones are copied, and large ones watched."""

    def __init__(self, tree: Any) -> None:
        self._spare_bytes = _COPIED_BYTES
        self._versions: list[tuple[torch.Tensor, int]] = []
        # Inside a kernel, that key is off, and an alias would not share the count of writes.
        counting = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)
        with counting, isolated():
            self.tree = tree_map_only(torch.Tensor, self._kept, tree)

    def _kept(self, tensor: torch.Tensor) -> torch.Tensor:
        if has_own_operators(tensor) or tensor.layout != torch.strided or is_transformed(tensor):
            return tensor
        tensor = tensor.detach()
        if tensor.nbytes <= self._spare_bytes:
            self._spare_bytes -= tensor.nbytes
            return tensor.clone()
        if not tensor.is_inference():
            self._versions.append((tensor, tensor._version))
        return tensor

    def is_stale(self) -> bool:
        return any(tensor._version != version for tensor, version in self._versions)


class AssertEqualPairs(threading.local):
    """Finds what PyTorch's TestCase.assertEqual compared, and with which tolerances."""

    _calls: list[tuple[Any, Any]] | None = None

    def install(self, module: ModuleType, undo: contextlib.ExitStack) -> bool:
        original: Any = getattr(module, "not_close_error_metas", None)
        if original is None or adapter.MISSING:
            return False

        def noting(*args: Any, **options: Any) -> Any:
            __tracebackhide__ = True
            if not torch.compiler.is_compiling() and self._calls is not None:
                self._calls.append((args, options))
            return original(*args, **options)

        undo.enter_context(mock.patch.object(module, "not_close_error_metas", noting))
        return True

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        self._calls = []
        try:
            yield
        finally:
            self._calls = None

    def pairs(self) -> list[Any]:
        calls = (self._calls or [])[:1]
        return [pair for args, given in calls for pair in adapter.pairs_with_values(*args, **given)]
