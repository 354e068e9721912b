"""Tensors that are several others put together, or another with its rows permuted."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from ..._core.devices import HOST
from ..._weights.keys import Key
from ..._weights.pieces import Piece, PieceFinder, PieceSamples, may_be_joined, piece_samples_of
from ..._weights.sketches import Shape, sampled_lines_of
from ..read.entries import Array, Entry, loaded, rearranged, values_of
from .comparing import Pair, with_progress
from .naming import Side
from .result import KeyedPair, Relation
from .sampling import Sketches, taken_from

# Compares an entry of A with one of B, under their keys. None where there is no verdict.
Compare = Callable[[str, Entry, str, Entry], Pair | None]


class _View(NamedTuple):
    """A way to look at a whole, in which its pieces lie one after the other."""

    is_transposed: bool = False  # each matrix of a stack
    is_flattened: bool = False  # for experts that were fused along their rows, and then stacked
    alternates: int | None = None  # the dimension along which two pieces take turns

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        whole = whole.mT if self.is_transposed else whole
        if self.alternates is not None:
            pairs = torch.unflatten(whole, self.alternates, (-1, 2))
            return pairs.movedim(self.alternates + 1, 0)
        return whole.flatten(0, 1) if self.is_flattened else whole

    def place(self, piece: Piece) -> str:
        """Gives the Python that selects the piece from the whole, such as `[:, 0:64]`."""
        steps = ".mT" * self.is_transposed + ".flatten(0, 1)" * self.is_flattened
        if self.alternates is not None:
            return f"{steps}[{':, ' * self.alternates}{piece.start}::2]"
        return f"{steps}[{':, ' * piece.dim}{piece.start}:{piece.start + piece.length}]"

    def relation(self, key: Key, pieces: list[Piece]) -> Relation:
        """Describes the whole `key` as these pieces, with the whole on A's side."""
        dim = pieces[0].dim + self.is_flattened if self.alternates is None else self.alternates
        keys = tuple(piece.key for piece in pieces)
        if len(pieces) == 1:
            return Relation("renamed", (key,), keys)
        return Relation("fused", (key,), keys, dim, self.is_transposed, self.alternates is not None)


@functools.cache
def _views(shape: Shape) -> dict[_View, Shape]:
    """Gives each view that a tensor of this shape allows, with the shape that it then has."""
    views, is_stack = [], len(shape) == 3
    for is_transposed in (False, True) if is_stack else (False,):
        views += [_View(is_transposed), *([_View(is_transposed, True)] if is_stack else [])]
        sizes = _View(is_transposed).of(torch.empty(shape, device="meta")).shape
        even = (dim for dim in range(len(shape))[-2:] if sizes[dim] % 2 == 0)
        views += [_View(is_transposed, alternates=dim) for dim in even]
    return {view: tuple(view.of(torch.empty(shape, device="meta")).shape) for view in views}


def _cut(entry: Entry, held: list[Array], view: _View, piece: Piece) -> Entry:
    """Makes an entry of the slices of the whole that stand for one piece.

    While `held` has the whole in that view, the new entry does not read the file again.
    """

    def select(whole: torch.Tensor) -> torch.Tensor:
        part = whole.narrow(piece.dim, piece.start, piece.length)
        return part if piece.is_transposed else part.reshape(piece.shape[1:])

    def read() -> Array:
        return rearranged(
            held[0] if held else rearranged(entry.dequantized().read(), view.of), select
        )

    return replace(entry, read=read, dequantize=entry.dequantize and read, is_mapped=False)


def _piece_samples(entry: Entry) -> PieceSamples | None:
    samples = taken_from(entry, lambda x: piece_samples_of(sampled_lines_of(x[None])))
    return samples._replace(ends=[]) if samples and entry.has_fixed_rows else samples


def _taken_apart(
    key: Key, entry: Entry, views: list[_View], finder: PieceFinder, other: Side, compare: Compare
) -> tuple[Relation, list[Pair]] | None:
    """Finds the pieces of one whole in the first view that has some, and compares each.

    It returns None if no view has pieces, or if one of them gets no verdict.
    """
    with loaded(entry.dequantized(), HOST) as whole:
        if (values := values_of(whole)) is None:
            return None
        tries = ((view, finder.take(key, sampled_lines_of(view.of(values)))) for view in views)
        view, pieces = next((x for x in tries if x[1]), (_View(), []))
        held, pairs = [rearranged(whole, view.of)], []
        for piece in pieces:
            name = str(key) + (view.place(piece) if len(pieces) > 1 else "")
            cut = _cut(entry, held, view, piece)
            pairs.append(compare(name, cut, str(piece.key), other[piece.key]))
        held.clear()
    return (view.relation(key, pieces), list(filter(None, pairs))) if pairs and all(pairs) else None


def _fused_in(
    own: Side, other: Side, sketches: Sketches, compare: Compare
) -> Iterator[tuple[Relation, list[Pair]]]:
    """Yields the tensors of `own` that are made of `other`'s, with a pair for each piece."""
    if not own or not other:
        return
    shapes = {key: x.shape for key, x in sketches.of(other).items()}
    views = {key: _views(x.shape) for key, x in sketches.of(own).items()}
    seen_as = {shape for found in views.values() for shape in found.values()}
    if not (fitting := may_be_joined(seen_as, shapes.values())):
        return
    samples = {key: _piece_samples(other[key]) for key in with_progress(shapes, "matching")}
    finder = PieceFinder({key: x for key, x in samples.items() if x})
    for key in with_progress(sorted(views, key=lambda key: key.indices), "matching"):
        tried = [view for view, shape in views[key].items() if shape in fitting]
        if tried and (found := _taken_apart(key, own[key], tried, finder, other, compare)):
            yield found


def find_fused(
    a: Side, b: Side, sketches: Sketches, compare: Compare
) -> Iterator[tuple[Relation, list[KeyedPair]]]:
    """Yields the fused, split and permuted tensors, with a compared pair for each piece.

    `a` and `b` are the entries without a counterpart. Those that it explains are deleted from them.
    """

    def reverse(y: str, in_b: Entry, x: str, in_a: Entry) -> Pair | None:
        return compare(x, in_a, y, in_b)

    for own, other, oriented in (a, b, compare), (b, a, reverse):
        for relation, pairs in list(_fused_in(own, other, sketches, oriented)):
            if own is b:
                kind = "split" if relation.kind == "fused" else relation.kind
                relation = relation._replace(kind=kind, a=relation.b, b=relation.a)
            for side, keys in (a, relation.a), (b, relation.b):
                for key in keys:
                    del side[key]
            links = [KeyedPair(*x, pair) for x, pair in zip(relation.edges, pairs, strict=True)]
            yield relation, links
