"""Finds a few rules that turn A's keys into those of their counterparts.

Greedily: the edit that most keys still need becomes a rule, with the least context that keeps it
from changing the wrong keys. A key that has reached one of B's is left alone, even if its content
is another's, so that a rule never hides two tensors that were swapped.
"""

import functools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from difflib import SequenceMatcher
from typing import NamedTuple

from .keys import LONGEST_NAME, NUMBER, Key, Rule

_WORD = re.compile(r"\d+|[^\W\d]+")
_MAX_RULES = 40
_MAX_SINGLE_RULES = 12  # with more keys that follow no pattern, a list is clearer
_MAX_KINDS = 500
_CONTEXTS = ((0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (0, 2), (2, 2))  # words before and after


class _Edit(NamedTuple):
    """The replacement of `name[start:end]` by `new`."""

    start: int
    end: int
    new: str


class _KeyGroup(NamedTuple):
    """Keys that differ only in numbers which their counterparts keep.

    `name` and `target` are one such key and its counterpart, and `weight` counts the keys.
    """

    name: str
    target: str
    weight: int


def _separators(a: str, b: str) -> int:
    """Counts the separators, such as dots, that both texts start with."""
    ends = (at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y or _WORD.match(x))
    return next(ends, min(len(a), len(b)))


@functools.lru_cache(maxsize=4 * _MAX_KINDS)
def _edits(name: str, target: str) -> list[_Edit]:
    """Lists the changes of words that turn `name` into `target`, from left to right.

    `h.0.attn.w` and `h.0.self_attn.w` give `[_Edit(4, 8, "self_attn")]`.
    """
    a, b = list(_WORD.finditer(name)), list(_WORD.finditer(target))
    matcher = SequenceMatcher(None, [x[0] for x in a], [y[0] for y in b], autojunk=False)
    kept = [
        (a[i + k].span(), b[j + k].span())
        for i, j, size in matcher.get_matching_blocks()
        for k in range(size)
    ]
    edits, at, to = [], 0, 0
    for (start, end), (first, last) in [*kept, ((len(name), 0), (len(target), 0))]:
        old, new = name[at:start], target[to:first]
        if old != new:
            head = _separators(old, new)
            tail = _separators(old[head:][::-1], new[head:][::-1])
            edits.append(_Edit(at + head, start - tail, new[head : len(new) - tail]))
        at, to = end, last
    return edits


def _distance(name: str, target: str) -> int:
    """Counts the characters that the edits remove and insert."""
    return sum(edit.end - edit.start + len(edit.new) for edit in _edits(name, target))


def _rule(name: str, start: int, end: int, new: str, numbers: Collection[str]) -> Rule:
    """Makes a rule that replaces `name[start:end]` by `new`.

    Each of `numbers` in that text stands for any number, which the replacement carries over.
    """
    groups: list[str] = []

    def capture(number: re.Match[str]) -> str:
        if number[0] not in numbers:
            return number[0]
        groups.append(number[0])
        return r"(\d+)"

    def refer(number: re.Match[str]) -> str:
        if number[0] not in groups:
            return number[0]
        at = groups.index(number[0])
        groups[at] = "" if groups.count(number[0]) > 1 else number[0]
        return f"\\{at + 1}"

    old, edge = name[start:end], re.compile(r"\b")
    before = r"\b" if _WORD.match(old) and edge.match(name, start) else ""
    after = r"\b" if _WORD.match(old[-1:]) and edge.match(name, end) else ""
    pattern = NUMBER.sub(capture, re.escape(old))
    replacement = NUMBER.sub(refer, new.replace("\\", "\\\\"))
    return Rule(
        ("^" if start == 0 else before) + pattern + ("$" if end == len(name) else after),
        re.sub("^-", r"\\055", replacement),  # or it would be taken for a flag
    )


def _candidates(kind: _KeyGroup, edit: _Edit) -> Iterator[Rule]:
    """Yields rules that make the edit, from the most general to one for this key alone."""
    name, words = kind.name, list(_WORD.finditer(kind.name))
    starts = [edit.start, *(x.start() for x in reversed(words) if x.end() <= edit.start), 0, 0]
    ends = [edit.end, *(x.end() for x in words if x.start() >= edit.end), len(name), len(name)]
    kept = set(NUMBER.findall(name)) & set(NUMBER.findall(kind.target))
    fixed = set(NUMBER.findall(name[edit.start : edit.end]))
    for before, after in _CONTEXTS:
        start, end = starts[before], ends[after]
        if start < end or start in (0, len(name)):
            new = name[start : edit.start] + edit.new + name[edit.end : end]
            yield _rule(name, start, end, new, kept - fixed)
    yield _rule(name, 0, len(name), kind.target, kept)
    yield _rule(name, 0, len(name), kind.target, ())


def _pattern_of(name: str, target: str) -> tuple[str, ...]:
    """`("h.3.fc1", "layers.3.up")` gives `("h.#.fc1", "layers.#.up")`."""
    kept = set(NUMBER.findall(name)) & set(NUMBER.findall(target))
    return tuple(NUMBER.sub(lambda x: "#" if x[0] in kept else x[0], y) for y in (name, target))


class _RuleSearch:
    """A's keys as the rules so far have left them. The arguments are those of `find_rules`.

    `arrived` maps the keys that have reached one of B's to that key. `moving` has the others.
    """

    def __init__(
        self,
        targets: Mapping[Key, Key],
        lone: Collection[Key],
        goals: Collection[Key],
        shared: Collection[Key],
    ) -> None:
        self.moving = {key: key for key in lone}  # to what the rules have made of them
        self.arrived: dict[Key, Key] = {}
        self._targets, self._goals, self._settled = targets, goals, set(shared)
        self._pattern_of = functools.cache(_pattern_of)

    def kinds(self) -> list[_KeyGroup]:
        """Groups the keys yet to reach their known counterparts, largest group first."""
        groups: dict[tuple[str, ...], list[tuple[str, str]]] = {}
        for key, target in self._targets.items():
            is_short = max(len(key.name), len(target.name)) <= LONGEST_NAME
            if is_short and key in self.moving and target not in self._settled:
                names = self.moving[key].name, target.name
                groups.setdefault(self._pattern_of(*names), []).append(names)
        # The last, because the low numbers of the first may be mistaken for those in `fc1`.
        kinds = [
            _KeyGroup(*max(pairs, key=lambda x: (len(x[0]), x)), len(pairs))
            for pairs in groups.values()
        ]
        return sorted(kinds, key=lambda kind: -kind.weight)[:_MAX_KINDS]

    def _renumbers_wrongly(self, moved: dict[Key, Key]) -> bool:
        """Tells whether most keys that arrive would have the right name in the wrong layer."""
        wrong = Counter(
            now != target and NUMBER.split(now.name) == NUMBER.split(target.name)
            for key, now in moved.items()
            if now in self._goals and (target := self._targets.get(key))
        )
        return wrong[True] > wrong[False]

    def apply(self, rule: Rule, kinds: list[_KeyGroup]) -> set[Key]:
        """Applies the rule if it helps, and returns the keys that it changed.

        It changes none if it takes too many keys away from their counterparts, matches a key that
        is settled, or gives two keys one name.
        """
        gains = Counter[bool]()
        for name, target, weight in kinds:
            if (changed := rule(name)) != name:
                gains[_distance(changed, target) < _distance(name, target)] += weight
        matches = re.compile(rule.pattern).search
        if gains[True] <= 4 * gains[False] or any(matches(key.name) for key in self._settled):
            return set()
        moved = {
            key: now._replace(name=rule(now.name))
            for key, now in self.moving.items()
            if matches(now.name)
        }
        after = {*{**self.moving, **moved}.values(), *self._settled}
        if len(after) < len(self.moving) + len(self._settled) or self._renumbers_wrongly(moved):
            return set()
        self.moving.update(moved)
        for key, now in moved.items():
            if now in self._goals:
                self.arrived[key] = self.moving.pop(key)
                self._settled.add(now)
        return set(moved)


def find_rules(
    targets: Mapping[Key, Key],
    lone: Collection[Key],
    goals: Collection[Key],
    shared: Collection[Key],
) -> tuple[list[Rule], dict[Key, Key]]:
    """Returns rules to apply in order, and which of A's `lone` keys they turn into which `goals`.

    `goals` are the keys that only B has. `targets` are the pairs that are known already, from which
    the rules are guessed, and `shared` are the keys that must stay as they are.
    """
    search, tried = _RuleSearch(targets, lone, goals, shared), set()
    found: list[tuple[Rule, set[Key]]] = []
    for _ in range(2 * _MAX_RULES):
        kinds, needs = search.kinds(), Counter[tuple[str, str]]()
        examples: dict[tuple[str, str], tuple[_KeyGroup, _Edit]] = {}
        for kind in kinds:
            for edit in _edits(kind.name, kind.target):
                change = kind.name[edit.start : edit.end], edit.new
                if (change, kind) not in tried:
                    needs[change] += kind.weight
                    examples.setdefault(change, (kind, edit))
        if not needs or len(found) == _MAX_RULES:
            break
        [(change, need)] = needs.most_common(1)
        most_kinds = _MAX_RULES // 2 if search.arrived else _MAX_SINGLE_RULES
        if need < 3 and len(kinds) > most_kinds:
            break
        tried.add((change, examples[change][0]))
        for rule in dict.fromkeys(_candidates(*examples[change])):
            if moved := search.apply(rule, kinds):
                found.append((rule, moved))
                break
    rules = [rule for rule, moved in found if not moved.isdisjoint(search.arrived)]
    if len(rules) < len(found) and _collide(rules, [*lone, *shared]):
        rules = [rule for rule, _ in found]
    return rules, search.arrived


def _collide(rules: list[Rule], keys: list[Key]) -> bool:
    """Tells whether the rules, applied in order, give two of the keys one name."""
    for rule in rules:
        keys = [key._replace(name=rule(key.name)) for key in keys]
        if len(set(keys)) < len(keys):
            return True
    return False
