"""What a mask's fill is: a much repeated value that all sides have, of any size or sign.

A constant that both sides have is no evidence, but it can make up nearly all of a norm. So the
other values are also judged without it. A sample says which sizes a fill may have, the fold sets
those elements aside, and its totals then say whether they were one.
"""

import math

import torch

from ..accuracy_cells import BASELINE, ERROR, SIZE, Cells
from ..precision import Precision

# Fewer equal values are chance. A causal mask of 3 by 3 has as many.
LEAST_REPEATS = 3
# A repeated value hides others once it holds this share of the sum of squares.
_HIDING_SHARE = 0.5
# A mask that is added leaves the scores in its fill, whose sizes then differ by up to this factor.
_FLAT = 1.25
# Ordinary values have others between that and this factor below them. Where masks add up, the
# nearest fills are two and three times the mask's value.
_APART = 1.4
# What is not exactly repeated must be so many times as large as the ordinary values.
_GAP = 8
# A sample of 1,024 all but surely shows what makes up this share of a tensor.
_SURELY_SAMPLED = 1 / 64

# All sides have a fill if they are this near to it, relative to its size. No finer check sees such
# an element again, so beside a baseline it is what the addition of two masks can do.
_ROUNDINGS_OF_FILL = 2
# A caller that states no limit may get a fill that has passed through bfloat16.
_NEARNESS_WITHOUT_LIMIT = 2.0**-6


def nearness(precision: Precision, has_baseline: bool, limit: float | None) -> float:
    if has_baseline:
        return _ROUNDINGS_OF_FILL * precision.eps
    return max(precision.eps, _NEARNESS_WITHOUT_LIMIT) if limit is None else limit


def sizes_of_fill(sample: torch.Tensor, nearness: float, is_complete: bool) -> torch.Tensor:
    """The least and greatest size of one repeated value, and the size from which on all may be one.

    `sample` has a row for each quantity, and `is_complete` if it holds every element. The result is
    on its device, for which nothing waits. For a fill of -100 among values up to 30 it is
    (100, 100, 240), and for a mask of -1e4 that was added to them it is (inf, inf, 240).
    """
    is_shared = sample[ERROR].maximum(sample[BASELINE]) <= sample[SIZE] * nearness
    # The searches are quicker for sizes that come in order.
    sizes, shared = torch.stack([sample[SIZE], sample[SIZE] * is_shared]).sort().values
    below = torch.searchsorted(shared, torch.stack([sizes / _APART, sizes / _FLAT, sizes]))
    up_to = torch.searchsorted(shared, torch.stack([sizes, sizes * _FLAT]), right=True)
    repeats, alike = up_to[0] - below[2], up_to[1] - below[1]

    is_ordinary = (alike < LEAST_REPEATS) | (below[0] < below[1])
    # A rare fill, such as a diagonal, may be in the sample too seldom to show that it repeats.
    rank = 1 if is_complete else LEAST_REPEATS
    ordinary, largest = torch.stack([sizes * is_ordinary, sizes]).topk(rank).values[:, -1]
    cut = ordinary.where(ordinary > 0, largest) * _GAP
    cut = cut.masked_fill(cut == 0, math.inf)

    others = sizes * (sizes < cut)
    squares = (others / others.max()).square()
    hides = (repeats >= LEAST_REPEATS) & (repeats * squares > _HIDING_SHARE * squares.sum())
    value = sizes.masked_fill(~hides, math.inf).min()
    return torch.stack([value, value, cut])


def is_fill(cells: Cells) -> bool:
    """Whether what the fold set aside is a fill. It may be outliers, or all that a tensor has."""
    fills = cells.fills
    is_one_value = fills.largest[SIZE] <= _FLAT * fills.rms[SIZE]
    was_sampled = fills.elements >= _SURELY_SAMPLED * cells.numel
    repeats = fills.elements >= LEAST_REPEATS and (is_one_value or was_sampled)
    return repeats and cells.has_other_values
