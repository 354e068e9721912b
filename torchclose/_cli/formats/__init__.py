"""Each file format through its own library. Suffixes such as .bin and .ckpt say little."""

import re
import stat
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..entries import Contents, Trouble, Unreadable
from .distributed_files import METADATA, SHARD, is_metadata, read_distributed
from .numpy_files import read_npy, read_npz
from .safetensors_files import read_safetensors
from .torch_files import read_legacy_torch, read_torch, records_of

_SHARD = f"a shard of a distributed checkpoint, which is read through the {METADATA} that lists it"
SAFETENSORS, ZIP, NPY = rb".{5}\0\0\0\{", rb"PK", rb"\x93NUMPY"
GGUF, LEGACY = rb"GGUF", rb"\x80.{1,10}\x8a\x0al\xfc\x9c"
_REFUSED = {
    rb"\x80[\x02-\x05]": "a plain pickle, not a torch.save file",
    rb"version https://git-lfs": "a Git LFS pointer, not the file itself; run git lfs pull",
    rb"\x89HDF": "an HDF5 file, which diff does not read",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "a compressed file; unpack it first",
    rb".{257}ustar": "a tar archive; unpack it first",
    rb"(?i:\s*<(!doctype )?html)": "a web page, not the file that it shows; download it again",
}


@contextmanager
def blamed_on(path: Path) -> Iterator[None]:
    try:
        yield
    except (Trouble, ModuleNotFoundError):
        raise
    except Exception as error:
        raise Trouble(path, error) from None


def head_of(path: Path) -> bytes:
    with blamed_on(path):
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):  # merely opening a pipe can wait for ever
            kind = {stat.S_IFIFO: "pipe", stat.S_IFDIR: "folder", stat.S_IFSOCK: "socket"}
            raise ValueError(
                f"a {kind.get(stat.S_IFMT(mode), 'device')}, but only a regular file can be mapped"
            )
        with path.open("rb") as file:
            return file.read(4096)


def starts_as(head: bytes, *signatures: bytes) -> bool:
    return any(re.match(signature, head, re.DOTALL) for signature in signatures)


def _read_zip(path: Path) -> Contents:
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise ValueError("a truncated or damaged torch.save or .npz file") from None
    with archive:
        if min((record.header_offset for record in archive.infolist()), default=0) > 0:
            raise Unreadable(path, f"several archives in a row, as in {_SHARD}")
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


def _read_gguf(path: Path) -> Contents:
    try:
        from .gguf_files import read_gguf
    except ModuleNotFoundError:
        raise Unreadable(
            path, "a GGUF file, which needs the package gguf: pip install gguf"
        ) from None
    return read_gguf(path)


_READERS = {
    SAFETENSORS: read_safetensors,
    ZIP: _read_zip,
    NPY: read_npy,
    GGUF: _read_gguf,
    LEGACY: read_legacy_torch,
}


def is_read(head: bytes) -> bool:
    return starts_as(head, SAFETENSORS, ZIP + rb"\x03\x04", NPY, GGUF + rb"[\0-\3]", LEGACY)


def read_file(path: Path) -> Contents:
    head = head_of(path)
    if path.suffix == SHARD:
        raise Unreadable(path, _SHARD)
    with blamed_on(path):
        if is_metadata(path):
            return read_distributed(path)
        for signature, read in _READERS.items():
            if starts_as(head, signature):
                return read(path)
    if not head:
        raise Trouble(path, "an empty file")
    causes = (cause for signature, cause in _REFUSED.items() if starts_as(head, signature))
    raise Unreadable(path, next(causes, "not a safetensors, torch.save, GGUF, .npy or .npz file"))
