"""A kernel, its reference and their first results: what every check starts from."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from ..._core.dtypes import is_integer
from ..._core.memory import same_bits
from ..._core.precision import precision_of
from ..._core.text import printable
from ..._torch.modes import Handler
from .arena import ZEROS, Arena, is_guardable
from .calling import Caller, KernelRun, Placer, Raised, Tensors, TensorSlot, incoming_gradients
from .expectation import Complaint, Expectation, arithmetic, copied, largest

__tracebackhide__ = True

# One of many calls may be unlucky, or take another path whose sums round differently.
ROOM = 2
_FEW = 64
_ALIGNMENT = 256  # bytes; a copy is as aligned within these as the original is in its storage
_DEVICE_ERRORS = (
    *("cuda error", "hip error", "triton error [", "cudnn_status_execution", "ur_result_error"),
    *(
        "cublas_status_execution",
        "illegal memory access",
        "misaligned address",
        "device-side assert",
    ),
)


def is_of_the_device(error: BaseException | None) -> bool:
    """Extensions raise these as a plain RuntimeError, or wrap them in an error of their own."""
    while error is not None:
        if isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError):
            return True
        if isinstance(error, RuntimeError) and any(x in str(error).lower() for x in _DEVICE_ERRORS):
            return True
        error = error.error if isinstance(error, Raised) else error.__cause__
    return False


def error_line(error: Exception) -> str:
    return printable(f"{type(error).__name__}: {error}".splitlines()[0][:300])


class Variation(NamedTuple):
    """How one call of the kernel differs from the first."""

    circumstance: str = "on the given arguments"
    values: Mapping[TensorSlot, torch.Tensor] = {}
    places: Mapping[TensorSlot, tuple[Sequence[int], int]] = {}  # strides and an offset
    around: Mapping[TensorSlot, int] = {}  # the fill of an input's guard bands and gaps
    fresh: int = ZEROS  # the fill of what the kernel allocates


def _parameters(function: Any) -> Tensors:
    named = function.named_parameters() if isinstance(function, torch.nn.Module) else ()
    # torch.compile wraps a module under that name.
    return {
        TensorSlot("parameter", (name.replace("_orig_mod.", ""),)): x
        for name, x in named
        if x.requires_grad
    }


class Trial:
    def __init__(
        self,
        caller: Caller,
        kernel: Callable[..., Any],
        reference: Callable[..., Any],
        skip: Sequence[str],
        factor: float,
    ) -> None:
        self.caller, self._factor, self._kernel, self._reference = caller, factor, kernel, reference
        self._takes_allocations = "memory" not in skip
        self.circumstance = Variation().circumstance
        self.ignores_surroundings = False  # which the check of memory may establish
        ours, theirs = _parameters(kernel), _parameters(reference)
        shared = [x for x in ours if x in theirs and ours[x].shape == theirs[x].shape]
        self._ours, self._theirs = ({x: side[x] for x in shared} for side in (ours, theirs))
        wants_gradients = shared or any(x.requires_grad for x in caller.given.values())
        self.has_gradients = bool(wants_gradients) and "gradients" not in skip
        self.backward_error: Exception | None = None

    def start(self) -> None:
        self.model, self.first = self.call_reference({}, copied, None), self.call(Variation())
        # An argument that the reference leaves alone is the kernel's scratch space.
        self._scratch = self.caller.writable.difference(self.model.changed, self.model.written)
        if self.has_gradients:
            both = [x for x in self.model.differentiable if x in self.first.differentiable]
            self.caller.incoming = incoming_gradients(
                {x: self.model.results[x] for x in both if self.is_comparable(x)}
            )
        try:
            self.first = self.call(Variation()) if self.caller.incoming else self.first
        except Raised as raised:
            if is_of_the_device(raised) or not raised.in_backward:
                raise
            self.backward_error, self.caller.incoming = raised.error, {}
        self.compared = [x for x in self.first.results if x.is_gradient or self.is_comparable(x)]

    def factor(self, slot: TensorSlot) -> float:
        """A loss's gradient carries the rounding of a few numbers, in which either may be lucky."""
        is_of_few = sum(x.numel() for x in self.caller.incoming.values()) < _FEW
        return self._factor * (ROOM if slot.is_gradient and is_of_few else 1)

    def is_comparable(self, slot: TensorSlot) -> bool:
        has_same_form = self.first.forms.get(slot) == self.model.forms.get(slot)
        return has_same_form and slot not in self._scratch

    def call_reference(
        self, values: Mapping[TensorSlot, torch.Tensor], place: Placer, handler: Handler | None
    ) -> KernelRun:
        return self.caller.call(self._reference, "reference", self._theirs, place, values, handler)

    def call(self, variation: Variation) -> KernelRun:
        self.circumstance, arena = variation.circumstance, Arena(variation.fresh)

        def place(slot: TensorSlot, tensor: torch.Tensor) -> torch.Tensor:
            given = self.caller.inputs[slot]
            if not is_guardable(given):
                return tensor.clone()
            own = given.stride(), int(given.storage_offset()) % (_ALIGNMENT // given.itemsize)
            strides, offset = variation.places.get(slot, own)
            copy = arena.allocate(
                str(slot), given, strides, offset, variation.around.get(slot, ZEROS)
            )
            once = tuple(slice(None if step else 1) for step in strides)
            copy[once] = tensor[once]
            return copy

        handler = arena if self._takes_allocations else None
        run = self.caller.call(self._kernel, "kernel", self._ours, place, variation.values, handler)
        run.overruns = arena.overruns()
        return run

    def attempt(self, variation: Variation) -> KernelRun | None:
        """None if the kernel refuses these inputs."""
        try:
            return self.call(variation)
        except Raised as raised:
            if is_of_the_device(raised):
                raise
            return None

    def reference_on(self, values: Mapping[TensorSlot, torch.Tensor]) -> Tensors:
        """Empty if the reference refuses these values."""
        try:
            return self.call_reference(values, copied, None).results
        except Raised as raised:
            if is_of_the_device(raised):
                raise
            return {}

    def expectation_for(
        self, values: Mapping[TensorSlot, torch.Tensor], run: KernelRun
    ) -> Expectation:
        return Expectation(partial(self.call_reference, values), run.results)

    @cached_property
    def expectation(self) -> Expectation:
        return self.expectation_for({}, self.first)

    @cached_property
    def verdicts(self) -> dict[TensorSlot, Complaint | None]:
        judge, results = self.expectation.judge, self.first.results
        return {x: judge(x, results[x], self.factor(x)) for x in self.compared}

    @cached_property
    def _second(self) -> Tensors:
        return self.call(Variation("in a repeated call")).results

    @cached_property
    def relapses(self) -> dict[TensorSlot, Complaint]:
        """Results that are right only once, as where a workspace is kept and not cleared."""
        found = {}
        for slot, now in self._second.items():
            if slot in self.compared and not same_bits(self.first.results[slot], now):
                complaint = self.expectation.judge(slot, now, ROOM * self.factor(slot))
                if complaint and complaint.is_certain and not self.verdicts[slot]:
                    headline = f"is right at first, but in a repeated call it {complaint.headline}"
                    found[slot] = complaint._replace(headline=headline)
        return found

    @cached_property
    def _noise(self) -> dict[TensorSlot, float]:
        """How far two calls that are alike may lie apart, as with atomic additions."""
        noise = {}
        for slot in self.compared:
            first, second = self.first.results[slot], self._second.get(slot)
            is_steady = second is not None and same_bits(first, second)
            if second is None or second.shape != first.shape or is_integer(first.dtype):
                noise[slot] = 0.0 if is_steady else torch.inf
            else:
                rounding = min(16 * precision_of(first.dtype).eps, 1 / 8) * largest(first)
                noise[slot] = max(rounding, 8 * largest(arithmetic(first) - arithmetic(second)))
        return noise

    def moved(
        self, slot: TensorSlot, before: torch.Tensor, now: torch.Tensor | None
    ) -> torch.Tensor | None:
        """The elements that differ by more than that noise, or None if there are none."""
        if now is None or now.shape != before.shape or now.dtype != before.dtype:
            return torch.ones_like(before, dtype=torch.bool)
        if same_bits(before, now) or self._noise[slot] == torch.inf or slot in self.relapses:
            return None
        where = ~torch.isclose(
            arithmetic(now), arithmetic(before), 0, self._noise[slot], equal_nan=True
        )
        return where if where.any() else None
