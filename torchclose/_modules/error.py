"""How far a tensor is from the reference's, as one number."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from .._core.comparison import Comparison, compare_under
from .._core.dtypes import both_integer, is_float8, is_integer, wide_dtype
from .._core.operators import allclose
from .._core.tolerance import Tolerance

# A row counts as outsize if its norm is this many times the median.
_OUTSIZE = 8


class Error(NamedTuple):
    size: float  # relative L2, or for integers the share that differs
    comparison: Comparison
    tolerance: Tolerance


def epsilon(dtype: torch.dtype) -> float:
    return 0.0 if is_integer(dtype) else torch.finfo(dtype).eps


def coarsest(tensors: Iterable[torch.Tensor]) -> float:
    """The largest epsilon among the dtypes that one computes in. float8 only stores."""
    return max((epsilon(x.dtype) for x in tensors if x.itemsize > 1), default=0.0)


def in_units(size: float, unit: float) -> float:
    return size / unit if unit else math.inf if size else 0.0


def is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool(allclose(a, b, 0.0, 0.0, True))


def cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Finite values stay finite, so that a mask of the dtype's lowest value remains one."""
    if dtype.is_floating_point and _computes(tensor) and dtype != tensor.dtype:
        top = torch.finfo(dtype).max
        if not max(abs(x.item()) for x in torch.aminmax(tensor)) <= top:
            wide = tensor.to(wide_dtype(tensor.dtype, dtype))
            tensor = wide.clamp(-top, top).where(wide.isfinite(), wide)
    return tensor.to(dtype)


def _computes(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and not is_float8(tensor.dtype) and tensor.numel() > 0


def _unmasked(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor | None:
    """False where both hold an attention mask's fill, which would drown all other values."""
    if not (_computes(actual) and _computes(expected)):
        return None
    fill_a, fill_e = (torch.finfo(x.dtype).min / 2 for x in (actual, expected))
    return None if expected.min() > fill_e else ~((actual < fill_a) & (expected < fill_e))


def _row_norms(tensor: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    tensor = tensor.to(wide_dtype(tensor.dtype))
    tensor = tensor if mask is None else tensor.where(mask, 0)
    norms: torch.Tensor = torch.linalg.vector_norm(tensor, dim=-1, keepdim=True)
    return norms.nan_to_num(0, 0)


def measure(actual: torch.Tensor, expected: torch.Tensor, limit: float = 0.0) -> Error:
    """For equal shapes. If the size is above `limit`, the comparison has mismatches to explain."""
    actual, expected = actual.detach(), expected.to(actual.device)
    if both_integer(actual, expected) or actual.numel() == 0:
        exact = Tolerance(0.0, 0.0)
        found = compare_under(actual, expected, exact)
        return Error(found.mismatches / max(found.numel, 1), found, exact)

    mask = _unmasked(actual, expected)
    norms = _row_norms(expected, mask)
    usual = ~(norms > _OUTSIZE * norms[norms > 0].median())
    row = expected.numel() // norms.numel()
    typical = math.sqrt(norms[usual].double().square().mean().item() / row)
    tolerance = Tolerance(limit / 2, limit / 2 * typical, True, False, mask)
    found = compare_under(actual, expected, tolerance)
    size = math.inf if found.nonfinite_mismatches else found.relative_l2
    if not usual.all():
        # In language models, one token's activations can outweigh those of all the others.
        rest = tolerance._replace(mask=usual if mask is None else usual & mask)
        size = max(size, compare_under(actual, expected, rest).relative_l2)
    return Error(size, found, tolerance)
