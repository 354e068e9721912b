from typing import Any

import torch

from .._core.arrays import as_tensor
from .._core.comparison import compare_under
from .._core.dtypes import is_float8, is_integer
from .._core.operators import allclose
from .._core.tolerance import Tolerance
from ._failure import Failure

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
    a, b = _operand(a, "a"), _operand(b, "b")
    if a.device != b.device:
        device = b.device if a.is_cpu else a.device
        a, b = a.to(device), b.to(device)
    defaults = map(max, _default_tolerances(a.dtype), _default_tolerances(b.dtype))
    rtol, atol = (
        default if given is None else given
        for given, default in zip((rtol, atol), defaults, strict=True)
    )
    tolerance = Tolerance(rtol, atol, equal_nan)
    if allclose(a, b, *tolerance):
        return
    a, b = torch.broadcast_tensors(a, b)
    failure = Failure(
        a, b, tolerance, compare_under(a, b, tolerance), f"{names[0]} and {names[1]}", names
    )
    raise AssertionError("\n\n".join(failure.explain()))
