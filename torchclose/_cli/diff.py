"""Compares two checkpoints, a pair of tensors at a time."""

import filecmp
import reprlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .._weights.keys import Key, Rule, labelled
from .checkpoint import CheckpointPart, are_equal, read_checkpoint
from .entries import Entry, Trouble, Unreadable
from .keys import Side, apply_rules, is_ignored
from .matching import Match, match_parts
from .pairs import Flags
from .result import Missing, Result, Skipped, Value
from .tensors import compare_sides

_ABSENT = object()
_EXTRA = "a tensor outside state_dict()"
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 60


class Naming(NamedTuple):
    """The flags about keys."""

    prefixes: Sequence[str]
    rules: Sequence[Rule]
    ignored: Sequence[str]


def _differing_values(match: Match, globs: Sequence[str]) -> Iterator[Value]:
    a, b = ({} if part is None else part.values for part in (match.a, match.b))
    for key in {**a, **b}:
        x, y = a.get(key, _ABSENT), b.get(key, _ABSENT)
        if is_ignored((key, labelled(match.label, key)), globs):
            continue
        if not are_equal(x, y):
            shown = (None if value is _ABSENT else _SHORT.repr(value) for value in (x, y))
            yield Value(labelled(match.label, key), *shown)


def _have_the_same_bytes(a: CheckpointPart, b: CheckpointPart) -> bool:
    if not all(isinstance(part.trouble, Unreadable) for part in (a, b)):
        return False
    filecmp.clear_cache()
    return len(a.files) == len(b.files) and all(
        x.is_file() and y.is_file() and filecmp.cmp(x, y, shallow=False)
        for x, y in zip(a.files, b.files, strict=True)
    )


def _add_unread(result: Result, match: Match, unread: CheckpointPart) -> None:
    if match.a and match.b and _have_the_same_bytes(match.a, match.b):
        result.identical_files.append(str(unread.name))
    else:
        result.not_compared.append(Skipped(str(unread.name), str(unread.trouble)))


def _add_lone_parts(
    result: Result, only: Missing, own: list[CheckpointPart], other: list[CheckpointPart]
) -> None:
    """For the parts of each side that found no partner."""
    unread = {part.name.parent: part.name for part in other if part.trouble}
    for part in own:
        if part.entries and part.name.parent in unread:
            cause = f"its counterpart may be {unread[part.name.parent]}, which was not read"
            result.not_compared.append(Skipped(str(part.name), cause))
        elif part.entries:
            only.add_file(str(part.name))


def _named_like(own: dict[str, Entry], other: dict[str, Entry]) -> dict[str, Entry]:
    """Gives a lone, nameless tensor the key of the other side's only tensor."""
    return dict.fromkeys(other, own[""]) if list(own) == [""] and len(other) == 1 else own


def _add_keys(
    result: Result, sides: tuple[Side, Side], at: int, match: Match, globs: Sequence[str]
) -> None:
    assert match.a and match.b
    a = _named_like(match.a.entries, match.b.entries)
    b = _named_like(match.b.entries, match.a.entries)
    ignored = {
        name: None
        for name, entry in (*a.items(), *b.items())
        for alias in {name, entry.key}
        if is_ignored((alias, labelled(match.label, alias)), globs)
    }
    result.ignored.extend(labelled(match.label, name) for name in ignored)
    for side, own, other in (sides[0], a, b), (sides[1], b, a):
        for name, entry in own.items():
            if name in ignored:
                continue
            if entry.is_extra and name not in other:
                texts = (_EXTRA, None) if own is a else (None, _EXTRA)
                result.values.append(Value(labelled(match.label, name), *texts))
            else:
                side[Key(at, match.label, name)] = entry


def _read(result: Result, path: Path, naming: Naming, dequantize: bool) -> list[CheckpointPart]:
    parts = []
    for part in read_checkpoint(path, naming.prefixes, dequantize):
        if path.is_dir() and is_ignored([str(part.name)], naming.ignored):
            result.ignored.extend({str(part.name)} - set(result.ignored))
            continue
        parts.append(part)
    if not any(part.entries for part in parts):
        raise Trouble(path, "--ignore leaves no file with tensors")
    return parts


def diff(a: Path, b: Path, naming: Naming, flags: Flags) -> Result:
    result, lone = Result(flags.by_content), []
    in_a, in_b = (_read(result, path, naming, flags.dequantize) for path in (a, b))
    apply_rules(in_a, in_b, naming.rules)
    sides: tuple[Side, Side] = {}, {}
    for at, match in enumerate(match_parts(in_a, in_b, not a.is_dir(), not b.is_dir())):
        present = [part for part in (match.a, match.b) if part is not None]
        if unread := [part for part in present if part.trouble]:
            _add_unread(result, match, unread[0])
        else:
            result.values.extend(_differing_values(match, naming.ignored))
            if match.a and match.b:
                _add_keys(result, sides, at, match, naming.ignored)
        if len(present) == 1 and present[0].may_hold_tensors:
            lone.append(match)
    compare_sides(result, *sides, flags)
    lone_in_a, lone_in_b = [m.a for m in lone if m.a], [m.b for m in lone if m.b]
    _add_lone_parts(result, result.only_in_a, lone_in_a, lone_in_b)
    _add_lone_parts(result, result.only_in_b, lone_in_b, lone_in_a)
    if result.close and not result.pairs:
        cause = "--ignore leaves" if result.ignored else "its state_dict() has"
        raise Trouble(a, f"{cause} no tensor to compare")
    return result
