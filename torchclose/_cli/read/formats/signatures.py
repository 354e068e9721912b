"""Tells a file's format by its first bytes. Suffixes such as .bin and .ckpt say little."""

import re
import stat
from pathlib import Path

from ..entries import blamed_on

SAFETENSORS, ZIP, NPY, GGUF = rb".{5}\0\0\0\{", rb"PK", rb"\x93NUMPY", rb"GGUF"
TAR = rb".{257}ustar"
# torch.save's magic number: in binary, and as pickle protocols 0 and 1 spell it.
LEGACY = rb"\x80.{1,10}\x8a\x0al\xfc\x9c|L119547037146038801333356L"
_REFUSED = {
    rb"\x80[\x02-\x05]": "a plain pickle, not a torch.save file",
    rb"version https://git-lfs": "a Git LFS pointer, not the file itself; run git lfs pull",
    rb"\x89HDF": "an HDF5 file, which diff does not read",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "a compressed file; unpack it first",
    rb"(?i:\s*<(!doctype )?html)": "a web page, not the file that it shows; download it again",
}


def head_of(path: Path, start: int = 0) -> bytes:
    """Reads up to 4096 bytes from `start`. It raises `Trouble` unless the file is a regular one."""
    with blamed_on(path):
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):  # merely opening a pipe can wait for ever
            kind = {stat.S_IFIFO: "pipe", stat.S_IFDIR: "folder", stat.S_IFSOCK: "socket"}
            raise ValueError(
                f"a {kind.get(stat.S_IFMT(mode), 'device')}, but only a regular file can be mapped"
            )
        with path.open("rb") as file:
            file.seek(start)
            return file.read(4096)


def starts_as(head: bytes, *signatures: bytes) -> bool:
    return any(re.match(signature, head, re.DOTALL) for signature in signatures)


def is_read(head: bytes) -> bool:
    """Tells whether a file that starts so is in a format of tensors that diff reads."""
    return starts_as(head, SAFETENSORS, ZIP + rb"\x03\x04", NPY, GGUF + rb"[\0-\3]", LEGACY)


def why_unread(head: bytes) -> str:
    """Says what a file is that starts with none of the known signatures."""
    causes = (cause for signature, cause in _REFUSED.items() if starts_as(head, signature))
    return next(causes, "not a safetensors, torch.save, GGUF, .npy or .npz file")
