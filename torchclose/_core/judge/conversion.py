"""What a conversion of saved weights explains: a copy changes nothing, and a cast rounds once."""

import functools
import math

import torch

from ..dtypes import is_integer
from ..precision import WORST_ERROR, precision_of

# Errors up to this share of the values are a near miss. Arithmetic in bfloat16 moves a value by up
# to 1.6%, so more than this is no matter of precision.
NEAR_MISS = 0.02


def worst_rounding(dtype: torch.dtype) -> float:
    """The largest relative error of rounding a normal number to `dtype`. It is 0 for integers."""
    return WORST_ERROR * precision_of(dtype).eps


def _one_rounding(dtype: torch.dtype) -> tuple[float, float]:
    """Gives the rtol and the atol of one cast to a floating or complex dtype."""
    limits = torch.finfo(dtype.to_real())
    # torch 2.11 gives float8_e5m2fnuz the epsilon of three bits, but it has two.
    eps = 0.25 if dtype == torch.float8_e5m2fnuz else limits.eps
    # A little over half a step, since a cast from float64 rounds to float32 on its way.
    relative = WORST_ERROR * eps + torch.finfo(torch.float32).eps * (dtype.to_real().itemsize < 4)
    return relative, relative * limits.tiny * (math.sqrt(2) if dtype.is_complex else 1)


@functools.cache
def cast_tolerances(a: torch.dtype, b: torch.dtype) -> tuple[float, float]:
    """Gives the rtol and the atol of a cast between two dtypes. The atol is for subnormal numbers.

    float16 and bfloat16 get the rtol of one and the atol of the other: either may be the copy. Both
    are 0 for one precision, and for integers, since an integer that was rounded is another integer.
    """
    if is_integer(a) or is_integer(b) or a.to_real() == b.to_real():
        return 0.0, 0.0
    rtol, atol = map(max, _one_rounding(a), _one_rounding(b))
    return rtol, atol
