"""Finds the tensors that were paired by content, but do not stand where the others say they should.

A port may choose any names, and any order for the pieces of a fused weight. But it makes one choice
for all of its layers, and it keeps its layers and its experts in their order.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator

from ...._weights.keys import Key
from ..result import Anomaly, Relation

_Numbers = tuple[int, ...]


def _module(key: Key) -> Key:
    """Gives what is the same for every layer, and for a weight and its bias: `h.*.fc.`."""
    return key._replace(name=key.family.name.removesuffix("weight").removesuffix("bias"))


def unlike_the_majority(
    choices: Iterable[tuple[Hashable, Key, Hashable]], finding: str
) -> Iterator[Anomaly]:
    """Reports each key whose choice is not the commonest in its group.

    `choices` has a group, a key and what was chosen for that key. `finding` is a phrase that "than"
    can follow.
    """
    groups = defaultdict(list)
    for group, key, choice in choices:
        groups[group].append((key, choice))
    for members in groups.values():
        [(usual, _)] = Counter(choice for _, choice in members).most_common(1)
        example = next(key for key, choice in members if choice == usual)
        for key in dict.fromkeys(key for key, choice in members if choice != usual):
            others = "elsewhere in it" if key == example else f"in {example}"
            yield Anomaly(str(key), f"{finding} than {others}")


def _fusions(relations: list[Relation]) -> Iterator[Anomaly]:
    """Finds the fused weights whose pieces have another order or dimension than in other layers."""
    orders, dims = [], []
    for kind, a, b, dim, *view in relations:
        if dim is not None:
            (whole,), pieces = (a, b) if kind == "fused" else (b, a)
            dims.append(
                ((kind, whole.family, *sorted(x.family for x in pieces)), whole, (dim, *view))
            )
            by_expert = defaultdict(list)
            for piece in pieces:
                by_expert[piece.indices].append(_module(piece))
            for order in by_expert.values():
                orders.append(((kind, _module(whole), *sorted(order)), whole, tuple(order)))
    yield from unlike_the_majority(orders, "has its pieces in another order")
    yield from unlike_the_majority(dims, "has its pieces along another dimension")


def _counters(relations: list[Relation]) -> set[tuple[int, Key]]:
    """Returns the families such as `arr_*`, whose one number counts tensors of every kind.

    Each comes with its side, which is 0 for A and 1 for B.
    """
    partners = defaultdict(set)
    for _, a, b, *_ in relations:
        for side, (own, other) in enumerate(((a, b), (b, a))):
            if len(own) == len(own[0].indices) == 1:
                partners[side, own[0].family].add(frozenset(key.family for key in other))
    return {family for family, others in partners.items() if len(others) > 2}


def _numbering(relations: list[Relation]) -> Iterator[Anomaly]:
    """Finds the families of keys whose layers or experts pair out of order, each once."""
    families = defaultdict[tuple[Key, Key], list[tuple[_Numbers, _Numbers, Key, Key]]](list)
    for _, a, b, *_ in relations:
        for (i, x), (j, y) in itertools.product(enumerate(a), enumerate(b)):
            # The pieces of a fused weight count as its parts i or j.
            families[x.family, y.family].append(((*x.indices, j), (*y.indices, i), x, y))
    counters = _counters(relations)
    for (in_a, in_b), pairs in families.items():
        places = zip(sorted(pairs), sorted(pair[1] for pair in pairs), strict=True)
        moved = [(x, y) for (_, found, x, y), due in places if found != due]
        if moved and (0, in_a) not in counters and (1, in_b) not in counters:
            (x, y), more = moved[0], len(moved) - 1
            yield Anomaly(
                str(x), f"is paired with {y}, out of the order of their numbers ({more} more)"
            )


def find_irregular_order(relations: list[Relation]) -> list[Anomaly]:
    """Checks the order of pieces, layers and experts, in relations that pair tensors.

    Those are the renamed, fused and split ones.
    """
    return [*_fusions(relations), *_numbering(relations)]
