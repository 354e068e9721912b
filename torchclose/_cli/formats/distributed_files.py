"""The folders of torch.distributed.checkpoint. Each chunk of a shard is a torch.save archive.

PyTorch's own reader would load `.metadata`, a plain pickle, without any restriction.
"""

import functools
import io
import math
import mmap
import re
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..entries import Contents, Entry, Opaque, check_expansion
from .stand_ins import unpickle
from .torch_files import read_torch

METADATA, SHARD = ".metadata", ".distcp"


def is_metadata(path: Path) -> bool:
    """Ranks that saved without collectives have one each."""
    return re.fullmatch(r"(__\d+)?\.metadata", path.name) is not None


class _Chunk(NamedTuple):
    path: Path
    end: int
    corner: tuple[int, ...]  # within the tensor
    transforms: list[str]


class _Item(NamedTuple):
    shape: tuple[int, ...] | None  # None for what is not a tensor
    chunks: list[_Chunk]


def _items(path: Path) -> dict[str, _Item]:
    try:
        metadata = unpickle(io.BytesIO(path.read_bytes())).state
        chunks = defaultdict(list)
        for index, stored in metadata["storage_data"].items():
            place = stored.state
            chunks[index.state["fqn"]].append(
                _Chunk(
                    path.with_name(place["relative_path"]),
                    place["offset"] + place["length"],
                    index.state.get("offset") or (),
                    place.get("transform_descriptors") or [],
                )
            )
        return {
            key: _Item((item.state or {}).get("size"), chunks[key])
            for key, item in metadata["state_dict_metadata"].items()
        }
    except Exception as error:
        cause = f"the truncated or damaged index of a distributed checkpoint ({error!r})"
        raise ValueError(cause) from None


def shards_listed_in(path: Path) -> list[Path]:
    return sorted({chunk.path for item in _items(path).values() for chunk in item.chunks})


def _read_chunk(chunk: _Chunk, key: str) -> Contents:
    # A zip archive is found from its end, whatever comes before it.
    with (
        chunk.path.open("rb") as file,
        mmap.mmap(file.fileno(), chunk.end, access=mmap.ACCESS_READ) as start,
    ):
        try:
            listing = zipfile.ZipFile(start)  # type: ignore[call-overload]
        except zipfile.BadZipFile:
            raise ValueError(f"{key} in {chunk.path.name} is no torch.save archive") from None
    return read_torch(chunk.path, listing, key)


def _read_tensor(key: str, shape: tuple[int, ...], chunks: list[_Chunk]) -> torch.Tensor | Opaque:
    whole, is_filled = None, None
    for chunk in chunks:
        piece = _read_chunk(chunk, key).entries[0].read()
        assert isinstance(piece, torch.Tensor)
        if piece.shape == shape and len(chunks) == 1:
            return piece
        if whole is None or is_filled is None:
            check_expansion(math.prod(shape) * (piece.element_size() + 1))
            whole, is_filled = piece.new_empty(shape), torch.zeros(shape, dtype=torch.bool)
        box: Any = tuple(
            slice(at, at + size) for at, size in zip(chunk.corner, piece.shape, strict=True)
        )
        if whole[box].shape != piece.shape or piece.dtype != whole.dtype:
            raise ValueError(f"its chunk in {chunk.path.name} does not fit it")
        whole[box], is_filled[box] = piece, True
    if whole is None or is_filled is None or not is_filled.all():
        raise ValueError("its chunks do not cover it")
    return whole


def read_distributed(path: Path) -> Contents:
    items, contents = _items(path), Contents([])
    for chunk in (chunk for item in items.values() for chunk in item.chunks):
        if chunk.transforms:
            raise ValueError(f"saved with the extension {chunk.transforms[0]}, which is not read")
        if not chunk.path.is_file() or chunk.path.stat().st_size < chunk.end:
            raise ValueError(f"its shard {chunk.path.name} is missing or truncated")
    for key, (shape, chunks) in items.items():
        if shape is not None:
            read = functools.partial(_read_tensor, key, shape, chunks)
            contents.entries.append(Entry(key, path, read))
            continue
        for chunk in chunks:
            found = _read_chunk(chunk, key)
            contents.entries.extend(found.entries)
            contents.values.extend(found.values)
    return contents
