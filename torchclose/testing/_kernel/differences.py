"""What is worse in another call than in the first, where the results should be the same."""

from ..._core.judge import wrong
from ..._core.memory import same_bits
from .expectation import Expectation
from .terms import Fault, KernelRun, OtherCall, SlotKind, TensorSlot, Variation, fault
from .trial import Trial
from .wording import elements

__tracebackhide__ = True


def forbidden_writes(trial: Trial, run: KernelRun) -> dict[object, Fault]:
    """Returns a fault for each thing that a call wrote to and should not have, by that thing."""
    found: dict[object, Fault] = {
        place: fault(f"the kernel {text}", "bounds") for place, text in run.overruns.items()
    }
    for slot in run.changed:
        if slot.kind is SlotKind.INCOMING:
            text = f"the backward changed {slot}, which autograd may give to others too"
            found[slot] = fault(text, "incoming_gradient")
        elif slot.kind is SlotKind.OUTPUT:
            text = f"the backward changed {slot}, which the caller still holds"
            found[slot] = fault(text, "saved_output")
        # What both functions put into a container is a result, and needs no leave.
        elif slot in run.replaced and slot in trial.kernel.left:
            continue
        elif slot.path[0] not in trial.writable:
            who = "the kernel or its backward" if trial.inputs.incoming else "the kernel"
            found[slot] = fault(f"{who} changed {slot}. If it may, pass mutates={slot.path[:1]!r}")
    if "memory" in trial.skipped:
        return {}
    return {key: x for key, x in found.items() if x.variation.name not in trial.skipped}


def _expectation_under(trial: Trial, variation: Variation) -> Expectation | None:
    """The reference may follow a variation too, as its random numbers follow a layout.

    If it refuses one that should change nothing, its first results still hold.
    """
    is_made_up = bool(variation.values)
    found = trial.expect(variation, is_made_up)
    if not found and variation.places:
        found = trial.expect(variation._replace(places={}), is_made_up)
    return found or (None if is_made_up or trial.kernel.held else trial.expectation)


def _suspects(
    trial: Trial, variation: Variation, usual: KernelRun, run: KernelRun
) -> list[TensorSlot]:
    """The results that have changed, or that an earlier call changes in the reference."""
    slots = [x for x in trial.compared if x in usual.results and x in run.results]
    moved = {x for x in slots if not same_bits(usual.results[x], run.results[x])}
    if not variation.values:
        moved = {x for x in moved if not trial.is_near_first(x, run.results[x])}
    if variation.other_call is OtherCall.BEFORE and (later := trial.expect(variation)):
        moved |= {
            x
            for x, now in later.plain.items()
            if not same_bits(now, trial.model.results.get(x, now))
        }
    return [x for x in slots if x in moved]


def _moved(trial: Trial, variation: Variation, usual: KernelRun, run: KernelRun) -> Fault | None:
    for slot in trial.compared:
        before, now = usual.results.get(slot), run.results.get(slot)
        if (
            slot in usual.forms
            and before is not None
            and (now is None or now.dtype != before.dtype)
        ):
            return fault(f"{slot.as_result()} is {run.forms.get(slot, 'missing')}", slot=slot)
    moved = _suspects(trial, variation, usual, run)
    if not moved or not (expectation := _expectation_under(trial, variation)):
        return None
    if found := trial.first_fault(expectation, variation, run, moved):
        # Made-up values may be to blame, which is not this check's question.
        as_usual = variation._replace(places={})
        slots = [x for x in moved if x == found.slot and variation.values]
        if not trial.first_fault(expectation, as_usual, usual, slots):
            return found
        moved = slots
    else:
        moved = [x for x in moved if x in trial.faults]
    # A result that is wrong anyway must still not depend on the variation.
    for slot in (x for x in moved if x not in trial.unsteady):
        first = trial.model.results[slot]
        is_alike = variation.values or same_bits(expectation.plain.get(slot, first), first)
        where = trial.beyond_noise(slot, usual.results[slot], run.results[slot])
        if is_alike and where.any():
            return Fault(wrong(f"{slot.as_result()} changes"), slot=slot, summary=elements(where))
    return None


def difference(
    trial: Trial, variation: Variation, run: KernelRun, usual: KernelRun | None = None
) -> Fault | None:
    """Returns the first thing that is worse in `run` than in `usual`, by default the first call."""
    usual = usual or trial.first
    if found := _moved(trial, variation, usual, run):
        return found._replace(variation=variation)
    known = forbidden_writes(trial, usual) | forbidden_writes(trial, trial.first)
    for key, found in forbidden_writes(trial, run).items():
        # A log or a cache gains an item in each call.
        is_grown = variation.other_call is not OtherCall.NEVER and key in run.replaced
        if key not in known and not is_grown:
            name = found.variation.name or variation.name
            return found._replace(variation=variation._replace(name=name))
    return None
