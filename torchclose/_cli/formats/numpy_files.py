""".npy and .npz files. Nothing is ever unpickled."""

import functools
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch

from ..._core.arrays import as_tensor
from ..entries import Contents, Entry, Opaque, check_expansion


def _as_bytes(array: Any) -> torch.Tensor:
    return (
        as_tensor(array.ravel().view("u1")) if array.nbytes else torch.empty(0, dtype=torch.uint8)
    )


def from_array(array: Any) -> torch.Tensor | Opaque:
    import numpy
    from numpy.lib.recfunctions import repack_fields

    if not array.dtype.isnative:
        if array.dtype.names is None:  # in place, since a copy would be a third tensor in memory
            array = array.byteswap(inplace=True).view(array.dtype.newbyteorder())
        else:
            array = array.astype(array.dtype.newbyteorder("="))
    name, shape = str(array.dtype), array.shape
    if array.dtype.char in "gG":
        return Opaque(name, shape, _as_bytes(array), caveat="long doubles have bytes of padding")
    if array.dtype.kind in "biufc":
        return as_tensor(array)
    # Neither the padding of a record nor the room left for longer text is part of a value.
    if array.dtype.kind in "SU":
        name = array.dtype.type.__name__.rstrip("_")
        array = array.astype((array.dtype.type, numpy.char.str_len(array).max(initial=1)))
    elif array.dtype.names is not None:
        array = repack_fields(array, recurse=True)
        name = str(array.dtype)
    return Opaque(name, shape, _as_bytes(array), is_numeric=False)


def _read(file: IO[bytes], load: Callable[[Any], Any]) -> torch.Tensor | Opaque:
    """`load` is given the array's dtype."""
    import numpy
    from numpy.lib import format

    try:
        is_first_version = format.read_magic(file) == (1, 0)
        header = format.read_array_header_1_0 if is_first_version else format.read_array_header_2_0
        shape, _, dtype = header(file)
        if dtype.hasobject:
            pickled = _as_bytes(numpy.frombuffer(file.read(), "u1"))
            return Opaque("object", shape, pickled, False, "loading pickled objects could run code")
        file.seek(0)
        array = load(dtype)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"a truncated or damaged array ({error})") from None
    return from_array(array)


def read_npy(path: Path) -> Contents:
    import numpy

    def load(dtype: Any) -> Any:
        # An array in the other byte order has to be writable, for the swap.
        return numpy.load(path, mmap_mode="r" if dtype.isnative else None, allow_pickle=False)

    def read() -> torch.Tensor | Opaque:
        with path.open("rb") as file:
            return _read(file, load)

    return Contents([Entry("", path, read)])


@functools.lru_cache(maxsize=2)  # a folder may have more archives than a process may hold open
def reopened(listing: zipfile.ZipFile) -> zipfile.ZipFile:
    return zipfile.ZipFile(str(listing.filename))


def read_npz(path: Path, listing: zipfile.ZipFile) -> Contents:
    from numpy.lib.format import read_array

    def read(record: zipfile.ZipInfo) -> torch.Tensor | Opaque:
        if record.compress_type != zipfile.ZIP_STORED:
            check_expansion(record.file_size)
        with reopened(listing).open(record) as file:
            return _read(file, lambda _: read_array(file, allow_pickle=False))

    return Contents(
        [
            Entry(record.filename.removesuffix(".npy"), path, functools.partial(read, record))
            for record in listing.infolist()
        ]
    )
