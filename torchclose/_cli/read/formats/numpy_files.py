""".npy and .npz files. Nothing is ever unpickled."""

import functools
import math
import warnings
import zipfile
from pathlib import Path
from typing import IO, Any

import torch

from ...._core.arrays import as_tensor
from ...._core.text import counted
from ..entries import Contents, Entry, Opaque, called_damaged, check_expansion, mapped


def as_bytes(data: Any) -> torch.Tensor:
    """Gives the bytes of an array, or of anything like `bytes`, as a flat tensor."""
    import numpy

    array = data if isinstance(data, numpy.ndarray) else numpy.frombuffer(data, "u1")
    if not array.nbytes:
        return torch.empty(0, dtype=torch.uint8)
    return as_tensor(array.ravel().view("u1"))


def from_array(array: Any) -> torch.Tensor | Opaque:
    """Turns a NumPy array into a tensor, or into an opaque array if torch lacks its dtype.

    An array of the other byte order may be swapped in place.
    """
    import numpy
    from numpy.lib.recfunctions import repack_fields

    if not array.dtype.isnative:
        if array.dtype.names is None:  # in place, since a copy would be a third tensor in memory
            array = array.byteswap(inplace=True).view(array.dtype.newbyteorder())
        else:
            array = array.astype(array.dtype.newbyteorder("="))
    name, shape = str(array.dtype), array.shape
    if array.dtype.char in "gG":
        return Opaque(name, shape, as_bytes(array), caveat="long doubles have bytes of padding")
    if array.dtype.kind in "biufc":
        return as_tensor(array)
    # Neither the padding of a record nor the room left for longer text is part of a value.
    if array.dtype.kind in "SU":
        name = array.dtype.type.__name__.rstrip("_")
        array = array.astype((array.dtype.type, numpy.char.str_len(array).max(initial=1)))
    elif array.dtype.names is not None:
        array = repack_fields(array, recurse=True)
        name = str(array.dtype)
    return Opaque(name, shape, as_bytes(array))


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, Any]:
    """Reads the shape, whether the order is Fortran's, and the dtype."""
    from numpy.lib import format

    is_first_version = format.read_magic(file) == (1, 0)
    read = format.read_array_header_1_0 if is_first_version else format.read_array_header_2_0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about headers from Python 2, and damaged ones
        shape, is_fortran, dtype = read(file)
    if min(shape, default=0) < 0:
        raise ValueError("a size is negative")
    return shape, is_fortran, dtype


def _objects(shape: tuple[int, ...], pickled: torch.Tensor) -> Opaque:
    return Opaque("object", shape, pickled, "loading pickled objects could run code")


def read_npy(path: Path, start: int = 0) -> Contents:
    """Lists the array that begins at `start`, as one entry with no name."""
    import numpy

    with called_damaged("array"), path.open("rb") as file:
        file.seek(start)
        shape, is_fortran, dtype = _header(file)
        first, size = file.tell(), path.stat().st_size
        end = size if dtype.hasobject else first + math.prod(shape) * dtype.itemsize
        if end > size:
            raise EOFError(f"it lacks {counted(end - size, 'byte')}")

    def read() -> torch.Tensor | Opaque:
        data = mapped(path, first, end - first)
        if dtype.hasobject:
            return _objects(shape, data)
        order: Any = "F" if is_fortran else "C"
        return from_array(numpy.ndarray(shape, dtype, data.numpy(), order=order))

    return Contents([Entry("", path, read)], end=end)


@functools.lru_cache(maxsize=2)  # a folder may have more archives than a process may hold open
def reopened(listing: zipfile.ZipFile) -> zipfile.ZipFile:
    """Opens an archive again, whose listing was read and closed."""
    return zipfile.ZipFile(str(listing.filename))


def read_npz(path: Path, listing: zipfile.ZipFile) -> Contents:
    """Lists an entry for each array of the archive."""
    from numpy.lib.format import read_array

    def read(record: zipfile.ZipInfo) -> torch.Tensor | Opaque:
        if record.compress_type != zipfile.ZIP_STORED:
            check_expansion(record.file_size)
        with called_damaged("array"), reopened(listing).open(record) as file:
            shape, _, dtype = _header(file)
            if dtype.hasobject:
                return _objects(shape, as_bytes(file.read()))
            if file.tell() + math.prod(shape) * dtype.itemsize != record.file_size:
                raise ValueError("its record is not the size of one array")
            file.seek(0)
            return from_array(read_array(file, allow_pickle=False))

    return Contents(
        [
            Entry(record.filename.removesuffix(".npy"), path, functools.partial(read, record))
            for record in listing.infolist()
        ]
    )
