"""Questions about dtypes."""

import torch


def is_integer(dtype: torch.dtype) -> bool:
    """Whether a dtype is exact: one of the integers, or bool."""
    return not (dtype.is_floating_point or dtype.is_complex)


def both_integer(a: torch.Tensor, b: torch.Tensor) -> bool:
    return is_integer(a.dtype) and is_integer(b.dtype)


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def wide_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """Returns a dtype that holds the values of these, and in which PyTorch can do arithmetic."""
    if any(dtype.is_complex for dtype in dtypes):
        return torch.complex128
    narrow = all(dtype.is_floating_point and dtype.itemsize <= 4 for dtype in dtypes)
    return torch.float32 if narrow else torch.float64
