"""Finds the tensors that were paired by content, but do not stand where the others say they should.

A port may choose any names, and any order for the pieces of a fused weight. But it makes one choice
for all of its layers, and it keeps its layers and its experts in their order.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from .._weights.keys import Key
from .relations import Relation

_INDEX = re.compile(r"(?<![^._/-])\d{1,18}")  # not the number in fc1

_Numbers = tuple[int, ...]


class Oddity(NamedTuple):
    key: str
    finding: str


def _numbers(key: Key) -> _Numbers:
    return tuple(map(int, _INDEX.findall(key.name)))


def _family(key: Key) -> Key:
    """The same for every layer."""
    return key._replace(name=_INDEX.sub("*", key.name))


def _module(key: Key) -> Key:
    """The same for every layer, and for a weight and its bias."""
    return key._replace(name=_family(key).name.removesuffix("weight").removesuffix("bias"))


def _minority(choices: Iterable[tuple[Hashable, Key, Hashable]], finding: str) -> Iterator[Oddity]:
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
    for kind, a, b, dim in relations:
        if dim is not None:
            (whole,), pieces = (a, b) if kind == "fused" else (b, a)
            dims.append(((kind, _family(whole), *sorted(map(_family, pieces))), whole, dim))
            by_expert = defaultdict(list)
            for piece in pieces:
                by_expert[_numbers(piece)].append(_module(piece))
            for order in by_expert.values():
                orders.append(((kind, _module(whole), *sorted(order)), whole, tuple(order)))
    yield from _minority(orders, "has its pieces in another order")
    yield from _minority(dims, "has its pieces along another dimension")


def _counters(relations: list[Relation]) -> set[tuple[int, Key]]:
    """Families such as arr_0, arr_1, whose one number counts tensors of every kind."""
    partners = defaultdict(set)
    for _, a, b, _ in relations:
        for side, (own, other) in enumerate(((a, b), (b, a))):
            if len(own) == len(_numbers(own[0])) == 1:
                partners[side, _family(own[0])].add(frozenset(map(_family, other)))
    return {family for family, others in partners.items() if len(others) > 2}


def _numbering(relations: list[Relation]) -> Iterator[Oddity]:
    """One for each family of keys."""
    families = defaultdict[tuple[Key, Key], list[tuple[_Numbers, _Numbers, Key, Key]]](list)
    for _, a, b, _ in relations:
        for (i, x), (j, y) in itertools.product(enumerate(a), enumerate(b)):
            # The pieces of a fused weight count as its parts i or j.
            families[_family(x), _family(y)].append(((*_numbers(x), j), (*_numbers(y), i), x, y))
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
