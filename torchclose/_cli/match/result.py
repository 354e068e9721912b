"""What a diff found."""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._weights.keys import Key, Rule
from .comparing import Pair, Skipped
from .tolerance import flags_that_pass
from .values import DifferentValue


class Relation(NamedTuple):
    """Keys of A and of B that hold the same values under other names.

    A "fused" one has one key in `a` and its pieces in `b`, and a "split" one has the reverse.
    """

    kind: str  # renamed, fused, split, tied, swapped or moved
    a: tuple[Key, ...]
    b: tuple[Key, ...]
    dim: int | None = None  # along which pieces lie
    is_transposed: bool = False  # each matrix of the whole, before it is cut
    alternates: bool = False  # the pieces take turns

    @property
    def edges(self) -> list[tuple[Key, Key]]:
        return list(itertools.product(self.a, self.b))


class KeyedPair(NamedTuple):
    """A pair with its keys. The key of a fused weight stands in the pair of each of its pieces."""

    a: Key
    b: Key
    pair: Pair

    @property
    def name(self) -> str:
        """The tensor's name in A, with the slice if it is a piece."""
        return self.pair.key_in_a or self.pair.key


class Anomaly(NamedTuple):
    """A tensor that was paired, but whose name, place or layout contradicts the others."""

    key: str
    finding: str


class PassedOver(NamedTuple):
    """A file without weights that differs, or is only in "A" or "B". It decides nothing."""

    file: str
    only_in: str | None


@dataclass(frozen=True)
class Missing:
    """The keys, and the files of a folder, that only one side has."""

    every: list[str] = field(default_factory=list)
    unpaired: list[str] = field(default_factory=list)  # those of them that no content matches
    scales: list[str] = field(default_factory=list)  # those of these that --dequantize would apply

    def add_file(self, name: str) -> None:
        self.every.append(name)
        self.unpaired.append(name)


@dataclass(frozen=True)
class Result:
    """All that a diff found, from which the text and the JSON are made.

    It is `different`, or `close`, or neither if nothing differs but something was not compared.
    """

    by_content: bool  # whether a tensor may pass under another key
    pairs: list[Pair] = field(default_factory=list)  # worst first; also those under two keys
    only_in_a: Missing = field(default_factory=Missing)
    only_in_b: Missing = field(default_factory=Missing)
    not_compared: list[Skipped] = field(default_factory=list)
    identical_files: list[str] = field(default_factory=list)  # in formats that are not read
    passed_over: list[PassedOver] = field(default_factory=list)
    values: list[DifferentValue] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    deinterleaved: list[str] = field(default_factory=list)
    not_interleaved: list[str] = field(default_factory=list)  # though GGUF needs them to be
    anomalies: list[Anomaly] = field(default_factory=list)
    doubts: list[Anomaly] = field(default_factory=list)  # these are no differences
    relations: list[Relation] = field(default_factory=list)
    prefixes: list[str] = field(default_factory=list)  # stripping these would match up keys
    rules: list[Rule] = field(default_factory=list)  # and so would these
    renamed: list[tuple[Key, Key]] = field(default_factory=list)  # those keys: A's, then B's

    @property
    def different(self) -> bool:
        sides = self.only_in_a, self.only_in_b
        is_missing = any(side.unpaired if self.by_content else side.every for side in sides)
        return (
            is_missing
            or bool(self.anomalies)
            or any(value.counts for value in self.values)
            or not all(pair.close for pair in self.pairs)
        )

    @property
    def rows(self) -> list[Pair]:
        """The pairs with mismatches, but for swapped ones, of which their own line says all."""
        swapped = {str(key) for x in self.relations if x.kind == "swapped" for key in x.b}
        return [x for x in self.pairs if x.comparison is not None and x.key not in swapped]

    @property
    def tolerance_flags(self) -> list[str]:
        """The arguments, such as `["--rtol", "0.002"]`, under which the near misses would pass."""
        misses = [pair.near_miss for pair in self.pairs if pair.near_miss]
        return flags_that_pass(misses, [pair.tolerance for pair in self.pairs])

    @property
    def close(self) -> bool:
        return not self.different and not self.not_compared
