"""Stands between a test suite and PyTorch's two comparison functions."""

import functools
import sys
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch

from .. import testing
from .._core.operators import allclose
from .._core.tolerance import Tolerance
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
        wrapper = self._wrap_assert_close(torch.testing.assert_close, self._take_over)
        undo.enter_context(mock.patch.object(torch.testing, "assert_close", wrapper))
        if self._audit:
            wrapper = self._wrap_assert_close(testing.assert_close, False)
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
        if self._take_over and a.dtype == b.dtype and a.dtype in _ALLCLOSE_DTYPES:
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

    def _wrap_assert_close(self, original: Any, take_over: bool) -> Any:
        ours = testing.assert_close

        @functools.wraps(original)
        def assert_close(*args: Any, **options: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(*args, **options)
            if self._audit:
                self._audit.note_assert_close(sys._getframe().f_back, args, options)
            if not take_over or "symmetric" in options or "max_mismatch_fraction" in options:
                return original(*args, **options)
            try:
                ours(*args, **options)
            except AssertionError:
                self.taken_over += 1
                raise
            except Exception:
                pass  # not a verdict: PyTorch may handle the input, or has its own words for it
            else:
                self.taken_over += 1
                return None
            return original(*args, **options)

        return assert_close
