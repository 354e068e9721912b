"""What a diff found."""

from dataclasses import dataclass, field
from typing import NamedTuple

from .._weights.keys import Key, Rule
from .order import Oddity
from .pairs import Pair
from .relations import Relation


class Skipped(NamedTuple):
    key: str
    cause: str


class Value(NamedTuple):
    """Something other than a tensor that differs, as text. None where a side lacks it."""

    key: str
    a: str | None
    b: str | None


@dataclass(frozen=True)
class Missing:
    """Keys, and files of a folder, that the other side lacks."""

    every: list[str] = field(default_factory=list)
    unpaired: list[str] = field(default_factory=list)  # those of them that no content matches
    scales: list[str] = field(default_factory=list)  # those of these that --dequantize would apply

    def add_file(self, name: str) -> None:
        self.every.append(name)
        self.unpaired.append(name)


@dataclass(frozen=True)
class Result:
    by_content: bool  # whether a tensor may pass under another key
    pairs: list[Pair] = field(default_factory=list)  # worst first; also those under two keys
    only_in_a: Missing = field(default_factory=Missing)
    only_in_b: Missing = field(default_factory=Missing)
    not_compared: list[Skipped] = field(default_factory=list)
    identical_files: list[str] = field(default_factory=list)  # in formats that are not read
    values: list[Value] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    deinterleaved: list[str] = field(default_factory=list)
    not_interleaved: list[str] = field(default_factory=list)  # though GGUF needs them to be
    oddities: list[Oddity] = field(default_factory=list)
    relations: list[Relation] = field(default_factory=list)
    prefixes: list[str] = field(default_factory=list)  # stripping these would match up keys
    rules: list[Rule] = field(default_factory=list)  # and so would these
    renamed: list[tuple[Key, Key]] = field(default_factory=list)  # those keys: A's, then B's

    @property
    def different(self) -> bool:
        sides = self.only_in_a, self.only_in_b
        is_missing = any(side.unpaired if self.by_content else side.every for side in sides)
        return is_missing or bool(self.oddities) or not all(pair.close for pair in self.pairs)

    @property
    def close(self) -> bool:
        return not self.different and not self.not_compared
