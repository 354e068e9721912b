"""Stands between a test suite and the functions that it compares with."""

import contextlib
import functools
import numbers
from collections.abc import Callable
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from .. import testing
from .._torch import adapter, host
from .._torch.imports import after_import
from .._torch.listening import (
    TEST_CASE_MODULE,
    AssertEqualPairs,
    Below,
    is_profiled,
    is_watched,
    listen,
    listen_under_vmap,
    never_compiled,
)
from .._torch.ranks import holds_dtensor
from ..testing._request import PYTORCH_KEYWORDS
from . import operands
from .ledger import Ledger
from .operands import Operands

__tracebackhide__ = True

_aten, _ours = torch.ops.aten, torch.ops.torchclose
_our_assert_close = testing.assert_close

# For other dtypes, and for two different ones, torch.allclose has its own answer or error.
_ALLCLOSE_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
}
_NO_DIAGNOSIS: dict[str, Any] = {"msg": ""}  # it would replace the text
_VERDICTS: dict[str, Callable[[Any], bool]] = {
    "allclose": bool,
    "isclose": lambda verdicts: bool(verdicts.all()),
    "compare": lambda statistics: statistics[0].tolist()[1] == 0,
}


class Interceptor:
    def __init__(self, take_over: bool, ledger: Ledger, undo: contextlib.ExitStack) -> None:
        self.taken_over = 0
        self._take_over = take_over
        self._ledger = ledger
        self._undo = undo
        self._is_installed = True
        undo.callback(setattr, self, "_is_installed", False)

        listen(_aten.allclose.default, self._allclose, undo)
        listen(_aten.equal.default, self._equal, undo)
        for name in _VERDICTS:
            listen(getattr(_ours, name).default, functools.partial(self._operator, name), undo)
        listen_under_vmap(ledger.batched, undo)
        judge = functools.partial(self._assert_close, torch.testing.assert_close)
        self._wrap(torch.testing, "assert_close", operands.of_assert_close, judge)
        self._wrap(testing, "assert_close", operands.of_assert_close)
        self._wrap(testing, "assert_almost_equal", operands.of_almost_equal)
        # It refines its steps where an entry fails, so no share says how near it came to failing.
        self._wrap(testing, "check_numeric_gradient", None)
        after_import("numpy.testing", self._wrap_numpy)
        after_import(TEST_CASE_MODULE, self._wrap_test_case)

    def _allclose(self, below: Below, a: torch.Tensor, b: torch.Tensor, *rest: Any) -> bool:
        verdict = None
        is_ours = self._take_over and a.dtype == b.dtype and a.dtype in _ALLCLOSE_DTYPES
        if is_ours and not is_profiled() and a.device == b.device and host.has_kernel(a.device):
            with contextlib.suppress(RuntimeError):  # the error is PyTorch's to word
                verdict = bool(below(_ours.allclose.default, a, b, *rest))
                self.taken_over += 1
        if verdict is None:
            verdict = bool(below(_aten.allclose.default, a, b, *rest))
        self._ledger.returned(
            "torch.allclose", verdict, operands.of_kernel(operands.of_operator, a, b, *rest)
        )
        return verdict

    def _equal(self, below: Below, a: torch.Tensor, b: torch.Tensor) -> bool:
        verdict = bool(below(_aten.equal.default, a, b))
        self._ledger.returned("torch.equal", verdict, operands.of_kernel(operands.of_equal, a, b))
        return verdict

    def _operator(self, name: str, below: Below, *args: Any) -> Any:
        result = below(getattr(_ours, name).default, *args)
        self._ledger.returned(
            f"torchclose.{name}",
            lambda: _VERDICTS[name](result),
            operands.of_kernel(operands.of_operator, *args),
        )
        return result

    def _assert_close(self, original: Callable[..., None], *args: Any, **options: Any) -> None:
        """Ours gives the verdict, and PyTorch's the exception, which tests may match."""
        is_ours = self._take_over and not adapter.MISSING and _is_pytorchs(options)
        if not is_ours or is_watched(*args, options.get("actual"), options.get("expected")):
            return original(*args, **options)
        try:
            _our_assert_close(*args, **options | _NO_DIAGNOSIS)
            self.taken_over += 1
            return None
        except AssertionError:
            self.taken_over += 1
            mismatch = True
        except Exception:  # not a verdict: PyTorch may handle the input, or has its own words
            mismatch = False
        original(*args, **options)
        if mismatch:  # the rules differ
            _our_assert_close(*args, **options)
        return None

    def _noting(
        self,
        name: str,
        original: Callable[..., Any],
        describe: Callable[..., list[Operands]] | None,
        judge: Callable[..., Any] | None = None,
        scope: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> Callable[..., Any]:
        ledger, explains_itself = self._ledger, name.startswith("torchclose")
        # A check without operands runs a function of the suite's, which may make its own.
        inside = ledger.busy if describe else contextlib.nullcontext()

        @never_compiled
        def noting(*args: Any, **options: Any) -> Any:
            # PyTorch lets one rank assert on DTensors alone; we would wait for the others.
            if torch.compiler.is_compiling() or holds_dtensor(args, options):
                return original(*args, **options)
            compared = functools.partial(describe, *args, **options) if describe else None
            with scope():
                try:
                    with inside:
                        result = (judge or original)(*args, **options)
                except AssertionError:
                    torchclose_miss = ledger.asserted(name, False, compared, explains_itself)  # noqa: F841
                    raise
                ledger.asserted(name, True, compared, explains_itself)
            return result

        return functools.wraps(original)(noting)

    def _wrap(
        self,
        module: ModuleType,
        name: str,
        describe: Callable[..., list[Operands]] | None,
        judge: Callable[..., Any] | None = None,
    ) -> None:
        wrapper = self._noting(f"{module.__name__}.{name}", getattr(module, name), describe, judge)
        wrapper.__module__ = module.__name__  # where pickle looks for it
        self._undo.enter_context(mock.patch.object(module, name, wrapper))

    def _wrap_numpy(self, module: ModuleType) -> None:
        if self._is_installed:
            self._wrap(module, "assert_allclose", operands.of_numpy)

    def _wrap_test_case(self, module: ModuleType) -> None:
        if self._is_installed and (seen := AssertEqualPairs()).install(module, self._undo):
            original = module.TestCase.assertEqual
            wrapper = self._noting(
                "TestCase.assertEqual",
                original,
                lambda *args, **options: operands.of_pairs(seen.pairs()),
                scope=seen.noted,
            )
            self._undo.enter_context(mock.patch.object(module.TestCase, "assertEqual", wrapper))


def _is_pytorchs(options: dict[str, Any]) -> bool:
    """Otherwise PyTorch raises its error: a suite must not come to need the flag."""
    atol = options.get("atol")
    is_number = isinstance(atol, numbers.Real | None) or getattr(atol, "ndim", None) == 0
    return is_number and options.keys() <= {"actual", "expected", "msg", *PYTORCH_KEYWORDS}
