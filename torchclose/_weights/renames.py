"""Pairs up the keys that are on one side only, and finds the prefixes or rules that would do so."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from .keys import NUMBER, Key, Rule, likeness, stripped
from .nearest import TIE, SampleIndex, likeliest
from .rules import find_rules
from .sketches import Sketch

_ROUNDS = 4
_EVIDENCE = 3  # renamed keys, before one that is left over is taken for another


class Renames(NamedTuple):
    """Which of A's keys stand for which of B's, and the flags that would say so.

    `by_flags` has the pairs that stripping `prefixes` or applying `rules` makes. At most one of
    those two lists has items.
    """

    by_flags: dict[Key, Key]  # A's key to B's
    by_content: dict[Key, Key]  # those that follow no rule
    prefixes: list[str]
    rules: list[Rule]


def _by_content(a: dict[Key, Sketch], b: dict[Key, Sketch]) -> dict[Key, Key]:
    """Pairs each key of `a` with the nearest of `b`. One that loses to a rival tries again."""
    index = SampleIndex({key: (x.stored, x.reordered) for key, x in b.items()})
    owners, waiting = dict[Key, Key](), sorted(a, key=lambda key: key.indices)
    for _ in range(_ROUNDS):
        claims = defaultdict(list)
        for key in waiting:
            _, stored, reordered, rearranged = a[key]
            ties = index.ties(key, stored, reordered, *rearranged, taken=owners)
            if (near := likeliest(key, ties)) is None:
                continue
            if not stored.is_constant and sum(x.key.family == near.key.family for x in ties) > 1:
                # At once, or all experts that are alike would claim the first.
                owners[near.key] = key
            claims[near.key].append((near.distance, key))
        for goal, rivals in claims.items():
            if goal in owners:
                continue
            limit = TIE * min(rivals)[0]
            tied = [key for distance, key in rivals if distance <= limit]
            owners[goal] = tied[0] if len(tied) == 1 else max(tied, key=lambda x: likeness(x, goal))
        waiting = [key for goal in claims for _, key in claims[goal] if owners[goal] != key]
    return {key: goal for goal, key in owners.items()}


def _grouped(
    a: dict[Key, Sketch], b: dict[Key, Sketch], mark: Callable[[Sketch], object]
) -> Iterable[tuple[list[Key], list[Key]]]:
    """Groups the keys of both sides by their part and by what `mark` gives for their sketch."""
    groups = defaultdict[object, tuple[list[Key], list[Key]]](lambda: ([], []))
    for at, side in enumerate((a, b)):
        for key, sketch in side.items():
            groups[key.part, mark(sketch)][at].append(key)
    return groups.values()


def _last_of_their_shape(a: dict[Key, Sketch], b: dict[Key, Sketch]) -> dict[Key, Key]:
    """Pairs the tensors whose shape occurs once on each side.

    A tensor that is damaged all over has no counterpart by content.
    """
    groups = _grouped(a, b, lambda sketch: sketch.shape)
    return {x[0]: y[0] for x, y in groups if len(x) == len(y) == 1}


def _common_prefixes(only_in_a: list[str], only_in_b: list[str]) -> list[str]:
    """Finds the prefix of one side, or one of each, without which most of these keys match."""

    def by_rest(keys: list[str]) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for key in keys:
            cuts = [0, *(at + 1 for at, character in enumerate(key) if character in "./")]
            for cut in cuts[:4]:
                found.setdefault(key[cut:], []).append(key[:cut])
        return found

    a, b = by_rest(only_in_a), by_rest(only_in_b)
    # A rest that many keys share, such as "weight", says nothing, and pairing them all is slow.
    votes = Counter(
        (x, y)
        for rest in a.keys() & b.keys()
        if len(a[rest]) * len(b[rest]) <= 4
        for x in a[rest]
        for y in b[rest]
    )
    best = min(votes, key=lambda pair: (-votes[pair], len("".join(pair)), pair), default=None)
    if best is None or 2 * votes[best] <= min(len(only_in_a), len(only_in_b)):
        return []
    if NUMBER.split(best[0]) == NUMBER.split(best[1]):  # two different layers
        return []
    # One renamed layer is no common prefix.
    is_common = "" in best or votes[best] > 2
    return sorted(filter(None, best), key=len, reverse=True) if is_common else []


def _by_prefixes(a: Collection[Key], b: Collection[Key], shared: Collection[Key]) -> Renames:
    """Pairs keys by stripping their common prefixes, unless two keys would then become one."""
    names = defaultdict[int, tuple[list[str], list[str]]](lambda: ([], []))
    for at, side in enumerate((a, b)):
        for key in side:
            names[key.part][at].append(key.name)
    prefixes = list(dict.fromkeys(x for lists in names.values() for x in _common_prefixes(*lists)))
    x, y = (
        {key._replace(name=stripped(key.name, prefixes)): key for key in (*side, *shared)}
        for side in (a, b)
    )
    if len(x) + len(y) < len(a) + len(b) + 2 * len(shared):  # two keys would become one
        return Renames({}, {}, [], [])
    return Renames({x[key]: y[key] for key in x if key in y and x[key] in a}, {}, prefixes, [])


def _score(
    renames: Renames, targets: dict[Key, Key], sides: list[dict[Key, Sketch]]
) -> tuple[int, bool]:
    """Rates a set of flags, the best highest.

    A pair that content or size denies counts against it.
    """

    def may_be_one(x: Key, y: Key) -> bool:
        sizes = {
            math.prod(side[key].shape)
            for side, key in zip(sides, (x, y), strict=True)
            if key in side
        }
        return len(sizes) < 2 and targets.get(x, y) == y and owners.get(y, x) == x

    owners = {goal: key for key, goal in targets.items()}
    pairs = renames.by_flags.items()
    agreed = sum(may_be_one(x, y) for x, y in pairs)
    # One prefix was added to keys. One on each side is a rename.
    return 2 * agreed - len(pairs), len(renames.prefixes) == 1


def _unpaired(a: dict[Key, Key], sides: list[dict[Key, Sketch]]) -> list[dict[Key, Sketch]]:
    """Returns the sketches of each side whose keys are not in the pairs `a`."""
    return [
        {key: sketch for key, sketch in side.items() if key not in paired}
        for side, paired in zip(sides, (set(a), set(a.values())), strict=True)
    ]


def _free(targets: dict[Key, Key], taken: dict[Key, Key]) -> dict[Key, Key]:
    """Returns the pairs of `targets` that share no key with a pair of `taken`."""
    goals = set(taken.values())
    return {key: goal for key, goal in targets.items() if key not in taken and goal not in goals}


def _with_equal_leftovers(renames: Renames, sides: list[dict[Key, Sketch]]) -> Renames:
    """Also pairs, in their order, the tensors that content cannot tell apart, such as all ones."""
    in_a, in_b = _unpaired({**renames.by_flags, **renames.by_content}, sides)
    groups = _grouped(in_a, in_b, Sketch.equality_key)
    equal = {x: y for a, b in groups for x, y in zip(a, b, strict=False)}
    return renames._replace(by_content={**renames.by_content, **equal})


def _uncontradicted(
    pairs: dict[Key, Key], targets: dict[Key, Key], sides: list[dict[Key, Sketch]]
) -> dict[Key, Key]:
    """Drops each pair whose tensors are unlike, if content has another partner for A's key.

    A rule that was guessed from some keys may take others to the wrong tensors.
    """

    def is_wrong(x: Key, y: Key) -> bool:
        if targets.get(x, y) == y or y not in sides[1]:
            return False
        return sides[0][x].stored.distance(sides[1][y].stored) > sides[0][x].stored.copy_radius()

    return {x: y for x, y in pairs.items() if not is_wrong(x, y)}


def find_renames(
    a: Collection[Key],
    b: Collection[Key],
    shared: Collection[Key],
    sides: list[dict[Key, Sketch]],
    by_content: bool,
) -> Renames:
    """Pairs the keys that only A has with those that only B has, and finds flags that do so.

    `shared` are the keys of both sides, which no flag may disturb. `sides` has A's and B's
    sketches, for those of the keys that have one. With `by_content`, content has the last word
    where it and a rule disagree, and equal tensors that are left over pair in their order.
    """
    targets = _by_content(*sides)
    # A tensor of all ones fits many others, so it has a say only where no rule has placed it.
    distinctive = {x: y for x, y in targets.items() if not sides[0][x].stored.is_constant}
    rules, by_rules = find_rules(distinctive, a, b, shared)
    paired = {**by_rules, **_free(targets, by_rules)}
    if len(targets) >= _EVIDENCE:
        paired |= _last_of_their_shape(*_unpaired(paired, sides))
    if paired.keys() - by_rules - distinctive.keys():
        rules, by_rules = find_rules(paired, a, b, shared)
    options = Renames(by_rules, {}, [], rules), _by_prefixes(a, b, shared)
    best = max(options, key=lambda renames: _score(renames, distinctive, sides))
    if by_content and best.rules:
        best = best._replace(by_flags=_uncontradicted(best.by_flags, distinctive, sides))
    best = best._replace(by_content=_free(targets, best.by_flags))
    return _with_equal_leftovers(best, sides) if by_content else best
