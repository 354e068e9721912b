"""The names under which tensors are matched, and the changes that make two names meet."""

import functools
import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

NUMBER = re.compile(r"\d+")
INDEX = re.compile(r"(?<![^._/-])\d{1,18}")  # of a layer or an expert: not the number in fc1
LONGEST_NAME = 300  # aligning two names takes time that grows with the square of their length


def labelled(label: str, name: str) -> str:
    return "/".join(filter(None, (label, name)))


class Key(NamedTuple):
    part: int  # tensors meet only within one part
    label: str  # shown before the name; the search does not read it
    name: str

    def __str__(self) -> str:
        return labelled(self.label, self.name)

    @property
    def indices(self) -> tuple[int, ...]:
        return tuple(map(int, INDEX.findall(self.name)))

    @property
    def family(self) -> "Key":
        """The same for every layer: `h.*.fc1` for `h.3.fc1`."""
        return self._replace(name=INDEX.sub("*", self.name))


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


@functools.lru_cache(maxsize=4096)
def likeness(a: Key, b: Key) -> float:
    return SequenceMatcher(
        None, a.name[-LONGEST_NAME:], b.name[-LONGEST_NAME:], autojunk=False
    ).ratio()
