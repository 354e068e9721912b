"""The check of memory: what the kernel reads, writes and shares beside what it should."""

from collections.abc import Iterator

import torch

from ..._core.dtypes import is_integer
from ..._core.memory import same_bits
from .differences import forbidden_writes
from .guards import LARGE, NAN, NEGATIVE, ZEROS, filled, is_guardable
from .terms import (
    Fault,
    KernelRun,
    Raised,
    SlotKind,
    TensorSlot,
    Variation,
    fault,
)
from .trial import Trial, raised_by_kernel, same_values
from .wording import elements

__tracebackhide__ = True

# Of fresh memory and around the inputs. Where the two differ, a copy from guard to guard shows.
_FILLS = ((NAN, NAN), (LARGE, NEGATIVE), (NEGATIVE, LARGE))


def _holds(tensor: torch.Tensor, fill: int) -> torch.Tensor:
    rows = tensor.resolve_conj().contiguous().view(-1).view(torch.uint8).view(-1, tensor.itemsize)
    return (rows == filled(1, tensor, fill)).all(1).view(tensor.shape)


def _effects(trial: Trial, run: KernelRun) -> dict[TensorSlot, torch.Tensor]:
    """Returns a mask for each result of `run` that differs from the first call's.

    A result that repeats to the bit has no allowance.
    """
    effects = {}
    for slot in trial.compared:
        first, now = trial.first.results[slot], run.results.get(slot)
        if now is None or (now.shape, now.dtype) != (first.shape, first.dtype):
            effects[slot] = torch.ones_like(first, dtype=torch.bool)
        elif not same_bits(first, now):
            if slot not in trial.unsteady:
                where = ~same_values(first, now)
            elif is_integer(now.dtype):  # as where atomic operations break a tie
                where = _holds(first, ZEROS) & _holds(now, NAN) & ~trial.unsteady[slot]
            else:
                where = trial.beyond_noise(slot, first, now)
            effects |= {slot: where} if where.any() else {}
    return effects


def _of_fresh_memory(trial: Trial, fill: int) -> Iterator[Fault]:
    circumstance = "with other contents in the memory that it allocates"
    run = trial.call(Variation("uninitialized", circumstance, fresh=fill))
    for slot, where in _effects(trial, run).items():
        first, now = trial.first.results[slot], run.results.get(slot)
        text = (
            "depends on uninitialized memory, in or beside a tensor that the kernel allocated, "
            f"in {elements(where)}"
        )
        is_alike = now is not None and now.shape == first.shape
        if is_alike and (unwritten := _holds(first, ZEROS) & _holds(now, fill)).any():  # type: ignore[arg-type]
            text = f"was never written in {elements(unwritten)}"
        yield fault(f"{slot.as_result()} {text}", "uninitialized", slot)
        if not slot.is_gradient:
            return  # the other results may only follow from this one


def _of_surroundings(trial: Trial, source: TensorSlot, fill: int) -> Iterator[Fault]:
    run = trial.call(
        Variation("bounds", f"with other contents around {source}", around={source: fill})
    )
    for slot, where in _effects(trial, run).items():
        text = f"what lies around that tensor changes {slot} in {elements(where)}"
        yield fault(f"the kernel read out of bounds of {source}: {text}", "bounds", slot)
        return


def check_poisoned(trial: Trial) -> Iterator[Fault]:
    """Yields the faults that show when fresh memory and the guards hold other values."""
    yield from trial.found["memory"]
    poisons_fresh, poisons_guards = (
        "uninitialized" not in trial.skipped,
        "bounds" not in trial.skipped,
    )
    guarded = [slot for slot, x in trial.inputs.all().items() if poisons_guards and is_guardable(x)]
    written, read = forbidden_writes(trial, trial.first), list[Fault]()
    circumstance = "with other contents in uninitialized memory and around the inputs"
    for fresh, fill in _FILLS if poisons_fresh or poisons_guards else ():
        fresh = fresh if poisons_fresh else ZEROS
        variation = Variation("", circumstance, around=dict.fromkeys(guarded, fill), fresh=fresh)
        try:
            run = trial.call(variation)
            written = forbidden_writes(trial, run) | written
            if not read and (effects := _effects(trial, run)):
                read = list(_of_fresh_memory(trial, fresh))
                read += [x for slot in guarded for x in _of_surroundings(trial, slot, fill)]
                read = read or [fault(f"{next(iter(effects))} is different {circumstance}")]
        except Raised as raised:
            read.append(raised_by_kernel(raised, variation))
            break
    yield from written.values()
    yield from read


def check_old_contents(trial: Trial) -> Iterator[Fault]:
    """Yields a fault if a result depends on the old contents of an overwritten argument."""
    for target, given in trial.inputs.variable().items():
        if target not in trial.compared or is_integer(given.dtype):
            continue
        stale = {target: filled(given.numel(), given, NAN).view(given.dtype).view(given.shape)}
        variation = Variation("old_contents", f"with NaN in {target}", stale)
        run = trial.attempt(variation)
        effects = _effects(trial, run) if run else {}
        theirs = expectation.plain if effects and (expectation := trial.expect(variation)) else {}
        for slot in (slot for slot in effects if slot in theirs and not slot.is_gradient):
            if theirs[slot].shape != effects[slot].shape or slot in trial.faults:
                continue
            where = effects[slot] & same_values(theirs[slot], trial.model.results[slot])
            if where.any():
                text = (
                    f"{slot} depends on what {target} held before the call, and the reference's "
                    f"does not, in {elements(where)}. The kernel leaves those unwritten, "
                    "or adds to them"
                )
                yield fault(text, "old_contents", slot)
                break


def check_aliasing(trial: Trial) -> Iterator[Fault]:
    """Yields a fault where results share memory otherwise than the reference's do."""
    for slot in trial.first.replaced:
        if slot in trial.model.changed and slot not in trial.model.replaced:
            yield fault(f"the kernel replaces {slot}, and the reference writes to it", "aliasing")
    for slot, ours in trial.first.aliases.items():
        theirs = trial.model.aliases.get(slot, ours)
        for other in ours:
            is_scratch = other.kind is SlotKind.ARGUMENT and other.path[0] in trial.writable
            if other not in theirs and not (is_scratch and other not in trial.kernel.left):
                text = (
                    f"{slot.as_result()} shares memory with {other}, and the reference's does not"
                )
                yield fault(text, "aliasing")
        # A view in the reference is just how PyTorch says "these values", unless it works in place.
        for other in (x for x in theirs if x in trial.kernel.left and x not in ours):
            yield fault(f"{slot} is a copy, and the reference returns {other} itself", "aliasing")
