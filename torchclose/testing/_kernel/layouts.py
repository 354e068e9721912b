"""The check of layouts. One input at a time lies differently in memory."""

from collections.abc import Iterator, Sequence

import torch

from ..._core.dtypes import is_integer
from ..._core.memory import same_bits
from .differences import difference
from .guards import NAN, is_guardable
from .terms import Fault, Raised, SlotKind, Stage, TensorSlot, Variation
from .trial import Trial, raised_by_kernel

__tracebackhide__ = True

_PADDING = 16  # elements, which keep aligned rows aligned


def _strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Returns dense strides, with the dimensions in this order from the outermost."""
    order = range(len(shape)) if order is None else order
    return torch.empty_permuted(shape, list(order), device="meta").stride()


def _layouts(tensor: torch.Tensor) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Yields other layouts for a tensor, each as a name, words for a message, and strides."""
    shape, dims = tensor.shape, list(range(tensor.dim()))
    long = [dim for dim in dims if shape[dim] > 1]
    if not tensor.is_contiguous():
        yield "contiguous", "is contiguous", _strides(shape)
    if len(long) == 1:
        yield "gaps", "has a gap after each element", tuple(2 * x for x in _strides(shape))
    if len(long) > 1:
        padded = [*shape[:-1], shape[-1] + min(shape[-1], _PADDING)]
        yield "padded", "has padded rows", _strides(padded)
    for a, b in zip(long[-2::-1][:2], long[::-1], strict=False):
        order = [{a: b, b: a}.get(dim, dim) for dim in dims]
        yield "transposed", f"is transposed in dimensions {a} and {b}", _strides(shape, order)
    if tensor.dim() == 4 and len(long) > 2:
        yield "channels_last", "has its channels last", _strides(shape, (0, 2, 3, 1))


def _expansion(slot: TensorSlot, tensor: torch.Tensor) -> torch.Tensor | None:
    """An incoming gradient is one number, as after `sum()`. An argument repeats its first slice."""
    long = [dim for dim, size in enumerate(tensor.shape) if size > 1]
    # A list of integers may hold offsets, which must rise.
    if len(long) < (2 if is_integer(tensor.dtype) else 1):
        return None
    if slot.kind is SlotKind.INCOMING:
        return tensor.new_full((), -0.75).expand(tensor.shape)
    return tensor.narrow(long[0], 0, 1).contiguous().expand(tensor.shape)


def _fault_under(trial: Trial, slot: TensorSlot, variation: Variation) -> Fault | None:
    try:
        run = trial.call(variation)
    except Raised as raised:
        # A caller can avoid a layout of an argument, but autograd chooses that of a gradient.
        is_unavoidable = slot.kind is SlotKind.INCOMING and raised.stage is Stage.BACKWARD
        return raised_by_kernel(raised, variation) if is_unavoidable else None
    if not variation.values:
        return difference(trial, variation, run)
    dense = _strides(variation.values[slot].shape), 0
    usual = trial.attempt(variation._replace(places={slot: dense}))
    return difference(trial, variation, run, usual) if usual else None


def _reads_around(trial: Trial, slot: TensorSlot) -> bool:
    """In the given layout too, which is for the check of memory to report."""
    run = trial.attempt(Variation("bounds", f"with NaN around {slot}", around={slot: NAN}))
    steady = (x for x in trial.compared if x not in trial.unsteady)
    return not run or not all(
        x in run.results and same_bits(trial.first.results[x], run.results[x]) for x in steady
    )


def _try(trial: Trial, slot: TensorSlot, variation: Variation) -> Iterator[Fault]:
    if variation.name not in trial.skipped:
        found = _fault_under(trial, slot, variation._replace(around={slot: NAN}))
        if found and _reads_around(trial, slot):
            found = _fault_under(trial, slot, variation)
        yield from [found] if found else []


def _movable(trial: Trial) -> dict[TensorSlot, torch.Tensor]:
    return {slot: x for slot, x in trial.inputs.variable().items() if is_guardable(x)}


def check_layouts(trial: Trial) -> Iterator[Fault]:
    """Yields the faults that show when one input has other strides, or is expanded."""
    for slot, tensor in _movable(trial).items():
        for name, words, strides in _layouts(tensor):
            circumstance = f"when {slot} {words} (strides {strides})"
            yield from _try(trial, slot, Variation(name, circumstance, {}, {slot: (strides, 0)}))
        is_written = slot in trial.first.changed or slot in trial.kernel.left
        is_kept = slot.kind is SlotKind.INCOMING or not (
            is_written or slot.path[0] in trial.writable
        )
        if is_kept and (values := _expansion(slot, tensor)) is not None:
            circumstance = f"when {slot} is expanded (strides {values.stride()})"
            places = {slot: (values.stride(), 0)}
            yield from _try(
                trial, slot, Variation("expanded", circumstance, {slot: values}, places)
            )


def check_layouts_together(trial: Trial) -> Iterator[Fault]:
    """Yields the faults of a path that a kernel takes only when all arguments lie alike."""
    arguments = {k: x for k, x in _movable(trial).items() if k.kind is SlotKind.ARGUMENT}
    for kind, words in ("transposed", "is transposed"), ("channels_last", "has its channels last"):
        places = {}
        for slot, tensor in arguments.items():
            if found := [strides for name, _, strides in _layouts(tensor) if name == kind]:
                places[slot] = found[0], 0
        if len(places) > 1:
            variation = Variation(kind, f"when each argument {words}", {}, places)
            yield from _try(trial, next(iter(places)), variation)


def check_offsets(trial: Trial) -> Iterator[Fault]:
    """Yields the faults that show when one input starts an element into its storage."""
    for slot, tensor in _movable(trial).items():
        circumstance = f"when {slot} starts at an odd offset"
        places = {slot: (_strides(tensor.shape), 1)}
        yield from _try(trial, slot, Variation("offset", circumstance, {}, places))
