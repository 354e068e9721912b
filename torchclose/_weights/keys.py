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
    """`("unet", "conv.weight")` gives `unet/conv.weight`. An empty string is left out."""
    return "/".join(filter(None, (label, name)))


class Key(NamedTuple):
    """The name of a tensor, within one part of a checkpoint, such as its model or its optimizer."""

    part: int  # tensors meet only within one part
    label: str  # shown before the name; the search does not read it
    name: str

    def __str__(self) -> str:
        return labelled(self.label, self.name)

    @property
    def indices(self) -> tuple[int, ...]:
        """The numbers of its layer and its expert: (3, 7) for `h.3.experts.7.fc1`."""
        return tuple(map(int, INDEX.findall(self.name)))

    @property
    def family(self) -> "Key":
        """The key with a star for each index, and so the same in every layer: `h.*.fc1`."""
        return self._replace(name=INDEX.sub("*", self.name))


class Rule(NamedTuple):
    """A renaming of keys, as the arguments of `re.sub`."""

    pattern: str
    replacement: str

    def __call__(self, name: str) -> str:
        return re.sub(self.pattern, self.replacement, name)


def stripped(name: str, prefixes: Sequence[str]) -> str:
    """Removes each of the prefixes in turn, where the name starts with it."""
    for prefix in prefixes:
        name = name.removeprefix(prefix)
    return name


@functools.lru_cache(maxsize=4096)
def likeness(a: Key, b: Key) -> float:
    """Rates how alike the two names are, from 0 to 1."""
    return SequenceMatcher(
        None, a.name[-LONGEST_NAME:], b.name[-LONGEST_NAME:], autojunk=False
    ).ratio()
