"""Finds every file that may hold weights, and puts shards together."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .configs import read_json
from .entries import Trouble, blamed_on
from .formats.distributed_files import (
    RANK_OF_SAFETENSORS,
    SHARD,
    is_distributed,
    is_metadata,
    shards_listed_in,
)
from .formats.signatures import GGUF, head_of, is_read, starts_as

_INDEX = re.compile(r"\.(safetensors|bin|pth?)\.index(\.\w+)?\.json$", re.IGNORECASE)
_NUMBERED = re.compile(r"-\d+-of-(\d+)(?=\.)")
_RANK = re.compile(r"__\d+\.metadata")
_BOOKKEEPING = re.compile(r"\.git|\.cache|\.DS_Store|\._.*|__MACOSX|__pycache__")
_WEIGHTS = re.compile(
    r"\.(safetensors|bin|pth?|ckpt|np[yz]|gguf|h5|onnx|msgpack|ot|pb|tflite)$", re.IGNORECASE
)
_NO_WEIGHTS = re.compile(
    r"\.(png|jpe?g|gif|webp|pdf|wav|flac|mp[34]|txt|md|csv|json|ya?ml|log|pyc?|spm)$"
    r"|^(tokenizer|spiece|spm|sentencepiece.*)\.model|\.tfevents\.",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class FileSet:
    """One file, or the shards of one set of weights. `trouble` is set if shards are missing."""

    path: Path  # of the file or of the index; without an index, the shards' name less its numbers
    files: list[Path]
    listed: dict[str, Path]  # the keys that the index promises
    trouble: Trouble | None = None


def _indexed(path: Path) -> FileSet:
    """Reads an index such as model.safetensors.index.json, or raises `Trouble` if it is none."""
    head_of(path)
    index = read_json(path, "an index of shards")
    names = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise Trouble(path, "expected an index of shards, but it has no weight_map of file names")
    paths = {name: path.parent / name for name in set(names.values())}
    return FileSet(
        path, sorted(set(paths.values())), {key: paths[name] for key, name in names.items()}
    )


def _may_hold_weights(path: Path) -> bool:
    """Tells whether a file may hold weights. Any binary one may, unless its name says otherwise."""
    if _WEIGHTS.search(path.name):
        return True
    if not path.is_file():
        return False
    try:
        head = head_of(path)
    except Trouble:
        return not _NO_WEIGHTS.search(path.name)
    if is_read(head):
        return True
    is_binary = b"\0" in head or "\ufffd" in head.decode(errors="replace")[:-1]
    return (is_binary or head.startswith(b"version https://git-lfs")) and not _NO_WEIGHTS.search(
        path.name
    )


def _files_under(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yields the files below a folder.

    It follows links, as of a download cache, but in no circle.
    """
    if (real := folder.resolve()) in ancestors:
        return
    with blamed_on(folder):
        paths = sorted(path for path in folder.iterdir() if not _BOOKKEEPING.fullmatch(path.name))
    for path in paths:
        yield from _files_under(path, (*ancestors, real)) if path.is_dir() else [path]


def _family(path: Path) -> Path:
    """Gives the name that a model's shards share, as `model-*-of-00002.safetensors`."""
    if _RANK.fullmatch(path.name):
        return path.with_name("__*.metadata")
    name = RANK_OF_SAFETENSORS.sub("shard-*", path.name)
    return path.with_name(_NUMBERED.sub(r"-*-of-\1", name))


def _together(family: Path, files: list[Path]) -> FileSet:
    """Makes one set of shards that have no index, and checks that none of them is missing."""
    files = sorted(files, key=lambda path: (len(path.name), path.name))
    expected = int(found[1]) if (found := _NUMBERED.search(files[0].name)) else 1
    present = len({RANK_OF_SAFETENSORS.sub("", path.name) for path in files})
    if present >= expected:
        return FileSet(family, files, {})
    cause = f"one of {expected} shards, of which the folder has {present}"
    return FileSet(family, files, {}, Trouble(files[0], cause))


def _distributed_shards(metadata: Path, files: list[Path]) -> list[Path]:
    try:
        return shards_listed_in(metadata)
    except ValueError:  # reading it says why, once for all of its shards
        return [path for path in files if path.parent == metadata.parent and path.suffix == SHARD]


def _in_folder(folder: Path) -> Iterator[FileSet]:
    """Yields a set for each index, and then for each file or family of shards that none lists."""
    files = list(_files_under(folder))
    indexes = [_indexed(path) for path in files if _INDEX.search(path.name)]
    yield from indexes
    listed = {os.path.normpath(shard) for index in indexes for shard in index.files}
    for path in files:
        if is_metadata(path) and _may_hold_weights(path):
            listed.update(map(os.path.normpath, _distributed_shards(path, files)))
    families: dict[Path, list[Path]] = {}
    for path in files:
        if os.path.normpath(path) not in listed and _may_hold_weights(path):
            families.setdefault(_family(path), []).append(path)
    yield from (_together(*family) for family in families.items())


def files_without_weights(folder: Path) -> dict[str, Path]:
    """Gives the other files below a folder, but for indexes, by their paths within it."""
    files = (path for path in _files_under(folder) if not _INDEX.search(path.name))
    return {str(path.relative_to(folder)): path for path in files if not _may_hold_weights(path)}


def file_sets_of(path: Path) -> list[FileSet]:
    """Lists the sets of files at a path: one for a file, and any number for a folder."""
    if path.is_dir():
        return list(_in_folder(path))
    head, family = head_of(path), _family(path)
    # These shards cannot be understood alone.
    if family != path and (is_distributed(path) or starts_as(head, GGUF)):
        with blamed_on(path.parent):
            return [_together(family, [x for x in path.parent.iterdir() if _family(x) == family])]
    is_json = path.suffix.lower() == ".json" or starts_as(head, rb'(\xef\xbb\xbf)?\s*\{\s*"')
    return [_indexed(path) if is_json and not is_read(head) else FileSet(path, [path], {})]
