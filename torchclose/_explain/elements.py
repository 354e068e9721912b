"""The single elements that a failure message names."""

import heapq
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from .._core.comparison import Comparison, compare_under
from .._core.dtypes import both_integer, is_float8, is_integer, wide_dtype
from .._core.indexing import Block, Index, index_in
from .._core.operators import isclose
from .._core.tolerance import Tolerance
from .blocks import working_blocks

_WORST_SHOWN = 3

_Rank = tuple[bool, float, Index]


def _rank(score: float, index: Index) -> _Rank:
    """Least for the highest score. As in torch.max, NaN is highest and the first wins ties."""
    is_nan = math.isnan(score)
    return not is_nan, 0 if is_nan else -score, index


@dataclass(frozen=True)
class Element:
    index: Index
    score: float
    actual: Any
    expected: Any

    def rank(self) -> _Rank:
        return _rank(self.score, self.index)


def _is_unbeaten(leader: list[Element], challenger: _Rank) -> bool:
    return bool(leader) and leader[0].rank() <= challenger


@dataclass(frozen=True)
class Notable:
    """The leading mismatches by each measure. A list is empty if there are none."""

    first: list[Element]
    by_absolute: list[Element]
    by_relative: list[Element]
    by_tolerance_used: list[Element]

    @staticmethod
    def merge(parts: Iterable["Notable"]) -> "Notable":
        merged: list[list[Element]] = [[], [], [], []]
        for part in parts:
            for total, elements in zip(merged, vars(part).values(), strict=True):
                total += elements
        counts = (1, 1, 1, _WORST_SHOWN)
        return Notable(*map(lambda n, es: heapq.nsmallest(n, es, Element.rank), counts, merged))

    def moved(self, move: Callable[[Index], Index]) -> "Notable":
        groups = vars(self).values()
        return Notable(*([replace(e, index=move(e.index)) for e in group] for group in groups))


def _halves(integers: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if integers.dtype == torch.uint64:
        bits = integers.view(torch.int64)
        return (bits >> 32) & 0xFFFFFFFF, bits & 0xFFFFFFFF
    bits = integers.long()
    return bits >> 32, bits & 0xFFFFFFFF


def absolute_difference(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """In the dtype that PyTorch's message uses, unless that would wrap around or lose a value."""
    dtypes = actual.dtype, expected.dtype
    if both_integer(actual, expected):
        (a_high, a_low), (b_high, b_low) = _halves(actual), _halves(expected)
        return (a_high - b_high).double().mul_(2.0**32).add_(a_low - b_low).abs_()
    if any(is_integer(dtype) or is_float8(dtype) or dtype == torch.complex32 for dtype in dtypes):
        dtype = wide_dtype(*dtypes)
    else:
        dtype = torch.promote_types(*dtypes)
    return (actual.to(dtype) - expected.to(dtype)).abs()


def _greatest_differences(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance
) -> tuple[torch.Tensor, torch.Tensor]:
    absolute = absolute_difference(actual, expected)
    integers = both_integer(actual, expected)
    dtype = torch.float32 if integers else absolute.dtype
    size = expected.to(dtype.to_complex() if expected.is_complex() else dtype).abs()
    relative = torch.div(absolute.to(dtype), size, out=size)
    close = isclose(actual, expected, *tolerance)
    return absolute.masked_fill_(close, -1), relative.masked_fill_(close, -1)


def _ceilings(
    found: Comparison, dtypes: set[torch.dtype], tolerance: Tolerance
) -> tuple[float, float]:
    """What `_greatest_differences` cannot exceed on a block. NaN says that it may give anything."""
    # In other dtypes it rounds more coarsely than compare does.
    slack = 1 if dtypes <= {torch.float32, torch.float64} else 1.02
    absolute, relative = found.max_abs_error * slack, found.max_rel_error * slack
    overflow = 65504 if torch.float16 in dtypes else 3e38
    if found.nonfinite_mismatches or absolute > overflow:
        return math.nan, math.nan
    return absolute, math.inf if tolerance.symmetric or relative > overflow else relative


def find_notable(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> Notable:
    """For tensors of one shape."""

    def element(block: Block, flat: int, score: float) -> Element:
        index = index_in(block, flat)
        return Element(index, score, actual[index].item(), expected[index].item())

    def flat(block: Block) -> tuple[torch.Tensor, torch.Tensor]:
        return actual[block].reshape(-1), expected[block].reshape(-1)

    # A best-first search: taking a run's worst element leaves the two runs beside it.
    runs: list[tuple[float, Index, Block, int, int, int]] = []

    def offer(
        block: Block, pair: tuple[torch.Tensor, torch.Tensor], start: int, stop: int
    ) -> Comparison:
        found = compare_under(pair[0][start:stop], pair[1][start:stop], tolerance)
        if found.mismatches > found.nonfinite_mismatches and found.worst_index:
            at = start + found.worst_index[0]
            heapq.heappush(
                runs, (-found.tolerance_used, index_in(block, at), block, start, at, stop)
            )
        return found

    notable = Notable([], [], [], [])
    failing = []
    for block in working_blocks(actual, expected):
        pair = flat(block)
        found = offer(block, pair, 0, len(pair[0]))
        if not found.close:
            ceilings = _ceilings(found, {actual.dtype, expected.dtype}, tolerance)
            failing.append(([_rank(score, index_in(block, 0)) for score in ceilings], block))
            if not notable.first:
                mask = isclose(pair[0], pair[1], *tolerance)
                notable.first.append(element(block, int(mask.byte().argmin()), 0))

    # The most promising blocks come first, and then few others need a look.
    leaders = notable.by_absolute, notable.by_relative
    for hopes, block in sorted(failing):
        if all(map(_is_unbeaten, leaders, hopes)):
            continue
        pair = flat(block)
        for leader, values in zip(leaders, _greatest_differences(*pair, tolerance), strict=True):
            # argmax is several times slower than amax, and seldom needed.
            score = values.amax().item()
            if not _is_unbeaten(leader, _rank(score, index_in(block, 0))):
                leader[:] = [element(block, int(values.argmax()), score)]

    while runs and len(notable.by_tolerance_used) < _WORST_SHOWN:
        negated_use, _, block, start, at, stop = heapq.heappop(runs)
        notable.by_tolerance_used.append(element(block, at, -negated_use))
        pair = flat(block)
        offer(block, pair, start, at)
        offer(block, pair, at + 1, stop)
    return notable
