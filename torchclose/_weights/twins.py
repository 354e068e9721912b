"""Pairs the weights of two models by their outlines alone, with no regard to their names."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .catalog import Catalog
from .keys import Key
from .layouts import Rotary
from .pieces import Faces, Stock, faces_of, is_transposed, relative
from .sketches import Outline

_MOST_TIES = 16  # with more weights equally near, content does not tell


class Twins(NamedTuple):
    """One weight of each side, or one weight and its pieces in their order."""

    a: tuple[str, ...]
    b: tuple[str, ...]
    dim: int | None  # of the fused weight, along which the pieces lie
    is_transposed: bool
    distance: float  # relative, on the samples, of the farthest piece
    rotaries: tuple[Rotary | None, ...] = (None,)  # for each piece, what makes a's rows from b's


def _longest(faces: Faces) -> int:
    return faces.shape.index(max(faces.shape))


def _telling(outlines: Mapping[str, Outline]) -> dict[Key, Faces]:
    """Without the constant weights, which fit any other of their shape."""
    all_faces = {Key(0, name, ""): faces_of(x) for name, x in outlines.items() if x.lines}
    return {key: x for key, x in all_faces.items() if not x.samples[_longest(x)].is_constant}


def _whole(a: dict[Key, Faces], b: dict[Key, Faces]) -> Iterator[Twins]:
    catalog = Catalog({key: faces.samples for key, faces in b.items()})
    for key, faces in a.items():
        dim, found = _longest(faces), dict[Key, Twins]()
        ties = catalog.ties(key, faces.samples[dim])
        for distance, other, other_dim in ties if len(ties) < _MOST_TIES else ():
            is_turned = is_transposed(faces.shape, dim, b[other].shape, other_dim)
            distance = relative(distance, faces.samples[dim])
            twins = Twins((key.label,), (other.label,), None, is_turned, distance)
            if other not in found or not is_turned:  # a symmetric matrix fits both ways
                found[other] = twins
        yield from found.values()


def _fused(wholes: Mapping[str, Outline], pieces: dict[Key, Faces]) -> Iterator[Twins]:
    stock = Stock(pieces)
    for name, outline in wholes.items():
        if found := stock.take(Key(0, name, ""), outline):
            yield Twins(
                (name,),
                tuple(piece.key.label for piece in found),
                found[0].dim if len(found) > 1 else None,
                any(piece.is_transposed for piece in found),
                max(piece.distance for piece in found),
                tuple(piece.rotary for piece in found),
            )


def find_twins(a: Mapping[str, Outline], b: Mapping[str, Outline]) -> list[Twins]:
    """A name occurs more than once where content does not tell, as with tied weights."""
    in_a, in_b = _telling(a), _telling(b)
    found = list(_whole(in_a, in_b))
    paired_a, paired_b = {x.a[0] for x in found}, {x.b[0] for x in found}
    in_a = {key: faces for key, faces in in_a.items() if key.label not in paired_a}
    in_b = {key: faces for key, faces in in_b.items() if key.label not in paired_b}
    found += _fused({key.label: a[key.label] for key in in_a}, in_b)
    for twins in _fused({key.label: b[key.label] for key in in_b}, in_a):
        if twins.dim is not None:  # a whole weight has been found from the other side
            rotaries = tuple(x and x.inverse for x in twins.rotaries)
            found.append(twins._replace(a=twins.b, b=twins.a, rotaries=rotaries))
    return found
