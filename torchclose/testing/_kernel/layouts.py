"""The check of layouts. One input at a time lies differently in memory."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from ..._core.dtypes import is_integer
from ..._core.memory import same_bits
from .arena import NAN, ZEROS, is_guardable
from .calling import KernelRun, Raised, TensorSlot
from .expectation import Complaint, Expectation
from .memory import misdeeds
from .trial import ROOM, Trial, Variation, is_of_the_device
from .wording import elements

__tracebackhide__ = True

_PADDING = 16  # elements, which keep aligned rows aligned


def _strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Dense, with the dimensions in this order from the outermost."""
    order = range(len(shape)) if order is None else order
    return torch.empty_permuted(shape, list(order), device="meta").stride()


def _layouts(tensor: torch.Tensor) -> Iterator[tuple[str, tuple[int, ...], int]]:
    """Each has a name, strides and an offset."""
    shape, dims = tensor.shape, list(range(tensor.dim()))
    long = [dim for dim in dims if shape[dim] > 1]
    if not tensor.is_contiguous():
        yield "is contiguous", _strides(shape), 0
    if len(long) == 1:
        yield "has a gap after each element", tuple(2 * x for x in _strides(shape)), 0
    if len(long) > 1:
        padded = [*shape[:-1], shape[-1] + min(shape[-1], _PADDING)]
        yield "has padded rows", _strides(padded), 0
    for a, b in zip(long[-2::-1][:2], long[::-1], strict=False):
        order = [{a: b, b: a}.get(dim, dim) for dim in dims]
        yield f"is transposed in dimensions {a} and {b}", _strides(shape, order), 0
    if tensor.dim() == 4 and len(long) > 2:
        yield "has its channels last", _strides(shape, (0, 2, 3, 1)), 0
    yield "starts at an odd offset", _strides(shape), 1


def _expansion(slot: TensorSlot, tensor: torch.Tensor) -> torch.Tensor | None:
    """An incoming gradient is one number, as after `sum()`. An argument repeats its first slice."""
    long = [dim for dim, size in enumerate(tensor.shape) if size > 1]
    # A list of integers may hold offsets, which must rise.
    if len(long) < (2 if is_integer(tensor.dtype) else 1):
        return None
    part = tensor.detach()
    for dim in long if slot.kind == "incoming" else long[:1]:
        part = part.narrow(dim, 0, 1)
    return (torch.full_like(part, -0.75) if slot.kind == "incoming" else part.contiguous()).expand(
        tensor.shape
    )


def _difference(
    trial: Trial, usual: KernelRun, run: KernelRun, expect: Callable[[], Expectation]
) -> Complaint | None:
    """The first thing that is worse in `run`."""
    known = misdeeds(trial, usual)
    for slot in trial.compared:
        before, now = usual.results.get(slot), run.results.get(slot)
        if before is None or slot in trial.relapses or (now is not None and same_bits(before, now)):
            continue
        if now is None or run.forms.get(slot) != usual.forms.get(slot):
            return Complaint(f"{slot} is {run.forms.get(slot, 'missing')}")
        complaint = expect().judge(slot, now, ROOM * trial.factor(slot))
        if complaint and not complaint.is_certain:
            continue
        if complaint and not expect().judge(slot, before, trial.factor(slot)):
            return complaint._replace(headline=f"{slot} {complaint.headline}")
        # It is wrong anyway, but the layout must still make no difference.
        is_wrong = complaint or (usual is trial.first and trial.verdicts[slot])
        if is_wrong and (where := trial.moved(slot, before, now)) is not None:
            return Complaint(f"{slot} changes in {elements(where)}")
    return next((Complaint(x) for key, x in misdeeds(trial, run).items() if key not in known), None)


def _try_layout(trial: Trial, slot: TensorSlot, variation: Variation) -> Complaint | None:
    if not (run := trial.attempt(variation)):
        return None
    tensor, (strides, _) = trial.caller.inputs[slot], variation.places[slot]
    try:
        if variation.values:
            usual = trial.attempt(variation._replace(places={slot: (_strides(tensor.shape), 0)}))
            expect = functools.cache(lambda: trial.expectation_for(variation.values, run))
            return _difference(trial, usual, run, expect) if usual else None
        complaint = _difference(trial, trial.first, run, lambda: trial.expectation)
        if not (complaint and complaint.details):
            return complaint
        # The reference may follow the layout too, as random numbers are drawn in memory's order.
        alike = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor.detach())
        expectation = trial.expectation_for({slot: alike}, run)
        results = ((x, run.results[x]) for x in trial.compared if x in run.results)
        is_wrong = any(expectation.judge(x, now, ROOM * trial.factor(x)) for x, now in results)
        return complaint if is_wrong else None
    except Raised as raised:  # repeated values may lie outside the reference's domain
        if is_of_the_device(raised):
            raise
        return None if variation.values else complaint


def _variations(trial: Trial, slot: TensorSlot, tensor: torch.Tensor) -> Iterator[Variation]:
    around = {slot: NAN if trial.ignores_surroundings else ZEROS}
    for name, strides, offset in _layouts(tensor):
        circumstance = f"when {slot} {name} (strides {strides})"
        yield Variation(circumstance, places={slot: (strides, offset)}, around=around)
    is_written = slot in trial.caller.writable or slot in trial.first.changed
    if not is_written and (values := _expansion(slot, tensor)) is not None:
        circumstance = f"when {slot} is expanded (strides {values.stride()})"
        yield Variation(circumstance, {slot: values}, {slot: (values.stride(), 0)}, around)


def check_layouts(trial: Trial) -> Iterator[Complaint]:
    for slot, tensor in trial.caller.inputs.items():
        for variation in _variations(trial, slot, tensor) if is_guardable(tensor) else ():
            if complaint := _try_layout(trial, slot, variation):
                yield complaint._replace(headline=f"{variation.circumstance}, {complaint.headline}")
