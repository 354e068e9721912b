"""Central differences of every output along one direction, each with a bound on its error."""

import enum
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import torch

from ..._core.judge import gradient as limits
from ..._core.precision import precision_of
from .function import Function
from .inputs import Input
from .reference import Reference

__tracebackhide__ = True

# Outputs that are worked on at a time: enough to spread an operator's cost, and few for a cache.
BATCH = 1 << 16
# Perhaps raised at the edge of a domain, which a smaller step stays inside.
_OUT_OF_DOMAIN = (ValueError, RuntimeError, AssertionError)


class Seed(enum.IntEnum):
    """Each use of random shares has its own, so that they are independent."""

    WEIGHTS = 0
    LINE = 1
    DIRECTION = 2
    PLACES = 4


class Slopes(NamedTuple):
    """The slope of every output along a direction, in units of its step, with bounds on the error.

    For several directions there is a row each. After only one step, `spread` and `rough` are a
    single zero.
    """

    value: torch.Tensor
    noise: torch.Tensor  # the most that rounding adds
    spread: torch.Tensor  # how far the next smaller step, or the two sides, disagree
    rough: torch.Tensor  # the part of the spread that is not noise

    def replaced(self, where: torch.Tensor, by: "Slopes") -> "Slopes":
        """Returns these slopes, with those of `by` for the outputs that `where` marks."""
        return Slopes(*(new.where(where, old) for new, old in zip(by, self, strict=True)))

    @property
    def error(self) -> torch.Tensor:
        """The bound on each slope's error, which is infinite where a step gave NaN."""
        return (self.noise + self.spread).nan_to_num(torch.inf, torch.inf)

    def contradicts(self, other: "Slopes") -> torch.Tensor:
        """Marks the outputs whose two slopes differ by more than both errors."""
        return (self.value - other.value).abs() > self.error + other.error


class _Quotient(NamedTuple):
    """The central difference of each output for one step, and the outputs that it came from."""

    slope: torch.Tensor
    noise: torch.Tensor
    above: torch.Tensor
    below: torch.Tensor
    run: torch.Tensor | float

    def bend(self, centre: torch.Tensor) -> torch.Tensor:
        """Half the gap between the slopes to the two sides."""
        return (self.above + self.below - 2 * centre).abs() / self.run

    def as_slopes(self) -> Slopes:
        zero = self.slope.new_zeros(())
        return Slopes(self.slope, self.noise, zero, zero)


class _Stepper(NamedTuple):
    """One way to call `fn` with each element of an input moved up, and then down."""

    values: Callable[[slice], torch.Tensor]  # two rows of outputs for each of these elements
    most_elements: int  # in one slice


def random_shares(count: int, seed: Seed, device: torch.device) -> torch.Tensor:
    """Returns the same float64 numbers for each seed, of either sign and from 0.5 to 1 in size.

    A share near zero would hide its element.
    """
    generator = torch.Generator().manual_seed(int(seed))
    uniform = torch.rand(count, dtype=torch.float64, device="cpu", generator=generator).sub_(0.5)
    return uniform.add_(uniform.new_tensor(0.5).copysign(uniform)).to(device)


def _power_of_two_below(values: torch.Tensor) -> torch.Tensor:
    return values.log2().floor_().exp2_()


class Differences:
    """Measures the slopes of all outputs along directions in one input.

    A direction moves the elements in a slice, each by its own step times its `share`. A step at
    which `fn` raises a domain error, or gives another shape, has NaN for its outputs.

    Attributes:
        steps: The first step of each element.
    """

    def __init__(
        self, function: Function, reference: Reference, entry: Input, numeric_eps: float | None
    ) -> None:
        self._function, self._reference, self._entry = function, reference, entry
        self._fixed = numeric_eps is not None
        self._dtype = entry.tensor.dtype.to_real()
        if reference.widening:
            self._dtype = torch.promote_types(self._dtype, reference.precision.dtype)
        self._plan = limits.STEPS.get(reference.precision.dtype, limits.STEPS[torch.bfloat16])
        self._eps, self._input_eps = reference.precision.eps, precision_of(self._dtype).eps
        self._point = function.points[entry]
        self._sizes = self._point.abs().nan_to_num_(0, 0, 0)
        if numeric_eps is not None:
            # A large value would absorb the step whole.
            least = self._sizes * limits.LEAST_FIXED_STEP * self._input_eps
            self.steps = least.clamp(min=numeric_eps)
        else:
            scale = min(1.0, max(float(self._sizes.max()) or 1.0, limits.LEAST_SCALE))
            first = self._plan.first * 2.0 ** math.ceil(math.log2(scale))
            self.steps = _power_of_two_below(self._sizes * self._plan.least).clamp_(min=first)
        self._least_noise = reference.centre.new_tensor(reference.precision.rounding(0))
        self._raised: Exception | None = None

    def _values(self, where: slice, shift: torch.Tensor) -> torch.Tensor:
        """Returns the outputs with the elements in `where` moved by `shift`."""
        point = self._point.clone()
        point[where].add_(shift)
        centre = self._reference.centre
        try:
            values = self._function.values(self._reference.widening, (self._entry, point))
        except _OUT_OF_DOMAIN as error:
            self._raised = error
            return torch.full_like(centre, torch.nan)
        return values if values.shape == centre.shape else torch.full_like(centre, torch.nan)

    def _absorbed(self, where: slice, shift: torch.Tensor) -> torch.Tensor:
        """Returns the nearest shift that the input's dtype can make to both sides."""
        sizes = self._sizes[where]
        return shift.abs().add_(sizes).to(self._dtype).double().sub_(sizes).copysign_(shift)

    def _quotient(self, where: slice, share: torch.Tensor | float, factor: float) -> _Quotient:
        wanted = self.steps[where] * share
        shift = self._absorbed(where, wanted * factor)
        above, below = self._values(where, shift), self._values(where, -shift)
        return self._between(above, below, 2 * (shift / wanted).nanmean())

    def _between(
        self, above: torch.Tensor, below: torch.Tensor, run: torch.Tensor | float
    ) -> _Quotient:
        rounding = above.abs().add_(below.abs()).mul_(self._eps * self._plan.roundings)
        noise = rounding.clamp_(min=self._least_noise).div_(run)
        return _Quotient((above - below).div_(run), noise, above, below, run)

    def measure_noise(self, sloped: torch.Tensor) -> None:
        """Raises the noise of later slopes to what calls near the point show.

        Cancellation and casts inside `fn` add more noise than the rounding of its outputs. What a
        cubic leaves of a short line is only that. There is a line to each side, clear of the point
        itself, because a kink on one would pass for noise. `sloped` marks the outputs that autograd
        expects to move.
        """
        places = torch.arange(1, limits.LINE_POINTS + 1, dtype=torch.float64, device="cpu")
        if self._dtype == torch.float64:
            places += random_shares(len(places), Seed.PLACES, places.device) * limits.LINE_JITTER
        basis = torch.linalg.qr(
            torch.linalg.vander(places, N=limits.CUBIC_TERMS), mode="complete"
        ).Q
        beyond_cubic = basis[:, limits.CUBIC_TERMS :].T.to(self._point.device)
        shares = random_shares(len(self._point), Seed.LINE, self._point.device)
        grain = _power_of_two_below(self._sizes) * 2 * self._input_eps
        spacing = min(self._plan.first, limits.WIDEST_SPACING) + 2 * self._eps
        shift = ((shares * self._sizes * spacing / grain).round() * grain).nan_to_num(0, 0, 0)
        unmoved = self._reference.centre.isfinite()
        while True:
            noises, moves = [], torch.zeros_like(unmoved)
            for side in (shift, -shift):
                line = torch.stack([self._values(slice(None), k * side) for k in places.tolist()])
                noises.append((beyond_cubic @ (line - line[0])).norm(dim=0))
                moves |= (line.diff(dim=0) != 0).sum(0) >= len(places) // 2
            deviation = torch.minimum(*noises).nan_to_num(0, 0, 0) / math.sqrt(len(beyond_cubic))
            noise = limits.NOISE_DEVIATIONS * deviation * unmoved
            self._least_noise = self._least_noise.maximum(noise)
            unmoved &= ~moves
            if not (sloped & unmoved).any() or spacing > limits.LAST_SPACING:
                return
            # A coarse cast shows no noise in an output until the line crosses some of its steps.
            least = self.steps * spacing / self._plan.first
            shift = (limits.LINE_GROWTH * shift.abs()).maximum(least) * shares.sign()
            spacing *= limits.LINE_GROWTH

    @cached_property
    def shares(self) -> torch.Tensor:
        """Each element's share in the direction that moves them all."""
        return random_shares(len(self._point), Seed.DIRECTION, self._point.device)

    @cached_property
    def of_all_elements(self) -> Slopes:
        """The slopes along `shares`, from the first step alone."""
        shift = self._absorbed(slice(None), self.steps * self.shares)
        above, below = self._values(slice(None), shift), self._values(slice(None), shift.neg_())
        # The shifts round to either side. Their mean would lend all outputs the error of a few.
        return self._between(above, below, 2.0).as_slopes()

    def _by_replay(self, moved: torch.Tensor) -> _Stepper:
        """All calls of a slice are made at once."""
        if moved.numel() < limits.LEAST_REPLAYED_PASSES:
            raise RuntimeError("a recording costs more than these calls")
        shift = self.steps * self.shares
        # One probe moves a single element, as the steps do.
        alone = torch.cat([moved[0, :1], self._point[1:]])
        near = torch.stack([self._point + shift, self._point - shift, alone])
        far = shift * limits.FAR_PROBE
        probes = near, torch.stack([self._point + far, self._point - far])
        replayed, batch = self._function.replayed(self._reference.widening, self._entry, probes)

        def values(where: slice) -> torch.Tensor:
            points = self._point.repeat(where.stop - where.start, 2, 1)
            points[:, :, where].diagonal(0, 0, 2).copy_(moved[where].T)
            return replayed(points.flatten(0, 1))

        return _Stepper(values, batch // 2)

    def _by_repeating(self, moved: torch.Tensor) -> _Stepper:
        """The calls follow one another with no rewind."""
        repeated = self._function.repeated(self._reference.widening, self._entry, moved[:, 0])
        return _Stepper(lambda where: repeated(where, moved[where]), len(moved))

    def _by_rewinding(self, shifts: torch.Tensor) -> _Stepper:
        """Each call starts afresh, which suits any function."""

        def values(where: slice) -> torch.Tensor:
            elements = (slice(i, i + 1) for i in range(where.start, where.stop))
            rows = [self._values(x, shift) for x in elements for shift in (shifts[x], -shifts[x])]
            return torch.stack(rows)

        return _Stepper(values, len(shifts))

    def of_each_element(self) -> Iterator[tuple[slice, Slopes]]:
        """Yields slices of the elements, with a row of slopes for each element at its first step.

        The quickest way to make the calls goes on until it raises, and the next takes over. No
        other call of `fn` may come between two slices.
        """
        shifts = self._absorbed(slice(None), self.steps)
        moved = torch.stack([self._point + shifts, self._point - shifts], 1)
        runs = (2 * shifts / self.steps)[:, None]
        outputs, done = len(self._reference.centre), 0

        def remaining(stepper: _Stepper) -> Iterator[tuple[slice, Slopes]]:
            nonlocal done
            count = max(1, min(BATCH // outputs, stepper.most_elements))
            while done < len(shifts):
                where = slice(done, min(done + count, len(shifts)))
                above, below = stepper.values(where).view(where.stop - done, 2, outputs).unbind(1)
                yield where, self._between(above, below, runs[where]).as_slopes()
                done = where.stop

        for shortcut in (self._by_replay, self._by_repeating):
            with suppress(Exception):  # a call with a rewind raises any true error again
                yield from remaining(shortcut(moved))
                return
        yield from remaining(self._by_rewinding(shifts))

    def refined(self, where: slice, share: torch.Tensor | float) -> Slopes:
        """Returns the slopes along one direction, with the best step for each output.

        That is smaller at kinks and edges, and larger against noise. If `fn` raises at every step,
        so does this.
        """
        self._raised = None
        if self._fixed:
            best = self._quotient(where, share, 1).as_slopes()
        else:
            best = self._searched(where, share)
        if self._raised and best.value.isnan().all():
            raise self._raised
        return best

    def _searched(self, where: slice, share: torch.Tensor | float) -> Slopes:
        ratio, goal, centre = self._plan.ratio, self._plan.goal, self._reference.centre
        quotients: dict[int, _Quotient] = {}

        def at(level: int) -> Slopes:
            for needed in {level, level - 1} - quotients.keys():
                quotients[needed] = self._quotient(where, share, float(ratio) ** needed)
            coarse, fine = quotients[level], quotients[level - 1]
            # A smooth function's bend shrinks with the step, and a kink's stays.
            kink = (ratio * fine.bend(centre) - coarse.bend(centre)).abs() / (ratio - 1)
            spread = limits.TRUNCATION * (coarse.slope - fine.slope).abs() + kink
            rough = (spread - limits.SMOOTH * (coarse.noise + fine.noise)).clamp(min=0)
            return Slopes(coarse.slope, coarse.noise, spread, rough)

        finite = centre.isfinite()
        lowest, highest = self._levels(where)
        best = latest = at(0)
        for level in range(-1, lowest, -1):
            if ((latest.rough <= goal * latest.value.abs()) | ~finite).all():
                break
            latest = at(level)
            best = best.replaced((latest.error < best.error) | latest.contradicts(best), latest)
        for level in range(1, highest + 1):
            largest = best.value.nan_to_num(0, 0, 0).abs().max()
            if not (best.noise[finite] > goal * largest).any():
                break
            latest = at(level)
            better = (latest.error < best.error) & ~latest.contradicts(best)
            if not better.any():
                break
            best = best.replaced(better, latest)
        return best

    def _levels(self, where: slice) -> tuple[int, int]:
        """Returns the powers of the ratio that keep steps above rounding, and below the values."""
        steps, sizes = self.steps[where], self._sizes[where]
        least = float((sizes * self._eps / steps).max())
        most = float((sizes.clamp(min=1) / 2 / steps).min())
        ratio, levels = self._plan.ratio, limits.MOST_STEPS
        lowest = math.ceil(math.log(least, ratio)) if least else -limits.STEPS_BELOW_FIRST_AT_ZERO
        return max(lowest, -levels), min(int(math.log(most, ratio)), levels)
