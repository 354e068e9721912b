"""Compares two checkpoints, a pair of tensors at a time."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..._weights.keys import Key, Rule, labelled
from ..read.checkpoint import CheckpointPart, read_checkpoint
from ..read.configs import model_config
from ..read.entries import Entry, Trouble, Unreadable
from .comparing import Skipped
from .files import PartMatch, match_parts
from .flags import Flags
from .naming import Side, apply_rules, is_ignored
from .other_files import compare_other_files, have_the_same_bytes, values_to_compare
from .result import Missing, Result
from .tensors import compare_sides
from .values import DifferentValue, differing_values

_EXTRA = "a tensor outside state_dict()"


class Naming(NamedTuple):
    """The values of --strip-prefix, --rename and --ignore."""

    prefixes: Sequence[str]
    rules: Sequence[Rule]
    ignored: Sequence[str]


def _have_the_same_bytes(a: CheckpointPart, b: CheckpointPart) -> bool:
    """Tells whether two parts in formats that are not read consist of identical files."""
    if not all(isinstance(part.trouble, Unreadable) for part in (a, b)):
        return False
    return len(a.files) == len(b.files) and all(map(have_the_same_bytes, a.files, b.files))


def _add_unread(result: Result, match: PartMatch, unread: CheckpointPart) -> None:
    """Reports a part that could not be read: as identical to its partner, or as not compared."""
    if match.a and match.b and _have_the_same_bytes(match.a, match.b):
        result.identical_files.append(str(unread.name))
    else:
        result.not_compared.append(Skipped(str(unread.name), str(unread.trouble)))


def _add_lone_parts(
    result: Result, only: Missing, own: list[CheckpointPart], other: list[CheckpointPart]
) -> None:
    """Reports one side's parts that found no partner. `other` are those of the other side.

    A part is not called missing if an unread file in the same folder may be its counterpart.
    """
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


def _uncounted(own: dict[str, Entry], other: dict[str, Entry]) -> set[str]:
    """Names a pickled module's tensors outside its state_dict(), if only that is compared."""
    has_modules = any(entry.module is not None for entry in other.values())
    plain = {x.module for name, x in own.items() if name in other and other[name].module is None}
    extras = {name: x for name, x in own.items() if x.is_extra and name not in other}
    return {name for name, x in extras.items() if not has_modules or x.module in plain}


def _add_keys(
    result: Result, sides: tuple[Side, Side], at: int, match: PartMatch, globs: Sequence[str]
) -> None:
    """Adds the entries of two matched parts to `sides`, but for those that do not count."""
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
        uncounted = _uncounted(own, other)
        for name, entry in own.items():
            if name in ignored:
                continue
            if name in uncounted:
                texts = (_EXTRA, None) if own is a else (None, _EXTRA)
                result.values.append(DifferentValue(labelled(match.label, name), *texts))
            else:
                side[Key(at, match.label, name)] = entry


def _read(result: Result, path: Path, naming: Naming, dequantize: bool) -> list[CheckpointPart]:
    """Reads the parts of one side, without the files that --ignore names."""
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
    """Compares the file or folder `a` with the reference `b`.

    A tensor or a part that cannot be read is listed in the result's `not_compared`. It raises
    `Trouble` if a whole side cannot be read, or if no tensor is left to compare.
    """
    result, lone = Result(flags.by_content), []
    in_a, in_b = (_read(result, path, naming, flags.dequantize) for path in (a, b))
    apply_rules(in_a, in_b, naming.rules)
    sides: tuple[Side, Side] = {}, {}
    for at, match in enumerate(match_parts(in_a, in_b, not a.is_dir(), not b.is_dir())):
        present = [part for part in (match.a, match.b) if part is not None]
        if unread := [part for part in present if part.trouble]:
            _add_unread(result, match, unread[0])
        elif match.a and match.b:
            values = values_to_compare(a, match.a, b, match.b)
            result.values.extend(differing_values(match.label, *values, naming.ignored))
            _add_keys(result, sides, at, match, naming.ignored)
        else:
            x, y = (part.values if part else {} for part in (match.a, match.b))
            result.values.extend(differing_values(match.label, x, y, naming.ignored))
        if len(present) == 1 and present[0].may_hold_tensors:
            lone.append(match)
    if a.is_dir() and b.is_dir():
        compare_other_files(result, a, b, naming.ignored, flags.dequantize)
    configs = (model_config(a), model_config(b)) if flags.by_content else ({}, {})
    compare_sides(result, *sides, flags, configs)
    lone_in_a, lone_in_b = [m.a for m in lone if m.a], [m.b for m in lone if m.b]
    _add_lone_parts(result, result.only_in_a, lone_in_a, lone_in_b)
    _add_lone_parts(result, result.only_in_b, lone_in_b, lone_in_a)
    if result.close and not result.pairs:
        cause = "--ignore leaves" if result.ignored else "its state_dict() has"
        raise Trouble(a, f"{cause} no tensor to compare")
    return result
