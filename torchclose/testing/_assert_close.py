"""The drop-in for PyTorch's assert_close."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.testing import assert_close as pytorch_assert_close  # before any plugin replaces it

from .._core.judge.baseline import DEFAULT_FACTOR
from .._torch import adapter
from .._torch.context import uncompiled
from .._torch.ranks import dtensors_in
from ._across_ranks import judge_across_ranks
from ._criteria import ELEMENTS_FAIL
from ._message import Message, message, worded
from ._pipeline import Failure, failures, walk
from ._plain import passes_baseline, plain_verdict
from ._request import Keywords

__tracebackhide__ = True

_Msg = str | Callable[[str], str] | None


@functools.cache
def _warn_once(text: str) -> None:
    warnings.warn(text, stacklevel=1)


def leave_to_pytorch(actual: Any, expected: Any, request: Keywords, msg: _Msg) -> None:
    """Stands in for our assertion under a torch that lacks the private names which it needs.

    It warns once and calls PyTorch's assert_close, or raises RuntimeError for a call that PyTorch
    could not judge.
    """
    cause = f"torchclose: torch {torch.__version__} no longer has or uses {adapter.MISSING}"
    if not request.judges_as_pytorch() or dtensors_in(actual, expected):
        raise RuntimeError(
            f"{cause}, which assert_close needs for DTensors and for its own keywords. Update "
            "torchclose; until then, torchclose.compare still works."
        )
    _warn_once(f"{cause}, so assert_close falls back on PyTorch's. Update torchclose.")
    pytorch_assert_close(actual, expected, msg=msg, **request.pytorch_options())


@uncompiled
def _outcome(
    actual: Any, expected: Any, msg: _Msg, known_to_fail: bool, **keywords: Any
) -> Message | None:
    """Judges any call to assert_close, and returns the message of its failure, or None.

    `known_to_fail` says that the quick path has already found a mismatch of values.
    """
    request = Keywords(**keywords)
    if adapter.MISSING:
        leave_to_pytorch(actual, expected, request, msg)
        return None
    if meshes := [tensor.device_mesh for tensor in dtensors_in(actual, expected)]:
        return judge_across_ranks(actual, expected, request, meshes)
    try:
        items = walk(actual, expected, request)
    except adapter.Rejection as rejection:
        return Message.of_structure(rejection)
    if known_to_fail and len(items) == 1:  # so that a large pair is not read once more
        found = [Failure(items[0], ELEMENTS_FAIL)]
    else:
        found = failures(items)
    return message(worded(found, explained=not isinstance(msg, str))) if found else None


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

    The arguments up to `msg` are PyTorch's, with its defaults. `mask`, `baseline` and a tensor
    `atol` may each be a tree like `actual`.

    Args:
        actual: A tensor, an array or a number, or sequences, mappings and dataclasses of them.
        expected: The reference, of the same structure.
        allow_subclasses: Whether a tensor may be compared with one of a subclass.
        rtol: The relative tolerance. Give both `rtol` and `atol`, or neither for the dtype's.
        atol: The absolute tolerance: a number, or a tensor that broadcasts to `actual`.
        equal_nan: Whether a NaN is close to a NaN.
        check_device: Whether the devices must be equal.
        check_dtype: Whether the dtypes must be equal.
        check_layout: Whether the layouts must be equal.
        check_stride: Whether the strides must be equal.
        msg: A text to replace the message, or a function from the message to a new one.
        symmetric: Uses the rule of `math.isclose`, in which neither side is the reference.
        max_mismatch_fraction: The share of each tensor's elements that may mismatch. It never
            excuses a NaN or an infinity.
        dims: Names of the dimensions, for the diagnosis.
        mask: A bool tensor that is True where elements are compared. It broadcasts to `actual`.
        baseline: The result of a plain implementation in actual's dtype. `expected` is then the
            exact result, and `actual` must be about as accurate as the baseline, as a whole and in
            each slice. It takes the place of `rtol` and `atol`.
        baseline_factor: How many times the baseline's error is allowed.
        max_relative_l2: A bound on `norm(actual - expected) / norm(expected)`. Single elements
            are then judged only if `rtol` and `atol` are given.

    Returns:
        None.

    Raises:
        AssertionError: If the structures, attributes or values differ. The message starts with
            PyTorch's lines, and goes on to say where the values differ, and why.
        TypeError: If two leaves cannot be compared, or an argument has the wrong type.
        ValueError: If the keywords contradict each other, or a pass would mean nothing.

    Example:
        >>> import torch
        >>> from torchclose.testing import assert_close
        >>> x = torch.linspace(-3, 3, 1000)
        >>> assert_close(x.sigmoid(), 1 / (1 + (-x).exp()))
        >>> assert_close(x * 2, x)
        Traceback (most recent call last):
        AssertionError: Tensor-likes are not close!
        ...
        What: actual is 2 times expected...
    """
    verdict = None
    if (
        dims is mask is max_relative_l2 is None
        and baseline_factor == DEFAULT_FACTOR
        and max_mismatch_fraction == 0
        and allow_subclasses
        and not check_stride
    ):
        if baseline is None:
            verdict = plain_verdict(actual, expected, rtol, atol, equal_nan, symmetric)
        elif rtol is atol is None and not symmetric:
            verdict = passes_baseline(actual, expected, baseline, equal_nan) or None
        if verdict:
            return
    outcome = _outcome(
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
    if outcome:
        raise outcome.error(msg)
