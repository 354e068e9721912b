"""A kernel, its reference and their first results: what every check starts from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from ..._core.dtypes import is_float8, is_integer
from ..._core.judge import Outcome, noise, wrong
from ..._core.memory import same_bits, strided, write
from ..._core.precision import precision_of
from ..._core.text import error_line
from ..._running.state import State
from ..._running.subject import Subject
from ..._torch.compiled import Recompilations
from . import held
from .calling import Callee, KernelInputs
from .errors import announced
from .expectation import Expectation
from .guards import ZEROS, GuardedMemory, is_guardable
from .judging import Judge
from .reference import ReferenceRuns, run_as_given
from .terms import Fault, KernelRun, Raised, Stage, Tensors, TensorSlot, Variation

__tracebackhide__ = True

_ALIGNMENT = 256  # bytes; a copy is as aligned within these as the original is in its storage
_REPEATS = 4  # of a call, to see whether its bits vary


def run_kernel(
    side: Callee, guards: bool, variation: Variation, observe: held.Observer | None = None
) -> KernelRun:
    """Calls the kernel once under a variation, forward and backward.

    Each input is a copy between guards, and with `guards` so is each tensor that the kernel
    allocates. The run lists the guards that were written to. An error of the kernel is raised as
    `Raised`.
    """
    guarded = GuardedMemory(variation.fresh)

    def place(slot: TensorSlot, tensor: torch.Tensor) -> torch.Tensor:
        if not is_guardable(tensor):
            return tensor.clone()
        own = tensor.stride(), int(tensor.storage_offset()) % (_ALIGNMENT // tensor.itemsize)
        strides, offset = variation.places.get(slot, own)
        copy = guarded.allocate(
            str(slot), tensor, strides, offset, variation.around.get(slot, ZEROS)
        )
        write(copy, tensor)
        return copy

    work = partial(side.run, variation, place, guarded if guards else None, observe=observe)
    run = announced(variation, work)
    run.overruns = guarded.overruns()
    return run


def same_values(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Returns a mask that is True where two tensors are equal, or are both NaN."""
    a, b = (x if is_integer(x.dtype) else noise.for_arithmetic(x) for x in (a, b))
    return (a == b) | (a.isnan() & b.isnan())


def raised_by_kernel(raised: Raised, variation: Variation) -> Fault:
    who = "the kernel's backward" if raised.stage is Stage.BACKWARD else "the kernel"
    return Fault(wrong(f"{who} raised {error_line(raised.error)}"), variation, error=raised.error)


@dataclass(frozen=True)
class Trial:
    """A kernel and its reference, with the results of both on the user's own arguments.

    Every check takes a trial, calls the kernel under its own variations, and yields faults. No
    check changes the trial, so none depends on another having run. The noise and the faults on the
    user's arguments are computed when they are first read.
    """

    kernel: Callee
    reference: ReferenceRuns
    first: KernelRun  # the kernel's, on the given arguments
    model: KernelRun  # the reference's
    compared: list[TensorSlot]  # the results that have one form on both sides
    writable: Sequence[int | str]  # the arguments in `mutates`
    skipped: frozenset[str]
    limit: float  # the excess that passes
    wants_gradients: bool
    # What `start_trial` came across, by the check that reports it.
    found: dict[str, list[Fault]]

    @property
    def inputs(self) -> KernelInputs:
        return self.kernel.inputs

    def call(self, variation: Variation) -> KernelRun:
        """Runs the kernel under a variation, and raises `Raised` if the kernel does."""
        return run_kernel(self.kernel, "memory" not in self.skipped, variation)

    def attempt(self, variation: Variation) -> KernelRun | None:
        """Runs the kernel under a variation, and returns None if the kernel raises."""
        try:
            return self.call(variation)
        except Raised:
            return None

    @cached_property
    def expectation(self) -> Expectation:
        """The reference's results and their noise, on the user's own arguments."""
        return Expectation(self.reference, self.inputs, Variation())

    def expect(self, variation: Variation, is_made_up: bool = False) -> Expectation | None:
        """Runs the reference under a variation, and returns None if the reference raises.

        `is_made_up` says that we chose the values, which earns the kernel more room.
        """
        try:
            given = self.expectation if is_made_up else None
            return Expectation(self.reference, self.inputs, variation, given)
        except Raised:
            return None

    def judge(
        self,
        expectation: Expectation,
        variation: Variation,
        run: KernelRun,
        room: float,
        idle: Tensors | None = None,
    ) -> Judge:
        """Returns a judge for one run of the kernel, with `room` times the usual limits."""

        def rerun(values: Tensors) -> KernelRun:
            return self.call(variation._replace(values=values))

        return Judge(expectation, run, rerun, room * self.limit, idle)

    @cached_property
    def faults(self) -> dict[TensorSlot, Fault]:
        """The fault of each result that fails on the user's own arguments."""
        old = {x.path: x.value for x in self.inputs.arguments.leaves}
        idle = {x: old.get(x.path) for x in self.kernel.left + self.kernel.left_by_backward}
        idle |= {
            slot: x.aligned(x.tensor)
            for slot, x in self.kernel.held.items()
            if x.tensor is not None
        }
        tensors = {k: strided(x.detach()) for k, x in idle.items() if isinstance(x, torch.Tensor)}
        judge = self.judge(self.expectation, Variation(), self.first, 1.0, tensors)
        return {slot: found for slot in self.compared if (found := judge.fault_in(slot))}

    def is_plainly_wrong(self, slot: TensorSlot) -> bool:
        """Whether a result fails on the user's arguments, and no `baseline_factor` is offered."""
        return slot in self.faults and self.faults[slot].factor is None

    def first_fault(
        self,
        expectation: Expectation,
        variation: Variation,
        run: KernelRun,
        slots: Iterable[TensorSlot],
        room: float = noise.ROOM_FOR_ANOTHER_CALL,
    ) -> Fault | None:
        """Returns the fault of the first of these results that is wrong in `run`.

        A result that is plainly wrong on the user's own arguments is passed over, since that fault
        is reported already.
        """
        judge = self.judge(expectation, variation, run, room)
        for slot in slots:
            if not self.is_plainly_wrong(slot) and slot in expectation.plain:
                found = judge.fault_in(slot)
                if found and found.verdict.outcome is Outcome.WRONG:
                    is_quiet = slot in self.faults and found.factor is not None
                    # A fault on made-up values has a way out that loosens nothing else.
                    factor = found.factor if is_quiet or not expectation.given else None
                    return found._replace(variation=variation, factor=factor, is_quiet=is_quiet)
        return None

    @cached_property
    def unsteady(self) -> dict[TensorSlot, torch.Tensor]:
        """For each result that differs between equal calls, a mask of the elements that do."""
        found: dict[TensorSlot, torch.Tensor] = {}
        for _ in range(_REPEATS):
            again = self.call(Variation(circumstance="in a repeated call")).results
            for slot in (x for x in self.compared if x not in found):
                first, now = self.first.results[slot], again.get(slot)
                if now is None or (now.shape, now.dtype) != (first.shape, first.dtype):
                    found[slot] = torch.ones_like(first, dtype=torch.bool)
                elif not same_bits(first, now):
                    found[slot] = ~same_values(first, now)
        return found

    def is_near_first(self, slot: TensorSlot, now: torch.Tensor) -> bool:
        """Whether a result is so near the first that it is as good."""
        if slot not in self.expectation.units or now.shape != self.first.results[slot].shape:
            return False
        first = noise.widened(self.first.results[slot], self.expectation.truths[slot].exact)
        return noise.excess(now, first, self.expectation.units[slot]) <= self.limit

    def beyond_noise(
        self, slot: TensorSlot, before: torch.Tensor, now: torch.Tensor
    ) -> torch.Tensor:
        """Returns a mask of where two results of the kernel differ by more than rounding."""
        if before.shape != now.shape:
            return torch.ones_like(before, dtype=torch.bool)
        differs, unit = ~same_values(before, now), self.expectation.units.get(slot)
        if unit is None or unit.shape != now.shape:
            return differs
        cut = noise.between_calls(unit) * self.limit
        like = self.expectation.truths[slot].exact
        is_near = (noise.widened(now, like) - noise.widened(before, like)).abs() <= cut
        return differs & ~is_near.to(differs.device)


def _working_dtype(tensors: Iterable[torch.Tensor | None]) -> torch.dtype:
    """Returns the coarsest floating-point dtype among the tensors, float8 aside."""
    dtypes = [x.dtype for x in tensors if x is not None]
    rounded = [x for x in dtypes if not (is_integer(x) or is_float8(x))]
    return precision_of(*rounded).dtype if rounded else torch.float32


def start_trial(
    state: State,
    functions: tuple[Callable[..., Any], Callable[..., Any]],
    inputs: KernelInputs,
    writable: Sequence[int | str],
    skipped: frozenset[str],
    factor: float,
) -> Trial:
    """Calls the kernel and the reference until it is known what their results are.

    The first calls show which arguments and held tensors each function writes to and
    differentiates. Further calls then report those as results too. `state` collects what must be
    restored at the end.
    """
    recompilations = Recompilations(state.on_restore)
    kernel, reference = (
        Callee(name, Subject(state, function, inputs.arguments), inputs, recompilations)
        for name, function in zip(("kernel", "reference"), functions, strict=True)
    )
    call_kernel = partial(run_kernel, kernel, "memory" not in skipped, Variation())
    model, theirs = held.observed(reference, partial(run_as_given, reference))
    first, ours = held.observed(kernel, call_kernel)
    found: dict[str, list[Fault]] = {"accuracy": [], "gradients": [], "memory": []}

    def is_comparable(slot: TensorSlot) -> bool:
        return first.forms.get(slot) == model.forms.get(slot) and slot in model.results

    # An argument that only the kernel writes to is its scratch space.
    kernel.left = reference.left = list(dict.fromkeys(model.changed + model.written))
    held.require_apart(theirs, inputs.given, model.changed)
    held.require_apart(ours, inputs.given, first.changed)
    changes, _ = held.pair_changes(ours, theirs)
    kernel.held, reference.held = changes.kernel, changes.reference
    if kernel.left or kernel.held:
        model, first = run_as_given(reference), call_kernel()

    has_leaves = ours.leaves or theirs.leaves or any(x.requires_grad for x in inputs.given.values())
    wants_gradients = bool(has_leaves) and "gradients" not in skipped
    if wants_gradients:
        leaves, found["gradients"] = held.pair_leaves(ours, theirs)
        kernel.leaves, reference.leaves = leaves.kernel, leaves.reference
        both = [x for x in model.differentiable if x in first.differentiable and is_comparable(x)]
        inputs.make_incoming({slot: model.results[slot] for slot in both})
    if inputs.incoming:
        try:
            first, ours = held.observed(kernel, call_kernel)
        except Raised as raised:
            if raised.stage is not Stage.BACKWARD:
                raise
            found["gradients"].append(raised_by_kernel(raised, Variation()))
            inputs.incoming.clear()
        model, theirs = held.observed(reference, partial(run_as_given, reference))

    changes, found["accuracy"] = held.pair_changes(ours, theirs)
    found["memory"] = list(held.damage_to_held(ours, theirs, changes))
    late = [slot for slot in model.changed if slot not in kernel.left]
    if changes.kernel.keys() != kernel.held.keys() or late:
        kernel.left_by_backward = reference.left_by_backward = late
        kernel.held, reference.held = changes.kernel, changes.reference
        model, first = run_as_given(reference), call_kernel()

    compared = list(filter(is_comparable, first.results))
    weights = [x.tensor for x in ours.read + ours.leaves]
    working = _working_dtype([*inputs.given.values(), *model.results.values(), *weights])
    runs = ReferenceRuns(reference, model, working)
    limit = factor / noise.DEFAULT_FACTOR
    return Trial(
        kernel, runs, first, model, compared, writable, skipped, limit, wants_gradients, found
    )
