import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.testing import assert_close as pytorch_assert_close  # before any plugin replaces it

from .._torch import adapter
from .._torch.context import uncompiled
from .._torch.ranks import dtensors_in, holds_dtensor
from ._across_ranks import judge_across_ranks
from ._leaves import leaves
from ._plain import plain_verdict
from ._request import DEFAULT_FACTOR, Request
from ._tree import Report, findings, report, suspects

__tracebackhide__ = True

_Message = str | Callable[[str], str] | None


@functools.cache
def _warn_once(text: str) -> None:
    warnings.warn(text, stacklevel=1)


def _leave_to_pytorch(actual: Any, expected: Any, request: Request, msg: _Message) -> None:
    cause = f"torchclose: torch {torch.__version__} no longer has or uses {adapter.MISSING}"
    if not request.judges_as_pytorch() or holds_dtensor(actual, expected):
        raise RuntimeError(
            f"{cause}, which assert_close needs for DTensors and for its own keywords. Update "
            "torchclose; until then, torchclose.compare still works."
        )
    _warn_once(f"{cause}, so assert_close falls back on PyTorch's. Update torchclose.")
    pytorch_assert_close(actual, expected, msg=msg, **request.pytorch_options())


@uncompiled
def _errors(
    actual: Any, expected: Any, msg: _Message, known_to_fail: bool, **keywords: Any
) -> list[Exception]:
    request = Request(**keywords)
    outcome = None
    if adapter.MISSING:
        _leave_to_pytorch(actual, expected, request, msg)
    elif meshes := [tensor.device_mesh for tensor in dtensors_in(actual, expected)]:
        outcome = judge_across_ranks(actual, expected, request, meshes)
    else:
        try:
            pending = leaves(actual, expected, request)
        except adapter.Rejection as rejection:
            return [Report.of_structure(rejection).error(msg)]
        failing = pending if known_to_fail and len(pending) == 1 else suspects(pending)
        found = findings(failing, explained=not isinstance(msg, str))
        outcome = report(found) if found else None
    return [outcome.error(msg)] if outcome else []


def assert_close(
    actual: Any,
    expected: Any,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: Any = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
    symmetric: bool = False,
    max_mismatch_fraction: float = 0.0,
    dims: Sequence[str] | None = None,
    mask: Any = None,
    baseline: Any = None,
    baseline_factor: float = DEFAULT_FACTOR,
    max_relative_l2: float | None = None,
) -> None:
    """A drop-in for `torch.testing.assert_close` that is faster and says more when it fails.

    `symmetric` chooses the rule of `math.isclose`. `max_mismatch_fraction` excuses that share of
    each tensor's elements, but never a mismatch with a NaN or an infinity. `dims` names the
    dimensions in the message.

    `mask` is True where elements are compared, and `atol` may be a tensor. Both broadcast, and for
    a tree may be trees themselves.

    With `baseline`, a plain implementation's result, `expected` is the exact result, and there is
    no tolerance: the largest error and the relative L2 error must each be within `baseline_factor`
    of the baseline's. `max_relative_l2` bounds the relative L2 error of each tensor; single
    elements are then judged only if `rtol` and `atol` are given.
    """
    verdict = None
    if (
        dims is mask is baseline is max_relative_l2 is None
        and baseline_factor == DEFAULT_FACTOR
        and max_mismatch_fraction == 0
        and allow_subclasses
        and not check_stride
    ):
        verdict = plain_verdict(actual, expected, rtol, atol, equal_nan, symmetric)
        if verdict:
            return
    errors = _errors(
        actual,
        expected,
        msg,
        known_to_fail=verdict is False,
        allow_subclasses=allow_subclasses,
        rtol=rtol,
        atol=atol,
        equal_nan=equal_nan,
        check_device=check_device,
        check_dtype=check_dtype,
        check_layout=check_layout,
        check_stride=check_stride,
        symmetric=symmetric,
        max_mismatch_fraction=max_mismatch_fraction,
        dims=dims,
        mask=mask,
        baseline=baseline,
        baseline_factor=baseline_factor,
        max_relative_l2=max_relative_l2,
    )
    if errors:
        # Left in a variable, it would tie the inputs into a cycle that only the collector frees.
        raise errors.pop()
