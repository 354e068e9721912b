"""Decides which part of A is compared with which of B."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

from ..read.checkpoint import CheckpointPart
from ..read.formats.distributed_files import is_distributed


class PartMatch(NamedTuple):
    """A part of A and the part of B to compare it with. One is None if there is no partner."""

    label: str  # goes before the keys in the report
    a: CheckpointPart | None
    b: CheckpointPart | None


def _by_name(
    own: list[CheckpointPart], other: list[CheckpointPart]
) -> Iterator[tuple[CheckpointPart, CheckpointPart]]:
    """Pairs parts whose files have the same name, or else the same but for the suffix."""
    names = {part.name.name: part for part in other}
    stems = {part.name.stem: part for part in reversed(other) if part.trouble is None}
    for part in own:
        partner = names.get(part.name.name) or (None if part.trouble else stems.get(part.name.stem))
        if partner is not None:
            yield part, partner


def _format(part: CheckpointPart) -> tuple[object, ...]:
    return any(map(is_distributed, part.files)), *part.name.suffixes[-2:]


def _model_folder(part: CheckpointPart) -> PurePath:
    """Gives the folder whose model the part belongs to, which is mostly its own.

    HuggingFaceStorageWriter leaves the ranks' files in `sharded`, below the model that it makes.
    """
    is_below = part.name.parent.name == "sharded" and any(map(is_distributed, part.files))
    return part.name.parents[is_below]


def _copies(
    own: list[CheckpointPart],
    model: CheckpointPart,
    pairs: list[tuple[CheckpointPart, CheckpointPart]],
) -> Iterator[CheckpointPart]:
    """Yields the parts left over that hold the other side's `model`, one for each format."""
    taken = {part for part, _ in pairs}
    formats = {_format(part) for part, partner in pairs if partner is model}
    for part in own:
        shared = (part.entries.keys() & model.entries.keys()) - {""}
        format = _format(part)
        if part not in taken and format not in formats and 2 * len(shared) > len(part.entries):
            formats.add(format)
            yield part


def _pair_up(
    a: list[CheckpointPart], b: list[CheckpointPart]
) -> list[tuple[CheckpointPart, CheckpointPart]]:
    """Pairs the parts of one folder. The first of each side is its model, and may pair often."""
    pairs = [*_by_name(a, b), *((x, y) for y, x in _by_name(b, a))]
    if a and b:
        is_free = not any(x is a[0] or y is b[0] for x, y in pairs)
        has_a_name = any(a[0].entries) or any(b[0].entries) or len(a) == len(b) == 1
        if is_free and has_a_name and a[0].may_hold_tensors and b[0].may_hold_tensors:
            pairs.append((a[0], b[0]))
        pairs += [(x, b[0]) for x in list(_copies(a, b[0], pairs))]
        pairs += [(a[0], y) for y in list(_copies(b, a[0], [(y, x) for x, y in pairs]))]
    return list(dict.fromkeys(pairs))


def _is_plainly_the_model(part: CheckpointPart, parts: list[CheckpointPart]) -> bool:
    """Tells whether the part ranks above all others, so that its keys need no file name."""
    return part is parts[0] and (len(parts) == 1 or parts[1].rank != part.rank)


def match_parts(
    a: list[CheckpointPart], b: list[CheckpointPart], a_is_file: bool, b_is_file: bool
) -> Iterator[PartMatch]:
    """Yields the pairs of parts, folder by folder, and each part that has no partner."""
    folders: dict[PurePath, tuple[list[CheckpointPart], list[CheckpointPart]]] = defaultdict(
        lambda: ([], [])
    )
    for side, (own, other, is_file) in enumerate(((a, b, a_is_file), (b, a, b_is_file))):
        # A file that was named stands beside the other side's model, wherever that is.
        model_folder = _model_folder(next(part for part in other if part.entries))
        for part in own:
            folders[model_folder if is_file else _model_folder(part)][side].append(part)
    for folder, (in_a, in_b) in folders.items():
        pairs = _pair_up(in_a, in_b)
        for x, y in pairs:
            sides = (x, in_a), (y, in_b)
            names = [part.name for part, parts in sides if not _is_plainly_the_model(part, parts)]
            yield PartMatch("/".join((names[0] if names else folder).parts), x, y)
        taken = {part for pair in pairs for part in pair}
        yield from (PartMatch(str(part.name), part, None) for part in in_a if part not in taken)
        yield from (PartMatch(str(part.name), None, part) for part in in_b if part not in taken)
