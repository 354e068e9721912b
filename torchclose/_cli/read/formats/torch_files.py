"""torch.save files: a pickle, and the storages that it refers to. Each is mapped while in use."""

import functools
import io
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy
import torch

from ...._core.arrays import as_tensor
from ..entries import Contents, Refused, called_damaged, check_expansion, mapped
from .containers import contents_of
from .numpy_files import reopened
from .pickled_arrays import Storage
from .pickles import Global, unpickle

TORCH_SAVE = "torch.save file"
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip record: the lengths of its name and its padding
_MAX_COMPRESSION = 50  # of a pickle of more than a megabyte


def storage_dtype(storage_type: Global) -> torch.dtype:
    name = storage_type.name.rpartition(".")[2]
    return torch.uint8 if name == "UntypedStorage" else torch.serialization.StorageType(name).dtype


def _record(path: Path, listing: zipfile.ZipFile, record: zipfile.ZipInfo) -> torch.Tensor:
    """Gives the bytes of a zip record, which are mapped unless they are compressed."""
    if record.compress_type != zipfile.ZIP_STORED:
        check_expansion(record.file_size)
        return as_tensor(numpy.frombuffer(reopened(listing).read(record), "u1"))
    with path.open("rb") as file:
        file.seek(record.header_offset)
        start = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))) + file.tell()
    return mapped(path, start, record.file_size)


@functools.lru_cache(maxsize=2)  # many tensors may be views of one storage
def _decoded(read: Callable[[], torch.Tensor], swapped_size: int) -> torch.Tensor:
    """Reads a storage, and reverses the bytes of each number of `swapped_size` bytes."""
    if swapped_size == 1:
        return read()
    return as_tensor(read().numpy().view(f"u{swapped_size}").byteswap().view("u1"))


def records_of(listing: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """Gives the records by their names below the archive's one folder, such as `data/0`."""
    return {record.filename.split("/", 1)[-1]: record for record in listing.infolist()}


def read_torch(path: Path, listing: zipfile.ZipFile, key: str = "") -> Contents:
    """Lists the tensors and values of a torch.save archive, under keys that start with `key`."""
    records = records_of(listing)

    def read(name: str) -> bytes:
        if records[name].file_size > max(2**20, _MAX_COMPRESSION * records[name].compress_size):
            raise Refused(f"its {name} is compressed more than {_MAX_COMPRESSION} times")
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

    with called_damaged(TORCH_SAVE):
        is_big_endian = "byteorder" in records and read("byteorder") == b"big"
        pickled = unpickle(
            io.BytesIO(read("data.pkl")),
            lambda found: storage(f"data/{found[2]}", storage_dtype(found[1]), found[4]),
        )
        return contents_of(pickled, path, key)
