"""What a mask's fill is: a much repeated value that all sides have, of any size or sign.

A constant that both sides have is no evidence, but it can make up nearly all of a norm. So the
other values are also judged without it. A sample says which sizes a fill may have, the fold sets
those elements aside, and its totals then say whether they were one.
"""

import math

import torch

from ..accuracy_cells import BASELINE, ERROR, SIZE, Cells, sample_count, sample_in
from ..precision import Precision

_sizes_on_host = torch.ops.torchclose._accuracy_fill.default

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
# A gap among the sizes is no chance once so many lie below it.
_LEAST_BESIDE_GAP = 8
# Above a gap of _GAP, up to so many different values are fills if any of them repeats.
_MOST_FILLS = 8
# A mild mask that is added leaves a gap of only this factor, and its fill may spread as far. Unlike
# a few outlier channels, it covers this share of the values. So narrow a gap can be chance unless
# it has this many values on each side, as a causal mask of 8 by 8 has.
_GAP_OF_MASK = 2
_SHARE_OF_MASK = 1 / 8
_LEAST_BESIDE_MASK = 28
_RULES_OF_SIZES = LEAST_REPEATS, _HIDING_SHARE, _FLAT, _APART, _GAP
_RULES_OF_GAPS = _LEAST_BESIDE_GAP, _MOST_FILLS, _GAP_OF_MASK, _SHARE_OF_MASK, _LEAST_BESIDE_MASK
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


def sizes_of_fill(cells: torch.Tensor, nearness: float, numel: int) -> torch.Tensor:
    """The least and greatest size of one repeated value, and the size from which on all may be one.

    `cells` end with the sample's. The result is on their device, for which nothing waits. For a
    fill of -5 among values up to 4 it is (5, 5, 32), and for a mask of -1e4 that was added to them
    it is (inf, inf, 32).
    """
    # A rare fill, such as a diagonal, may be in the sample too seldom to show that it repeats.
    rank = 1 if sample_count(cells) == numel else LEAST_REPEATS
    if not cells.is_cpu:
        return sizes_by_operators(sample_in(cells), nearness, rank)
    # The same in one call, since each operator takes longer than the fold of a small tensor.
    return _sizes_on_host(cells, [nearness, rank, *_RULES_OF_SIZES, *_RULES_OF_GAPS])  # type: ignore[no-any-return]


def _lowered_to_gap(cut: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
    """To the middle of the lowest gap that has only fills above it. `sizes` are in order."""
    lower, upper = sizes[:-1], sizes[1:]
    count, below = (sizes > 0).sum(), (lower > 0).cumsum(0)
    above, distinct = count - below, (upper > lower).flip(0).cumsum(0).flip(0)
    are_few = (upper >= _GAP * lower) & (distinct <= _MOST_FILLS) & (distinct < above)
    largest = (sizes * (sizes < cut)).max()
    is_mask = (upper > _GAP_OF_MASK * lower) & (largest <= _GAP_OF_MASK * upper)
    is_mask &= (above.minimum(below) >= _LEAST_BESIDE_MASK) & (above >= _SHARE_OF_MASK * count)
    is_gap = (are_few | is_mask) & (below >= _LEAST_BESIDE_GAP)
    return (lower.sqrt() * upper.sqrt()).masked_fill(~is_gap, math.inf).min().minimum(cut)


def sizes_by_operators(sample: torch.Tensor, nearness: float, rank: int) -> torch.Tensor:
    """`sample` has a row for each quantity. Of the ordinary values, the `rank`th largest counts."""
    is_shared = sample[ERROR].maximum(sample[BASELINE]) <= sample[SIZE] * nearness
    # The searches are quicker for sizes that come in order.
    sizes, shared = torch.stack([sample[SIZE], sample[SIZE] * is_shared]).sort().values
    below = torch.searchsorted(shared, torch.stack([sizes / _APART, sizes / _FLAT, sizes]))
    up_to = torch.searchsorted(shared, torch.stack([sizes, sizes * _FLAT]), right=True)
    repeats, alike = up_to[0] - below[2], up_to[1] - below[1]

    is_ordinary = (alike < LEAST_REPEATS) | (below[0] < below[1])
    ordinary, largest = torch.stack([sizes * is_ordinary, sizes]).topk(rank).values[:, -1]
    cut = ordinary.where(ordinary > 0, largest) * _GAP
    cut = _lowered_to_gap(cut.masked_fill(cut == 0, math.inf), sizes)

    others = sizes * (sizes < cut)
    squares = (others / others.max()).square()
    hides = (repeats >= LEAST_REPEATS) & (repeats * squares > _HIDING_SHARE * squares.sum())
    # If it is all that a larger fill leaves, the repeated value is what has to be judged.
    hides &= (sizes[-1] < cut) | (repeats < (others > 0).sum())
    value = sizes.masked_fill(~hides, math.inf).min()
    return torch.stack([value, value, cut])


def leaves_values(cells: Cells) -> bool:
    """Whether any are left to judge. A missed fill counts if a larger one could hide it."""
    missed = cells.rest.largest[SIZE]
    return cells.has_other_values or 0 < _FLAT * missed < cells.fills.largest[SIZE]


def is_fill(cells: Cells) -> bool:
    """Whether what the fold set aside is a fill. It may be outliers, or all that a tensor has."""
    fills = cells.fills
    is_one_value = fills.largest[SIZE] <= _FLAT * fills.rms[SIZE]
    was_sampled = fills.elements >= _SURELY_SAMPLED * cells.numel
    repeats = fills.elements >= LEAST_REPEATS and (is_one_value or was_sampled)
    return repeats and leaves_values(cells)
