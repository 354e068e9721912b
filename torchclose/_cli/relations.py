"""Tensors that are another key's, or several others put together."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from .._core.devices import HOST
from .._weights.catalog import Catalog
from .._weights.keys import Key
from .._weights.pieces import Piece, Stock, faces_of, may_be_joined
from .._weights.sketches import Shape, outline_of, squeezed
from .entries import Array, Entry, loaded, rearranged, values_of
from .keys import Side
from .pairs import Pair, with_progress
from .sampling import Sketches, taken_from

# Compares an entry of A with one of B, under their keys. None where there is no verdict.
Compare = Callable[[str, Entry, str, Entry], Pair | None]
_MOSTLY_WRONG = 0.1


class Relation(NamedTuple):
    kind: str  # renamed, fused, split, tied, swapped or moved
    a: tuple[Key, ...]
    b: tuple[Key, ...]
    dim: int | None = None


def _place(piece: Piece) -> str:
    return f"[{':, ' * piece.dim}{piece.start}:{piece.start + piece.length}]"


def _cut(entry: Entry, held: list[Array], piece: Piece) -> Entry:
    """While `held` has the whole, its pieces do not read it again."""

    def select(whole: torch.Tensor) -> torch.Tensor:
        part = whole.narrow(piece.dim, piece.start, piece.length)
        return part if piece.is_transposed else part.reshape(piece.shape[1:])

    def read() -> Array:
        return rearranged(held[0] if held else entry.dequantized().read(), select)

    return replace(entry, read=read, dequantize=entry.dequantize and read, is_mapped=False)


def _joined(
    own: Side, other: Side, sketches: Sketches, compare: Compare, suffix: str
) -> Iterator[tuple[Key, list[Piece], list[Pair]]]:
    if not own or not other:
        return
    shapes = [{key: x.shape for key, x in sketches.of(side).items()} for side in (own, other)]
    if not (wholes := may_be_joined(*shapes)):
        return
    stock = Stock(
        {
            key: faces
            for key in with_progress(shapes[1], "matching")
            if (faces := taken_from(other[key], lambda x: faces_of(outline_of(x[None]))))
        }
    )
    for key in with_progress(wholes, "matching"):
        with loaded(own[key].dequantized(), HOST) as whole:
            values, held = values_of(whole), [whole]
            assert values is not None
            pieces = stock.take(key, outline_of(values))
            pairs = [
                compare(
                    f"{key}{suffix}{_place(x)}", _cut(own[key], held, x), str(x.key), other[x.key]
                )
                for x in pieces
            ]
            held.clear()
        if pieces and all(pairs) and not any(piece.rotary for piece in pieces):
            yield key, pieces, list(filter(None, pairs))


def _end_to_end(entry: Entry) -> Entry:
    """A stack of matrices as one matrix."""

    def read() -> Array:
        return rearranged(entry.dequantized().read(), lambda x: x.flatten(0, 1))

    return replace(entry, read=read, dequantize=entry.dequantize and read, is_mapped=False)


def _fused_in(
    own: Side, other: Side, sketches: Sketches, compare: Compare
) -> Iterator[tuple[Key, tuple[Key, ...], int, list[Pair]]]:
    """Experts are often fused along their rows, and then stacked."""
    for are_stacks in (False, True):
        wholes = own
        if are_stacks and other:
            shapes = {key: sketch.shape for key, sketch in sketches.of(own).items()}
            wholes = {key: _end_to_end(own[key]) for key in shapes if len(shapes[key]) == 3}
        suffix = ".flatten(0, 1)" if are_stacks else ""
        for key, pieces, pairs in list(_joined(wholes, other, sketches, compare, suffix)):
            del own[key]
            for piece in pieces:
                del other[piece.key]
            yield key, tuple(piece.key for piece in pieces), pieces[0].dim + are_stacks, pairs


def find_fused(
    a: Side, b: Side, sketches: Sketches, compare: Compare
) -> Iterator[tuple[Relation, list[Pair]]]:
    """Takes what it explains out of `a` and `b`, the entries without a counterpart."""

    def reverse(y: str, in_b: Entry, x: str, in_a: Entry) -> Pair | None:
        return compare(x, in_a, y, in_b)

    for kind, own, other, oriented in (("fused", a, b, compare), ("split", b, a, reverse)):
        for key, pieces, dim, pairs in _fused_in(own, other, sketches, oriented):
            in_a, in_b = ((key,), pieces) if own is a else (pieces, (key,))
            yield Relation(kind, in_a, in_b, dim), pairs


def _is_mostly_wrong(pair: Pair) -> bool:
    if (found := pair.comparison) is None:
        return pair.shapes[0] != pair.shapes[1]
    return found.mismatches >= _MOSTLY_WRONG * found.numel


def _copies(
    seekers: Side,
    other: Side,
    shapes: dict[Key, Shape],
    partners: dict[Key, Key],
    sketches: Sketches,
) -> dict[Key, Key]:
    """The tensor of the other side that each may be, other than its partner."""
    wanted = {key: x for key, x in sketches.of(seekers).items() if not x.stored.is_constant}
    sought = {sketch.stored.shape for sketch in wanted.values()}
    fitting = {key: other[key] for key, shape in shapes.items() if squeezed(shape) in sought}
    catalog = Catalog({key: (x.stored, x.reordered) for key, x in sketches.of(fitting).items()})
    return {
        key: near.key
        for key, sketch in wanted.items()
        if (
            near := catalog.nearest(key, sketch.stored, sketch.reordered, taken={partners.get(key)})
        )
    }


def find_copies(
    sides: tuple[Side, Side],
    lone: tuple[Side, Side],
    compared: dict[tuple[Key, Key], Pair],
    sketches: Sketches,
    compare: Compare,
) -> Iterator[Relation]:
    """For the tensors without a counterpart, and for those that are nothing like theirs."""
    a, b = sides
    partners = dict(iter(compared))
    close = [keys for keys, pair in compared.items() if pair.close]
    close_in_a, close_in_b = {x for x, _ in close}, {y for _, y in close}
    wrong = {x: a[x] for (x, _), pair in compared.items() if _is_mostly_wrong(pair)}
    shapes_in_a = {x: pair.shapes[0] for (x, _), pair in compared.items()}
    shapes_in_b = {y: pair.shapes[1] for (_, y), pair in compared.items()}
    if wrong:
        shapes_in_b.update({key: x.shape for key, x in sketches.of(lone[1]).items()})
    proposed = [
        *_copies({**lone[0], **wrong}, b, shapes_in_b, partners, sketches).items(),
        *((x, y) for y, x in _copies(lone[1], a, shapes_in_a, {}, sketches).items()),
    ]
    found = {
        (x, y): None
        for x, y in with_progress(dict.fromkeys(proposed), "matching")
        if (pair := compare(str(x), a[x], str(y), b[y])) and pair.close
    }
    owners = {y: x for x, y in compared}
    for x, y in found:
        if x in wrong and (owners.get(y), partners[x]) in found:
            if x < owners[y]:
                yield Relation("swapped", (x, owners[y]), (y, partners[x]))
        else:
            is_tied = (x in lone[0] and y in close_in_b) or (y in lone[1] and x in close_in_a)
            yield Relation("tied" if is_tied else "moved", (x,), (y,))
