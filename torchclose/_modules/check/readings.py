"""Which of a call's tensors stand for which of its counterpart's.

Most pair one to one. But a block may return (hidden, residual) where the reference returns their
sum, and a fused add and norm takes those two and returns their sum beside the norm.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from ..._core.dtypes import is_integer, wide_dtype
from ..._core.judge.layers import coarsest, one_rounding
from ..tensors import Comparands, computes, onto
from ..trace.leaves import Path, TensorLeaf, paired
from ..trace.tracer import Call, Change
from .positions import Positions

# Lays a tensor of the reference out like one of the port.
Align = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_MOST_ADDENDS, _LONGEST_TOP_K = 3, 256
_SUM_ROUNDINGS = 2  # between a sum that a call returns and our own


def _total(leaves: Sequence[TensorLeaf]) -> torch.Tensor:
    first = leaves[0].tensor.detach()
    if len(leaves) == 1:
        return first
    wide = first.to(wide_dtype(*(x.tensor.dtype for x in leaves)))
    return functools.reduce(torch.add, (x.tensor.detach() for x in leaves[1:]), wide)


class Matched(NamedTuple):
    """The sum of `mine` should be `expected`, which is the sum of `theirs` in the port's layout."""

    mine: tuple[TensorLeaf, ...]
    theirs: tuple[TensorLeaf, ...]
    expected: torch.Tensor
    is_carried: bool = False  # an output whose counterpart is an input
    is_reordered: bool = False  # along its last dimension, as part of a top-k

    @property
    def leaf(self) -> TensorLeaf:
        return self.mine[0]

    @property
    def is_sum(self) -> bool:
        return len(self.mine) > 1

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
    mine: Sequence[TensorLeaf], theirs: Sequence[TensorLeaf], align: Align | None
) -> Matched:
    expected = _total(theirs)
    return Matched(
        tuple(mine), tuple(theirs), align(expected, mine[0].tensor) if align else expected
    )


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
    if len(spare) > _MOST_ADDENDS or (
        any(isinstance(step, str) for step in leaf.path) and not may_swap
    ):
        return
    addends = _addends(leaf, spare)
    yield from ((leaf.path, x.path) for x in addends)
    if len(addends) > 1:
        yield leaf.path, *(x.path for x in addends)
    if may_swap:
        yield from ((x.path,) for x in addends if x.tensor.shape == leaf.tensor.shape)


def _possible_readings(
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
    align: Align | None,
) -> list[Matched]:
    pairs = [([a], [b]) for a, b in paired(mine, theirs)]
    if reading:
        ours, others = ({x.path: x for x in side} for side in (mine, theirs))
        if ours.keys() >= set(reading.mine) and others.keys() >= set(reading.theirs):
            pairs[0] = [ours[x] for x in reading.mine], [others[x] for x in reading.theirs]
    return [match_of(a, b, align) for a, b in pairs]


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

    matches = [
        x for a, b in paired(mine, theirs) if is_usable(x := match_of([a], [b], positions.aligned))
    ]
    firsts = [next((x for x in side if computes(x.tensor)), None) for side in (mine, theirs)]
    if not (firsts[0] and firsts[1]):
        return matches
    a, b = stream(mine, firsts[0].tensor), stream(theirs, firsts[1].tensor)
    paths = {x.path for x in a}
    if not (a and b) or (len(a) == len(b) and any(x.leaf.path in paths for x in matches)):
        return matches
    ways = [([x], b[:1]) for x in a] + [(a[:1], [x]) for x in b[1:]]
    if len(a) != len(b):
        ways.append((a, b))  # the two sums
    usable = [x for way in ways if is_usable(x := match_of(*way, positions.aligned))]
    best = [min(usable, key=size)] if len(usable) > 1 else usable
    return best + [x for x in matches if x.leaf.path not in paths]


def _in_the_ports_order(matches: list[Matched]) -> list[Matched]:
    """A top-k may list its indices in any order, if its values are in the same."""
    for indices in (x for x in matches if x.fits and x.expected.dim() and is_integer(x.dtype)):
        mine, theirs = indices.leaf.tensor.to(indices.expected.device), indices.expected
        together = [x.fits and x.expected.shape == theirs.shape for x in matches]
        has_values = any(computes(x.expected) for x in matches if x.expected.shape == theirs.shape)
        if has_values and theirs.shape[-1] <= _LONGEST_TOP_K and (mine != theirs).any():
            is_same = mine[..., None] == theirs[..., None, :]
            # An index that only the port has is a near tie, and so among the last by score.
            places = is_same.int().argmax(-1).where(is_same.any(-1), theirs.shape[-1])
            order = places.argsort(dim=-1, stable=True).argsort(-1)
            if theirs.sort(-1).values.diff(dim=-1).all():  # no index twice, or it is no top-k
                return [
                    x._replace(expected=x.expected.gather(-1, order), is_reordered=True)
                    if moves
                    else x
                    for x, moves in zip(matches, together, strict=True)
                ]
    return matches


class Choice(NamedTuple):
    kind: Hashable  # modules of one class return their results alike
    reading: Reading
    is_right: bool


class OutputReader:
    """Chooses how to read a call that returns more than its counterpart, or less."""

    def __init__(self, usual: Mapping[Hashable, Reading], limit: float) -> None:
        self._usual, self._limit = usual, limit
        self._last_right: dict[Hashable, Reading] = {}

    def choice(
        self,
        call: Call,
        other: str,
        mine: list[TensorLeaf],
        theirs: list[TensorLeaf],
        positions: Positions,
    ) -> Choice | None:
        """`other` is the class of the counterpart."""

        def roundings(match: Matched) -> float:
            unit = one_rounding(coarsest(call.precision, match.dtype))
            return match.operands(positions).error().roundings(unit) if match.fits else float("inf")

        if not (readings := _possible_readings(mine, theirs, not call.name)):
            return None
        if (kind := (type(call.module), other, *readings)) in self._usual:
            return Choice(kind, self._usual[kind], False)
        align = positions.aligned if call.name else None
        sizes = {x: roundings(output_matches(mine, theirs, x, align)[0]) for x in readings}
        for leaf in (x for x in mine if call.name and x.kind == "item" and x.is_readable):
            parts = stream(call.originals, leaf.tensor)
            if parts and roundings(match_of([leaf], parts, None)) <= _SUM_ROUNDINGS:
                sizes = {
                    x if leaf.path in x.mine else x._replace(carried=leaf.path): size
                    for x, size in sizes.items()
                }
                break
        if sizes[best := min(sizes, key=sizes.__getitem__)] <= self._limit:
            self._last_right[kind] = best
            return Choice(kind, best, True)
        # A wrong norm may be farther from the right one than its own input is.
        norms = [x for x in sizes if x.carried and not any(call.module.children())]
        guess = min(norms, key=sizes.__getitem__, default=best)
        return Choice(kind, self._last_right.get(kind, guess), False)


def inner_matches(
    mine: list[TensorLeaf],
    theirs: list[TensorLeaf],
    their_inputs: Callable[[], list[TensorLeaf]],
    reading: Reading | None,
    positions: Positions,
) -> list[Matched]:
    """For a call inside the model, whose tensors may have another layout."""
    matches = _in_the_ports_order(output_matches(mine, theirs, reading, positions.aligned))
    for leaf in left_over(mine, [x.leaf for x in matches]):
        if (
            reading
            and leaf.path == reading.carried
            and (parts := stream(their_inputs(), leaf.tensor))
        ):
            match = match_of([leaf], parts, positions.aligned)._replace(is_carried=True)
            matches += [match] if match.fits else []
    return matches


def final_matches(
    mine: list[TensorLeaf], theirs: list[TensorLeaf], reading: Reading | None, positions: Positions
) -> list[Matched]:
    """The model's own output has the reference's layout, but for the keys in a cache."""
    return [
        x._replace(expected=positions.turned(x.expected, x.leaf.tensor)) if x.leaf.is_cache else x
        for x in output_matches(mine, theirs, reading, None)
    ]
