"""Whether a kernel's results are as good as the reference's: by their noise, then by a second
opinion, and last as ties."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial

import torch

from ..._core.accuracy import InUnits
from ..._core.dtypes import is_integer
from ..._core.judge import cannot_tell, noise, wrong
from ..._core.judge.noise import NudgedErrors, Opinion, ReferenceResult
from ..._core.memory import same_bits
from . import ties, wording
from .expectation import Expectation, paired_with_exact
from .terms import Fault, KernelRun, Raised, Tensors, TensorSlot, Variation

__tracebackhide__ = True


class Judge:
    """Judges one run of the kernel. `rerun` repeats it with other values, for a second opinion.

    `limit` is the excess that passes. `idle` has what a result held before the call, and is None
    where a lack of power is no fault.
    """

    def __init__(
        self,
        expectation: Expectation,
        run: KernelRun,
        rerun: Callable[[Tensors], KernelRun],
        limit: float,
        idle: Mapping[TensorSlot, torch.Tensor] | None = None,
    ) -> None:
        self._expectation, self._results, self._rerun = expectation, run.results, rerun
        self._reference, self._limit, self._idle = expectation.reference, limit, idle
        self._nudged: dict[bool, dict[TensorSlot, NudgedErrors]] = {}

    def fault_in(self, slot: TensorSlot) -> Fault | None:
        """Returns why one result is wrong or cannot be judged, or None if it is right."""
        actual, plain = self._results[slot], self._expectation.plain[slot]
        name = slot.as_result()
        if actual.shape != plain.shape:
            shapes = f"{list(actual.shape)}, and the reference's {list(plain.shape)}"
            return Fault(wrong(f"{name} has the shape {shapes}"), slot=slot)
        if not actual.numel():
            return None
        if is_integer(plain.dtype):
            return self._fault_in_choices(slot, actual, plain)
        truth = self._expectation.truths[slot]
        if truth.exact.isnan().all():
            text = f"{name} cannot be judged: the reference's is NaN everywhere"
            return Fault(cannot_tell(text), slot=slot)
        return self._fault_in_values(slot, actual, truth, self._expectation.units[slot])

    def _samples(self, slot: TensorSlot) -> Iterator[torch.Tensor | None]:
        """Yields one result of each of endless noisy runs, or None for a run that raised."""
        variation = self._expectation.variation
        return (
            self._reference.noisy(variation, x, self._limit).get(slot) for x in itertools.count()
        )

    def _fault_in_choices(
        self, slot: TensorSlot, actual: torch.Tensor, plain: torch.Tensor
    ) -> Fault | None:
        """Judges integers. They must equal the reference's, except where rounding decides them."""
        if same_bits(actual, plain):
            return None
        variation = self._expectation.variation
        is_wrong = ties.wrong_indices(self._reference, variation, actual, plain, self._limit)
        why = "an index is repeated, or selects a score that does not tie with the reference's"
        if is_wrong is None:
            exact = self._expectation.exact.get(slot, plain).to(plain.device)
            is_wrong = (actual != plain) & (actual != exact if exact.shape == plain.shape else True)
            # Noise that is made larger than a rounding rarely lands on the very next code.
            agrees = partial(ties.reaches, actual, plain) if self._limit > 1 else actual.eq
            is_wrong = ties.never_chosen(is_wrong, self._samples(slot), agrees)
            why = "no rounding in the reference gives the kernel's value"
            if not is_wrong.any() and ties.are_too_many(actual, plain, self._samples(slot)):
                is_wrong, why = actual != plain, "more differ than rounding would change"
        if not is_wrong.any():
            return None
        details = partial(wording.diagnosis, actual.where(is_wrong, plain), plain, 0.0)
        summary = f"{why}: {wording.elements(is_wrong)}"
        return Fault(wrong(f"{slot.as_result()} is wrong"), Variation(), slot, summary, details)

    def _fault_in_values(
        self, slot: TensorSlot, actual: torch.Tensor, truth: ReferenceResult, unit: torch.Tensor
    ) -> Fault | None:
        """Judges floating-point values: by their noise, by a second opinion, and last as ties."""
        centre = truth.nearest(actual)
        found = noise.measured(actual, centre, unit)
        excess = noise.excess_in(found)
        if excess <= self._limit:
            return self._lack_of_power(slot, truth, unit, excess)
        opinion = None if found.nonfinite else self._opinion(slot, actual, centre)
        if not (found.nonfinite or self._accepts(opinion)):
            settled = self._without_jumps(slot, actual, centre, unit)
            if settled is not centre:
                centre, found = settled, noise.measured(actual, settled, unit)
                excess, opinion = noise.excess_in(found), self._opinion(slot, actual, settled)
        if excess <= self._limit or self._accepts(opinion):
            return self._lack_of_power(slot, truth, unit, excess)
        return self._worded(slot, centre, found, opinion)

    def _worded(
        self, slot: TensorSlot, centre: torch.Tensor, found: InUnits, opinion: Opinion | None
    ) -> Fault:
        """Returns the fault of a failing result, with the factor that would accept it, if any."""
        actual, excess = self._results[slot], noise.excess_in(found)
        truth, unit = self._expectation.truths[slot], self._expectation.units[slot]
        needed = min(excess, opinion.excess if opinion else math.inf)
        # No factor is offered under which zeros would pass.
        has_room = excess * noise.MARGIN_FOR_ADVICE < self._idle_excess(slot, truth, unit)[0]
        opinions = (self._opinion(slot, actual, centre, is_coarse) for is_coarse in (False, True))
        is_made_up = self._expectation.given is not None
        is_imprecise = (has_room and not is_made_up) and any(
            x and x.changes and x.persistent <= self._limit for x in opinions
        )
        is_near = is_made_up or needed <= noise.NEAR_MISS * self._limit
        is_offered = is_imprecise or (has_room and is_near)
        text = "is right but imprecise: far noisier than its dtype requires"
        text = text if is_imprecise else "is wrong"
        cut = noise.WORST_ELEMENT * self._limit
        cut = cut if found.largest > cut or found.nonfinite else noise.WORST_SLICE * self._limit
        return Fault(
            wrong(f"{slot.as_result()} {text}"),
            Variation(),
            slot,
            wording.in_units(found, self._limit),
            partial(wording.diagnosis, actual, centre, unit * cut),
            needed / self._limit if is_offered else None,
        )

    def _accepts(self, opinion: Opinion | None) -> bool:
        return opinion is not None and opinion.excess <= self._limit

    def _idle_excess(
        self, slot: TensorSlot, truth: ReferenceResult, unit: torch.Tensor
    ) -> tuple[float, str]:
        """Returns the excess of a kernel that does nothing, and words for what that leaves.

        The excess is infinite if nothing is what the reference does too.
        """
        idle = {"zeros": torch.zeros((), dtype=truth.exact.dtype, device=unit.device)}
        if self._idle and slot in self._idle and self._idle[slot].shape == unit.shape:
            idle["its old contents"] = noise.widened(self._idle[slot], truth.exact)
        # To miss a NaN or an infinity shows no power over the other elements.
        idle = {name: x.where(truth.exact.isfinite(), truth.exact) for name, x in idle.items()}
        excesses = [
            (noise.excess(x, truth.exact, unit), name)
            for name, x in idle.items()
            if not noise.is_no_change(truth, x, unit)
        ]
        return min(excesses, default=(math.inf, ""))

    def _lack_of_power(
        self, slot: TensorSlot, truth: ReferenceResult, unit: torch.Tensor, excess: float
    ) -> Fault | None:
        """Returns a fault if a result has passed only because doing nothing would pass too."""
        if self._idle is None:
            return None
        of_idle, idle = self._idle_excess(slot, truth, unit)
        # A result that only the second opinion accepts must still be better than doing nothing.
        if of_idle > (self._limit if excess <= self._limit else excess):
            return None
        from_exact = noise.excess(self._results[slot], truth.exact, unit)
        if from_exact * noise.MARGIN_TO_IDLE <= of_idle:
            return None
        text = (
            f"{slot.as_result()} cannot be judged: rounding moves the reference's so far that "
            f"{idle} would pass. Use inputs on which it is larger, or a wider dtype"
        )
        return Fault(cannot_tell(text), slot=slot)

    def _without_jumps(
        self, slot: TensorSlot, actual: torch.Tensor, centre: torch.Tensor, unit: torch.Tensor
    ) -> torch.Tensor:
        """Returns the centre, with the kernel's value wherever a rare rounding gives that too."""
        actual, cut = noise.widened(actual, centre), unit * (noise.WORST_ELEMENT * self._limit)

        def agrees(sample: torch.Tensor) -> torch.Tensor:
            sample = noise.widened(sample, centre)
            jump = (sample - centre).abs()
            return (jump > cut) & ((sample - actual).abs() <= jump / noise.MARGIN_TO_IDLE)

        doubtful = (actual - centre).abs() > cut
        excused = doubtful & ~ties.never_chosen(doubtful, self._samples(slot), agrees)
        return actual.where(excused, centre) if excused.any() else centre

    def _measure_nudged(self, is_coarse: bool) -> dict[TensorSlot, NudgedErrors]:
        """Returns each result's errors on nudged inputs, or nothing if either function raises."""
        expectation = self._expectation
        errors = {
            slot: NudgedErrors(unit, expectation.truths[slot].exact.dtype)
            for slot, unit in expectation.units.items()
            if slot in self._results
        }
        with suppress(Raised):
            for seed in range(noise.RUNS):
                values = expectation.nudged_values(seed, is_coarse)
                plain, exact = self._reference.plain(expectation.variation._replace(values=values))
                actual, truths = self._rerun(values).results, paired_with_exact(plain, exact())
                for slot in list(errors):
                    shapes = {x[slot].shape if slot in x else None for x in (actual, plain)}
                    if shapes == {expectation.plain[slot].shape}:
                        errors[slot].add(actual[slot], truths[slot].nearest(actual[slot]))
                    else:
                        del errors[slot]
            return errors
        return {}

    def _opinion(
        self, slot: TensorSlot, actual: torch.Tensor, centre: torch.Tensor, is_coarse: bool = False
    ) -> Opinion | None:
        """Returns the second opinion on one result, or None if it could not be measured."""
        if is_coarse not in self._nudged:
            self._nudged[is_coarse] = self._measure_nudged(is_coarse)
        if not (errors := self._nudged[is_coarse].get(slot)):
            return None
        expectation, floor = self._expectation, centre.real.new_zeros(())
        if slot.is_gradient:
            floor = noise.rounding_of_usual(expectation.truths[slot], self._reference.working)
        given = None if expectation.given else errors.in_units(actual, centre)
        opinion = errors.opinion(given, floor, expectation.usual_sizes[slot])
        # A backward that reads a saved log-sum-exp loses digits on any large scores.
        is_spared = expectation.given and slot.is_gradient
        return opinion._replace(scattered=0.0) if is_spared else opinion
