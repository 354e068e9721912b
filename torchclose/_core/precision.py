"""What one rounding of a dtype is.

One rounding of a value is the dtype's epsilon times that value's size. Every feature counts errors
in this unit. Below the smallest normal number it stops shrinking, as the dtype's steps do.
"""

import functools
import math
from typing import Any, NamedTuple

import torch

from .devices import TYPES_WITH_TF32
from .dtypes import is_integer

# The error of rounding to the nearest value once, in roundings.
WORST_ERROR = 0.5
MEAN_ERROR = 0.18


class Precision(NamedTuple):
    """How finely a dtype rounds: its epsilon, and its smallest normal number."""

    dtype: torch.dtype  # of the real part, for a complex one
    eps: float  # 0 for integers, which are not rounded
    tiny: float

    @property
    def name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def rounding(self, size: float = 1.0) -> float:
        """Returns the size of one rounding of a value whose size is `size`."""
        return self.eps * max(size, self.tiny)

    def roundings(self, error: float, size: float = 1.0) -> float:
        """Returns an error as a number of roundings. A relative error needs no size."""
        unit = self.rounding(size)
        return error / unit if unit else math.inf if error else 0.0


@functools.cache
def precision_of(*dtypes: torch.dtype) -> Precision:
    """Returns the precision of the coarsest of these dtypes. Integers count only if all are."""
    limits = {x.to_real(): torch.finfo(x.to_real()) for x in dtypes if not is_integer(x)}
    if not limits:
        return Precision(dtypes[0] if dtypes else torch.int64, 0.0, 0.0)
    dtype = max(limits, key=lambda dtype: limits[dtype].eps)
    return Precision(dtype, limits[dtype].eps, limits[dtype].tiny)


def computing_precision(
    dtype: torch.dtype, device: torch.device, convolves: bool = True
) -> Precision:
    """Returns the precision in which PyTorch's current settings compute a dtype on a device.

    It is coarser than float32's own where PyTorch may use TF32, which has float16's bits. cuDNN's
    convolutions and recurrent layers use TF32 by default, so a caller that knows that none is run
    passes `convolves=False`.
    """
    own = precision_of(dtype)
    if own.dtype != torch.float32:
        return own
    backends: Any = torch.backends
    if device.type in TYPES_WITH_TF32:
        matmul, others = backends.cuda.matmul, backends.cudnn
    else:
        matmul, others = backends.mkldnn.matmul, backends.mkldnn
    settings = (matmul, others.conv, others.rnn) if convolves else (matmul,)
    reduced = {"tf32": torch.float16, "bf16": torch.bfloat16}
    coarse = precision_of(*(reduced.get(x.fp32_precision, dtype) for x in settings))
    return coarse._replace(tiny=own.tiny)
