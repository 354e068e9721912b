"""What the reference says of some inputs, and whether a kernel's result is as good."""

import itertools
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch

from ..._core.accuracy import accuracy_of
from ..._core.devices import device_for, device_with_float64
from ..._core.dtypes import is_float8, is_integer, wide_dtype
from ..._core.memory import same_bits
from ..._core.precision import precision_of
from ..._running.wider import Widened, record_draws
from ..._torch.modes import Handler
from .. import _message, _pipeline
from .._request import Keywords
from .calling import KernelRun, Placer, Raised, Tensors, TensorSlot

__tracebackhide__ = True

# Calls the reference, with a handler for its operators.
ReferenceCall = Callable[[Placer, Handler | None], KernelRun]

# A wider run that is further than this from the plain one computes something else.
_MOST_RELATIVE_CHANGE = 0.5
# A result has cancelled to nothing if it is this small beside the reference's own error.
_CANCELLED = 1e-2


class Complaint(NamedTuple):
    headline: str
    details: Callable[[], str] | None = None  # a diagnosis takes time, and few are shown
    summary: str = ""  # for where the details are not shown
    is_certain: bool = True


def copied(slot: TensorSlot, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone()


def arithmetic(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch has few operators for float8."""
    return tensor.to(wide_dtype(tensor.dtype)) if is_float8(tensor.dtype) else tensor


def largest(tensor: torch.Tensor) -> float:
    """The size of the largest finite element."""
    return float(arithmetic(tensor).abs().nan_to_num(0, 0, 0).max()) if tensor.numel() else 0.0


def _nudged(slot: TensorSlot, tensor: torch.Tensor) -> torch.Tensor:
    """Each element, but for whole numbers, moves by about a rounding, up or down."""
    if is_integer(tensor.dtype) or is_float8(tensor.dtype) or tensor.layout != torch.strided:
        return tensor.clone()
    generator = torch.Generator().manual_seed(1)
    signs = torch.randint(2, tensor.shape, generator=generator, device="cpu") * 2 - 1
    moved = tensor + tensor * precision_of(tensor.dtype).eps * signs.to(tensor.device)
    return moved.where(moved.isfinite() & (tensor != tensor.real.round()), tensor)


def mismatch(actual: torch.Tensor, expected: torch.Tensor, request: Keywords) -> Complaint | None:
    failures = _pipeline.failures(_pipeline.walk(actual, expected, request))
    if not failures:
        return None
    summary = _message.worded(failures, explained=False)[0].summary
    return Complaint("is wrong", lambda: _message.message(_message.worded(failures)).text, summary)


class Expectation:
    """The reference's results in the arguments' dtypes, and in as much precision as it takes."""

    def __init__(self, reference: ReferenceCall, kernel: Tensors) -> None:
        self._plain = reference(copied, None).results
        self.exact, self._baseline = self._wider(reference, kernel), self._plain
        if not self.exact:  # what a rounding of the inputs does stands in for the own error
            self.exact = self._plain
            with suppress(Raised):
                self._baseline = reference(_nudged, None).results

    def _wider(self, reference: ReferenceCall, kernel: Tensors) -> Tensors:
        inexact = [x.dtype for x in self._plain.values() if not is_integer(x.dtype)]
        own = precision_of(*inexact).dtype.itemsize if inexact else 0
        draws: list[torch.Tensor] = []
        with suppress(Raised):
            reference(copied, partial(record_draws, draws))
        dtypes = [x for x in (torch.float64, torch.float32) if x.itemsize > own]
        # Code outside PyTorch's dispatcher needs wide arguments, and a check of dtypes narrow ones.
        for dtype, is_cast in itertools.product(dtypes, (True, False)):
            # A cast to float8 is what the reference computes, and no loss on the way.
            mode = Widened(dtype, draws, least_bytes=2)
            with suppress(Raised, TypeError):  # the latter from a device with no float64
                results = reference(
                    partial(self._cast, mode, dtype) if is_cast else copied, mode
                ).results
                if self._is_credible(results, kernel, is_cast):
                    return results
        return {}

    def _cast(
        self, mode: Widened, dtype: torch.dtype, _: TensorSlot, tensor: torch.Tensor
    ) -> torch.Tensor:
        device = device_with_float64(tensor.device) if dtype == torch.float64 else tensor.device
        return tensor.to(device).to(mode.widen(tensor.dtype), copy=True)

    def _is_credible(self, wide: Tensors, kernel: Tensors, is_cast: bool) -> bool:
        if {k: x.shape for k, x in wide.items()} != {k: x.shape for k, x in self._plain.items()}:
            return False

        def change(other: torch.Tensor | None, exact: torch.Tensor) -> float:
            if other is None or other.shape != exact.shape:
                return math.inf
            found = accuracy_of(other.to(exact.device), exact)
            return found.l2.ratio if found.nonfinite < exact.numel() else math.inf

        changes = [
            (change(self._plain[slot], x), change(kernel.get(slot), x))
            for slot, x in wide.items()
            if not (slot.is_gradient or is_integer(x.dtype)) and x.numel()
        ]
        has_effect = is_cast or any(plain for plain, _ in changes)
        return has_effect and all(min(pair) <= _MOST_RELATIVE_CHANGE for pair in changes)

    def judge(self, slot: TensorSlot, actual: torch.Tensor, factor: float) -> Complaint | None:
        """The headline is what follows the result's name."""
        plain, exact = self._plain[slot], self.exact[slot]
        if actual.shape != plain.shape:
            return Complaint(f"has the shape {list(actual.shape)}, and not {list(plain.shape)}")
        if exact.numel() and arithmetic(exact).isnan().all():
            return Complaint(
                "cannot be judged: the reference's is NaN everywhere", is_certain=False
            )
        if factor >= 1 and same_bits(actual, plain):
            return None
        device = device_for(exact) if exact.dtype.to_real() == torch.float64 else actual.device
        actual, plain, exact = (x.to(device) for x in (actual, plain, exact))
        if is_integer(actual.dtype):  # rounding may decide an index or a quantized value
            return mismatch(actual, exact.where(actual == exact, plain), _request())
        # Where the reference overflows in its own dtype, the kernel may too, but need not.
        exact = exact.where(
            arithmetic(plain).isfinite() | ~same_values(actual, plain), plain.to(exact.dtype)
        )
        baseline = self._baseline[slot].to(device)
        rounded = exact.to(actual.dtype)
        if baseline.shape != exact.shape:
            baseline = rounded
        usable = arithmetic(baseline).isfinite() & arithmetic(rounded).isfinite()
        baseline = baseline.to(exact.dtype).where(usable, exact)
        return self._against(actual, exact, baseline, factor)

    def _against(
        self, actual: torch.Tensor, exact: torch.Tensor, baseline: torch.Tensor, factor: float
    ) -> Complaint | None:
        noise = largest(arithmetic(baseline) - arithmetic(exact))
        if largest(exact) < _CANCELLED * noise:
            return mismatch(actual, exact, _request(rtol=0, atol=8 * factor * noise))
        try:
            return mismatch(actual, exact, _request(baseline=baseline, baseline_factor=factor))
        except ValueError:  # even zeros would pass against that baseline
            pass
        with suppress(ValueError):
            if not mismatch(actual, exact, _request(baseline=exact, baseline_factor=factor)):
                return None
        return Complaint(
            "cannot be judged: the reference's own error in this dtype is so large that zeros "
            "would pass. Let the reference compute in float32, or lower `baseline_factor`",
            is_certain=False,
        )


def same_values(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    a, b = arithmetic(a), arithmetic(b)
    return (a == b) | (a.isnan() & b.isnan())


def _request(**options: object) -> Keywords:
    return Keywords(equal_nan=True, check_dtype=False, **options)  # type: ignore[arg-type]
