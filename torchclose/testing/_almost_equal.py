"""MXNet's assertion: other defaults and looser inputs for the pipeline of assert_close."""

from typing import Any

import torch

from .._core.arrays import as_tensor
from .._core.dtypes import is_float8, is_integer
from .._core.precision import WORST_ERROR, precision_of
from .._torch import adapter
from .._torch.context import isolated, uncompiled
from ._assert_close import leave_to_pytorch
from ._message import Message, message, worded
from ._pipeline import failures
from ._plain import plain_verdict
from ._prepare import Item
from ._request import ONLY_VALUES, Keywords

__tracebackhide__ = True

_TOLERANCES_OF_MXNET = {
    torch.float16: (1e-2, 1e-1),
    torch.float32: (1e-4, 1e-3),
    torch.float64: (1e-5, 1e-20),
}


def _own_tolerances(dtype: torch.dtype) -> tuple[float, float] | None:
    """Returns the rtol and atol for a dtype that MXNet lacks, and None for any other.

    An atol like MXNet's own would pass zeros for a softmax.
    """
    if dtype == torch.bfloat16:
        return 5e-2, 1e-5  # a few roundings, and the atol of assert_close
    if is_float8(dtype):
        # One step of the coarsest format with a mantissa, and what rounding to a subnormal does.
        precision = precision_of(dtype)
        return 0.25, WORST_ERROR * precision.rounding(0.0)
    return None


def _default_tolerances(*dtypes: torch.dtype) -> tuple[float, float]:
    rows = [row for row in map(_own_tolerances, dtypes) if row]
    rows = rows or [_TOLERANCES_OF_MXNET[x.to_real()] for x in dtypes if not is_integer(x)]
    rtols, atols = zip((0.0, 0.0), *rows, strict=True)
    return max(rtols), max(atols)


def _operand(value: Any, name: str) -> torch.Tensor:
    try:
        tensor = as_tensor(value)
        if type(value) in (float, complex, list, tuple) and not is_integer(tensor.dtype):
            # PyTorch has rounded Python's numbers to its default dtype.
            tensor = torch.tensor(value, dtype=torch.promote_types(tensor.dtype, torch.float64))
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"torchclose: expected `{name}` to be a tensor, a numeric array or a number, "
            f"but got {type(value).__name__}: {error}"
        ) from None
    if tensor.is_meta:
        raise RuntimeError(f"torchclose: expected `{name}` to have values, but got a meta tensor")
    return tensor


def operands_and_tolerances(
    a: Any, b: Any, rtol: float | None, atol: float | None
) -> tuple[torch.Tensor, torch.Tensor, float, float]:
    """Returns the arguments of assert_almost_equal as two tensors, an rtol and an atol."""
    with isolated():
        a, b = _operand(a, "a"), _operand(b, "b")
    usual_rtol, usual_atol = _default_tolerances(a.dtype, b.dtype)
    return a, b, usual_rtol if rtol is None else rtol, usual_atol if atol is None else atol


@uncompiled
def _outcome(
    a: Any, b: Any, rtol: float | None, atol: float | None, names: tuple[str, str], equal_nan: bool
) -> Message | None:
    a, b, rtol, atol = operands_and_tolerances(a, b, rtol, atol)
    if plain_verdict(a, b, rtol, atol, equal_nan, False):
        return None
    # Broadcast to an empty tensor, the other's values would be compared with nothing.
    has_values_to_lose = a.dim() and b.dim() and bool(a.numel()) != bool(b.numel())
    if a.shape != b.shape and a.layout == b.layout == torch.strided and not has_values_to_lose:
        shape = torch.broadcast_tensors(a, b)[0].shape
        a, b = a.expand(shape), b.expand(shape)
    request = Keywords(rtol=rtol, atol=atol, equal_nan=equal_nan, **ONLY_VALUES)
    request.names, request.subject = names, f"{names[0]} and {names[1]}"
    if adapter.MISSING:
        leave_to_pytorch(a, b, request, None)
        return None
    found = failures([Item(adapter.UnrelatedPair(a, b, **request.pytorch_options()), request)])
    return message(worded(found)) if found else None


def assert_almost_equal(
    a: Any,
    b: Any,
    rtol: float | None = None,
    atol: float | None = None,
    names: tuple[str, str] = ("a", "b"),
    equal_nan: bool = False,
) -> None:
    """Asserts that `a` is close to the reference `b`, with MXNet's signature and tolerances.

    Args:
        a: A tensor on any device, a NumPy array, a number or a list of numbers.
        b: The reference, of any of those kinds. Shapes broadcast, and dtypes may differ.
        rtol: The relative tolerance. The default is MXNet's for the looser dtype. bfloat16 and
            float8, which MXNet lacks, have their own.
        atol: The absolute tolerance, with a default from the same table.
        names: What the message calls `a` and `b`.
        equal_nan: Whether a NaN is close to a NaN.

    Returns:
        None.

    Raises:
        AssertionError: If an element is not close. The message is that of `assert_close`.
        TypeError: If `a` or `b` holds no numbers.
        RuntimeError: If the shapes do not broadcast, or a tolerance is negative.

    Example:
        >>> import torch
        >>> from torchclose.testing import assert_almost_equal
        >>> assert_almost_equal(torch.full((2, 3), 0.1), 0.1)
    """
    if isinstance(names, str) or len(names) != 2:
        raise ValueError(f"torchclose: expected `names` to be two strings, but got {names!r}")
    if outcome := _outcome(a, b, rtol, atol, names, equal_nan):
        raise outcome.error()
