"""Casts, and two tensors that are to be compared."""

from typing import NamedTuple

import torch

from .._core.accuracy import accuracy_of
from .._core.comparison import Comparison, compare_under
from .._core.devices import has_float64
from .._core.dtypes import both_integer, is_float8, wide_dtype
from .._core.judge.layers import Error, error_of
from .._core.memory import same_bits
from .._core.tolerance import Tolerance
from .._explain.diagnosis import Diagnosis, diagnose
from .._torch.context import isolated


def is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Tells whether the two tensors have the same shape, device and bits."""
    return a.shape == b.shape and a.device == b.device and same_bits(a, b)


def has_floats(tensor: torch.Tensor) -> bool:
    """Tells whether the tensor has elements, of a real dtype with arithmetic. float8 has none."""
    return tensor.is_floating_point() and not is_float8(tensor.dtype) and tensor.numel() > 0


def cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Casts so that finite values stay finite, and a mask of the lowest value remains one."""
    if dtype.is_floating_point and has_floats(tensor):
        top = torch.finfo(dtype).max
        if top < torch.finfo(tensor.dtype).max:
            wide = tensor.to(wide_dtype(tensor.dtype, dtype))
            tensor = wide.clamp(-top, top).where(wide.isfinite(), wide)
    return tensor.to(dtype)


def onto(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """Moves the tensor to the device, in single precision if the device lacks float64."""
    if tensor.dtype in (torch.float64, torch.complex128) and not has_float64(device):
        tensor = cast(tensor, torch.complex64 if tensor.is_complex() else torch.float32)
    return tensor.to(device)


class Comparands(NamedTuple):
    """Two tensors of one shape on one device, and a mask of the elements that count."""

    actual: torch.Tensor
    expected: torch.Tensor
    mask: torch.Tensor | None

    def error(self) -> Error:
        """Measures the relative error of `actual`. For integers it is the share that differ."""
        actual, expected, mask = self
        if is_same(actual, expected):
            return Error()
        if both_integer(actual, expected) or actual.numel() == 0:
            found = compare_under(actual, expected, Tolerance(0.0, 0.0, mask=mask))
            return Error(found.mismatches / max(found.numel, 1))
        with isolated():  # its many small operators are no part of the model's run
            return error_of(accuracy_of(actual, expected, mask=mask))

    def tolerance(self, error: Error, allowed: float) -> Tolerance:
        """Gives a tolerance under which an error above `allowed` has mismatches to explain."""
        rtol = 0.0 if both_integer(self.actual, self.expected) else allowed / 2
        return Tolerance(rtol, rtol * error.typical_size, True, False, self.mask)

    def comparison(self, tolerance: Tolerance) -> Comparison:
        return compare_under(self.actual, self.expected, tolerance)

    def diagnosis(self, tolerance: Tolerance, found: Comparison) -> Diagnosis:
        with isolated():
            names = "actual", "expected"
            return diagnose(*self[:2], tolerance, found, names, tolerance_was_given=False)


def operands(
    actual: torch.Tensor, expected: torch.Tensor, mask: torch.Tensor | None = None
) -> Comparands:
    """Pairs two tensors on the device of `actual`.

    The mask also leaves out where each side fills an attention mask with its own dtype's lowest
    value.
    """
    actual, expected = actual.detach(), onto(actual.device, expected.detach())
    if actual.dtype != expected.dtype and has_floats(actual) and has_floats(expected):
        fill_a, fill_e = (torch.finfo(x.dtype).min / 2 for x in (actual, expected))
        if not expected.min() > fill_e:
            unfilled = ~((actual < fill_a) & (expected < fill_e))
            mask = unfilled if mask is None else unfilled & mask
    return Comparands(actual, expected, mask)
