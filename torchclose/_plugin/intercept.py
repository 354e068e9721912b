"""Stands between a test suite and PyTorch's two comparison functions."""

import functools
import numbers
import sys
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch

from .. import testing
from .._core.operators import allclose
from .._core.tolerance import Tolerance
from .._torch import adapter, host
from .._torch.ranks import holds_dtensor
from ..testing._request import PYTORCH_KEYWORDS
from .audit import Audit

__tracebackhide__ = True

# For other dtypes, and for two different ones, torch.allclose has its own answer or error.
_ALLCLOSE_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
}


class Interceptor:
    def __init__(self, take_over: bool, audit: Audit | None) -> None:
        self.taken_over = 0
        self._take_over = take_over
        self._audit = audit

    def install(self, undo: ExitStack) -> None:
        wrapper = self._wrap_pytorchs(torch.testing.assert_close)
        undo.enter_context(mock.patch.object(torch.testing, "assert_close", wrapper))
        if self._audit:
            wrapper = _audited(testing.assert_close, self._audit)
            undo.enter_context(mock.patch.object(testing, "assert_close", wrapper))
        # A kernel in the dispatcher, not a patched name: it also serves Tensor.allclose, and
        # TorchScript, torch.compile and tensor subclasses still see the function that they know.
        library = torch.library.Library("aten", "IMPL")
        undo.callback(library._destroy)
        for device in ("CPU", "CUDA"):
            library.impl("allclose", self._allclose, device)

    def _allclose(
        self,
        a: torch.Tensor,
        b: torch.Tensor,
        rtol: float = 1e-05,
        atol: float = 1e-08,
        equal_nan: bool = False,
    ) -> bool:
        verdict = None
        is_ours = a.dtype == b.dtype and a.dtype in _ALLCLOSE_DTYPES
        if self._take_over and is_ours and host.has_kernel(a.device) and host.has_kernel(b.device):
            try:
                verdict = bool(allclose(a, b, rtol, atol, equal_nan))
                self.taken_over += 1
            except RuntimeError:
                pass  # the error is PyTorch's to word
        if verdict is None:
            composite = torch._C.DispatchKey.CompositeExplicitAutograd
            verdict = bool(
                torch.ops.aten.allclose.default._op_dk(composite, a, b, rtol, atol, equal_nan)
            )
        if self._audit:
            self._audit.note_tensors(sys._getframe().f_back, a, b, Tolerance(rtol, atol, equal_nan))
        return verdict

    def _wrap_pytorchs(self, original: Any) -> Any:
        ours = testing.assert_close

        @functools.wraps(original)
        def assert_close(*args: Any, **options: Any) -> Any:
            if torch.compiler.is_compiling() or not _is_pytorchs_call(options):
                return original(*args, **options)
            if self._audit:
                self._audit.note_assert_close(sys._getframe().f_back, args, options)
            if not self._take_over or adapter.MISSING:
                return original(*args, **options)
            try:
                # PyTorch lets one rank assert on DTensors alone; we would wait for the others.
                if not holds_dtensor(args, options):
                    ours(*args, **options)
                    self.taken_over += 1
                    return None
            except AssertionError:
                self.taken_over += 1
                raise
            except Exception:
                pass  # not a verdict: PyTorch may handle the input, or has its own words for it
            return original(*args, **options)

        return assert_close


def _is_pytorchs_call(options: dict[str, Any]) -> bool:
    """Otherwise PyTorch raises its error: a suite must not come to need the flag."""
    atol = options.get("atol")
    is_number = isinstance(atol, numbers.Real | None) or getattr(atol, "ndim", None) == 0
    return is_number and options.keys() <= {"actual", "expected", "msg", *PYTORCH_KEYWORDS}


def _audited(original: Any, audit: Audit) -> Any:
    @functools.wraps(original)
    def assert_close(*args: Any, **options: Any) -> Any:
        if not torch.compiler.is_compiling():
            audit.note_assert_close(sys._getframe().f_back, args, options)
        return original(*args, **options)

    return assert_close
