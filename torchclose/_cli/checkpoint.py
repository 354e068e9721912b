"""One side of a diff: tensors by key, each in memory only while it is in use."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from .formats import Entry, TroubleWithFile, drop_pages, entries_of


class Checkpoint:
    def __init__(self, path: Path, prefixes: Sequence[str]) -> None:
        self.path = path
        self.entries: dict[str, Entry] = {}
        for entry in entries_of(path):
            key = entry.key
            for prefix in prefixes:
                key = key.removeprefix(prefix)
            if self.entries.setdefault(key, entry) is not entry:
                raise TroubleWithFile(path, f"two tensors have the key {key}")
        if not self.entries:
            raise TroubleWithFile(path, "holds no tensors")

    def name_like(self, other: "Checkpoint") -> None:
        """Gives a lone, nameless tensor the key of the other side's only tensor."""
        if list(self.entries) == [""] and len(other.entries) == 1:
            self.entries = dict.fromkeys(other.entries, self.entries[""])

    @contextmanager
    def tensor(self, key: str, device: torch.device) -> Iterator[torch.Tensor | None]:
        entry = self.entries[key]
        if not entry.is_mapped:
            # malloc keeps freed blocks of up to 32 MiB, and this tensor may fit none of them.
            ctypes.CDLL(None).malloc_trim(0)
        try:
            stored = entry.read()
            if stored is not None:
                plain = stored.dequantize() if stored.is_quantized else stored.to_dense()
                plain = plain.to(device)
        except ModuleNotFoundError:
            raise
        except Exception as error:
            cause = f"cannot read {entry.key or 'its array'}: {error}"
            raise TroubleWithFile(entry.path, cause) from None
        yield None if stored is None else plain
        if stored is not None and entry.is_mapped:
            drop_pages(stored)
