"""Keys, and the flags that change which of them meet."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from ..._weights.keys import Key, Rule
from ..read.checkpoint import CheckpointPart
from ..read.entries import Entry, Trouble

Side = dict[Key, Entry]


def _rename(part: CheckpointPart, rule: Rule) -> None:
    renamed: dict[str, Entry] = {}
    for name, entry in part.entries.items():
        if (first := renamed.setdefault(rule(name), entry)) is not entry:
            raise Trouble(
                entry.path, f"--rename gives {first.key} and {entry.key} the key {rule(name)}"
            )
    part.entries.clear()
    part.entries.update(renamed)


def apply_rules(a: list[CheckpointPart], b: list[CheckpointPart], rules: Sequence[Rule]) -> None:
    """Renames the entries in place, with each rule on A's side, or on B's if no key of A matches.

    On both sides, `attn` to `self_attn` would also change the keys that it aims at. It raises
    `Trouble` if two keys become one.
    """
    for rule in rules:
        is_for_a = any(re.search(rule.pattern, name) for part in a for name in part.entries)
        for part in a if is_for_a else b:
            _rename(part, rule)


def is_ignored(names: Iterable[str], globs: Sequence[str]) -> bool:
    return any(fnmatchcase(name, glob) for name in names for glob in globs)
