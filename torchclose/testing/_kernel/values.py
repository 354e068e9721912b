"""The checks of accuracy, gradients and determinism, all on the given values."""

from collections.abc import Iterator

from ..._core.dtypes import is_integer
from ..._core.judge import cannot_tell
from .differences import difference
from .terms import Fault, OtherCall, Raised, Stage, Variation, fault
from .trial import Trial, raised_by_kernel
from .wording import elements

__tracebackhide__ = True


def check_accuracy(trial: Trial) -> Iterator[Fault]:
    """Yields the faults in the form and the values of every result that is no gradient."""
    ours, theirs = trial.first.forms, trial.model.forms
    if trial.first.is_several != trial.model.is_several:
        sides = ("kernel", "reference") if trial.first.is_several else ("reference", "kernel")
        yield fault("the {} returns a tuple or a list, and the {} does not".format(*sides))
    for slot in ours | theirs:
        own, other = (forms.get(slot, "missing") for forms in (ours, theirs))
        if own != other:
            yield fault(f"{slot.as_result()} is {own}, and the reference's is {other}")
    yield from trial.found["accuracy"]
    yield from (found for slot, found in trial.faults.items() if not slot.is_gradient)


def check_gradients(trial: Trial) -> Iterator[Fault]:
    """Yields a fault for each gradient that is wrong, is missing, or has no counterpart."""
    if not trial.wants_gradients:
        return
    yield from trial.found["gradients"]
    for slot in trial.model.differentiable:
        if slot in trial.compared and slot not in trial.first.differentiable:
            yield fault(
                f"{slot} does not require grad, and the reference's does. If it is meant to have "
                "no gradient, detach it in the reference"
            )
    inexact = [x for x in trial.compared if not is_integer(trial.first.results[x].dtype)]
    if inexact and not trial.model.differentiable:
        text = "no gradient can be compared: no output of the reference requires grad"
        yield Fault(cannot_tell(text))
    yield from (found for slot, found in trial.faults.items() if slot.is_gradient)


def check_frozen(trial: Trial) -> Iterator[Fault]:
    """Freezes each leaf in turn, since fused kernels branch on which inputs need a gradient."""
    leaves = [slot for slot, x in trial.inputs.given.items() if x.requires_grad]
    for slot in [*leaves, *trial.kernel.leaves] if trial.inputs.incoming else ():
        variation = Variation("frozen", f"when {slot} does not require grad", frozen=slot)
        try:
            if found := difference(trial, variation, trial.call(variation)):
                yield found
        except Raised as raised:
            yield raised_by_kernel(raised, variation)


_OTHER_CALLS = (
    Variation("repeat", "after an earlier call on other values", other_call=OtherCall.BEFORE),
    Variation(
        "overlap",
        "with a second call on other values before the results of the first are used",
        other_call=OtherCall.BETWEEN,
    ),
)


def check_other_calls(trial: Trial) -> Iterator[Fault]:
    """Finds an accumulator that is not cleared, and a buffer that two calls share."""
    for variation in (x for x in _OTHER_CALLS if x.name not in trial.skipped):
        try:
            found = difference(trial, variation, trial.call(variation))
        except Raised as raised:
            is_excused = raised.stage is Stage.OTHER_CALL or not trial.expect(variation)
            found = None if is_excused else raised_by_kernel(raised, variation)
        if found:
            yield found
            return  # state that is kept shows in both


def check_determinism(trial: Trial) -> Iterator[Fault]:
    """Yields a fault for each result whose bits differ between equal calls."""
    for slot, where in trial.unsteady.items():
        place = f", in {elements(where)}" if where.any() else ""
        yield fault(f"{slot.as_result()} differs from run to run{place}", slot=slot)
