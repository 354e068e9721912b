"""Stands between a test suite and the functions that it compares with."""

import contextlib
import functools
import numbers
import sys
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from _torchclose_imports import after_import

from .. import testing
from .._core import devices
from .._core.tolerance import Tolerance
from .._torch import adapter, host
from .._torch.listening import (
    TEST_CASE_MODULE,
    AssertEqualPairs,
    Below,
    is_profiled,
    is_watched,
    listen,
    listen_under_vmap,
    never_compiled,
    patch,
)
from .._torch.ranks import dtensors_in
from ..testing._request import PYTORCH_KEYWORDS
from . import operands
from .findings import Findings
from .operands import AssertCall
from .tracker import ComparisonTracker

__tracebackhide__ = True

_aten, _ours = torch.ops.aten, torch.ops.torchclose
_our_assert_close = testing.assert_close
_quietly_assert_close = host.without_warning()(_our_assert_close)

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
    """Routes the suite's comparisons to `tracker`, from its creation until `undo` is closed.

    Operators are heard at the dispatcher, and assertions are wrapped in their modules. With
    `take_over`, our kernels give the verdicts of `torch.allclose` and `torch.testing.assert_close`,
    and `findings` counts those calls. Without it, no call's result changes.
    """

    def __init__(
        self,
        take_over: bool,
        tracker: ComparisonTracker,
        findings: Findings,
        undo: contextlib.ExitStack,
    ) -> None:
        self._findings = findings
        self._take_over = take_over
        self._tracker = tracker
        self._undo = undo
        self._is_installed = True
        undo.callback(setattr, self, "_is_installed", False)

        listen(_aten.allclose.default, self._allclose, undo)
        listen(_aten.equal.default, self._equal, undo)
        for name in _VERDICTS:
            listen(getattr(_ours, name).default, functools.partial(self._operator, name), undo)
        listen_under_vmap(tracker.unmeasured, undo)  # the kernel sees only pieces of the batch
        judge = functools.partial(self._assert_close, torch.testing.assert_close)
        self._wrap(torch.testing, "assert_close", operands.of_assert_close, judge)
        self._wrap(testing, "assert_close", operands.of_assert_close)
        self._wrap(testing, "assert_almost_equal", operands.of_almost_equal)
        # It refines its steps where an entry fails, so no share says how near it came to failing.
        self._wrap(testing, "check_numeric_gradient", None)
        self._wrap(testing, "check_kernel", None)
        after_import("numpy.testing", self._wrap_numpy)
        after_import(TEST_CASE_MODULE, self._wrap_test_case)

    def _allclose(self, below: Below, a: torch.Tensor, b: torch.Tensor, *rest: Any) -> bool:
        verdict = None
        is_ours = self._take_over and a.dtype == b.dtype and a.dtype in _ALLCLOSE_DTYPES
        if is_ours and not is_profiled() and a.device == b.device:
            with contextlib.suppress(RuntimeError):  # the error is PyTorch's to word
                verdict = self._our_verdict(below, a, b, *rest)
                self._findings.taken_over += 1
        if verdict is None:
            verdict = bool(below(_aten.allclose.default, a, b, *rest))
        self._tracker.returned(
            "torch.allclose", verdict, operands.of_kernel(operands.of_operator, a, b, *rest)
        )
        return verdict

    def _our_verdict(
        self,
        below: Below,
        a: torch.Tensor,
        b: torch.Tensor,
        rtol: float = 1e-5,
        atol: float = 1e-8,
        equal_nan: bool = False,
    ) -> bool:
        if devices.has_kernel(a.device):
            return bool(below(_ours.allclose.default, a, b, rtol, atol, equal_nan))
        with self._tracker.busy, host.without_warning():
            return bool(host.allclose(a, b, Tolerance(rtol, atol, equal_nan)))

    def _equal(self, below: Below, a: torch.Tensor, b: torch.Tensor) -> bool:
        verdict = bool(below(_aten.equal.default, a, b))
        self._tracker.returned("torch.equal", verdict, operands.of_kernel(operands.of_equal, a, b))
        return verdict

    def _operator(self, name: str, below: Below, *args: Any) -> Any:
        result = below(getattr(_ours, name).default, *args)
        self._tracker.returned(
            f"torchclose.{name}",
            lambda: _VERDICTS[name](result),
            operands.of_kernel(operands.of_operator, *args),
        )
        return result

    def _assert_close(self, original: Callable[..., None], *args: Any, **options: Any) -> None:
        """Stands in for PyTorch's assert_close, which is `original`.

        Ours gives the verdict, and PyTorch's gives the exception, whose text tests may match.
        """
        is_ours = self._take_over and not adapter.MISSING and _is_pytorchs(options)
        if not is_ours or is_watched(*args, options.get("actual"), options.get("expected")):
            return original(*args, **options)
        try:
            _quietly_assert_close(*args, **options | _NO_DIAGNOSIS)
            self._findings.taken_over += 1
            return None
        except AssertionError:
            self._findings.taken_over += 1
            mismatch = True
        except Exception:  # not a verdict: PyTorch may handle the input, or has its own words
            mismatch = False
        original(*args, **options)
        if mismatch:  # the rules differ
            _quietly_assert_close(*args, **options)
        return None

    def _noting(
        self,
        name: str,
        original: Callable[..., Any],
        describe: Callable[..., list[AssertCall]] | None,
        judge: Callable[..., Any] | None = None,
        scope: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> Callable[..., Any]:
        """Wraps an assertion, so that the tracker learns of each call and of whether it raised.

        `describe` turns the call's arguments into its operands, and is None for a check that has
        none. `judge` runs in place of `original`, and each call runs inside `scope()`.
        """
        tracker, explains_itself = self._tracker, name.startswith("torchclose")
        # A check without operands runs a function of the suite's, which may make its own.
        inside = tracker.busy if describe else contextlib.nullcontext()

        @never_compiled
        def noting(*args: Any, **options: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(*args, **options)
            # PyTorch lets one rank assert on DTensors alone; we would wait for the others.
            if dtensors_in(args, options):
                tracker.unmeasured(sys._getframe())
                return original(*args, **options)
            compared = functools.partial(describe, *args, **options) if describe else None
            with scope():
                try:
                    with inside:
                        result = (judge or original)(*args, **options)
                except AssertionError as error:
                    is_explained = explains_itself or _is_from_ours(error)
                    torchclose_failure = tracker.asserted(name, False, compared, is_explained)  # noqa: F841
                    raise
                tracker.asserted(name, True, compared, explains_itself)
            return result

        return functools.wraps(original)(noting)

    def _wrap(
        self,
        module: ModuleType,
        name: str,
        describe: Callable[..., list[AssertCall]] | None,
        judge: Callable[..., Any] | None = None,
    ) -> None:
        """Replaces the assertion `name` of the module by the wrapper that `_noting` makes."""
        wrapper = self._noting(f"{module.__name__}.{name}", getattr(module, name), describe, judge)
        wrapper.__module__ = module.__name__  # where pickle looks for it
        patch(module, name, wrapper, self._undo)

    def _wrap_numpy(self, module: ModuleType) -> None:
        if self._is_installed:
            original = module.assert_allclose
            self._wrap(module, "assert_allclose", operands.of_numpy)
            # The suite may have imported it by name before torch, whose import starts the plugin.
            for name, other in list(sys.modules.items()):
                if type(other) is ModuleType and not name.startswith("numpy."):
                    for alias in [key for key, x in vars(other).items() if x is original]:
                        patch(other, alias, module.assert_allclose, self._undo)

    def _wrap_test_case(self, module: ModuleType) -> None:
        if self._is_installed and (seen := AssertEqualPairs()).install(module, self._undo):
            original = module.TestCase.assertEqual
            wrapper = self._noting(
                "TestCase.assertEqual",
                original,
                lambda *args, **options: operands.of_pairs(seen.pairs()),
                scope=seen.noted,
            )
            patch(module.TestCase, "assertEqual", wrapper, self._undo)


def _is_from_ours(error: AssertionError) -> bool:
    """Tells whether our assert_close raised the error, which then explains itself."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is _our_assert_close.__code__ for frame, _ in frames)


def _is_pytorchs(options: dict[str, Any]) -> bool:
    """Tells whether PyTorch's assert_close takes these options too.

    If not, PyTorch must raise its error: a suite must not come to need the flag.
    """
    atol = options.get("atol")
    is_number = isinstance(atol, numbers.Real | None) or getattr(atol, "ndim", None) == 0
    return is_number and options.keys() <= {"actual", "expected", "msg", *PYTORCH_KEYWORDS}
