"""The names under which tensors are matched, and the changes that make two names meet."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

NUMBER = re.compile(r"\d+")
LONGEST_NAME = 300  # aligning two names takes time that grows with the square of their length


def labelled(label: str, name: str) -> str:
    return "/".join(filter(None, (label, name)))


class Key(NamedTuple):
    part: int  # tensors meet only within one part
    label: str  # shown before the name; the search does not read it
    name: str

    def __str__(self) -> str:
        return labelled(self.label, self.name)


class Rule(NamedTuple):
    """The arguments of `re.sub`."""

    pattern: str
    replacement: str

    def __call__(self, name: str) -> str:
        return re.sub(self.pattern, self.replacement, name)


def stripped(name: str, prefixes: Sequence[str]) -> str:
    for prefix in prefixes:
        name = name.removeprefix(prefix)
    return name


def likeness(a: Key, b: Key) -> float:
    return SequenceMatcher(
        None, a.name[-LONGEST_NAME:], b.name[-LONGEST_NAME:], autojunk=False
    ).ratio()
