"""Which of a call's tensors stand for which of its counterpart's.

Most pair one to one. But a block may return (hidden, residual) where the reference returns their
sum, and a fused add and norm takes those two and returns their sum beside the norm.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch

from .._core.dtypes import is_integer, wide_dtype
from .error import Comparands, coarsest, computes, onto
from .leaves import Path, TensorLeaf, paired
from .positions import Positions
from .substitution import Change


def _total(leaves: Sequence[TensorLeaf]) -> torch.Tensor:
    first = leaves[0].tensor.detach()
    if len(leaves) == 1:
        return first
    wide = first.to(wide_dtype(*(x.tensor.dtype for x in leaves)))
    return functools.reduce(torch.add, (x.tensor.detach() for x in leaves[1:]), wide)


class Paths(NamedTuple):
    """A match without its tensors."""

    mine: tuple[Path, ...]
    theirs: tuple[Path, ...]
    is_carried: bool


class Matched(NamedTuple):
    """The sum of `mine` should be `expected`, which is the sum of `theirs` in the port's layout."""

    mine: tuple[TensorLeaf, ...]
    theirs: tuple[TensorLeaf, ...]
    expected: torch.Tensor
    is_carried: bool = False  # an output whose counterpart is an input

    @property
    def leaf(self) -> TensorLeaf:
        return self.mine[0]

    @property
    def paths(self) -> Paths:
        mine, theirs = (tuple(x.path for x in side) for side in (self.mine, self.theirs))
        return Paths(mine, theirs, self.is_carried)

    @property
    def fits(self) -> bool:
        return self.leaf.tensor.shape == self.expected.shape

    @property
    def dtype(self) -> torch.dtype:
        return coarsest(*(x.tensor.dtype for x in (*self.mine, *self.theirs)))

    def operands(self, positions: Positions) -> Comparands:
        return positions.operands(_total(self.mine), self.expected)

    def changes(self, positions: Positions, is_wrong: bool) -> list[Change]:
        """Those that make the port's tensors right."""
        actual, goal = _total(self.mine), self.expected
        if (mask := positions.mask_for(actual.shape)) is not None and computes(actual):
            goal = onto(actual.device, goal).where(mask.to(actual.device), actual)
        if len(self.mine) == 1:
            return [Change(self.leaf, goal, is_wrong)]
        goal = onto(actual.device, goal).to(actual.dtype)
        *kept, last = sorted(self.mine, key=lambda x: x.tensor.shape == actual.shape)
        changes = []
        for leaf in kept:
            values = leaf.tensor.detach()
            if values.shape == goal.shape:
                # Where the parts cancel, their rounding would spoil the sum.
                values = values.where(values.abs() <= 2 * goal.abs(), (goal / 2).to(values.dtype))
                changes.append(Change(leaf, values, True))
            goal = goal - values
        return [*changes, Change(last, goal, True)]


def match_of(
    mine: Sequence[TensorLeaf], theirs: Sequence[TensorLeaf], positions: Positions | None
) -> Matched:
    """Without `positions`, the layouts must be the same."""
    expected = _total(theirs)
    if positions:
        expected = positions.aligned(expected, mine[0].tensor)
    return Matched(tuple(mine), tuple(theirs), expected)


def _addends(leaf: TensorLeaf, leaves: Sequence[TensorLeaf]) -> list[TensorLeaf]:
    """Those that could be added to it: a residual, or a bias."""
    shapes = leaf.tensor.shape, leaf.tensor.shape[-1:]
    return [
        x
        for x in leaves
        if x.kind == "item" and x.is_readable and computes(leaf.tensor) and computes(x.tensor)
        if x.tensor.shape in shapes and x.tensor.device == leaf.tensor.device
    ]


def left_over(leaves: Sequence[TensorLeaf], used: Sequence[TensorLeaf]) -> list[TensorLeaf]:
    paths = {leaf.path for leaf in used}
    return [leaf for leaf in leaves if leaf.path not in paths]


class Reading(NamedTuple):
    """The paths of the outputs that make up a call's main result, in each model."""

    mine: tuple[Path, ...]
    theirs: tuple[Path, ...]
    carried: Path | None = None  # of the port's output that is the sum of its inputs


def _ways(leaf: TensorLeaf, spare: list[TensorLeaf], may_swap: bool) -> Iterator[tuple[Path, ...]]:
    """Other than `leaf` alone. An output with a name of its own is what that name says."""
    if len(spare) > 3 or (any(isinstance(step, str) for step in leaf.path) and not may_swap):
        return
    addends = _addends(leaf, spare)
    yield from ((leaf.path, x.path) for x in addends)
    if len(addends) > 1:
        yield leaf.path, *(x.path for x in addends)
    if may_swap:
        yield from ((x.path,) for x in addends if x.tensor.shape == leaf.tensor.shape)


def possible_readings(
    mine: list[TensorLeaf], theirs: list[TensorLeaf], is_root: bool
) -> list[Reading]:
    """The plain one first. Empty where there is no other."""
    if not (pairs := paired(mine, theirs)):
        return []
    a, b = pairs[0]
    spare_a = left_over([x for x in mine if x.kind == "item"], [x for x, _ in pairs])
    spare_b = left_over([x for x in theirs if x.kind == "item"], [x for _, x in pairs])
    others = [Reading(way, (b.path,)) for way in _ways(a, spare_a, not is_root)]
    others += [Reading((a.path,), way) for way in _ways(b, spare_b, not is_root)]
    return [Reading((a.path,), (b.path,)), *others] if others else []


def output_matches(
    mine: list[TensorLeaf],
    theirs: list[TensorLeaf],
    reading: Reading | None,
    positions: Positions | None,
) -> list[Matched]:
    pairs = [([a], [b]) for a, b in paired(mine, theirs)]
    if reading:
        ours, others = ({x.path: x for x in side} for side in (mine, theirs))
        if ours.keys() >= set(reading.mine) and others.keys() >= set(reading.theirs):
            pairs[0] = [ours[x] for x in reading.mine], [others[x] for x in reading.theirs]
    return [match_of(a, b, positions) for a, b in pairs]


def stream(inputs: Sequence[TensorLeaf], like: torch.Tensor) -> list[TensorLeaf]:
    """The inputs that could be the parts of a residual stream of that size."""
    floats = [x for x in inputs if computes(x.tensor) and x.tensor.shape[-1:] == like.shape[-1:]]
    floats = [x for x in floats if x.tensor.dim() >= min(2, like.dim())]
    return [x for x in floats if x.tensor.shape == floats[0].tensor.shape]


def input_matches(
    mine: list[TensorLeaf], theirs: list[TensorLeaf], positions: Positions
) -> list[Matched]:
    """Only those that can be measured. Signatures differ, so the first real inputs always pair."""

    def is_usable(match: Matched) -> bool:
        kinds = is_integer(match.leaf.tensor.dtype), is_integer(match.expected.dtype)
        return match.fits and kinds[0] == kinds[1]

    def size(match: Matched) -> float:
        return match.operands(positions).error().whole

    matches = [x for a, b in paired(mine, theirs) if is_usable(x := match_of([a], [b], positions))]
    firsts = [next((x for x in side if computes(x.tensor)), None) for side in (mine, theirs)]
    if not (firsts[0] and firsts[1]):
        return matches
    a, b = stream(mine, firsts[0].tensor), stream(theirs, firsts[1].tensor)
    paths = {x.path for x in a}
    if not (a and b) or (len(a) == len(b) and any(x.leaf.path in paths for x in matches)):
        return matches
    ways = [([x], b[:1]) for x in a] + [(a[:1], [x]) for x in b[1:]]
    ways += [(a, b)] * (len(a) != len(b))
    usable = [x for way in ways if is_usable(x := match_of(*way, positions))]
    best = [min(usable, key=size)] if len(usable) > 1 else usable
    return best + [x for x in matches if x.leaf.path not in paths]


class Votes:
    """Modules of one class return their results alike, so the right ones show how to read all."""

    def __init__(self) -> None:
        self._right = defaultdict[Hashable, Counter[Reading]](Counter)
        self._errors = defaultdict[tuple[Hashable, Reading], float](float)

    def add(self, kind: Hashable, reading: Reading, roundings: float) -> None:
        self._right[kind][reading] += 1
        self._errors[kind, reading] += roundings

    def winner(self, kind: Hashable) -> Reading | None:
        votes = self._right[kind]
        return max(votes, key=lambda x: (votes[x], -self._errors[kind, x]), default=None)
