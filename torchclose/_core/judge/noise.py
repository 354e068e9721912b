"""Judges a result in units of its own measured noise.

The unit of an element is how far runs of the reference with random roundings spread around the
exact value. Every figure here is an *excess*: an error divided by its limit, so that 1 is the most
that passes at the default `baseline_factor`.
"""

import math
from typing import NamedTuple

import torch

from ..accuracy import InUnits, in_units
from ..dtypes import is_float8
from ..precision import WORST_ERROR, Precision, precision_of

# The `baseline_factor` that the limits below are for.
DEFAULT_FACTOR = 2.0
# Noisy runs for a unit, and nudged runs for a second opinion. With eight, an element's unit is
# rarely under half of its true value.
RUNS = 8
# On made-up values, so many come first. They mostly give too small a unit, so a pass stands.
FIRST_RUNS = 2
# A right kernel has about a third of a unit in a typical element. The worst of millions stays
# under the first limit. A matmul in bfloat16 that is 1% too large is beyond the second.
WORST_ELEMENT = 6.0
WORST_SLICE = 1.2  # as a root mean square
# Luck has a say in a root mean square of fewer elements. Thinner slices are joined, and a smaller
# result gets the fourth root of what it lacks as room: 2.9 times its noise for a single number.
LEAST_IN_SLICE = 32

# Another layout may take another path, and one of many calls may be unlucky.
ROOM_FOR_ANOTHER_CALL = 2.0
# Inputs that we made up may be far from what a formula was chosen for. The faults that they are
# to find, such as a wrong epsilon, are at hundreds of units.
ROOM_FOR_MADE_UP_VALUES = 8.0
# A gradient on those is held to no finer a rounding. Fused attention computes its scores again in
# the backward, and at scores of thousands float32 has about this much left of a probability.
_MADE_UP_GRADIENT = 2.0**-10

# A result must be so many times nearer to the truth than zeros are, or the old contents.
MARGIN_TO_IDLE = 4.0
# And so many times for a failure to be called imprecise, or to offer a larger factor.
MARGIN_FOR_ADVICE = 8.0
# A wrong result within so many times its limit may be an approximation that the user means.
NEAR_MISS = 8.0

# A tie is given up after so many noisy runs in a row have explained nothing more. A code that
# rounding changes in one run of four is then missed once in a thousand times.
FRUITLESS_RUNS = 24
# A kernel may take the other side of so many times the ties that a noisy run does. One that rounds
# as it should takes under half as many, and one whose scale is a rounding off twice as many.
_MOST_TIES = 1.25
# Two scores tie if they are within so many times the noise of their difference.
TIED_SCORES = 3.0

# An element has cancelled if its noise is above this share of it.
_CANCELLED = 1 / 8
# Storing a value costs up to half a rounding, so no element's unit is below this many.
_LEAST_ROUNDINGS = 1 / 4
# A kernel's float32 arithmetic may leave so many of its roundings of a usual value in any
# element, as in the tails of 1 + erf(x).
_STRAY_ROUNDINGS = 2.0
# Two runs of the reference compute different things where they differ by this share.
_APART = 1 / 2
# With this share of its elements so, the reference itself has broken down.
_UNRELIABLE = 1 / 4
# The sample for a usual size, whose magnitudes count once in each of so many steps to an octave.
_SAMPLE, _STEPS, _USUAL_QUANTILE = 4096, 128, 0.75
# A shorter row says too little of the size of its values.
_LEAST_IN_ROW = 16

# Second opinion. Right 16-bit kernels scatter by up to 0.3 units in the median element, and one
# that sums in 16 bits by 0.9.
_MOST_SCATTER = 0.6
# The error on the given inputs is one more draw beside eight, and may be that much luckier.
_ROOM_FOR_ONE_DRAW = 3.0
# Where the noise is below this share of the values, as in float32, a bug is at thousands of units,
# and approximations such as a fast exp at about ten.
_FINE_NOISE, _ROOM_FOR_FINE_NOISE = 2.0**-16, 4.0
# Of that, for an error that persists on the given inputs. A weight decay may be a few roundings.
_ROOM_FOR_FINE_BIAS = 2.0

_FLOAT32 = precision_of(torch.float32)


def widened(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Returns a tensor on the device and in the dtype of `like`.

    The move comes first, for a device that has no float64.
    """
    return tensor.to(like.device).to(like.dtype)


def for_arithmetic(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor's values in float32, or in its own dtype if that is wider."""
    narrow = torch.float32 if is_float8(tensor.dtype) else tensor.dtype
    return tensor.to(torch.promote_types(narrow, torch.float32))


def finite_size(tensor: torch.Tensor) -> torch.Tensor:
    """Each element's magnitude, and 0 for a NaN or an infinity."""
    return tensor.abs().nan_to_num_(0, 0, 0)


def usual_size(sizes: torch.Tensor) -> float:
    """Returns a typical magnitude among `sizes`, from a fixed sample.

    A value that is much repeated, as zero or a mask's fill is, counts once.
    """
    flat = sizes.reshape(-1)
    if len(flat) > _SAMPLE:
        generator = torch.Generator().manual_seed(0)
        places = torch.randint(len(flat), (_SAMPLE,), generator=generator, device="cpu")
        flat = flat[places.to(flat.device)]
    sample = flat.cpu().double()
    levels = (sample[sample > 0].log2() * _STEPS).floor().unique().tolist()
    return float(2 ** (levels[int((len(levels) - 1) * _USUAL_QUANTILE)] / _STEPS)) if levels else 0


def usual_nearby(sizes: torch.Tensor) -> torch.Tensor:
    """The usual size, or the largest in an element's row or column if all of that is smaller."""
    usual = sizes.new_full((), usual_size(sizes))
    for dim in (dim for dim, length in enumerate(sizes.shape) if length >= _LEAST_IN_ROW):
        usual = usual.minimum(sizes.amax(dim, keepdim=True))
    return usual


def at_least_usual(units: torch.Tensor) -> torch.Tensor:
    return units.maximum(usual_nearby(units))


class ReferenceResult:
    """One result of the reference: in its own dtype, and in as much precision as it takes.

    Mostly `exact` is the truth. But where the two lie apart, as after an overflow or where the
    reference reads `finfo`, either one is right.
    """

    def __init__(self, plain: torch.Tensor, exact: torch.Tensor | None) -> None:
        self.dtype = plain.dtype
        self.exact = for_arithmetic(plain if exact is None else exact)
        self.plain = plain.to(self.exact.device)
        plain = widened(plain, self.exact)
        is_lost = plain.isfinite() & ~self.exact.isfinite()
        if is_lost.any():  # rarely, so that there is mostly no second copy
            self.exact = plain.where(is_lost, self.exact)
        is_near = (plain - self.exact).abs() <= self.exact.abs().mul_(_APART)
        self._is_apart = ~(is_near | (plain == self.exact))

    def is_unreliable(self) -> bool:
        """Whether more precision changes many elements grossly, as in an ill-conditioned solve."""
        size = widened(self.plain, self.exact).abs()
        limits = torch.finfo(self.dtype)
        is_ordinary = (size > limits.tiny) & (size < limits.max / 2)
        return bool((self._is_apart & is_ordinary).sum() > _UNRELIABLE * is_ordinary.sum())

    def anchor(self) -> torch.Tensor:
        """What runs in the reference's own dtype spread around."""
        return widened(self.plain, self.exact).where(self._is_apart, self.exact)

    def nearest(self, actual: torch.Tensor) -> torch.Tensor:
        """For each element of a result, the value that it is held against."""
        actual, plain = widened(actual, self.exact), widened(self.plain, self.exact)
        is_plain = (actual == plain) | (actual.isnan() & plain.isnan())
        is_plain |= (actual - plain).abs() < (actual - self.exact).abs()
        return plain.where(self._is_apart & is_plain, self.exact)


class Spread:
    """The root mean square of each element's error in some runs, which it does not keep."""

    def __init__(self, centre: torch.Tensor) -> None:
        self._centre, self._count = centre, 0
        self._root_of_squares = torch.zeros_like(centre, dtype=centre.dtype.to_real())
        self._breaks = torch.zeros((), dtype=torch.bool, device=centre.device)

    def add(self, sample: torch.Tensor) -> None:
        error = (widened(sample, self._centre) - self._centre).abs()
        self._breaks |= (~error.isfinite() & self._centre.isfinite()).any()
        self._root_of_squares.hypot_(error.nan_to_num_(0, 0, 0))  # squares could underflow
        self._count += 1

    def rms(self) -> torch.Tensor:
        """Returns a new tensor with the root mean square for each element."""
        return self._root_of_squares / math.sqrt(max(self._count, 1))

    def breaks_down(self) -> bool:
        """Whether a rounding can make a finite element NaN or infinite."""
        return bool(self._breaks)


def precision_for(dtype: torch.dtype, working: torch.dtype) -> Precision:
    """float8 holds codes, which are as certain as the numbers that they were made from."""
    return precision_of(working if is_float8(dtype) else dtype)


def least_unit(values: torch.Tensor, own: Precision) -> torch.Tensor:
    """Returns the unit of noise that each element has even if no rounding moves it."""
    size = finite_size(values).clamp_(max=torch.finfo(own.dtype).max)
    stray = usual_nearby(size) * (_STRAY_ROUNDINGS * min(own.eps, _FLOAT32.eps))
    # A GPU may flush what is subnormal in float32.
    least = max(own.rounding(0), min(own.tiny, _FLOAT32.tiny))
    return size.mul_(own.eps * _LEAST_ROUNDINGS).clamp_(min=stray).clamp_(min=least)


def unit_of(truth: ReferenceResult, spread: torch.Tensor, working: torch.dtype) -> torch.Tensor:
    """Returns each element's unit of noise, from its spread in the noisy runs.

    An element that has cancelled may hold the noise of a usual one. No unit is below the
    reference's own error, so that the reference itself would pass.
    """
    has_cancelled = spread > finite_size(truth.exact).mul_(_CANCELLED)
    unit = at_least_usual(spread).where(has_cancelled, spread)
    unit.clamp_(min=finite_size(truth.anchor().sub_(widened(truth.plain, truth.exact))))
    return unit.clamp_(min=least_unit(truth.exact, precision_for(truth.dtype, working)))


def rounding_of_usual(truth: ReferenceResult, working: torch.dtype) -> torch.Tensor:
    """A fused backward reads its own rounded output, so its small elements have this error."""
    return usual_nearby(finite_size(truth.exact)) * precision_for(truth.dtype, working).eps


def made_up_floor(values: torch.Tensor, given: float, own: Precision, is_gradient: bool) -> float:
    """On inputs that we made up, no element need be finer than a rounding of a usual one.

    `given` is the usual size on the given inputs. A tanh that saturates, or that is computed as
    2 * sigmoid(2 * x) - 1, keeps the absolute error that it had there.
    """
    eps = max(own.eps, _MADE_UP_GRADIENT) if is_gradient else own.eps
    kept = eps if is_gradient else _STRAY_ROUNDINGS * min(eps, _FLOAT32.eps)
    usual = min(usual_size(finite_size(values)), torch.finfo(own.dtype).max)
    return max(eps * usual, kept * given)


def between_calls(unit: torch.Tensor) -> torch.Tensor:
    """How far two results of one kernel may lie apart, if its bits vary from call to call."""
    return at_least_usual(unit) * (WORST_ELEMENT * ROOM_FOR_ANOTHER_CALL)


def room_for_few(count: int) -> float:
    return float(max(LEAST_IN_SLICE / max(count, 1), 1) ** 0.25)


def excess_in(found: InUnits) -> float:
    """Returns the worst error over its limit, among the elements, the slices and the whole."""
    slices = [x.rms / room_for_few(x.elements) for x in (found.whole, *found.slices)]
    worst = max(found.largest / WORST_ELEMENT, max(slices) / WORST_SLICE)
    return math.inf if found.nonfinite else worst


def has_too_many_ties(kernel: int, noisy: float) -> bool:
    """By how many elements differ from the reference's, beyond three deviations of chance."""
    return kernel > _MOST_TIES * noisy + 3 * math.sqrt(noisy + 1)


def measured(actual: torch.Tensor, centre: torch.Tensor, unit: torch.Tensor) -> InUnits:
    """Returns the errors of `actual` against `centre`, each divided by its element's unit."""
    unit = unit.expand(centre.shape)
    return in_units(actual.to(centre.device), centre, unit, least_in_slice=LEAST_IN_SLICE)


def excess(actual: torch.Tensor, centre: torch.Tensor, unit: torch.Tensor) -> float:
    return excess_in(measured(actual, centre, unit))


def is_no_change(truth: ReferenceResult, idle: torch.Tensor, unit: torch.Tensor) -> bool:
    """Whether `idle`, such as zeros, is the exact result as far as float64 can tell."""
    finer = precision_of(torch.float64).eps / precision_of(truth.dtype).eps
    return excess(idle, truth.exact, unit * finer) <= ROOM_FOR_MADE_UP_VALUES


class Opinion(NamedTuple):
    """A second opinion: the excess of the lasting part of an error, and of the changing part.

    A bug makes `persistent` large, and a less stable formula makes `scattered` large.
    """

    persistent: float
    scattered: float
    changes: bool  # whether most of the error changes with the inputs

    @property
    def excess(self) -> float:
        return max(self.persistent, self.scattered)


class NudgedErrors:
    """A kernel's errors, in units, on inputs that were moved by one step.

    Rounding changes with such a step, and a bug does not.
    """

    def __init__(self, unit: torch.Tensor, dtype: torch.dtype) -> None:
        self._unit, self._count = unit, 0
        self._sum = torch.zeros_like(unit, dtype=dtype)
        self._squares = torch.zeros_like(unit)

    def in_units(self, actual: torch.Tensor, centre: torch.Tensor) -> torch.Tensor:
        error = (widened(actual, centre) - centre) / self._unit
        return error.where(centre.isfinite(), 0)

    def add(self, actual: torch.Tensor, centre: torch.Tensor) -> None:
        error = self.in_units(actual, centre)
        self._sum += error
        self._squares += error.abs().square()
        self._count += 1

    def opinion(self, given: torch.Tensor | None, floor: torch.Tensor, size: float) -> Opinion:
        """Splits the errors that were added into a lasting part and a changing one.

        `given` is the error in units on the inputs as they were, if that counts. No error below
        `floor` is held against the kernel. `size` is the usual size of the values.
        """
        mean, rms = self._sum / self._count, (self._squares / self._count).sqrt()
        scatter = (rms.square() - mean.abs().square()).clamp_(min=0).sqrt_()
        least, zero = (floor / self._unit).clamp_(min=1), torch.zeros_like(mean)
        persistent = excess(mean, zero, (least * WORST_ERROR).clamp_(min=1).maximum(scatter))
        if given is not None:  # a bug may need just these values, as one on equal scores does
            peculiar = excess(given, zero, least.maximum(rms))
            persistent = max(persistent, peculiar / _ROOM_FOR_ONE_DRAW)
        usual_unit = usual_size(self._unit)
        anywhere = least.maximum(usual_unit / self._unit)
        largest = excess(rms if given is None else given, zero, anywhere) / ROOM_FOR_ANOTHER_CALL
        moving = (scatter / least)[scatter > 0]
        median = float(moving.median()) / room_for_few(len(moving)) if len(moving) else 0.0
        room = _ROOM_FOR_FINE_NOISE if usual_unit < _FINE_NOISE * size else 1.0
        persistent /= room if given is None else min(room, _ROOM_FOR_FINE_BIAS)
        changes = bool(scatter.sum() > mean.abs().sum())
        return Opinion(persistent, max(largest, median / _MOST_SCATTER) / room, changes)
