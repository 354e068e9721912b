"""torch.save files, through PyTorch's restricted unpickler."""

import pickle
import re
import sys
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ..entries import Contents, Entry, Unreadable, check_expansion

_MAX_DEPTH = 100
_MAX_ITEMS = 10_000_000
_STORAGES = torch.TypedStorage | torch.UntypedStorage
_ARRAYS = torch.Tensor | _STORAGES
_NESTED = _ARRAYS | Mapping | list | tuple | set


def _children(value: Any) -> Iterable[tuple[object, Any]]:
    if isinstance(value, torch.Tensor):
        return vars(value).items()  # quantized layers keep their scales there
    if isinstance(value, Mapping):
        return value.items()
    return enumerate(value) if isinstance(value, list | tuple | set) else ()


def _count_items(value: Any, depth: int, known: dict[int, int]) -> int:
    """A pickle can refer to one list many times, and so be far smaller than what it spells."""
    if not isinstance(value, _NESTED):
        return 1
    if depth > _MAX_DEPTH:
        raise ValueError(f"its containers nest more than {_MAX_DEPTH} deep, or hold themselves")
    if id(value) not in known:
        children = _children(value)
        known[id(value)] = 1 + sum(_count_items(item, depth + 1, known) for _, item in children)
    return known[id(value)]


def _leaves(value: Any, key: str, is_named: bool = True) -> Iterator[tuple[str, Any]]:
    if isinstance(value, _ARRAYS) and not is_named:
        raise ValueError(f"{key} is a tensor in a set, so it has no name to be matched by")
    children = list(_children(value))
    is_flat = not isinstance(value, Mapping) and not any(
        isinstance(x, _NESTED) for _, x in children
    )
    if is_flat or isinstance(value, _ARRAYS):
        yield key, value
    if not is_flat:
        for name, item in children:
            if isinstance(name, _ARRAYS):
                raise ValueError("it has a tensor as a key, which is no name to be matched by")
            inner = f"{key}.{name}" if key else str(name)
            yield from _leaves(item, inner, is_named and not isinstance(value, set))


def _refusal(error: pickle.UnpicklingError, pickled: bytes) -> str | None:
    if "DTensor" in str(error):
        return "holds one rank's DTensors; save their full_tensor()"
    if named := re.search(r"GLOBAL (\S+)", str(error)):
        return (
            f"holds a pickled {named[1]}, and loading that could run code; "
            "save plain tensors, such as a state_dict()"
        )
    if not pickled.startswith(b"\x80\x02") and pickled.endswith(b"."):
        protocol = pickled[1] if pickled.startswith(b"\x80") else "0 or 1"
        return (
            f"saved with pickle_protocol={protocol}, which PyTorch cannot load without the risk "
            "of running code; save it with the default protocol"
        )
    return None


def _load(path: Path, mmap: bool, pickled: bytes, has_storages: bool) -> Any:
    try:
        # By its descriptor, because torch.load goes by the suffix.
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # advice for those who call torch.load themselves
            return torch.load(f"/dev/fd/{file.fileno()}", "cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        if cause := _refusal(error, pickled):
            raise Unreadable(path, cause, has_storages or b"ndarray" in pickled) from None
        detail = str(error).split("WeightsUnpickler error:")[-1].strip().splitlines()[0]
        raise ValueError(f"PyTorch's restricted loader refuses it ({detail})") from None
    except Exception as error:
        raise ValueError(f"a truncated or damaged torch.save file ({error!r})") from None


def _as_tensor(array: Any) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TypedStorage is deprecated
        return torch.empty(0, dtype=getattr(array, "dtype", torch.uint8)).set_(array)


def _is_in_the_file(tensor: torch.Tensor) -> bool:
    """A tensor that was converted while loading has memory of its own, which can be resized."""
    return tensor.layout == torch.strided and not tensor.untyped_storage().resizable()


def read_torch(path: Path, archive: zipfile.ZipFile) -> Contents:
    records = {record.filename.split("/", 1)[-1]: record for record in archive.infolist()}
    storages = [record for name, record in records.items() if re.match("data/.", name)]
    order = archive.read(records["byteorder"]).decode() if "byteorder" in records else "little"
    # torch.load would map compressed bytes as they are, and swaps those of the other order in
    # memory, where dropping a page would undo it.
    mmap = order == sys.byteorder and all(r.compress_type == zipfile.ZIP_STORED for r in storages)
    check_expansion(records["data.pkl"].file_size + sum(r.file_size for r in storages if not mmap))
    content = _load(path, mmap, archive.read(records["data.pkl"]), bool(storages))
    if _count_items(content, 0, {}) > _MAX_ITEMS:
        raise ValueError(f"its containers hold more than {_MAX_ITEMS:,} items")

    contents, mapped = Contents([]), {}
    for key, value in _leaves(content, ""):
        if not isinstance(value, _ARRAYS):
            contents.values.append((key, value))
            continue
        tensor = _as_tensor(value)
        if is_mapped := mmap and _is_in_the_file(tensor):
            mapped[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        contents.entries.append(Entry(key, path, tensor.detach, is_mapped))
    # Mapping does not stop at the end of a record.
    if Counter(filter(None, mapped.values())) - Counter(record.file_size for record in storages):
        raise ValueError("a damaged torch.save file: a record is not the size of its tensor")
    return contents
