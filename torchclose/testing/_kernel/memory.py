"""The check of memory. Only what lies in unwritten memory changes between its calls."""

from collections.abc import Iterator

import torch

from .arena import LARGE, NAN, ZEROS, filled, is_guardable
from .calling import Raised, Run, Slot
from .expectation import Complaint
from .trial import Trial, Variation, error_line, is_of_the_device
from .wording import elements

__tracebackhide__ = True


def misdeeds(trial: Trial, run: Run) -> dict[object, str]:
    """What a call wrote to and should not have."""
    found: dict[object, str] = {x: f"the kernel {text}" for x, text in run.overruns.items()}
    for slot in run.changed:
        if slot.kind == "incoming":
            found[slot] = f"the backward changed {slot}, which autograd may give to others too"
        elif slot not in trial.caller.writable:
            found[slot] = f"the kernel changed {slot}. If it may, pass mutates={slot.path[:1]!r}"
    return found


def _holds(tensor: torch.Tensor, fill: int) -> torch.Tensor:
    rows = tensor.resolve_conj().contiguous().view(-1).view(torch.uint8).view(-1, tensor.itemsize)
    return (rows == filled(1, tensor, fill)).all(1).view(tensor.shape)


def _effects(trial: Trial, run: Run) -> dict[Slot, torch.Tensor]:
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


def _of_surroundings(trial: Trial, source: Slot, fill: int) -> Iterator[Complaint]:
    run = trial.call(Variation(f"with other contents around {source}", around={source: fill}))
    for slot, where in _effects(trial, run).items():
        yield Complaint(
            f"the kernel read out of bounds of {source}: what lies around that tensor changes "
            f"{slot} in {elements(where)}"
        )
        return


def _causes(trial: Trial, guarded: list[Slot], fill: int) -> Iterator[Complaint]:
    yield from _of_fresh_memory(trial, fill)
    for slot in guarded:
        yield from _of_surroundings(trial, slot, fill)


def check_memory(trial: Trial) -> Iterator[Complaint]:
    guarded = [slot for slot, x in trial.caller.inputs.items() if is_guardable(x)]
    written = misdeeds(trial, trial.first)
    read: list[Complaint] = []
    circumstance = "with other contents in uninitialized memory and around the inputs"
    try:
        for fill in (NAN, LARGE):
            run = trial.call(
                Variation(circumstance, around=dict.fromkeys(guarded, fill), fresh=fill)
            )
            written = misdeeds(trial, run) | written
            if not read and (effects := _effects(trial, run)):
                vague = Complaint(f"{next(iter(effects))} is different {circumstance}")
                read = list(_causes(trial, guarded, fill)) or [vague]
    except Raised as raised:
        if is_of_the_device(raised):
            raise
        read.append(
            Complaint(f"{trial.circumstance}, the kernel raised {error_line(raised.error)}")
        )
    trial.ignores_surroundings = not read
    yield from map(Complaint, written.values())
    yield from read
