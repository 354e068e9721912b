"""torch.save files: a pickle, and the storages that it refers to. Each is mapped while in use."""

import functools
import io
import mmap
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy
import torch

from ..._core.arrays import as_tensor
from ..entries import Contents, TooLarge, check_expansion, mapped
from .containers import contents_of
from .numpy_files import reopened
from .pickled_arrays import Storage
from .stand_ins import Named, unpickle

_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip record: the lengths of its name and its padding


@contextmanager
def _called_damaged() -> Iterator[None]:
    try:
        yield
    except TooLarge:
        raise
    except Exception as error:
        raise ValueError(f"a truncated or damaged torch.save file ({error!r})") from None


def _dtype_of(storage_type: Named) -> torch.dtype:
    name = storage_type.name.rpartition(".")[2]
    return torch.uint8 if name == "UntypedStorage" else torch.serialization.StorageType(name).dtype


def _record(path: Path, listing: zipfile.ZipFile, record: zipfile.ZipInfo) -> torch.Tensor:
    if record.compress_type != zipfile.ZIP_STORED:
        check_expansion(record.file_size)
        return as_tensor(numpy.frombuffer(reopened(listing).read(record), "u1"))
    with path.open("rb") as file:
        file.seek(record.header_offset)
        start = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))) + file.tell()
    return mapped(path, start, record.file_size)


@functools.lru_cache(maxsize=2)  # many tensors may be views of one storage
def _decoded(read: Callable[[], torch.Tensor], swapped_size: int) -> torch.Tensor:
    if swapped_size == 1:
        return read()
    return as_tensor(read().numpy().view(f"u{swapped_size}").byteswap().view("u1"))


def records_of(listing: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    return {record.filename.split("/", 1)[-1]: record for record in listing.infolist()}


def read_torch(path: Path, listing: zipfile.ZipFile, key: str = "") -> Contents:
    records = records_of(listing)

    def read(name: str) -> bytes:
        return _record(path, listing, records[name]).numpy().tobytes()

    @functools.cache
    def storage(name: str, dtype: torch.dtype, numel: int) -> Storage:
        record = records[name]
        if numel and record.file_size != numel * dtype.itemsize:
            raise ValueError("a record is not the size of its tensor")
        stored = functools.partial(_record, path, listing, record)
        if record.compress_type == zipfile.ZIP_STORED and not is_big_endian:
            return Storage(dtype, stored)
        size = dtype.to_real().itemsize if is_big_endian else 1
        return Storage(dtype, functools.partial(_decoded, stored, size))

    with _called_damaged():
        is_big_endian = "byteorder" in records and read("byteorder") == b"big"
        pickled = unpickle(
            io.BytesIO(read("data.pkl")),
            lambda found: storage(f"data/{found[2]}", _dtype_of(found[1]), found[4]),
        )
    return contents_of(pickled, path, key)


def read_legacy_torch(path: Path) -> Contents:
    """From before PyTorch 1.6: five pickles, and then each storage after its length."""
    sizes: dict[str, tuple[int, int]] = {}
    starts: dict[str, int] = {}

    def storage(found: tuple[Any, ...]) -> Any:
        if found[0] == "module":  # a class, with its source
            return found[1]
        _, storage_type, name, _, numel, view = found
        dtype = _dtype_of(storage_type)
        sizes.setdefault(name, (numel, dtype.itemsize))
        first, count = view[1:] if view else (0, numel)
        if not 0 <= first * dtype.itemsize <= (first + count) * dtype.itemsize <= nbytes(name):
            raise ValueError("a view is not within its storage")
        return Storage(
            dtype,
            lambda: mapped(path, starts[name] + first * dtype.itemsize, count * dtype.itemsize),
        )

    def nbytes(name: str) -> int:
        return sizes[name][0] * sizes[name][1]

    with (
        _called_damaged(),
        path.open("rb") as opened,
        mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as file,
    ):
        *_, pickled, names = [unpickle(file, storage) for _ in range(5)]
        opened.seek(file.tell())
        for name in names:
            if struct.unpack("<q", opened.read(8)) != sizes[name][:1]:
                raise ValueError("a storage is not the size of its tensor")
            starts[name] = opened.tell()
            opened.seek(nbytes(name), io.SEEK_CUR)
        if opened.tell() > len(file) or starts.keys() != sizes.keys():
            raise EOFError("a storage is missing")
    return contents_of(pickled, path)
