"""What is worse in another call than in the first, where the results should be the same."""

from ..._core.judge import wrong
from ..._core.memory import same_bits
from .terms import Fault, KernelRun, SlotKind, TensorSlot, Variation, fault
from .trial import Trial
from .wording import elements

__tracebackhide__ = True


def misdeeds(trial: Trial, run: KernelRun) -> dict[object, Fault]:
    """What a call wrote to and should not have."""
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


def _moved(trial: Trial, variation: Variation, usual: KernelRun, run: KernelRun) -> Fault | None:
    moved: list[TensorSlot] = []
    for slot in trial.compared:
        before, now = usual.results.get(slot), run.results.get(slot)
        if before is None or (variation.frozen and slot == variation.frozen.gradient()):
            continue
        if now is None or run.forms.get(slot) != usual.forms.get(slot):
            return fault(f"{slot.as_result()} is {run.forms.get(slot, 'missing')}", slot=slot)
        if not same_bits(before, now):
            moved.append(slot)
    is_given = not variation.values
    if is_given:
        moved = [x for x in moved if not trial.is_near_first(x, run.results[x])]
    # The reference may follow the variation too, as its random numbers follow a layout.
    if not moved or not (expectation := trial.expect(variation, is_made_up=not is_given)):
        return None
    found = trial.first_fault(expectation, variation, run, moved)
    if (
        found and found.slot and not is_given
    ):  # the values may be to blame, which is not this check's question
        as_usual = variation._replace(places={})
        found = None if trial.first_fault(expectation, as_usual, usual, [found.slot]) else found
    # A result that is wrong anyway must still not depend on the variation.
    for slot in (x for x in moved if x in trial.faults and x not in trial.unsteady and not found):
        is_alike = not is_given or same_bits(expectation.plain[slot], trial.model.results[slot])
        where = trial.beyond_noise(slot, usual.results[slot], run.results[slot])
        if is_alike and where.any():
            return Fault(wrong(f"{slot.as_result()} changes"), slot=slot, summary=elements(where))
    return found


def difference(
    trial: Trial, variation: Variation, run: KernelRun, usual: KernelRun | None = None
) -> Fault | None:
    """The first thing that is worse in `run` than in `usual`, by default the first call."""
    usual = usual or trial.first
    if found := _moved(trial, variation, usual, run):
        return found._replace(variation=variation)
    known = misdeeds(trial, usual) | misdeeds(trial, trial.first)
    for key, found in misdeeds(trial, run).items():
        if key not in known:
            name = found.variation.name or variation.name
            return found._replace(variation=variation._replace(name=name))
    return None
