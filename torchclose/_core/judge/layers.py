"""What error one layer of a port may make, and the port's output, and one of its weights."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from ..accuracy import Accuracy
from ..dtypes import is_float8
from ..precision import precision_of
from ..tolerance import Tolerance
from . import RIGHT, Verdict, wrong

# The default of `max_roundings`. Kernels that add in another order differ by a few roundings.
USUAL_LIMIT = 8
# However sensitive the layer, that many roundings are an error of at most a half.
_MOST_UNIT = 1 / 16
# float8 only stores, and a right cast errs by half of its epsilon at most: 8 of these.
_FLOAT8_SHARE = 1 / 16
# How many times the error of the whole these can be in a right result.
_SLICE_ROOM, _ELEMENT_ROOM = 4, 8

# A layer's noise is what a right port's rounding does to it. A noisy run moves each value by up to
# one rounding, and rounding to the nearest value has this share of that effect.
RIGHT_SHARE_OF_RUN = 0.4
# A layer that amplifies rounding has this share of its noise as one rounding, so 3.2 times it pass.
_NOISE_SHARE = 0.4
# The same for the model's output and its drift. In 16 bits, 8 roundings are the drift itself. In
# float32 a kernel has no wider accumulator, and each layer may be off by a few roundings.
_DRIFT_SHARE = {2: 1 / 8, 4: 1.0, 8: 1.0}
# 8 roundings of bfloat16 are 6%, which hides a window that is one too long. So a 16-bit layer that
# cannot be judged in float32 gets its noise, and at least this share of the limit: 2 roundings.
_TIGHT_SHARE = 1 / 4
# The noise of a top-k's indices, in epsilons: in bfloat16, a quarter may swap with near ties.
TIE_NOISE = 10
# Fewer values than this, or a choice among near ties, may escape one noisy run by luck.
FEW_VALUES, RUNS_FOR_FEW = 64, 4
# A gradient that rounding moves by this much is nothing but rounding, as that of a bias before a
# softmax is. Only an error far above that shows a bug there.
_ALL_NOISE, _ALL_NOISE_SHARE = 0.5, 4.0

# In roundings. A converter may cut a parameter's bits off. A buffer is rounded to the nearest
# value, but may be a table that each model works out itself, so it counts in bfloat16 at least.
# A weight norm rounds several times.
PARAMETER_ROUNDINGS, BUFFER_ROUNDINGS, DERIVED_ROUNDINGS = 1.0, 0.6, 2.5
# Two right tables round to the same 16 bits but for a few elements. With another base for RoPE,
# more than this share do not, though none need be off by a whole rounding.
MOVED_IN_TABLE = 1 / 4
# An element near zero may be off by this share of one rounding of a usual element.
_STRAY_SHARE = 1 / 16

# Another layout of a tensor counts only if it is this much nearer than the plain one.
CLEARLY_NEARER = 0.5
# A row is another row of the reference if it is within so many roundings of it.
SAME_ROW = 4
# A weight that is off by this share would show in the output of a layer that uses it as it is.
GROSS_ERROR = 0.1
# Other tokens change an activation by about its size, and a kernel's whims by far less than this.
CHANGED_BY_TOKENS = 0.02


class Error(NamedTuple):
    """The relative error of a tensor: as a whole, and in its worst part.

    For integers, `whole` is the share of the elements that differ. The same type holds the unit in
    which errors are counted, and the noise from which a unit is made.
    """

    whole: float = 0.0
    part: float = 0.0  # of the worst slice or element, divided by its room
    typical_size: float = 0.0  # of the reference's values

    def roundings(self, unit: "Error") -> float:
        """Counts the error in `unit`, by the larger of its two figures.

        In a unit of 0, any error is infinite.
        """
        pairs = (self.whole, unit.whole), (self.part, unit.part)
        return max(size / step if step else math.inf if size else 0.0 for size, step in pairs)

    def times(self, factor: float) -> "Error":
        return Error(factor * self.whole, factor * self.part)


def error_of(accuracy: Accuracy) -> Error:
    """Reduces the figures of the accuracy fold.

    A NaN or infinity that differs makes it infinite.
    """
    peak = max(accuracy.slice_largest.ratio, accuracy.band.ratio)
    return Error(
        math.inf if accuracy.nonfinite else max(accuracy.l2.ratio, accuracy.evened),
        max(accuracy.slice.ratio / _SLICE_ROOM, peak / _ELEMENT_ROOM),
        accuracy.typical_size,
    )


def largest(errors: Iterable[Error]) -> Error:
    """Takes the maximum of each field, which is 0 for no errors."""
    return Error(*map(max, zip(Error(), *errors, strict=True)))


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    """Gives the real dtype with the largest epsilon. It is an integer one only if all are."""
    return precision_of(*dtypes).dtype


def is_16_bit(dtype: torch.dtype) -> bool:
    return dtype in (torch.bfloat16, torch.float16)


def one_rounding(dtype: torch.dtype) -> Error:
    """Gives the unit of a dtype's errors before any noise is known. It is 0 for integers."""
    step = precision_of(dtype).eps * (_FLOAT8_SHARE if is_float8(dtype) else 1)
    return Error(step, step)


def allowance_of_layer(noise: Error) -> Error:
    """Gives the unit for a layer whose output has that noise."""
    return Error(min(_NOISE_SHARE * noise.whole, _MOST_UNIT), _NOISE_SHARE * noise.part)


def allowance_of_output(drift: Error, precision: torch.dtype) -> Error:
    """Gives the unit for a model's result, which the roundings of all layers move by `drift`."""
    return allowance_of_layer(drift.times(_DRIFT_SHARE[precision.itemsize] / _NOISE_SHARE))


def allowance_of_gradient(noise: Error) -> Error:
    """Gives the unit for a gradient with that noise."""
    return noise.times(_ALL_NOISE_SHARE) if noise.whole > _ALL_NOISE else allowance_of_layer(noise)


def least_limit(dtype: torch.dtype, limit: float, is_tight: bool) -> float:
    """Gives the number of roundings up to which a result is right, whatever its noise."""
    return limit * _TIGHT_SHARE if is_tight and is_16_bit(dtype) else limit


class Grade(NamedTuple):
    """The verdict on an error, and its size.

    It is wrong exactly if `roundings` is above the limit.
    """

    verdict: Verdict
    roundings: float
    unit: Error  # of `roundings`
    is_amplified: bool = False  # it is right only by its noise


def grade(
    error: Error,
    dtype: torch.dtype,
    limit: float,
    allowances: Iterable[Callable[[], Error]] = (),
    is_tight: bool = False,
) -> Grade:
    """Judges an error against `limit` roundings of `dtype`, or of a wider unit that was measured.

    Each of `allowances` returns such a unit. They cost runs of the model, so they are called in
    turn, and only while the error is above the limit. With `is_tight`, the unit of a 16-bit dtype
    starts at a quarter of a rounding. The grade counts in plain roundings unless the unit changed
    the verdict.
    """
    plain = one_rounding(dtype)
    unit = plain.times(least_limit(dtype, 1.0, is_tight))
    for allowance in allowances:
        if error.roundings(unit) > limit:
            whole, part, _ = largest([unit, allowance()])
            unit = Error(whole, max(whole, part))
    size, plain_size = error.roundings(unit), error.roundings(plain)
    if (size > limit) == (plain_size > limit):
        return Grade(wrong("") if size > limit else RIGHT, plain_size, plain)
    if size <= limit:
        return Grade(RIGHT, size, unit, is_amplified=True)
    reason = (
        f"It is off by {plain_size:.2g} roundings of {precision_of(dtype).name}, where its "
        f"measured noise allows {plain_size * limit / size:.2g}"
    )
    return Grade(wrong(reason), size, unit)


def weight_tolerance(dtype: torch.dtype, roundings: float, limit: float, size: float) -> Tolerance:
    """Gives the tolerance of `roundings` for a weight whose values are about `size`.

    A `limit` above the usual one widens it too.
    """
    precision = precision_of(dtype)
    step = min(precision.eps, _MOST_UNIT)
    more = step * _ELEMENT_ROOM * max(limit - USUAL_LIMIT, 0)  # as quantized weights need
    atol = (more + step * _STRAY_SHARE) * size + precision.rounding(0)
    return Tolerance(roundings * step + more, atol, equal_nan=True)
