"""Finds the tensors that were paired by content, but do not stand where the others say they should.

A port may choose any names, and any order for the pieces of a fused weight. But it makes one choice
for all of its layers, and it keeps its layers and its experts in their order.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator

from ...._weights.keys import Key
from ..result import Oddity, Relation

_Numbers = tuple[int, ...]


def _module(key: Key) -> Key:
    """The same for every layer, and for a weight and its bias."""
    return key._replace(name=key.family.name.removesuffix("weight").removesuffix("bias"))


def minority(choices: Iterable[tuple[Hashable, Key, Hashable]], finding: str) -> Iterator[Oddity]:
    """Takes a group, a key and what was chosen for that key."""
    groups = defaultdict(list)
    for group, key, choice in choices:
        groups[group].append((key, choice))
    for members in groups.values():
        [(usual, _)] = Counter(choice for _, choice in members).most_common(1)
        example = next(key for key, choice in members if choice == usual)
        for key in dict.fromkeys(key for key, choice in members if choice != usual):
            others = "elsewhere in it" if key == example else f"in {example}"
            yield Oddity(str(key), f"{finding} than {others}")


def _fusions(relations: list[Relation]) -> Iterator[Oddity]:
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
    yield from minority(orders, "has its pieces in another order")
    yield from minority(dims, "has its pieces along another dimension")


def _counters(relations: list[Relation]) -> set[tuple[int, Key]]:
    """Families such as arr_0, arr_1, whose one number counts tensors of every kind."""
    partners = defaultdict(set)
    for _, a, b, *_ in relations:
        for side, (own, other) in enumerate(((a, b), (b, a))):
            if len(own) == len(own[0].indices) == 1:
                partners[side, own[0].family].add(frozenset(key.family for key in other))
    return {family for family, others in partners.items() if len(others) > 2}


def _numbering(relations: list[Relation]) -> Iterator[Oddity]:
    """One for each family of keys."""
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
            yield Oddity(
                str(x), f"is paired with {y}, out of the order of their numbers ({more} more)"
            )


def find_oddities(relations: list[Relation]) -> list[Oddity]:
    """For the relations that pair tensors: renamed, fused and split."""
    return [*_fusions(relations), *_numbering(relations)]
