"""Lets the pytest plugin see comparisons without being seen by the suite."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any, TypeVar

import torch

from .._core.trees import Walk, is_container, replaced
from . import adapter, vmap
from .context import has_own_operators, is_transformed, isolated
from .private import required

TEST_CASE_MODULE = "torch.testing._internal.common_utils"

_F = TypeVar("_F", bound=Callable[..., Any])

# Runs an operator on the device's own kernel: below(operator, *args).
Below = Callable[..., Any]

_COPIED_BYTES = 16 << 20


def _private(name: str) -> Any:
    return required(f"torch.{name}", "the pytest plugin")


# Only the plugin imports this module. Looked up later, a missing name would fail a user's test.
_Key = _private("_C.DispatchKey")
_KEY = _Key.BackendSelect
_Action = _private("_C._dynamo.eval_frame._FrameAction")
_Strategy = _private("_C._dynamo.eval_frame._FrameExecStrategy")
_set_strategy = _private("_C._dynamo.eval_frame.set_code_exec_strategy")
_no_function_hooks = _private("_C.DisableTorchFunction")
_no_subclass_hooks = _private("_C.DisableTorchFunctionSubclass")
_excluding_key = _private("_C._SetExcludeDispatchKeyGuard")
_profiler_enabled = _private("_C._autograd._profiler_enabled")
_function_modes = _private("overrides._get_current_function_mode_stack")
_dispatch_modes = _private("_C._len_torch_dispatch_stack")
_DefaultDevice = _private("utils._device.DeviceContext")
_destroy = _private("library.Library._destroy")


def patch(owner: Any, name: str, value: Any, undo: contextlib.ExitStack) -> None:
    """Sets an attribute of `owner` until `undo` is closed."""
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    if isinstance(tree, torch.Tensor | None):
        return [] if tree is None else [tree]
    return [leaf.value for leaf in Walk(tree, is_leaf=_is_no_container).tensors()]


def _is_no_container(node: Any) -> bool:
    return not is_container(node)


def never_compiled(function: _F) -> _F:
    """Marks a function so that Dynamo skips it, which adds no frame and breaks no graph."""
    _set_strategy(function.__code__, _Strategy(_Action.SKIP, _Action.SKIP))
    return function


def listen(operator: Any, kernel: Callable[..., Any], undo: contextlib.ExitStack) -> None:
    """Has `kernel(below, *args)` serve an operator on every device, after modes and subclasses.

    Unlike a patched name it also serves methods, and TorchScript, torch.compile and tensor
    subclasses still see the function that they know.
    """

    @never_compiled
    def run(keys: torch.DispatchKeySet, *args: Any) -> Any:
        rest = keys.remove(_KEY)
        with _no_function_hooks():
            if keys.has(_Key.Meta):  # there are no values, as when compiling
                return operator.redispatch(rest, *args)
            return kernel(lambda each, *given: each.redispatch(rest, *given), *args)

    library = torch.library.Library(operator.namespace, "IMPL")
    undo.callback(_destroy, library)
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

    patch(vmap, "_batch_first", noting, undo)


def is_profiled() -> bool:
    """Whether a test would notice an added kernel or a wait for the GPU, even `isolated`."""
    return bool(_profiler_enabled()) or (
        torch.cuda.is_initialized()
        and (torch.cuda.is_current_stream_capturing() or torch.cuda.get_sync_debug_mode() > 0)
    )


def is_watched(*operands: Any) -> bool:
    """Whether a test can tell which operators an assertion calls on these trees."""
    return (
        is_profiled()
        or _dispatch_modes() > 0
        or any(not isinstance(mode, _DefaultDevice) for mode in _function_modes())
        or any(has_own_operators(tensor) for tree in operands for tensor in _tensors_in(tree))
    )


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Works as `isolated`, and also keeps subclasses from hearing that an attribute is read."""
    with isolated(), _no_subclass_hooks():
        yield


def as_the_kernel_saw(args: tuple[Any, ...]) -> list[Any]:
    """Returns an operator's arguments with each subclass replaced by its plain data.

    When a kernel runs, a subclass has had its turn, and only its data counts.
    """
    return [
        x.as_subclass(torch.Tensor) if isinstance(x, torch.Tensor) and has_own_operators(x) else x
        for x in args
    ]


class Snapshot:
    """A tree whose tensors are to be read later, as `tree`.

    Small tensors are copied. Large ones are shared, and `is_stale` tells whether one of them has
    been written to since.
    """

    def __init__(self, tree: Any) -> None:
        self._spare_bytes = _COPIED_BYTES
        self._versions: list[tuple[torch.Tensor, int]] = []
        # Inside a kernel, that key is off, and an alias would not share the count of writes.
        counting = _excluding_key(_Key.ADInplaceOrView, False)
        with counting, isolated():
            kept = {id(tensor): self._kept(tensor) for tensor in _tensors_in(tree)}
            self.tree = replaced(tree, kept, is_leaf=_is_no_container)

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
        """Starts to watch TestCase's module, and returns False if this torch does not allow it."""
        original: Any = getattr(module, "not_close_error_metas", None)
        if original is None or adapter.MISSING:
            return False

        def noting(*args: Any, **options: Any) -> Any:
            __tracebackhide__ = True
            if not torch.compiler.is_compiling() and self._calls is not None:
                self._calls.append((args, options))
            return original(*args, **options)

        patch(module, "not_close_error_metas", noting, undo)
        return True

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        """Records the comparisons that this thread makes inside the context."""
        self._calls = []
        try:
            yield
        finally:
            self._calls = None

    def pairs(self) -> list[Any]:
        """Returns the pairs with values of the first comparison inside `noted`."""
        calls = (self._calls or [])[:1]
        return [pair for args, given in calls for pair in adapter.pairs_with_values(*args, **given)]
