"""Teaches the operators about DTensor and jagged tensors, once the user has imported them.

Importing DTensor takes most of a second, and its rules cannot be registered without the class.
"""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch._library.simple_registry import find_torch_dispatch_rule

from .._core.sharding import DTENSOR_MODULE


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._callback = callback
        self._searching = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:  # type: ignore[override]
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_call_back(module: ModuleType) -> None:
                execute(module)
                self._callback(module)

            spec.loader.exec_module = execute_and_call_back  # type: ignore[method-assign]
        return spec


def _after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, callback))


def _register(subclass: type, rule: Callable[..., Any]) -> None:
    for name in ("allclose", "isclose", "compare"):
        # PyTorch keeps the rules of an earlier import of this package, and refuses a second one.
        if find_torch_dispatch_rule(getattr(torch.ops.torchclose, name).default, subclass) is None:
            torch.library.register_torch_dispatch(f"torchclose::{name}", subclass, rule)


def _run_sharded(_: type, operator: Any, _types: Any, args: Any, kwargs: Any) -> Any:
    from .sharded import operators

    return getattr(operators, operator.overloadpacket.__name__)(*args, **kwargs)


def _refuse_jagged(*_: Any) -> NoReturn:
    raise RuntimeError(
        "torchclose: expected `a` and `b` to have the strided layout, but got a jagged tensor; "
        "compare its values(), or use torchclose.testing.assert_close"
    )


_after_import(DTENSOR_MODULE, lambda module: _register(module.DTensor, _run_sharded))
_after_import(
    "torch.nested._internal.nested_tensor",
    lambda module: _register(module.NestedTensor, _refuse_jagged),
)
