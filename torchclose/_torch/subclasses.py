"""Teaches the operators about DTensor and jagged tensors, once the user has imported them.

Importing DTensor takes most of a second, and its rules cannot be registered without the class.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from _torchclose_imports import after_import

from .._core.sharding import DTENSOR_MODULE
from .private import optional


def _register(subclass: type, rule: Callable[..., Any]) -> None:
    find_rule = optional("torch._library.simple_registry.find_torch_dispatch_rule")
    for name in ("allclose", "isclose", "compare", "_accuracy"):
        # PyTorch keeps the rules of an earlier import of this package, and refuses a second one.
        if not (find_rule and find_rule(getattr(torch.ops.torchclose, name).default, subclass)):
            torch.library.register_torch_dispatch(f"torchclose::{name}", subclass, rule)


def _run_sharded(_: type, operator: Any, _types: Any, args: Any, kwargs: Any) -> Any:
    from .sharded import accuracy, operators

    name = operator.overloadpacket.__name__
    return (accuracy.cells if name == "_accuracy" else getattr(operators, name))(*args, **kwargs)


def _refuse_jagged(*_: Any) -> NoReturn:
    raise RuntimeError(
        "torchclose: expected `a` and `b` to have the strided layout, but got a jagged tensor; "
        "compare its values(), or use torchclose.testing.assert_close"
    )


after_import(DTENSOR_MODULE, lambda module: _register(module.DTensor, _run_sharded))
after_import(
    "torch.nested._internal.nested_tensor",
    lambda module: _register(module.NestedTensor, _refuse_jagged),
)
