"""Recognizes a tensor as several others, concatenated or stacked."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .catalog import Catalog, Near
from .keys import Key
from .sketches import Excerpt, Outline, Shape, across, squeezed


class Piece(NamedTuple):
    key: Key
    dim: int  # of the whole, as are the start and the length
    start: int
    length: int
    shape: Shape  # its own
    is_transposed: bool
    distance: float  # of the samples, relative to their size


class Faces(NamedTuple):
    """How a tensor looks as a piece: along each of its dimensions."""

    shape: Shape
    samples: list[Excerpt]


def faces_of(outline: Outline) -> Faces:
    """A tensor is recognized in a stack if its outline was taken with a first dimension of 1."""
    cuts = [outline.cut(dim, 0, len(lines)) for dim, lines in enumerate(outline.lines)]
    return Faces(outline.shape, cuts)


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


def may_be_joined(wholes: Mapping[Key, Shape], pieces: Mapping[Key, Shape]) -> list[Key]:
    """The wholes of which some of these pieces could be a part, by their shapes alone."""
    lengths = _lengths_by_slice(set(pieces.values()))
    return [
        key
        for key, shape in wholes.items()
        if any(lengths.get(across(shape, dim), [size])[-1] < size for dim, size in enumerate(shape))
    ]


class Stock:
    """The tensors of one side, as the possible pieces of those of the other. Each is used once."""

    def __init__(self, all_faces: Mapping[Key, Faces]) -> None:
        self._shapes = {key: faces.shape for key, faces in all_faces.items()}
        self._catalog = Catalog({key: faces.samples for key, faces in all_faces.items()})
        self._lengths = _lengths_by_slice(set(self._shapes.values()))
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

    def _piece_at(self, key: Key, whole: Outline, dim: int, start: int) -> Piece | None:
        size = whole.shape[dim]
        for length in self._lengths.get(across(whole.shape, dim), ()):
            if length == size or start + length > size:
                continue
            sample = whole.cut(dim, start, length)
            if near := self._nearest(key, sample):
                shape = self._shapes[near.key]
                is_turned = is_transposed(whole.shape, dim, shape, near.variant)
                distance = relative(near.distance, sample)
                return Piece(near.key, dim, start, length, shape, is_turned, distance)
        return None

    def _along(self, key: Key, whole: Outline, dim: int) -> Iterator[Piece]:
        """It ends early where nothing fits."""
        start = 0
        while piece := self._piece_at(key, whole, dim, start):
            self._taken.add(piece.key)
            yield piece
            start += piece.length

    def take(self, key: Key, whole: Outline) -> list[Piece]:
        """The pieces in their order, or none unless they make up all of it."""
        for dim in range(len(whole.lines)):
            pieces = list(self._along(key, whole, dim))
            if sum(piece.length for piece in pieces) == whole.shape[dim]:
                return pieces
            self._taken -= {piece.key for piece in pieces}
        return []
