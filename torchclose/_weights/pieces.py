"""Recognizes a tensor as several others, concatenated or stacked, and perhaps permuted."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from .keys import Key
from .layouts import nearest_rotary
from .nearest import Neighbour, SampleIndex
from .sketches import SampledLines, Shape, TensorSample, across, squeezed


class Piece(NamedTuple):
    """A tensor that makes up a run of slices of a larger one, the whole."""

    key: Key
    dim: int  # of the whole, as are the start and the length
    start: int
    length: int
    shape: Shape  # its own
    is_transposed: bool


class PieceSamples(NamedTuple):
    """What recognizes a tensor as a piece of a whole. Each list has an item for each dimension.

    `samples` find it as it is. `ends` are its first and last slice, which find it also after a
    permutation for RoPE.
    """

    shape: Shape
    samples: list[TensorSample]
    ends: list[TensorSample]


def piece_samples_of(sampled: SampledLines) -> PieceSamples:
    """Samples a possible piece. To be found in a stack, it needs a first dimension of size 1."""
    spans = [(dim, 0, len(lines)) for dim, lines in enumerate(sampled.lines)]
    return PieceSamples(
        sampled.shape, [sampled.cut(*x) for x in spans], [sampled.ends(*x) for x in spans]
    )


def _is_transposed(shape: Shape, dim: int, other: Shape, other_dim: int) -> bool:
    """Tells whether these dimensions have different places, not counting those of size 1."""
    places = [sum(size != 1 for size in x[:at]) for x, at in ((shape, dim), (other, other_dim))]
    return other[other_dim] != 1 and places[0] != places[1]


def _lengths_by_slice(shapes: set[Shape]) -> dict[Shape, list[int]]:
    """Maps the shape of a slice to the numbers of such slices that these shapes have.

    The largest number comes first, and each shape also counts as one slice of a stack. (4, 6) gives
    `{(6,): [4], (4,): [6], (4, 6): [1]}`.
    """
    lengths = defaultdict[Shape, set[int]](set)
    for shape in shapes:
        lengths[squeezed(shape)].add(1)
        for dim, size in enumerate(shape):
            lengths[across(shape, dim)].add(size)
    return {key: sorted(sizes, reverse=True) for key, sizes in lengths.items()}


def may_be_joined(wholes: Iterable[Shape], pieces: Iterable[Shape]) -> set[Shape]:
    """Returns those shapes of `wholes` of which one of `pieces` could be a part, or all."""
    lengths = _lengths_by_slice(set(pieces))
    return {
        shape
        for shape in wholes
        for dim, size in enumerate(shape)
        if any(length <= size for length in lengths.get(across(shape, dim), ()))
    }


class PieceFinder:
    """Finds, among the tensors of one side, the pieces of a tensor of the other.

    Each candidate is given to one whole at most.
    """

    def __init__(self, candidates: Mapping[Key, PieceSamples]) -> None:
        self._candidates = candidates
        self._index = SampleIndex({key: x.samples for key, x in candidates.items()})
        self._by_ends = SampleIndex({key: x.ends for key, x in candidates.items()})
        self._lengths = _lengths_by_slice({x.shape for x in candidates.values()})
        self._taken: set[Key] = set()
        self._constant = defaultdict[tuple[int, Shape, float], list[Neighbour]](list)
        for key, x in reversed(list(candidates.items())):
            for dim, sample in enumerate(x.samples):
                if sample.is_constant:
                    mark = key.part, sample.shape, float(sample.values[0])
                    self._constant[mark].append(Neighbour(0.0, key, dim))

    def _nearest(self, key: Key, sample: TensorSample) -> Neighbour | None:
        """Finds a free candidate for a cut. A constant cut takes an equal piece of any layer."""
        near = self._index.nearest(key, sample, taken=self._taken)
        if near or not sample.is_constant:
            return near
        equal = self._constant[key.part, sample.shape, float(sample.values[0])]
        while equal and equal[-1].key in self._taken:
            equal.pop()
        return equal[-1] if equal else None

    def _matches(
        self, key: Key, whole: SampledLines, dim: int, start: int
    ) -> Iterator[tuple[int, Neighbour]]:
        """Yields the free candidates that fit the whole at `start`, each with its length.

        Those that fit as they are come before those that are permuted for RoPE.
        """
        size = whole.shape[dim]
        lengths = [x for x in self._lengths.get(across(whole.shape, dim), ()) if start + x <= size]
        for length in lengths:
            if length < size and (near := self._nearest(key, whole.cut(dim, start, length))):
                yield length, near
        for length in lengths:
            for near in self._by_ends.ties(key, whole.ends(dim, start, length), taken=self._taken):
                sample = self._candidates[near.key].samples[near.variant]
                distance, rotary = nearest_rotary(whole.lines[dim][start : start + length], sample)
                if rotary and distance <= sample.copy_radius():
                    yield length, near

    def _along(self, key: Key, whole: SampledLines, dim: int) -> Iterator[Piece]:
        """Takes pieces one after the other along `dim`, until none fits."""
        start = 0
        while match := next(self._matches(key, whole, dim, start), None):
            length, near = match
            shape = self._candidates[near.key].shape
            transposed = _is_transposed(whole.shape, dim, shape, near.variant)
            self._taken.add(near.key)
            yield Piece(near.key, dim, start, length, shape, transposed)
            start += length

    def take(self, key: Key, whole: SampledLines) -> list[Piece]:
        """Returns the pieces that make up all of `whole` in their order, and marks them as used.

        The list is empty if no pieces do. It has one item if the whole is that piece with its rows
        permuted. The name in `key` only says where to look first, and breaks ties.
        """
        for dim in range(len(whole.lines)):
            pieces = list(self._along(key, whole, dim))
            if sum(piece.length for piece in pieces) == whole.shape[dim]:
                return pieces
            self._taken -= {piece.key for piece in pieces}
        return []
