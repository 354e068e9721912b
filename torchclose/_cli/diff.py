"""Compares two checkpoints, a pair of tensors at a time."""

import filecmp
import os
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from .checkpoint import Part, read_checkpoint
from .entries import Entry, Trouble, Unreadable, one_line
from .matching import Match, common_prefixes, match_parts
from .pairs import Pair, Settings, compare_pair

_ABSENT = object()
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 60


class Skipped(NamedTuple):
    key: str
    cause: str


class Value(NamedTuple):
    """Something other than a tensor that differs, as text. None where a side lacks it."""

    key: str
    a: str | None
    b: str | None


@dataclass(frozen=True)
class Result:
    pairs: list[Pair] = field(default_factory=list)  # worst first
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)
    not_compared: list[Skipped] = field(default_factory=list)
    identical_files: list[str] = field(default_factory=list)  # in formats that are not read
    values: list[Value] = field(default_factory=list)
    prefixes: list[str] = field(default_factory=list)  # stripping these would match up keys

    @property
    def different(self) -> bool:
        return bool(self.only_in_a or self.only_in_b) or not all(pair.close for pair in self.pairs)

    @property
    def close(self) -> bool:
        return not self.different and not self.not_compared


def _labelled(label: str, key: str) -> str:
    return "/".join(filter(None, (label, key)))


def _differing_values(match: Match) -> Iterator[Value]:
    a, b = ({} if part is None else part.values for part in (match.a, match.b))
    for key in {**a, **b}:
        x, y = a.get(key, _ABSENT), b.get(key, _ABSENT)
        if x != y and repr(x) != repr(y):  # the text, for NaN
            shown = (None if value is _ABSENT else _SHORT.repr(value) for value in (x, y))
            yield Value(_labelled(match.label, key), *shown)


def _have_the_same_bytes(a: Part, b: Part) -> bool:
    if not all(isinstance(part.trouble, Unreadable) for part in (a, b)):
        return False
    filecmp.clear_cache()
    return len(a.files) == len(b.files) and all(
        x.is_file() and y.is_file() and filecmp.cmp(x, y, shallow=False)
        for x, y in zip(a.files, b.files, strict=True)
    )


def _add_unread(result: Result, match: Match, unread: Part) -> None:
    if match.a and match.b and _have_the_same_bytes(match.a, match.b):
        result.identical_files.append(str(unread.name))
    else:
        result.not_compared.append(Skipped(str(unread.name), str(unread.trouble)))


def _add_lone_parts(result: Result, only: list[str], own: list[Part], other: list[Part]) -> None:
    """For the parts of each side that found no partner."""
    unread = {part.name.parent: part.name for part in other if part.trouble}
    for part in own:
        if part.entries and part.name.parent in unread:
            cause = f"its counterpart may be {unread[part.name.parent]}, which was not read"
            result.not_compared.append(Skipped(str(part.name), cause))
        elif part.entries:
            only.append(str(part.name))


def _named_like(own: dict[str, Entry], other: dict[str, Entry]) -> dict[str, Entry]:
    """Gives a lone, nameless tensor the key of the other side's only tensor."""
    return dict.fromkeys(other, own[""]) if list(own) == [""] and len(other) == 1 else own


def _add_keys(
    result: Result, label: str, a: dict[str, Entry], b: dict[str, Entry]
) -> list[tuple[str, tuple[Entry, Entry]]]:
    """Returns the entries that both sides have."""
    a, b = _named_like(a, b), _named_like(b, a)
    only_in_a, only_in_b = sorted(a.keys() - b), sorted(b.keys() - a)
    result.only_in_a.extend(_labelled(label, key) for key in only_in_a)
    result.only_in_b.extend(_labelled(label, key) for key in only_in_b)
    prefixes = common_prefixes(only_in_a, only_in_b)
    result.prefixes.extend(prefix for prefix in prefixes if prefix not in result.prefixes)
    return [(_labelled(label, key), (a[key], b[key])) for key in a if key in b]


def diff(a: Path, b: Path, prefixes: Sequence[str], settings: Settings) -> Result:
    parts = read_checkpoint(a, prefixes), read_checkpoint(b, prefixes)
    result, shared, lone = Result(), [], []
    for match in match_parts(*parts, not a.is_dir(), not b.is_dir()):
        present = [part for part in (match.a, match.b) if part is not None]
        has_tensors = any(part.may_hold_tensors for part in present)
        if has_tensors and (unread := [part for part in present if part.trouble]):
            _add_unread(result, match, unread[0])
        else:
            result.values.extend(_differing_values(match))
            if match.a and match.b:
                shared += _add_keys(result, match.label, match.a.entries, match.b.entries)
        if has_tensors and len(present) == 1:
            lone.append(match)
    lone_in_a, lone_in_b = [m.a for m in lone if m.a], [m.b for m in lone if m.b]
    _add_lone_parts(result, result.only_in_a, lone_in_a, lone_in_b)
    _add_lone_parts(result, result.only_in_b, lone_in_b, lone_in_a)

    for key, entries in tqdm(shared, unit="tensor", leave=False, disable=not os.isatty(2)):
        try:
            result.pairs.append(compare_pair(key, entries, settings))
        except Trouble as trouble:
            result.not_compared.append(Skipped(key, str(trouble)))
        except (ValueError, RuntimeError, MemoryError) as error:
            cause = f"{entries[0].path} and {entries[1].path}: {one_line(error)}"
            result.not_compared.append(Skipped(key, cause))
    result.pairs.sort(key=lambda pair: (pair.rank(), pair.key))
    return result
