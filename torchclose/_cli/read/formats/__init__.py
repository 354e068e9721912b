"""Chooses the reader for a file, and reads on until the file ends."""

import itertools
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..entries import Contents, Entry, Opaque, Trouble, Unreadable, blamed_on, mapped
from .distributed_files import METADATA, SHARD, is_distributed, read_distributed
from .numpy_files import read_npy, read_npz
from .old_torch_files import read_legacy_torch, read_tar
from .safetensors_files import read_safetensors
from .signatures import GGUF, LEGACY, NPY, SAFETENSORS, TAR, ZIP, head_of, starts_as, why_unread
from .torch_files import read_torch, records_of

_SHARD = f"a shard of a distributed checkpoint, which is read through the {METADATA} that lists it"
_END_OF_ZIP, _END_OF_ZIP_BYTES = b"PK\5\6", 22


def _read_zip(path: Path) -> Contents:
    """Reads a torch.save or an .npz archive, and says what any other archive is."""
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        cause = "a truncated or damaged torch.save or .npz file, or one with more appended to it"
        raise ValueError(cause) from None
    with archive:
        if min((record.header_offset for record in archive.infolist()), default=0) > 0:
            raise Unreadable(path, "several archives in a row; save each to a file of its own")
        end = path.stat().st_size - len(archive.comment) - _END_OF_ZIP_BYTES
        if not head_of(path, end).startswith(_END_OF_ZIP):
            raise Unreadable(path, "an archive with more appended to it")
        names = records_of(archive)
        if "constants.pkl" in names:
            raise Unreadable(path, "a TorchScript model, which holds code; save its state_dict()")
        if "data.pkl" in names:
            return read_torch(path, archive)
        if all(name.endswith(".npy") for name in names):
            return read_npz(path, archive)
    if "archive_format" in names:
        raise Unreadable(path, "an exported program, which holds code; save its state_dict")
    raise Unreadable(path, "a zip archive, but neither a torch.save nor an .npz file")


_READERS = {
    SAFETENSORS: read_safetensors,
    ZIP: _read_zip,
    NPY: read_npy,
    LEGACY: read_legacy_torch,
    TAR: read_tar,
}
_APPENDED = {NPY: read_npy, LEGACY: read_legacy_torch}


def _read_rest(path: Path, start: int) -> Contents:
    """Reads the save that begins at `start`. Bytes of an unknown format become one opaque entry."""
    head = head_of(path, start)
    for signature, read in _APPENDED.items():
        if starts_as(head, signature):
            return read(path, start)
    rest = mapped(path, start, path.stat().st_size - start)
    if not rest.numpy().any():  # padding
        return Contents([])
    unread = Opaque("bytes", (), rest, "the format of what was appended is not read")
    return Contents([Entry("", path, lambda: unread)])


def _with_appended(path: Path, contents: Contents) -> Contents:
    """Adds the saves that follow the first in one file. The keys of the second start with `#2`."""
    end = contents.end
    for count in itertools.count(2):
        if end is None or end >= path.stat().st_size:
            break
        more = _read_rest(path, end)
        end = more.end
        for entry in more.entries:
            contents.entries.append(replace(entry, key=f"#{count}.{entry.key}".removesuffix(".")))
        contents.values.extend((f"#{count}.{key}".removesuffix("."), x) for key, x in more.values)
    return contents


def _read_file(path: Path) -> Contents:
    head = head_of(path)
    if path.suffix == SHARD:
        raise Unreadable(path, _SHARD)
    for signature, read in _READERS.items():
        if starts_as(head, signature):
            return read(path)
    raise Unreadable(path, why_unread(head)) if head else Trouble(path, "an empty file")


def _read_gguf(paths: list[Path]) -> list[Contents]:
    try:
        from .gguf_files import read_gguf
    except ModuleNotFoundError:
        cause = "a GGUF file, which needs the package gguf: pip install gguf"
        raise Unreadable(paths[0], cause) from None
    return read_gguf(paths)


def read_files(paths: list[Path]) -> Iterator[tuple[Path, Contents]]:
    """Yields the contents of one file, or of each shard of one set of weights, with its path.

    A distributed checkpoint gives one item for all of its files. It raises `Trouble` for a file
    that cannot be read.
    """
    if not paths:
        return
    is_gguf = starts_as(head_of(paths[0]), GGUF)
    if is_distributed(paths[0]):
        yield paths[0], read_distributed(paths)
        return
    already_read = _read_gguf(paths) if is_gguf else [None] * len(paths)
    for path, contents in zip(paths, already_read, strict=True):
        with blamed_on(path):
            whole = _with_appended(path, contents or _read_file(path))
        yield path, whole
