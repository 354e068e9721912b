"""Serves devices that have no kernel, by copying a bounded piece at a time to the host."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from .._core import operators
from .._core.devices import device_for, has_kernel, why_no_kernel
from .._core.dtypes import both_integer
from .._core.fold import Part, fold_over, parts
from .._core.library import BUILD
from .._core.records import WORST_INDEX
from .._core.tolerance import Tolerance
from .private import has_registered_kernel

_ops = torch.ops.torchclose
_is_quiet = ContextVar("is_quiet", default=False)
_OTHER_BACKENDS = (
    *([] if BUILD.CUDA_ARCHITECTURES else ["CUDA"]),
    *("MPS", "XPU", "HPU", "MTIA", "PrivateUse1"),
    *("AutogradXLA", "AutogradLazy"),  # below these keys, their tensors cannot be sliced
)


@functools.cache
def _warn_once(device_type: str, cause: str | None) -> None:
    warnings.warn(
        f"torchclose has no kernel for this {device_type} device, so it copies the tensors to the "
        f"host piece by piece. {cause}",
        stacklevel=1,
    )


def warn_of_copies(device: torch.device) -> None:
    """Warns that a device's tensors go to the host, once for each type of device and cause."""
    if not _is_quiet.get():
        _warn_once(device.type, why_no_kernel(device))


@contextlib.contextmanager
def without_warning() -> Iterator[None]:
    """Silences that warning, for a suite that did not call us and may fail on any warning."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def _checked_shape(a: torch.Tensor, b: torch.Tensor, tolerance: Tolerance) -> torch.Size:
    """Returns the broadcast shape. It makes the operator's own checks, and raises its errors."""
    device = device_for(a, b)

    def described(name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if value.device != device and not (value.is_cpu and value.dim() == 0):
            raise RuntimeError(
                f"torchclose: expected `{name}` on {device}, but got one on {value.device}"
            )
        return torch.empty(value.shape, dtype=value.dtype, device="meta")

    names = ("a", "b", *Tolerance._fields)
    shape: torch.Size = _ops.isclose(*map(described, names, (a, b, *tolerance))).shape
    return shape


def _pieces(a: torch.Tensor, b: torch.Tensor, tolerance: Tolerance) -> Iterator[Part]:
    return parts((a, b, *tolerance), _checked_shape(a, b, tolerance))


def _allclose(a: torch.Tensor, b: torch.Tensor, tolerance: Tolerance) -> torch.Tensor:
    close = all(operators.allclose(*part.arguments) for part in _pieces(a, b, tolerance))
    return torch.tensor(close, device="cpu")


def _isclose(a: torch.Tensor, b: torch.Tensor, tolerance: Tolerance) -> torch.Tensor:
    verdicts = torch.empty(_checked_shape(a, b, tolerance), dtype=torch.bool, device="cpu")
    for part in _pieces(a, b, tolerance):
        index = tuple(slice(run.start, run.stop) for run in part.box)
        verdicts[index] = operators.isclose(*part.arguments)
    return verdicts


def _compare(a: torch.Tensor, b: torch.Tensor, tolerance: Tolerance) -> Any:
    shape = _checked_shape(a, b, tolerance)
    records = fold_over(
        parts((a, b, *tolerance), shape),
        run=lambda part: _ops._record(*part.arguments),
        merge=lambda records: torch.cat(list(records)),
        positions=lambda record: record[:, WORST_INDEX],
    )
    return _ops._summarize(records, shape.numel(), both_integer(a, b))


def allclose(a: torch.Tensor, b: torch.Tensor, tolerance: Tolerance) -> torch.Tensor:
    """Runs the allclose operator for any device. Without a kernel, the result is on the CPU."""
    if has_kernel(device_for(a, b)):
        return operators.allclose(a, b, *tolerance)
    warn_of_copies(device_for(a, b))
    return _allclose(a, b, tolerance)


def compare(a: torch.Tensor, b: torch.Tensor, tolerance: Tolerance) -> Any:
    """Runs the compare operator for any device. Without a kernel, the results are on the CPU."""
    if has_kernel(device_for(a, b)):
        return _ops.compare(a, b, *tolerance)
    warn_of_copies(device_for(a, b))
    return _compare(a, b, tolerance)


def _kernel(function: Callable[..., Any], stays_on_host: bool = False) -> Callable[..., Any]:
    """Wraps one of the functions above as a kernel, with the operators' arguments and defaults."""

    def run(
        a: torch.Tensor, b: torch.Tensor, rtol: float = 1e-5, atol: float = 1e-8, *rest: Any
    ) -> Any:
        warn_of_copies(device_for(a, b))
        result = function(a, b, Tolerance(rtol, atol, *rest))
        return result if stays_on_host else result.to(device_for(a, b))

    return run


def _register(library: torch.library.Library) -> None:
    kernels = {
        "allclose": _kernel(_allclose),
        "isclose": _kernel(_isclose),
        # Its figures are float64, which not every device has.
        "compare": _kernel(_compare, stays_on_host=True),
    }
    for name, kernel in kernels.items():
        for backend in _OTHER_BACKENDS:
            if not has_registered_kernel(f"torchclose::{name}", backend):
                library.impl(name, kernel, backend)
        # csrc/cuda/register.cpp calls this one for a card that the kernels cannot run on.
        if not hasattr(_ops, on_host := f"_{name}_on_host"):
            schema = str(getattr(_ops, name).default._schema)
            library.define(on_host + schema[schema.index("(") :])
            library.impl(on_host, kernel, "CompositeExplicitAutograd")


_library = torch.library.Library("torchclose", "FRAGMENT")
_register(_library)
