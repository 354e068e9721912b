"""One side of a diff, as parts: a model, its optimizer, a copy in another format."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from ..._weights.keys import stripped
from .entries import Entry, Trouble, Unreadable
from .folders import FileSet, file_sets_of
from .formats import read_files
from .formats.distributed_files import METADATA
from .quantized.schemes import attach_scales


@dataclass(frozen=True, eq=False)
class CheckpointPart:
    """One set of tensors and values, from one file or from all of its shards.

    If it could not be read, it is empty and `trouble` says why.
    """

    name: PurePath  # within the folder
    files: list[Path]
    entries: dict[str, Entry] = field(default_factory=dict)
    values: dict[str, object] = field(default_factory=dict)
    trouble: Trouble | None = None

    @property
    def may_hold_tensors(self) -> bool:
        return bool(self.entries or self.trouble)

    @property
    def rank(self) -> tuple[bool, ...]:
        """The key that sorts first what a loader would take from the folder."""
        name = self.name.name.lower()
        return (
            not self.may_hold_tensors,
            isinstance(self.trouble, Unreadable),
            ".safetensors" not in name,
            len(self.files) == 1 and not name.endswith((".json", METADATA)),
            "model" not in name,
        )


def are_equal(a: object, b: object) -> bool:
    """Compares values other than tensors. NaNs and pickled objects are equal if their text is."""
    return a is b or a == b or repr(a) == repr(b)


def _fill(part: CheckpointPart, source: FileSet, prefixes: Sequence[str]) -> None:
    """Adds the contents of the files to the part.

    It raises `Trouble` if two tensors have one key, or if a shard lacks a key that the index lists.
    """
    found = set()
    for path, contents in read_files(source.files):
        for entry in contents.entries:
            found.add((entry.key, path))
            key = stripped(entry.key, prefixes)
            if (first := part.entries.setdefault(key, entry)) is not entry:
                where = "" if first.path == path else f"; the other is in {first.path.name}"
                raise Trouble(path, f"two tensors have the key {key}{where}")
        for key, value in contents.values:
            found.add((key, path))
            earlier = part.values.setdefault(stripped(key, prefixes), value)
            if not are_equal(earlier, value):
                part.values[f"{path.name}/{key}"] = value  # shards that disagree
    for key, path in source.listed.items():
        if (key, path) not in found:
            raise Trouble(source.path, f"lists {key} in {path.name}, which does not have it")


def _read(
    name: PurePath, source: FileSet, prefixes: Sequence[str], dequantize: bool
) -> CheckpointPart:
    part = CheckpointPart(name, source.files, trouble=source.trouble)
    try:
        if source.trouble is None:
            _fill(part, source, prefixes)
            attach_scales(part.entries, dequantize)
    except Trouble as trouble:
        part = CheckpointPart(name, source.files, trouble=trouble)
    return part


def read_checkpoint(path: Path, prefixes: Sequence[str], dequantize: bool) -> list[CheckpointPart]:
    """Lists the parts of a file or a folder, the likeliest to be the model first.

    `prefixes` are stripped from the keys. It raises `Trouble` if no part has a tensor.
    """
    root = path if path.is_dir() else path.parent
    parts = [
        _read(source.path.relative_to(root), source, prefixes, dequantize)
        for source in file_sets_of(path)
    ]
    parts.sort(key=lambda part: (len(part.name.parts), part.rank, len(part.name.name), part.name))
    if not any(part.entries for part in parts):
        empty = "holds no tensors" if parts else "a folder with no file of weights"
        raise next((part.trouble for part in parts if part.trouble), Trouble(path, empty))
    return parts
