from typing import Any

import torch

from .._core.arrays import as_tensor
from .._core.dtypes import is_float8, is_integer
from .._core.tolerance import Tolerance
from .._torch import host
from .._torch.context import has_own_operators, isolated, plain_samples, uncompiled
from ._check import comparison
from ._failure import Failure
from ._first_lines import count_line
from ._operands import readable

__tracebackhide__ = True

_TOLERANCES = {
    torch.bfloat16: (5e-2, 1e-1),
    torch.float16: (1e-2, 1e-1),
    torch.float32: (1e-4, 1e-3),
    torch.float64: (1e-5, 1e-20),
}


def _default_tolerances(dtype: torch.dtype) -> tuple[float, float]:
    if is_integer(dtype):
        return 0.0, 0.0
    if is_float8(dtype):
        return 0.25, 1e-1  # one step of the coarsest format with a mantissa
    return _TOLERANCES[dtype.to_real()]


def _operand(value: Any, name: str) -> torch.Tensor:
    try:
        tensor = as_tensor(value)
        if type(value) in (float, complex, list, tuple) and not is_integer(tensor.dtype):
            # PyTorch has rounded Python's numbers to its default dtype.
            return torch.tensor(value, dtype=torch.promote_types(tensor.dtype, torch.float64))
        return tensor
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"torchclose: expected `{name}` to be a tensor, a numeric array or a number, "
            f"but got {type(value).__name__}: {error}"
        ) from None


def _mismatch(
    a: torch.Tensor, b: torch.Tensor, tolerance: Tolerance, names: tuple[str, str]
) -> str | None:
    if a.device != b.device:
        device = b.device if a.is_cpu else a.device
        a, b = a.to(device), b.to(device)
    dtypes = a.dtype, b.dtype
    a, b = readable([a, b])  # type: ignore[assignment]
    if host.allclose(a, b, tolerance):
        return None
    a, b = torch.broadcast_tensors(a, b)
    failure = Failure(
        a,
        b,
        tolerance,
        comparison(a, b, tolerance),
        f"{names[0]} and {names[1]}",
        names,
        dtype=dtypes[0],
        diagnosed=dtypes == (a.dtype, b.dtype),
    )
    return "\n\n".join(filter(None, failure.explain()))


def _mismatch_of_subclasses(
    a: torch.Tensor, b: torch.Tensor, tolerance: Tolerance, names: tuple[str, str]
) -> str | None:
    """Only their own `isclose` knows what their data means."""
    dtype = torch.promote_types(a.dtype, b.dtype)
    device = b.device if a.is_cpu else a.device
    a, b = a.to(device, dtype), b.to(device, dtype)
    close = torch.isclose(a, b, tolerance.rtol, tolerance.atol, tolerance.equal_nan)
    if close.all():
        return None
    count = count_line(int((~close).sum()), close.numel())
    return f"{names[0]} and {names[1]} are not close!\n\n{count}"


def prepared(
    a: Any, b: Any, rtol: float | None, atol: float | None, equal_nan: bool
) -> tuple[torch.Tensor, torch.Tensor, Tolerance]:
    with isolated():
        a, b = _operand(a, "a"), _operand(b, "b")
    defaults = map(max, _default_tolerances(a.dtype), _default_tolerances(b.dtype))
    rtol, atol = (
        default if given is None else given
        for given, default in zip((rtol, atol), defaults, strict=True)
    )
    return a, b, Tolerance(rtol, atol, equal_nan)


@uncompiled
def _failure_text(
    a: Any, b: Any, rtol: float | None, atol: float | None, names: tuple[str, str], equal_nan: bool
) -> str | None:
    a, b, tolerance = prepared(a, b, rtol, atol, equal_nan)
    if has_own_operators(a) or has_own_operators(b):
        return _mismatch_of_subclasses(a, b, tolerance, names)
    with isolated():
        texts = (_mismatch(*pair, tolerance, names) for _, pair in plain_samples([a, b]))  # type: ignore[arg-type,call-arg]
        return next(filter(None, texts), None)


def assert_almost_equal(
    a: Any,
    b: Any,
    rtol: float | None = None,
    atol: float | None = None,
    names: tuple[str, str] = ("a", "b"),
    equal_nan: bool = False,
) -> None:
    """Asserts that `a` is close to the reference `b`, with MXNet's signature and tolerances.

    Each is a tensor or a NumPy array, on any device. Shapes broadcast, and dtypes may differ.
    """
    if isinstance(names, str) or len(names) != 2:
        raise ValueError(f"torchclose: expected `names` to be two strings, but got {names!r}")
    if text := _failure_text(a, b, rtol, atol, names, equal_nan):
        raise AssertionError(text)
