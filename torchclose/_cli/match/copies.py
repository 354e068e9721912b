"""Tensors that hold what another key should: tied, swapped or moved."""

from collections.abc import Iterator

from ..._weights.keys import Key
from ..._weights.nearest import SampleIndex
from ..._weights.sketches import Shape, squeezed
from .comparing import Pair, with_progress
from .fused import Compare
from .naming import Side
from .result import Relation
from .sampling import Sketches

_MOSTLY_WRONG = 0.1  # of the elements
# Where so many tensors have changed, as by training, only those that are far off are looked for.
_MANY, _FAR_OFF = 64, 0.4
_PROBES = 16  # of many that are far off. If none of them is a copy, the two models are unrelated


def _mostly_wrong(compared: dict[tuple[Key, Key], Pair]) -> list[Key]:
    """Lists A's keys whose tensors are so unlike their partners that they may be other tensors."""
    errors = {}
    for (x, _), pair in compared.items():
        found = pair.comparison
        if found is not None and found.mismatches >= _MOSTLY_WRONG * found.numel:
            errors[x] = found.relative_l2
        elif pair.shapes[0] != pair.shapes[1]:
            errors[x] = _FAR_OFF
    return [x for x, error in errors.items() if len(errors) < _MANY or error >= _FAR_OFF]


def _copies(
    seekers: Side,
    other: Side,
    shapes: dict[Key, Shape],
    partners: dict[Key, Key],
    sketches: Sketches,
) -> dict[Key, Key]:
    """Proposes, for each of `seekers`, a tensor of the other side that is not its own partner.

    Only the keys in `shapes` are candidates, and only samples are read.
    """
    wanted = {key: x for key, x in sketches.of(seekers).items() if not x.stored.is_constant}
    sought = {sketch.stored.shape for sketch in wanted.values()}
    fitting = {key: other[key] for key, shape in shapes.items() if squeezed(shape) in sought}
    index = SampleIndex({key: (x.stored, x.reordered) for key, x in sketches.of(fitting).items()})
    return {
        key: near.key
        for key, sketch in wanted.items()
        if (near := index.nearest(key, sketch.stored, sketch.reordered, taken={partners.get(key)}))
    }


def find_copies(
    sides: tuple[Side, Side],
    lone: tuple[Side, Side],
    compared: dict[tuple[Key, Key], Pair],
    sketches: Sketches,
    compare: Compare,
) -> Iterator[Relation]:
    """Yields the tied, swapped and moved tensors, each confirmed by a full comparison.

    It looks for the `lone` tensors, which have no counterpart, and for those in `compared` that are
    nothing like theirs.
    """
    a, b = sides
    partners = dict(iter(compared))
    close = [keys for keys, pair in compared.items() if pair.close]
    close_in_a, close_in_b = {x for x, _ in close}, {y for _, y in close}
    wrong = {x: a[x] for x in _mostly_wrong(compared)}
    shapes_in_a = {x: pair.shapes[0] for (x, _), pair in compared.items()}
    shapes_in_b = {y: pair.shapes[1] for (_, y), pair in compared.items()}
    if wrong:
        shapes_in_b.update({key: x.shape for key, x in sketches.of(lone[1]).items()})
    if len(wrong) >= _MANY:
        probes = dict(list(wrong.items())[:: len(wrong) // _PROBES])
        wrong = wrong if _copies(probes, b, shapes_in_b, partners, sketches) else {}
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
