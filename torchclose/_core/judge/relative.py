"""Errors relative to the values' own sizes, and what `max_relative_l2=` allows of them."""

from ..accuracy_cells import ERROR, SIZE, Population, quotient
from ..precision import Precision
from .findings import Accuracy, Finding

# A part's ratio is its error over its size, or over the median part's if that is more: a right
# kernel may leave errors of the usual size in a row that cancels to nothing.
ROOM_OF_WORST = ROOM_OF_MEDIAN = 1

# One scale for a whole tensor gives its smaller slices larger relative errors, and rightly so.
# Slices object to a limit only where large values shrink the error of the whole by this factor, and
# where a mean error and a largest error are beyond these multiples of the limit.
_HIDDEN = 4
_ROOM_OF_MEAN = 2
_ROOM_OF_LARGEST = 8
_HALF_LOST = 0.5  # is enough for the largest error, whatever the limit
# Where they shrink it by this factor, one scale of eight bits would leave the others hardly a step.
# No right quantizer needs room there, so the mean errors alone object.
_FAR_HIDDEN = 32
# A quantizer can make a value zero, but is never off by more than the value.
_WORSE_THAN_ZERO = 1.2


def of_whole(values: Population, _precision: Precision) -> tuple[Finding, Finding]:
    """The largest error and the L2 error."""
    largest = Finding(values.largest[ERROR], 0.0, values.largest[SIZE])
    return largest, Finding(quotient(values.rms[ERROR], values.rms[SIZE]), 0.0, 1.0)


def limit_of_slices(limit: float) -> float:
    return _ROOM_OF_MEAN * limit


def limit_of_bands(limit: float) -> float:
    return max(_WORSE_THAN_ZERO, _ROOM_OF_LARGEST * limit)


def hides_wrong_slices(found: Accuracy, limit: float) -> bool:
    """A bad slice alone is allowed, like a bad element, unless only large values outweigh it."""
    if found.evened > max(limit_of_slices(limit), _FAR_HIDDEN * found.l2.error):
        return True
    return (
        found.evened > max(limit, _HIDDEN * found.l2.error)
        and found.slice.ratio > limit_of_slices(limit)
        and found.slice_largest.ratio > min(_ROOM_OF_LARGEST * limit, _HALF_LOST)
    )
