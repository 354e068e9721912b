"""Recognizes a tensor as several others, concatenated or stacked, and perhaps permuted."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from .catalog import Catalog, Near
from .keys import Key
from .layouts import Rotary, nearest_rotary
from .sketches import Excerpt, Outline, Shape, across, squeezed


class Piece(NamedTuple):
    key: Key
    dim: int  # of the whole, as are the start and the length
    start: int
    length: int
    shape: Shape  # its own
    is_transposed: bool
    distance: float  # of the samples, relative to their size
    rotary: Rotary | None = None  # what makes the whole's slices from its own


class Faces(NamedTuple):
    """How a tensor looks as a piece: along each of its dimensions."""

    shape: Shape
    samples: list[Excerpt]
    ends: list[Excerpt]


def faces_of(outline: Outline) -> Faces:
    """A tensor is recognized in a stack if its outline was taken with a first dimension of 1."""
    spans = [(dim, 0, len(lines)) for dim, lines in enumerate(outline.lines)]
    return Faces(outline.shape, [outline.cut(*x) for x in spans], [outline.ends(*x) for x in spans])


def relative(distance: float, sample: Excerpt) -> float:
    return distance and distance / float(sample.values.norm())


def is_transposed(shape: Shape, dim: int, other: Shape, other_dim: int) -> bool:
    """Whether these dimensions have different places, not counting dimensions of size 1."""
    places = [sum(size != 1 for size in x[:at]) for x, at in ((shape, dim), (other, other_dim))]
    return other[other_dim] != 1 and places[0] != places[1]


def _lengths_by_slice(shapes: set[Shape]) -> dict[Shape, list[int]]:
    lengths = defaultdict[Shape, set[int]](set)
    for shape in shapes:
        lengths[squeezed(shape)].add(1)
        for dim, size in enumerate(shape):
            lengths[across(shape, dim)].add(size)
    return {key: sorted(sizes, reverse=True) for key, sizes in lengths.items()}


def may_be_joined(wholes: Iterable[Shape], pieces: Iterable[Shape]) -> set[Shape]:
    """The wholes of which one of these pieces could be a part, or all."""
    lengths = _lengths_by_slice(set(pieces))
    return {
        shape
        for shape in wholes
        for dim, size in enumerate(shape)
        if any(length <= size for length in lengths.get(across(shape, dim), ()))
    }


class Stock:
    """The tensors of one side, as the possible pieces of those of the other. Each is used once."""

    def __init__(self, all_faces: Mapping[Key, Faces]) -> None:
        self._faces = all_faces
        self._catalog = Catalog({key: faces.samples for key, faces in all_faces.items()})
        self._by_ends = Catalog({key: faces.ends for key, faces in all_faces.items()})
        self._lengths = _lengths_by_slice({faces.shape for faces in all_faces.values()})
        self._taken: set[Key] = set()
        self._constant = defaultdict[tuple[int, Shape, float], list[Near]](list)
        for key, faces in reversed(list(all_faces.items())):
            for dim, sample in enumerate(faces.samples):
                if sample.is_constant:
                    mark = key.part, sample.shape, float(sample.values[0])
                    self._constant[mark].append(Near(0.0, key, dim))

    def _nearest(self, key: Key, sample: Excerpt) -> Near | None:
        """Where its layer has none, any piece with the same constant will do, as a bias of zero."""
        near = self._catalog.nearest(key, sample, taken=self._taken)
        if near or not sample.is_constant:
            return near
        equal = self._constant[key.part, sample.shape, float(sample.values[0])]
        while equal and equal[-1].key in self._taken:
            equal.pop()
        return equal[-1] if equal else None

    def _matches(
        self, key: Key, whole: Outline, dim: int, start: int
    ) -> Iterator[tuple[int, Near, Rotary | None]]:
        """With their lengths. Those that fit as they are come first."""
        size = whole.shape[dim]
        lengths = [x for x in self._lengths.get(across(whole.shape, dim), ()) if start + x <= size]
        for length in lengths:
            if length < size and (near := self._nearest(key, whole.cut(dim, start, length))):
                yield length, near, None
        for length in lengths:
            for near in self._by_ends.ties(key, whole.ends(dim, start, length), taken=self._taken):
                sample = self._faces[near.key].samples[near.variant]
                distance, rotary = nearest_rotary(whole.lines[dim][start : start + length], sample)
                if rotary and distance <= sample.reach():
                    yield length, near._replace(distance=distance), rotary

    def _piece_at(self, key: Key, whole: Outline, dim: int, start: int) -> Piece | None:
        for length, near, rotary in self._matches(key, whole, dim, start):
            shape = self._faces[near.key].shape
            is_turned = is_transposed(whole.shape, dim, shape, near.variant)
            distance = relative(near.distance, whole.cut(dim, start, length))
            return Piece(near.key, dim, start, length, shape, is_turned, distance, rotary)
        return None

    def _along(self, key: Key, whole: Outline, dim: int) -> Iterator[Piece]:
        """It ends early where nothing fits."""
        start = 0
        while piece := self._piece_at(key, whole, dim, start):
            self._taken.add(piece.key)
            yield piece
            start += piece.length

    def take(self, key: Key, whole: Outline) -> list[Piece]:
        """The pieces in their order, or none unless they make up all of it.

        There is only one if the whole is that piece with its rows permuted.
        """
        for dim in range(len(whole.lines)):
            pieces = list(self._along(key, whole, dim))
            if sum(piece.length for piece in pieces) == whole.shape[dim]:
                return pieces
            self._taken -= {piece.key for piece in pieces}
        return []
