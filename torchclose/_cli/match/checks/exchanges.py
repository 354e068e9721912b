"""Finds the tensors that were paired by content, but whose names show that they changed places."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TypeVar

from ...._weights.keys import Key
from ...._weights.sketches import Sketch
from ..result import Anomaly, Relation
from .words import words_of, words_of_fused

_T = TypeVar("_T")
_Edge = tuple[Key, Key]


def _in_cycles(arrows: set[tuple[_T, _T]]) -> set[tuple[_T, _T]]:
    """Keeps the arrows that lie on a cycle, or on a way from one cycle to another."""
    while True:
        starts, ends = {start for start, _ in arrows}, {end for _, end in arrows}
        kept = {(start, end) for start, end in arrows if start in ends and end in starts}
        if kept == arrows:
            return kept
        arrows = kept


def _last_word(key: Key) -> Hashable:
    return key.part, *words_of(key)[-1:]


def _against_the_pattern(edges: list[_Edge], kind: Callable[[Key], Hashable]) -> Iterator[_Edge]:
    """Yields the pairs in which kinds of keys have taken each other's usual partners.

    That one kind pairs with several is no exchange by itself.
    """
    partners = defaultdict[Hashable, Counter[Hashable]](Counter)
    for own, other in sorted(edges, key=lambda edge: (edge[0].indices, edge)):
        partners[kind(own)][kind(other)] += 1
    usual = {own: counts.most_common(1)[0][0] for own, counts in partners.items()}
    arrows = {(own, other): (usual[kind(own)], kind(other)) for own, other in edges}
    cycles = _in_cycles({(due, found) for due, found in arrows.values() if due != found})
    return (edge for edge, arrow in arrows.items() if arrow in cycles)


def _out_of_the_layers(edges: list[_Edge]) -> Iterator[_Edge]:
    """Yields each key of a layer that changed places with one outside, such as the final norm."""
    outside = {(y.family, y.indices) for x, y in edges if not x.indices}
    alike = Counter((x.family, y.family) for x, y in edges if x.indices == y.indices)
    for x, y in edges:
        if x.indices and not y.indices:
            usual = (
                other for (own, other), count in alike.items() if own == x.family and count > 1
            )
            if any((family, x.indices) in outside for family in usual):
                yield x, y


def _against_the_words(sketches: Mapping[_Edge, Sketch]) -> Iterator[_Edge]:
    """Yields the pairs that are each named for another's counterpart.

    That is so if `ffn_up` holds `gate_proj`, and `ffn_gate` holds `up_proj`.
    """
    examples = {(x.family, y.family): (x, y) for x, y in reversed(list(sketches))}
    words = {edge: (set(words_of(edge[0])), set(words_of(edge[1]))) for edge in examples.values()}
    in_b = {word for _, theirs in words.values() for word in theirs}
    suspects = [edge for edge, (own, theirs) in words.items() if own & in_b - theirs]

    def is_named_for(edge: _Edge, other: _Edge) -> bool:
        """Tells whether the words that set A's key apart are those of the other's counterpart."""
        (x, y), (other_x, other_y) = words[edge], words[other]
        first, second = sketches[edge], sketches[other]
        return (
            bool((x - other_x) & (other_y - y))
            and not (x - other_x) & (y - other_y)
            and edge[0].part == other[0].part
            and len(first.shape) == len(second.shape)
            # Equal tensors were paired in any order.
            and first.equality_key() != second.equality_key()
        )

    arrows = {(edge, other) for edge in suspects for other in suspects if is_named_for(edge, other)}
    return (edge for edge, _ in sorted(_in_cycles(arrows)))


def find_misordered(unambiguous: list[Relation]) -> Iterator[Anomaly]:
    """Finds the fused weights whose names list their pieces in another order than they lie in.

    A `gate_up_proj` that holds `up_proj` and then `gate_proj` is one.
    """
    for relation in unambiguous:
        (whole, *_), pieces = sorted((relation.a, relation.b), key=len)
        # Of experts, the first will do: the others are held to its order.
        words = [set(words_of(key)) for key in pieces if key.indices == pieces[0].indices]
        name, shared = words_of_fused(whole), set.intersection(*words)
        named = [[at for at, word in enumerate(name) if word in own - shared] for own in words]
        if all(len(places) == 1 for places in named) and named != sorted(named):
            yield Anomaly(str(whole), "has its pieces in another order than its name says")


def find_exchanges(unambiguous: list[Relation], renamed: Mapping[_Edge, Sketch]) -> list[Anomaly]:
    """Finds the keys of A that hold a tensor whose name belongs with another key.

    `unambiguous` are the relations that content leaves no doubt of. `renamed` has A's sketch for
    each pair of keys that differ.
    """
    found = dict.fromkeys(_against_the_words(renamed))
    forth = [edge for x in unambiguous if x.kind != "fused" for edge in x.edges]
    back = [edge[::-1] for x in unambiguous if x.kind != "split" for edge in x.edges]
    found |= dict.fromkeys(_out_of_the_layers(forth))
    for kind in (lambda key: key.family), _last_word:
        found |= dict.fromkeys(_against_the_pattern(forth, kind))
        found |= dict.fromkeys(edge[::-1] for edge in _against_the_pattern(back, kind))
    finding = "whose name belongs with another key"
    return [Anomaly(str(x), f"holds B's {y}, {finding}") for x, y in found]
