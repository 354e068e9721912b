"""The checks of accuracy, gradients, range and determinism."""

from collections.abc import Iterator

import torch

from ..._core.dtypes import is_integer, wide_dtype
from ..._core.memory import has_plain_memory, same_bits
from .calling import KernelRun, Raised, Tensors, TensorSlot
from .expectation import Complaint, arithmetic, largest, same_values
from .trial import Trial, Variation, error_line, is_of_the_device
from .wording import elements

__tracebackhide__ = True

# Powers of two, which round nothing. Values near 1 overflow exp in float16 at the first, and exp in
# float32 or a square in float16 at the second. A square in float16 vanishes at the third.
_SCALES = {"32": 2.0**5, "1024": 2.0**10, "2**-14": 2.0**-14, "0": 0.0}
_GROSS = 8  # times the usual allowance, on values that the user did not choose
_REPEATS = 4


def _wrong_results(trial: Trial, of_gradients: bool) -> Iterator[Complaint]:
    for slot, complaint in (trial.verdicts | trial.relapses).items():
        if complaint and slot.is_gradient == of_gradients:
            name = f"{slot}, after the call," if slot in trial.caller.writable else slot
            yield complaint._replace(headline=f"{name} {complaint.headline}")


def check_accuracy(trial: Trial) -> Iterator[Complaint]:
    ours, theirs = trial.first.forms, trial.model.forms
    if trial.first.is_several != trial.model.is_several:
        sides = ("kernel", "reference") if trial.first.is_several else ("reference", "kernel")
        yield Complaint("the {} returns a tuple or a list, and the {} does not".format(*sides))
    for slot in ours | theirs:
        own, other = (forms.get(slot, "missing") for forms in (ours, theirs))
        if own != other:
            yield Complaint(f"{slot} is {own}, and the reference's is {other}")
    yield from _wrong_results(trial, of_gradients=False)


def check_gradients(trial: Trial) -> Iterator[Complaint]:
    if not trial.has_gradients:
        return
    if trial.backward_error:
        yield Complaint(f"the kernel's backward raised {error_line(trial.backward_error)}")
    for slot in trial.model.differentiable:
        if slot in trial.compared and slot not in trial.first.differentiable:
            yield Complaint(
                f"{slot} does not require grad, and the reference's does. If it is meant to have "
                "no gradient, detach it in the reference"
            )
    inexact = [x for x in trial.compared if not is_integer(trial.first.results[x].dtype)]
    if inexact and not trial.model.differentiable:
        yield Complaint("no gradient can be compared: no output of the reference requires grad")
    yield from _wrong_results(trial, of_gradients=True)


def _scaled(tensors: Tensors, scale: float) -> Tensors:
    """Leaves out a tensor that would overflow itself, such as a mask."""
    scaled = {}
    for slot, tensor in tensors.items():
        wide = tensor.detach().to(tensor.dtype if tensor.is_complex() else wide_dtype(tensor.dtype))
        values = (wide * scale).where(wide.isfinite(), wide).to(tensor.dtype)
        if torch.equal(arithmetic(values).isfinite(), wide.isfinite()):
            scaled[slot] = values
    return scaled


def _overflow(trial: Trial, values: Tensors, run: KernelRun) -> str | None:
    reference = None
    for slot in trial.compared:
        now, first = run.results.get(slot), trial.first.results[slot]
        if now is None or is_integer(now.dtype):
            continue
        bad = ~arithmetic(now).isfinite()
        if now.shape == first.shape:
            bad &= arithmetic(first).isfinite()
        if not bad.any():
            continue
        reference = reference or trial.reference_on(values)
        if slot in reference and reference[slot].shape == now.shape:
            # Near the end of the range, one rounding decides.
            bad &= arithmetic(reference[slot]).abs() < torch.finfo(now.dtype).max / 2
            if bad.any():
                place = elements(bad)
                return f"{slot} is NaN or infinite where the reference's is finite, in {place}"
        if not slot.is_gradient:
            return None  # both have overflowed, so their gradients mean nothing
    return None


def _collapse(trial: Trial, values: Tensors, run: KernelRun) -> str | None:
    """An overflow inside may end as a zero, as in x / sqrt(inf)."""
    for slot in (x for x in trial.compared if x in run.results and not x.is_gradient):
        now, first = arithmetic(run.results[slot]), arithmetic(trial.first.results[slot])
        if is_integer(now.dtype) or now.shape != first.shape:
            continue
        zeros = (now == 0) & (first != 0)
        for results in (trial.reference_on, lambda x: trial.expectation_for(x, run).exact):
            theirs = results(values).get(slot) if zeros.any() else None  # type: ignore[no-untyped-call]
            if theirs is None or theirs.shape != now.shape:
                break
            least = max(largest(theirs), largest(first)) / 8
            zeros &= (arithmetic(theirs).abs() > least).to(zeros.device)
        else:
            if zeros.any():
                return f"{slot} is zero where the reference's is large, in {elements(zeros)}"
    return None


def _on_negative_values(trial: Trial, tensors: Tensors) -> Iterator[Complaint]:
    """Finds a maximum that starts at zero, and a result that was kept from an earlier call."""
    real = {slot: arithmetic(x.detach()) for slot, x in tensors.items() if not x.is_complex()}
    signed = {slot: x for slot, x in real.items() if (x > 0).any() and (x < 0).any()}
    values = {slot: (x.abs() / -2).to(tensors[slot].dtype) for slot, x in signed.items()}
    circumstance = "with -abs(x) / 2 for each argument x that has both signs"
    run = trial.attempt(Variation(circumstance, values)) if values else None
    if not run or not (theirs := trial.reference_on(values)):
        return
    expectation = trial.expectation_for(values, run)
    for slot in trial.compared:
        if slot in run.results and slot in theirs and not is_integer(theirs[slot].dtype):
            complaint = expectation.judge(slot, run.results[slot], _GROSS * trial.factor(slot))
            is_new = complaint and not (trial.verdicts[slot] or slot in trial.relapses)
            if complaint and complaint.is_certain and is_new:
                yield complaint._replace(headline=f"{circumstance}, {slot} {complaint.headline}")
                return


def check_range(trial: Trial) -> Iterator[Complaint]:
    given = trial.caller.given.items()
    tensors = {slot: x for slot, x in given if has_plain_memory(x) and not is_integer(x.dtype)}
    groups: dict[TensorSlot | str, Tensors] = {slot: {slot: x} for slot, x in tensors.items()}
    groups |= {"every floating-point argument": tensors} if len(tensors) > 1 else {}
    has_complained = False
    for name, group in groups.items():
        for text, scale in () if has_complained and group is tensors else _SCALES.items():
            values, circumstance = _scaled(group, scale), f"with {name} multiplied by {text}"
            try:
                run = trial.attempt(Variation(circumstance, values)) if values else None
                found = run and _overflow(trial, values, run)
                if run and not found and scale > 1:
                    found = _collapse(trial, values, run)
            except Raised as raised:  # these values lie outside the reference's domain
                if is_of_the_device(raised):
                    raise
                continue
            if found:
                has_complained = True
                yield Complaint(f"{circumstance}, {found}")
                break
    yield from _on_negative_values(trial, tensors)


def check_determinism(trial: Trial) -> Iterator[Complaint]:
    steady = list(trial.compared)
    for _ in range(_REPEATS):
        again = trial.call(Variation("in a repeated call")).results
        for slot in [x for x in steady if x in again]:
            if same_bits(trial.first.results[slot], again[slot]):
                continue
            steady.remove(slot)
            first, now = trial.first.results[slot], again[slot]
            where = ~same_values(first, now) if first.shape == now.shape else None
            place = f", in {elements(where)}" if where is not None and where.any() else ""
            yield Complaint(f"{slot} differs from run to run{place}")
