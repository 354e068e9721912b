from collections.abc import Callable
from typing import Any

import torch
from torch.testing import _comparison as pytorch

from .._core.operators import allclose
from .._core.text import printable
from ._pairs import Mismatch, leaves

__tracebackhide__ = True

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def _plainly_close(
    actual: Any,
    expected: Any,
    rtol: float | None,
    atol: float | None,
    equal_nan: bool,
    symmetric: bool,
) -> bool:
    """The commonest passing call, at about the operator's cost. False decides nothing."""
    if (
        type(actual) not in _PLAIN_TYPES
        or type(actual) is not type(expected)
        or actual.dtype != expected.dtype
        or actual.device != expected.device
    ):
        return False
    if rtol is None and atol is None:
        rtol, atol = pytorch._DTYPE_PRECISIONS.get(actual.dtype, (0.0, 0.0))
    if rtol is None or atol is None:
        return False
    try:
        return actual.shape == expected.shape and bool(
            allclose(actual, expected, rtol, atol, equal_nan, symmetric)
        )
    except RuntimeError:  # another layout, the meta device, or an error that the full path words
        return False


def _failures(actual: Any, expected: Any, options: dict[str, Any]) -> list[pytorch.ErrorMeta]:
    try:
        pairs = list(leaves(actual, expected, **options))
    except pytorch.ErrorMeta as error:
        raise error.to_error() from None
    failures = []
    for pair in pairs:
        try:
            pair.compare()
        except pytorch.ErrorMeta as error:
            # The traceback would tie the inputs into a cycle that only the collector frees.
            failures.append(error.with_traceback(None))
    return failures


def _item(failure: pytorch.ErrorMeta) -> str:
    return printable("".join(str([key]) for key in failure.id))


def _error(failures: list[pytorch.ErrorMeta], msg: str | Callable[[str], str] | None) -> Exception:
    first = failures[0]
    if isinstance(msg, str):
        return first.to_error(msg)
    additions = []
    if len(failures) > 1:
        lines = [f"  {_item(each)}: {printable(' '.join(each.msg.split()))}" for each in failures]
        additions.append("\n".join([f"{len(failures)} items failed:", *lines]))
    if isinstance(first, Mismatch):
        first.msg, ours = first.failure.explain()
        additions.append(f"In {_item(first)}:\n{ours}" if additions else ours)

    def extended(generated: str) -> str:
        text = "\n\n".join([generated, *additions])
        return msg(text) if callable(msg) else text

    return first.to_error(extended)


def assert_close(
    actual: Any,
    expected: Any,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
    symmetric: bool = False,
    max_mismatch_fraction: float = 0.0,
) -> None:
    """A drop-in for `torch.testing.assert_close` that is faster and says more when it fails.

    `symmetric` chooses the rule of `math.isclose`. `max_mismatch_fraction` excuses that share of
    each tensor's elements, but never a mismatch with a NaN or an infinity.
    """
    if not 0 <= max_mismatch_fraction <= 1:
        raise ValueError(
            "torchclose: expected `max_mismatch_fraction` to be from 0 to 1, "
            f"but got {max_mismatch_fraction}"
        )
    if not check_stride and _plainly_close(actual, expected, rtol, atol, equal_nan, symmetric):
        return
    options = {
        "allow_subclasses": allow_subclasses,
        "rtol": rtol,
        "atol": atol,
        "equal_nan": equal_nan,
        "check_device": check_device,
        "check_dtype": check_dtype,
        "check_layout": check_layout,
        "check_stride": check_stride,
        "symmetric": symmetric,
        "max_mismatch_fraction": max_mismatch_fraction,
    }
    if failures := _failures(actual, expected, options):
        raise _error(failures, msg)
