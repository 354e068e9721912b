"""What the reference says of some inputs, and how much noise each element of that has."""

from collections.abc import Iterable, Iterator
from functools import cached_property

import torch

from ..._core.dtypes import is_integer
from ..._core.judge import noise
from ..._core.judge.noise import ReferenceResult, Spread
from ..._core.memory import same_bits
from ..._running.noise import nudged
from .calling import KernelInputs
from .reference import ReferenceRuns
from .terms import Tensors, TensorSlot, Variation

__tracebackhide__ = True


def paired_with_exact(plain: Tensors, exact: Tensors) -> dict[TensorSlot, ReferenceResult]:
    """Pairs each floating-point result of the reference with its value from the wider run."""
    return {
        slot: ReferenceResult(
            x, exact[slot] if slot in exact and exact[slot].shape == x.shape else None
        )
        for slot, x in plain.items()
        if not is_integer(x.dtype) and x.numel()
    }


class Expectation:
    """The reference's results under one variation, and each element's unit of noise.

    All but `plain` is measured when it is first needed. `given` is the expectation on the user's
    own inputs, if the variation's values are made up.
    """

    def __init__(
        self,
        reference: ReferenceRuns,
        inputs: KernelInputs,
        variation: Variation,
        given: "Expectation | None" = None,
    ) -> None:
        self.reference, self.inputs, self.variation = reference, inputs, variation
        self.given = given
        if variation.name:
            self.plain, self._exact = reference.plain(variation)
        else:
            self.plain, self._exact = reference.on_given[0], lambda: reference.on_given[1]

    @cached_property
    def exact(self) -> Tensors:
        """The results of the wider run, which are empty if the reference refuses that run."""
        return self._exact()

    @cached_property
    def truths(self) -> dict[TensorSlot, ReferenceResult]:
        return paired_with_exact(self.plain, self.exact)

    @cached_property
    def usual_sizes(self) -> dict[TensorSlot, float]:
        return {k: noise.usual_size(noise.finite_size(x.exact)) for k, x in self.truths.items()}

    def nudged_values(self, seed: int, is_coarse: bool = False) -> Tensors:
        """Returns this variation's inputs, moved by a few roundings that the seed decides."""
        values, variable = self.inputs.values_in(self.variation), self.inputs.variable()
        # Values that we made up may be equal by our own doing, and so fall on a kink.
        moved = {x: nudged(values[x], seed, not self.given, is_coarse) for x in variable}
        return {**self.variation.values, **moved}

    def _spreads(
        self, runs: Iterator[Tensors], slots: Iterable[TensorSlot]
    ) -> tuple[dict[TensorSlot, Spread], set[TensorSlot]]:
        """Returns the spread of these results in the runs, and those that no run changed."""
        spreads = {slot: Spread(self.truths[slot].anchor()) for slot in slots}
        unmoved = set(spreads)
        for results in runs:
            for slot in spreads.keys() & results.keys():
                if results[slot].shape == self.plain[slot].shape:
                    spreads[slot].add(results[slot])
                    if slot in unmoved and not same_bits(results[slot], self.plain[slot]):
                        unmoved.remove(slot)
            del results  # before the next run is made
        return spreads, unmoved

    @cached_property
    def _noise(self) -> tuple[Tensors, set[TensorSlot]]:
        seeds, noisy = range(noise.RUNS), self.reference.noisy
        spreads, unmoved = self._spreads((noisy(self.variation, x) for x in seeds), self.truths)
        # Code outside PyTorch's operators rounds unseen. Moving its inputs stands in for that.
        if hidden := [x for x in unmoved if not self._is_exact(x)]:
            others = (self.variation._replace(values=self.nudged_values(x)) for x in seeds)
            spreads |= self._spreads(map(noisy, others, seeds), hidden)[0]
        fragile = {slot for slot, spread in spreads.items() if spread.breaks_down()}
        # Each spread holds two tensors in float64, so it is dropped as soon as it is used.
        return {slot: self._unit(slot, spreads.pop(slot).rms()) for slot in self.truths}, fragile

    def _unit(self, slot: TensorSlot, spread: torch.Tensor) -> torch.Tensor:
        truth = self.truths[slot]
        unit = noise.unit_of(truth, spread, self.reference.working)
        if self.given:
            return noise.at_least_usual(unit).clamp_(min=self.floor(slot, truth.exact))
        return unit

    def _is_exact(self, slot: TensorSlot) -> bool:
        exact = self.exact.get(slot)
        return exact is not None and same_bits(noise.widened(self.plain[slot], exact), exact)

    @property
    def units(self) -> Tensors:
        """For each floating-point result, a tensor with the noise of each element."""
        return self._noise[0]

    def breaks_down(self, slot: TensorSlot) -> bool:
        """Whether the reference's result, or an output that it follows from, hangs on roundings."""
        sources = (x for x in self.truths if x == slot or not x.is_gradient)
        return any(x in self._noise[1] or self.truths[x].is_unreliable() for x in sources)

    def floor(self, slot: TensorSlot, values: torch.Tensor) -> float:
        """Returns the least unit of noise that a result has on made-up values."""
        given = self.given.usual_sizes.get(slot, 0.0) if self.given else 0.0
        own = noise.precision_for(self.plain[slot].dtype, self.reference.working)
        return noise.made_up_floor(values, given, own, slot.is_gradient)

    @cached_property
    def _rough_spreads(self) -> Tensors:
        spreads = {
            slot: Spread(noise.for_arithmetic(x))
            for slot, x in self.plain.items()
            if not is_integer(x.dtype)
        }
        for seed in range(noise.FIRST_RUNS):
            for slot, sample in self.reference.noisy(self.variation, seed).items():
                if slot in spreads and sample.shape == self.plain[slot].shape:
                    spreads[slot].add(sample)
        return {slot: spreads.pop(slot).rms() for slot in list(spreads)}

    def is_near_plain(self, slot: TensorSlot, actual: torch.Tensor, limit: float) -> bool:
        """Whether a result passes a cheap test against the reference's plain result.

        The test first allows only the least unit, and then the spread of two noisy runs. A pass
        spares the wider run and the other noisy ones, and a failure proves nothing.
        """
        plain = self.plain[slot]
        centre = noise.for_arithmetic(plain)
        unit = noise.least_unit(centre, noise.precision_for(plain.dtype, self.reference.working))
        unit = unit.clamp_(min=self.floor(slot, centre))
        if noise.excess(actual, centre, unit) <= limit:
            return True
        rough = self._rough_spreads[slot]
        return noise.excess(actual, centre, unit.maximum(noise.at_least_usual(rough))) <= limit
