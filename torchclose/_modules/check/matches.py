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
from ..tensors import Comparands, has_floats, onto
from ..trace.leaves import Path, TensorLeaf, paired
from ..trace.tracer import Call, Change
from .positions import Positions

# Lays a tensor of the reference out like one of the port.
Align = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_MOST_ADDENDS, _LONGEST_TOP_K = 3, 256
_SUM_ROUNDINGS = 2  # between a sum that a call returns and our own


def _total(leaves: Sequence[TensorLeaf]) -> torch.Tensor:
    """Adds the tensors up in a wide dtype. A single one is returned as it is, but detached."""
    first = leaves[0].tensor.detach()
    if len(leaves) == 1:
        return first
    wide = first.to(wide_dtype(*(x.tensor.dtype for x in leaves)))
    return functools.reduce(torch.add, (x.tensor.detach() for x in leaves[1:]), wide)


class TensorMatch(NamedTuple):
    """Tensors of the port, `mine`, and those of the reference that they stand for, `theirs`.

    The sum of `mine` should be `expected`, which is the sum of `theirs` in the port's layout.
    Mostly each side has one tensor.
    """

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
        """Lists the changes after which the port's tensors add up to `expected` where unmasked."""
        actual, goal = _total(self.mine), self.expected
        if (mask := positions.mask_for(actual.shape)) is not None and has_floats(actual):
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
) -> TensorMatch:
    """Matches the two sums. `align` lays the reference's out like the port's first tensor."""
    expected = _total(theirs)
    return TensorMatch(
        tuple(mine), tuple(theirs), align(expected, mine[0].tensor) if align else expected
    )


def _addends(leaf: TensorLeaf, leaves: Sequence[TensorLeaf]) -> list[TensorLeaf]:
    """Lists the leaves that could be added to `leaf`, such as a residual or a bias."""
    shapes = leaf.tensor.shape, leaf.tensor.shape[-1:]
    return [
        x
        for x in leaves
        if x.kind == "item" and x.is_readable and has_floats(leaf.tensor) and has_floats(x.tensor)
        if x.tensor.shape in shapes and x.tensor.device == leaf.tensor.device
    ]


def left_over(leaves: Sequence[TensorLeaf], used: Sequence[TensorLeaf]) -> list[TensorLeaf]:
    """Lists the leaves whose paths are not among those of `used`."""
    paths = {leaf.path for leaf in used}
    return [leaf for leaf in leaves if leaf.path not in paths]


class OutputMapping(NamedTuple):
    """The paths of the outputs whose sum is a call's main result, in each model."""

    mine: tuple[Path, ...]
    theirs: tuple[Path, ...]
    carried: Path | None = None  # of the port's output that is the sum of its inputs


def _ways(leaf: TensorLeaf, spare: list[TensorLeaf], may_swap: bool) -> Iterator[tuple[Path, ...]]:
    """Yields the paths of each sum of `leaf` with spare outputs, which may be the main result.

    With `may_swap`, a spare output may also take its place. Without that, an output that has a name
    of its own is what the name says, and has no other way.
    """
    is_named = any(isinstance(step, str) for step in leaf.path)
    if len(spare) > _MOST_ADDENDS or (is_named and not may_swap):
        return
    addends = _addends(leaf, spare)
    yield from ((leaf.path, x.path) for x in addends)
    if len(addends) > 1:
        yield leaf.path, *(x.path for x in addends)
    if may_swap:
        yield from ((x.path,) for x in addends if x.tensor.shape == leaf.tensor.shape)


def _possible_mappings(
    mine: list[TensorLeaf], theirs: list[TensorLeaf], is_root: bool
) -> list[OutputMapping]:
    """Lists the ways to map the outputs, the plain one first.

    It is empty if that is the only one.
    """
    if not (pairs := paired(mine, theirs)):
        return []
    a, b = pairs[0]
    spare_a = left_over([x for x in mine if x.kind == "item"], [x for x, _ in pairs])
    spare_b = left_over([x for x in theirs if x.kind == "item"], [x for _, x in pairs])
    others = [OutputMapping(way, (b.path,)) for way in _ways(a, spare_a, not is_root)]
    others += [OutputMapping((a.path,), way) for way in _ways(b, spare_b, not is_root)]
    return [OutputMapping((a.path,), (b.path,)), *others] if others else []


def output_matches(
    mine: list[TensorLeaf],
    theirs: list[TensorLeaf],
    mapping: OutputMapping | None,
    align: Align | None,
) -> list[TensorMatch]:
    """Matches the outputs one to one, but for the first, which follows `mapping` if that fits."""
    pairs = [([a], [b]) for a, b in paired(mine, theirs)]
    if mapping:
        ours, others = ({x.path: x for x in side} for side in (mine, theirs))
        if ours.keys() >= set(mapping.mine) and others.keys() >= set(mapping.theirs):
            pairs[0] = [ours[x] for x in mapping.mine], [others[x] for x in mapping.theirs]
    return [match_of(a, b, align) for a, b in pairs]


def residual_parts(inputs: Sequence[TensorLeaf], like: torch.Tensor) -> list[TensorLeaf]:
    """Lists the inputs that could be the parts of a residual stream with the features of `like`."""
    floats = [x for x in inputs if has_floats(x.tensor) and x.tensor.shape[-1:] == like.shape[-1:]]
    floats = [x for x in floats if x.tensor.dim() >= min(2, like.dim())]
    return [x for x in floats if x.tensor.shape == floats[0].tensor.shape]


def input_matches(
    mine: list[TensorLeaf], theirs: list[TensorLeaf], positions: Positions
) -> list[TensorMatch]:
    """Matches the inputs that can be measured against each other.

    Signatures differ between models, so the first real inputs pair whatever their paths are.
    """

    def is_usable(match: TensorMatch) -> bool:
        kinds = is_integer(match.leaf.tensor.dtype), is_integer(match.expected.dtype)
        return match.fits and kinds[0] == kinds[1]

    def size(match: TensorMatch) -> float:
        return match.operands(positions).error().whole

    matches = [
        x for a, b in paired(mine, theirs) if is_usable(x := match_of([a], [b], positions.aligned))
    ]
    firsts = [next((x for x in side if has_floats(x.tensor)), None) for side in (mine, theirs)]
    if not (firsts[0] and firsts[1]):
        return matches
    a, b = residual_parts(mine, firsts[0].tensor), residual_parts(theirs, firsts[1].tensor)
    paths = {x.path for x in a}
    if not (a and b) or (len(a) == len(b) and any(x.leaf.path in paths for x in matches)):
        return matches
    ways = [([x], b[:1]) for x in a] + [(a[:1], [x]) for x in b[1:]]
    if len(a) != len(b):
        ways.append((a, b))  # the two sums
    usable = [x for way in ways if is_usable(x := match_of(*way, positions.aligned))]
    best = [min(usable, key=size)] if len(usable) > 1 else usable
    return best + [x for x in matches if x.leaf.path not in paths]


def _in_the_ports_order(matches: list[TensorMatch]) -> list[TensorMatch]:
    """Reorders the reference's top-k like the port's.

    A top-k may list its indices in any order, if its values are in the same order.
    """
    for indices in (x for x in matches if x.fits and x.expected.dim() and is_integer(x.dtype)):
        mine, theirs = indices.leaf.tensor.to(indices.expected.device), indices.expected
        shape = theirs.shape
        together = [x.fits and x.expected.shape == shape for x in matches]
        has_values = any(has_floats(x.expected) for x in matches if x.expected.shape == shape)
        if has_values and shape[-1] <= _LONGEST_TOP_K and (mine != theirs).any():
            is_same = mine[..., None] == theirs[..., None, :]
            # An index that only the port has is a near tie, and so among the last by score.
            places = is_same.int().argmax(-1).where(is_same.any(-1), shape[-1])
            order = places.argsort(dim=-1, stable=True).argsort(-1)
            if theirs.sort(-1).values.diff(dim=-1).all():  # no index twice, or it is no top-k
                return [
                    x._replace(expected=x.expected.gather(-1, order), is_reordered=True)
                    if moves
                    else x
                    for x, moves in zip(matches, together, strict=True)
                ]
    return matches


class MappingChoice(NamedTuple):
    """The mapping that was chosen for one call, and whether the output was found right under it."""

    kind: Hashable  # modules of one class return their results alike
    mapping: OutputMapping
    is_right: bool


class MappingChooser:
    """Chooses how to map the outputs of a call that returns more than its counterpart, or less.

    `usual` fixes the mapping for some kinds of call. Any other call gets the one with the least
    error. If even that is above `limit`, it gets the last right one of its kind, where there is
    one.
    """

    def __init__(self, usual: Mapping[Hashable, OutputMapping], limit: float) -> None:
        self._usual, self._limit = usual, limit
        self._last_right: dict[Hashable, OutputMapping] = {}

    def choice(
        self,
        call: Call,
        other: str,
        mine: list[TensorLeaf],
        theirs: list[TensorLeaf],
        positions: Positions,
    ) -> MappingChoice | None:
        """Returns None if there is only the plain mapping.

        `other` names the counterpart's class.
        """

        def roundings(match: TensorMatch) -> float:
            unit = one_rounding(coarsest(call.precision, match.dtype))
            return match.operands(positions).error().roundings(unit) if match.fits else float("inf")

        if not (mappings := _possible_mappings(mine, theirs, not call.name)):
            return None
        if (kind := (type(call.module), other, *mappings)) in self._usual:
            return MappingChoice(kind, self._usual[kind], False)
        align = positions.aligned if call.name else None
        sizes = {x: roundings(output_matches(mine, theirs, x, align)[0]) for x in mappings}
        for leaf in (x for x in mine if call.name and x.kind == "item" and x.is_readable):
            parts = residual_parts(call.originals, leaf.tensor)
            if parts and roundings(match_of([leaf], parts, None)) <= _SUM_ROUNDINGS:
                sizes = {
                    x if leaf.path in x.mine else x._replace(carried=leaf.path): size
                    for x, size in sizes.items()
                }
                break
        if sizes[best := min(sizes, key=sizes.__getitem__)] <= self._limit:
            self._last_right[kind] = best
            return MappingChoice(kind, best, True)
        # A wrong norm may be farther from the right one than its own input is.
        norms = [x for x in sizes if x.carried and not any(call.module.children())]
        guess = min(norms, key=sizes.__getitem__, default=best)
        return MappingChoice(kind, self._last_right.get(kind, guess), False)


def inner_matches(
    mine: list[TensorLeaf],
    theirs: list[TensorLeaf],
    their_inputs: Callable[[], list[TensorLeaf]],
    mapping: OutputMapping | None,
    positions: Positions,
) -> list[TensorMatch]:
    """Matches the outputs of a call inside the model, whose tensors may have another layout.

    An output that the mapping carries is matched with the sum of the reference's inputs.
    """
    matches = _in_the_ports_order(output_matches(mine, theirs, mapping, positions.aligned))
    for leaf in left_over(mine, [x.leaf for x in matches]):
        is_carried = mapping and leaf.path == mapping.carried
        if is_carried and (parts := residual_parts(their_inputs(), leaf.tensor)):
            match = match_of([leaf], parts, positions.aligned)._replace(is_carried=True)
            matches += [match] if match.fits else []
    return matches


def final_matches(
    mine: list[TensorLeaf],
    theirs: list[TensorLeaf],
    mapping: OutputMapping | None,
    positions: Positions,
) -> list[TensorMatch]:
    """Matches the model's own outputs.

    They must have the reference's layout, but for cached keys.
    """
    return [
        x._replace(expected=positions.permuted_like(x.expected, x.leaf.tensor))
        if x.leaf.is_cache
        else x
        for x in output_matches(mine, theirs, mapping, None)
    ]
