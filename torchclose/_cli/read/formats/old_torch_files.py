"""The two formats that torch.save wrote before PyTorch 1.6."""

import functools
import io
import mmap
import struct
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...._torch.rebuild import PREFIX
from ..entries import Contents, Unreadable, called_damaged, mapped
from .containers import contents_of
from .pickled_arrays import Storage
from .pickles import Node, checked_small, unpickle
from .torch_files import TORCH_SAVE, storage_dtype

_TAR_MEMBERS = ("storages", "tensors", "pickle")


@contextmanager
def _opened(path: Path, start: int) -> Iterator[mmap.mmap]:
    """Maps the file, since a mapping never allocates the length that a damaged file asks for."""
    with (
        called_damaged(TORCH_SAVE),
        path.open("rb") as opened,
        mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as file,
    ):
        file.seek(start)
        yield file


def _integers(file: mmap.mmap, count: int) -> tuple[int, ...]:
    return struct.unpack(f"<{count}q", file.read(8 * count))


def _next_storage(file: mmap.mmap, dtype: torch.dtype) -> range:
    """Skips a storage, which follows its number of elements, and returns the offset of each."""
    [numel], start = _integers(file, 1), file.tell()
    if not 0 <= numel * dtype.itemsize <= len(file) - start:
        raise EOFError("a storage is cut short")
    file.seek(numel * dtype.itemsize, io.SEEK_CUR)
    return range(start, file.tell(), dtype.itemsize)


def _view(path: Path, elements: range, first: int, count: int) -> torch.Tensor:
    if not 0 <= first <= first + count <= len(elements):
        raise ValueError("a view is not within its storage")
    return mapped(path, elements.start + first * elements.step, count * elements.step)


def read_legacy_torch(path: Path, start: int = 0) -> Contents:
    """Reads the save that begins at `start`, which has five pickles and then the storages."""
    promised: dict[str, tuple[torch.dtype, int]] = {}
    places: dict[str, range] = {}

    def storage(found: tuple[Any, ...]) -> Any:
        if found[0] == "module":  # a class, with its source
            return found[1]
        _, storage_type, name, _, numel, view = found
        dtype = storage_dtype(storage_type)
        promised.setdefault(name, (dtype, numel))
        first, count = view[1:] if view else (0, len(range(numel)))
        return Storage(dtype, lambda: _view(path, places[name], first, count))

    with _opened(path, start) as file:
        *_, pickled, names = [unpickle(file, storage) for _ in range(5)]
        for name in names.root:
            dtype, numel = promised[checked_small(name)]
            places[name] = _next_storage(file, dtype)
            if len(places[name]) != numel:
                raise ValueError("a storage is not the size of its tensor")
        if places.keys() != promised.keys():
            raise EOFError("a storage is missing")
        return replace(contents_of(pickled, path), end=file.tell())


def _tar_storages(path: Path, file: mmap.mmap) -> dict[int, Storage]:
    storages, places = {}, {}
    for _ in range(unpickle(file).root):
        key, _, storage_type = checked_small(unpickle(file).root)
        dtype = storage_dtype(storage_type)
        place = places[key] = _next_storage(file, dtype)
        storages[key] = Storage(dtype, functools.partial(_view, path, place, 0, len(place)))
    for key, root, first, count in map(checked_small, unpickle(file).root):
        read = functools.partial(_view, path, places[root], first, count)
        storages[key] = Storage(storages[root].dtype, read)
    return storages


def _tar_tensors(file: mmap.mmap, storages: dict[int, Storage]) -> Iterator[tuple[int, Node]]:
    for _ in range(unpickle(file).root):
        key, storage, _ = checked_small(unpickle(file).root)
        [dims] = struct.unpack("<i4x", file.read(8))
        shape, strides, [offset] = (_integers(file, count) for count in (dims, dims, 1))
        yield key, Node(PREFIX + "tensor", (storages[storage], offset, shape, strides))


def read_tar(path: Path) -> Contents:
    """Reads the first format of all, in which torchvision published its first ResNets."""
    with called_damaged("tar archive"), tarfile.open(path, "r:") as archive:
        starts = {member.name: member.offset_data for member in archive}
        end = archive.offset
    if not starts.keys() >= set(_TAR_MEMBERS):
        raise Unreadable(path, "a tar archive; unpack it first")
    with _opened(path, starts["storages"]) as file:
        storages = _tar_storages(path, file)
        file.seek(starts["tensors"])
        made = {**storages, **dict(_tar_tensors(file, storages))}
        file.seek(starts["pickle"])
        pickled = unpickle(file, lambda x: x[0] if isinstance(x, tuple) else made[int(x)])
        return replace(contents_of(pickled, path), end=end)
