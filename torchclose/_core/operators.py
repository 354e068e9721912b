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

    Close means `|a - b| <= atol + rtol * |b|`, or with `symmetric`,
    `|a - b| <= max(atol, rtol * max(|a|, |b|))`. Shapes broadcast and dtypes may differ.
    Only elements where the bool `mask` is True are compared, and `atol_tensor` replaces `atol`
    with one for each element; both broadcast to the operands' shape.
    The result stays on the inputs' device; `bool()` of it waits for that device.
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

    It is True where `mask` is False.
    """
    if not is_scripting() and not is_dynamo_compiling():
        quick = _native.isclose(a, b, rtol, atol, equal_nan, symmetric, mask, atol_tensor)
        if quick is not None:
            return quick
    verdicts: torch.Tensor = torch.ops.torchclose.isclose(
        a, b, rtol, atol, equal_nan, symmetric, mask, atol_tensor
    )
    return verdicts
