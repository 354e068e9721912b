"""The check of memory. Only what lies in unwritten memory changes between its calls."""

from collections.abc import Iterator

import torch

from ..._core.dtypes import is_integer
from .arena import LARGE, NAN, NEGATIVE, ZEROS, filled, is_guardable
from .calling import KernelRun, Raised, TensorSlot
from .expectation import Complaint, same_values
from .trial import Trial, Variation, error_line, is_of_the_device
from .wording import elements

__tracebackhide__ = True

# Of fresh memory and around the inputs. Where the two differ, a copy from band to band shows.
_FILLS = ((NAN, NAN), (LARGE, NEGATIVE), (NEGATIVE, LARGE))


def misdeeds(trial: Trial, run: KernelRun) -> dict[object, str]:
    """What a call wrote to and should not have."""
    found: dict[object, str] = {x: f"the kernel {text}" for x, text in run.overruns.items()}
    for slot in run.changed:
        if slot.kind == "incoming":
            found[slot] = f"the backward changed {slot}, which autograd may give to others too"
        elif slot.kind == "output":
            found[slot] = f"the backward changed {slot}, which the caller still holds"
        elif slot not in trial.caller.writable:
            who = "the kernel or its backward" if trial.caller.incoming else "the kernel"
            found[slot] = f"{who} changed {slot}. If it may, pass mutates={slot.path[:1]!r}"
    return found


def _holds(tensor: torch.Tensor, fill: int) -> torch.Tensor:
    rows = tensor.resolve_conj().contiguous().view(-1).view(torch.uint8).view(-1, tensor.itemsize)
    return (rows == filled(1, tensor, fill)).all(1).view(tensor.shape)


def _effects(trial: Trial, run: KernelRun) -> dict[TensorSlot, torch.Tensor]:
    first = trial.first.results
    moved = {slot: trial.moved(slot, first[slot], run.results.get(slot)) for slot in trial.compared}
    return {slot: where for slot, where in moved.items() if where is not None}


def _of_fresh_memory(trial: Trial, fill: int) -> Iterator[Complaint]:
    run = trial.call(Variation("with other contents in the memory that it allocates", fresh=fill))
    for slot, where in _effects(trial, run).items():
        first, now = trial.first.results[slot], run.results.get(slot)
        if now is not None and now.shape == first.shape:
            unwritten = _holds(first, ZEROS) & _holds(now, fill)
            if unwritten.any():
                yield Complaint(f"{slot} was never written in {elements(unwritten)}")
                continue
        yield Complaint(
            f"{slot} depends on uninitialized memory, in or beside a tensor that the kernel "
            f"allocated, in {elements(where)}"
        )


def _of_surroundings(trial: Trial, source: TensorSlot, fill: int) -> Iterator[Complaint]:
    run = trial.call(Variation(f"with other contents around {source}", around={source: fill}))
    for slot, where in _effects(trial, run).items():
        yield Complaint(
            f"the kernel read out of bounds of {source}: what lies around that tensor changes "
            f"{slot} in {elements(where)}"
        )
        return


def _causes(trial: Trial, guarded: list[TensorSlot], fresh: int, fill: int) -> Iterator[Complaint]:
    yield from _of_fresh_memory(trial, fresh)
    for slot in guarded:
        yield from _of_surroundings(trial, slot, fill)


def _of_old_contents(trial: Trial, target: TensorSlot) -> Iterator[Complaint]:
    """Where the reference overwrites an argument, what that held must not matter."""
    given = trial.caller.given[target]
    stale = {target: filled(given.numel(), given, NAN).view(given.dtype).view(given.shape)}
    run = trial.attempt(Variation(f"with NaN in {target}", stale))
    effects = _effects(trial, run) if run else {}
    theirs = trial.reference_on(stale) if effects else {}
    for slot in (slot for slot in effects if slot in theirs and not slot.is_gradient):
        if theirs[slot].shape == effects[slot].shape:
            where = effects[slot] & same_values(theirs[slot], trial.model.results[slot])
            if where.any():
                yield Complaint(
                    f"{slot} depends on what {target} held before the call, and the reference's "
                    f"does not, in {elements(where)}. The kernel leaves those unwritten, "
                    "or adds to them"
                )
                return


def check_memory(trial: Trial) -> Iterator[Complaint]:
    guarded = [slot for slot, x in trial.caller.inputs.items() if is_guardable(x)]
    written = misdeeds(trial, trial.first)
    read: list[Complaint] = []
    circumstance = "with other contents in uninitialized memory and around the inputs"
    try:
        for fresh, fill in _FILLS:
            run = trial.call(
                Variation(circumstance, around=dict.fromkeys(guarded, fill), fresh=fresh)
            )
            written = misdeeds(trial, run) | written
            if not read and (effects := _effects(trial, run)):
                vague = Complaint(f"{next(iter(effects))} is different {circumstance}")
                read = list(_causes(trial, guarded, fresh, fill)) or [vague]
    except Raised as raised:
        if is_of_the_device(raised):
            raise
        read.append(
            Complaint(f"{trial.circumstance}, the kernel raised {error_line(raised.error)}")
        )
    trial.ignores_surroundings = not read
    yield from map(Complaint, written.values())
    yield from read
    for slot in guarded:
        if slot in trial.compared and not is_integer(trial.caller.given[slot].dtype):
            yield from _of_old_contents(trial, slot)
