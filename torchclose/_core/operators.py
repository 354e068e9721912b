"""The operators as plain functions. The compilers see only their calls to torch.ops."""

import torch
from torch.compiler import is_dynamo_compiling
from torch.jit import is_scripting  # type: ignore[attr-defined]

from .. import _native


def allclose(
    a: torch.Tensor,
    b: torch.Tensor,
    rtol: float = 1e-05,
    atol: float = 1e-08,
    equal_nan: bool = False,
    symmetric: bool = False,
    mask: torch.Tensor | None = None,
    atol_tensor: torch.Tensor | None = None,
) -> torch.Tensor:
    """Whether every element of `a` is close to the reference `b`, as a 0-d bool tensor.

    It reads each tensor once, allocates no temporary, and stops at the first mismatch.

    Args:
        a: A strided tensor of any bool, integer, floating-point or complex dtype.
        b: The reference. Shapes broadcast and dtypes may differ. It must be on the device of `a`,
            unless one of the two is a 0-d tensor on the CPU.
        rtol: Close means `|a - b| <= atol + rtol * |b|`.
        atol: The absolute tolerance in that rule.
        equal_nan: Whether a NaN is close to a NaN.
        symmetric: Makes the rule `|a - b| <= max(atol, rtol * max(|a|, |b|))`.
        mask: A bool tensor that is True where elements are compared. The other elements may hold
            anything. It must broadcast to the operands' shape without enlarging it.
        atol_tensor: Replaces `atol` with one for each element, and broadcasts like `mask`. A
            negative or NaN entry passes nothing.

    Returns:
        A 0-d bool tensor on the inputs' device. Only `bool()` of it waits for that device.

    Raises:
        RuntimeError: If a tolerance is negative or NaN, or a shape, dtype, layout or device does
            not fit. The message names the argument.

    Example:
        >>> import torch, torchclose
        >>> x = torch.linspace(1, 2, 100)
        >>> torchclose.allclose(x.bfloat16(), x, rtol=0.01)
        tensor(True)
    """
    if not is_scripting() and not is_dynamo_compiling():
        quick = _native.allclose(a, b, rtol, atol, equal_nan, symmetric, mask, atol_tensor)
        if quick is not None:
            return quick
    verdict: torch.Tensor = torch.ops.torchclose.allclose(
        a, b, rtol, atol, equal_nan, symmetric, mask, atol_tensor
    )
    return verdict


def isclose(
    a: torch.Tensor,
    b: torch.Tensor,
    rtol: float = 1e-05,
    atol: float = 1e-08,
    equal_nan: bool = False,
    symmetric: bool = False,
    mask: torch.Tensor | None = None,
    atol_tensor: torch.Tensor | None = None,
) -> torch.Tensor:
    """The rule of `allclose` for each element, as a bool tensor of the broadcast shape.

    Args:
        a: A strided tensor of any bool, integer, floating-point or complex dtype.
        b: The reference. Shapes broadcast and dtypes may differ.
        rtol: Close means `|a - b| <= atol + rtol * |b|`.
        atol: The absolute tolerance in that rule.
        equal_nan: Whether a NaN is close to a NaN.
        symmetric: Makes the rule `|a - b| <= max(atol, rtol * max(|a|, |b|))`.
        mask: A bool tensor that is True where elements are compared. Elsewhere the result is True.
        atol_tensor: Replaces `atol` with one for each element.

    Returns:
        A bool tensor on the inputs' device. If an operand is dense and has the result's shape,
        the result has its strides.

    Raises:
        RuntimeError: For the inputs that `allclose` refuses.

    Example:
        >>> import torch, torchclose
        >>> torchclose.isclose(torch.tensor([1.0, 1.5]), torch.tensor(1.0))
        tensor([ True, False])
    """
    if not is_scripting() and not is_dynamo_compiling():
        quick = _native.isclose(a, b, rtol, atol, equal_nan, symmetric, mask, atol_tensor)
        if quick is not None:
            return quick
    verdicts: torch.Tensor = torch.ops.torchclose.isclose(
        a, b, rtol, atol, equal_nan, symmetric, mask, atol_tensor
    )
    return verdicts
