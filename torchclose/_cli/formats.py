"""Each file format through its own library, as a list of tensors that are read on demand."""

import ctypes
import json
import mmap
import pickle
import re
import sys
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .._core.arrays import as_tensor


@dataclass(frozen=True)
class Entry:
    key: str  # "" for a file's only, nameless tensor
    path: Path
    read: Callable[[], torch.Tensor | None]  # None for an array of text, dates or records
    is_mapped: bool = False  # a view of the file, whose pages can be dropped and read again


class TroubleWithFile(Exception):
    def __init__(self, path: Path, cause: object) -> None:
        text = cause.strerror if isinstance(cause, OSError) and cause.strerror else str(cause)
        super().__init__(f"{path}: {' '.join(text.split())}")


def drop_pages(tensor: torch.Tensor) -> None:
    """Takes a mapped tensor out of this process's memory. The page cache keeps it."""
    if tensor.layout != torch.strided or tensor.numel() == 0:
        return
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (
        (tensor.data_ptr() + last * tensor.element_size() - start) // mmap.PAGESIZE * mmap.PAGESIZE
    )
    if length > 0:
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED
        )


def _safetensors(path: Path) -> Iterator[Entry]:
    from safetensors import SafetensorError, safe_open

    try:
        file = safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(f"a truncated or damaged safetensors file ({error})") from None
    return (Entry(key, path, partial(file.get_tensor, key), True) for key in file.keys())  # noqa: SIM118


def _leaves(value: Any, key: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield key, value
    elif isinstance(value, Mapping | list | tuple):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{key}.{name}" if key else str(name))


def _torch(path: Path, is_mapped: bool) -> Iterator[Entry]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # advice for those who call torch.load themselves
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_mapped)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise ValueError(
            f"holds a pickled {named[1] if named else 'object'}, and loading that could run code; "
            "save plain tensors, such as a state_dict()"
        ) from None
    except (EOFError, RuntimeError) as error:
        raise ValueError(f"a truncated or damaged torch.save file ({error})") from None
    return (Entry(key, path, tensor.detach, is_mapped) for key, tensor in _leaves(content, ""))


def _numeric(array: Any) -> torch.Tensor | None:
    if array.dtype.kind in "SUMm":
        return None
    if not array.dtype.isnative:  # in place, since a copy would be a third tensor in memory
        array = array.byteswap(inplace=True).view(array.dtype.newbyteorder())
    return as_tensor(array)


def _npy(path: Path) -> Iterator[Entry]:
    import numpy

    def read() -> torch.Tensor | None:
        try:
            array = numpy.load(path, mmap_mode="r", allow_pickle=False)
            if not array.dtype.isnative:
                array = numpy.load(path, allow_pickle=False)  # writable, for the swap
        except (ValueError, EOFError) as error:
            if "Python objects" in str(error):
                raise ValueError("it holds pickled objects, which could run code") from None
            raise ValueError(f"a truncated or damaged .npy file ({error})") from None
        return _numeric(array)

    yield Entry("", path, read)


def _npz(path: Path) -> Iterator[Entry]:
    import numpy

    file = numpy.load(path, allow_pickle=False)
    return (Entry(key, path, partial(lambda k: _numeric(file[k]), key)) for key in file.files)


def _zip(path: Path) -> Iterator[Entry]:
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise ValueError("a truncated or damaged torch.save or .npz file") from None
    with archive:
        names = {name.split("/", 1)[-1]: name for name in archive.namelist()}
        if "constants.pkl" in names:
            raise ValueError("a TorchScript model, which holds code; save its state_dict()")
        if "data.pkl" in names:
            # Bytes in the other order are swapped in memory, where dropping a page would undo it.
            order = archive.read(names["byteorder"]).decode() if "byteorder" in names else "little"
            return _torch(path, is_mapped=order == sys.byteorder)
    if all(name.endswith(".npy") for name in names):
        return _npz(path)
    raise ValueError("a zip archive, but neither a torch.save nor an .npz file")


def _index(path: Path) -> Iterator[Entry]:
    try:
        index = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"expected an index of shards, but it is not JSON ({error})") from None
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict):
        raise ValueError("expected an index of shards, but it has no weight_map")
    shards = {
        name: {entry.key: entry for entry in entries_of(path.parent / name, is_shard=True)}
        for name in sorted(set(weight_map.values()))
    }
    for key, name in weight_map.items():
        if key not in shards[name]:
            raise ValueError(f"lists {key} in {name}, which does not have it")
    return (entry for shard in shards.values() for entry in shard.values())


def _folder(path: Path) -> Iterator[Entry]:
    for pattern in ("*.safetensors.index.json", "*.safetensors", "*.bin.index.json"):
        found = sorted(file for file in path.glob(pattern) if not file.name.startswith("."))
        if len(found) == 1:
            return iter(entries_of(found[0]))
        if found:
            raise ValueError(f"has {len(found)} files {pattern} and no index over them; name one")
    raise ValueError("a folder with no safetensors file and no index of shards")


def _by_content(path: Path) -> Iterator[Entry]:
    """Suffixes such as .bin and .ckpt say little."""
    with path.open("rb") as file:
        head = file.read(32)
    if head[8:9] == b"{" and head[5:8] == bytes(3):
        return _safetensors(path)
    if head.startswith(b"PK"):
        return _zip(path)
    if head.startswith(b"\x93NUMPY"):
        return _npy(path)
    if head.startswith(b"\x80") and b"\x8a\x0al\xfc\x9c" in head:
        raise ValueError(
            "torch.save's format from before PyTorch 1.6, which cannot be streamed; "
            "load it and save it again"
        )
    if head.startswith(b"version https://git-lfs"):
        raise ValueError("a Git LFS pointer, not the file itself; run git lfs pull")
    raise ValueError(
        "not a safetensors, torch.save, .npy or .npz file" if head else "an empty file"
    )


def entries_of(path: Path, is_shard: bool = False) -> list[Entry]:
    try:
        if not is_shard and path.is_dir():
            return list(_folder(path))
        is_index = not is_shard and path.suffix.lower() == ".json"
        return list(_index(path) if is_index else _by_content(path))
    except (TroubleWithFile, ModuleNotFoundError):
        raise
    except Exception as error:
        raise TroubleWithFile(path, error) from None
