"""The folders of torch.distributed.checkpoint.

A chunk is a torch.save archive within a shard, or a tensor of the safetensors that a rank wrote.
PyTorch's own reader would load `.metadata`, a plain pickle, without any restriction.
"""

import functools
import hashlib
import io
import json
import math
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..entries import (
    Contents,
    Entry,
    Opaque,
    Trouble,
    blamed_on,
    called_damaged,
    check_expansion,
    mapped,
)
from .pickles import checked_small, fields_of, unpickle
from .safetensors_files import SLICES, dtype_named, header_of, read_safetensors
from .signatures import SAFETENSORS, head_of, starts_as
from .torch_files import read_torch

METADATA, SHARD = ".metadata", ".distcp"
RANK_OF_SAFETENSORS = re.compile(r"^shard-\d+(?=-model-\d+-of-\d+\.safetensors$)")


def is_metadata(path: Path) -> bool:
    """Tells whether the name is that of an index.

    Ranks that saved without collectives have one each.
    """
    return re.fullmatch(r"(__\d+)?\.metadata", path.name) is not None


def is_distributed(path: Path) -> bool:
    """Tells whether the name is that of an index, or of the safetensors that one rank wrote."""
    return is_metadata(path) or RANK_OF_SAFETENSORS.match(path.name) is not None


class _Chunk(NamedTuple):
    """A box of a tensor, or a pickled value, and the bytes of a shard that hold it."""

    path: Path
    start: int
    end: int
    corner: tuple[int, ...]  # within the tensor
    shape: tuple[int, ...]
    transforms: list[str]
    dtype: str = ""  # as safetensors names it, if the chunk is only the bytes of its elements

    def mapped(self) -> torch.Tensor:
        return mapped(self.path, self.start, self.end - self.start)


class _SavedEntry(NamedTuple):
    """All that the ranks saved under one key."""

    shape: tuple[int, ...] | None  # None for what is not a tensor
    chunks: list[_Chunk]


def _sizes(value: Any) -> tuple[int, ...]:
    return tuple(map(int, value or ()))


def _items(path: Path) -> dict[str, _SavedEntry]:
    """Reads one index, and gives the shape and the chunks of each key."""
    with called_damaged("index of a distributed checkpoint"):
        metadata = fields_of(unpickle(io.BytesIO(path.read_bytes())).root)
        items, shapes = {}, {}
        for key, item in fields_of(metadata["state_dict_metadata"]).items():
            fields = fields_of(item)
            items[key] = _SavedEntry(_sizes(fields["size"]) if "size" in fields else None, [])
            for box in map(fields_of, fields.get("chunks", ())):
                shapes[key, _sizes(box["offsets"])] = _sizes(box["sizes"])
        for pair in metadata["storage_data"].items:
            index, place = map(fields_of, checked_small(pair))
            key, corner = index["fqn"], _sizes(index.get("offset"))
            items[key].chunks.append(
                _Chunk(
                    path.with_name(place["relative_path"]),
                    int(place["offset"]),
                    int(place["offset"] + place["length"]),
                    corner,
                    shapes.get((key, corner), ()),
                    place.get("transform_descriptors") or [],
                )
            )
        return items


def shards_listed_in(path: Path) -> list[Path]:
    return sorted({chunk.path for item in _items(path).values() for chunk in item.chunks})


class _ChunkFile(io.RawIOBase):
    """A chunk as a file of its own. zipfile would take the archive before it for a damaged part."""

    def __init__(self, chunk: _Chunk) -> None:
        self._bytes = chunk.mapped().numpy().data
        self._at = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: len(self._bytes)}[whence]
        self._at = max(0, origin + offset)
        return self._at

    def readinto(self, buffer: Any) -> int:
        part = self._bytes[self._at : self._at + len(buffer)]
        buffer[: len(part)] = part
        self._at += len(part)
        return len(part)


def _slices_in(path: Path, start: int) -> dict[str, _Chunk]:
    """Gives the chunk of each key in the safetensors data that begins at `start` of a shard."""
    with called_damaged(f"shard {path.name}"):
        header, base = header_of(path, start)
        corners, chunks = json.loads(header.pop("__metadata__")[SLICES]), {}
        for key, record in header.items():
            first, last = (base + offset for offset in record["data_offsets"])
            box = _sizes(corners[key]["saved_offsets"]), _sizes(record["shape"])
            chunks[key] = _Chunk(path, first, last, *box, [], record["dtype"])
        return chunks


def _read_slice(chunk: _Chunk) -> torch.Tensor:
    data, dtype = chunk.mapped(), dtype_named(chunk.dtype)
    return (
        data.view(dtype).view(chunk.shape) if len(data) else torch.empty(chunk.shape, dtype=dtype)
    )


def _read_chunk(chunk: _Chunk, key: str) -> Contents:
    if chunk.dtype:
        return Contents([Entry(key, chunk.path, functools.partial(_read_slice, chunk))])
    try:
        listing = zipfile.ZipFile(_ChunkFile(chunk))
    except zipfile.BadZipFile:
        raise ValueError(f"{key} in {chunk.path.name} is damaged") from None
    listing.close()  # or each chunk would keep its shard open
    for record in listing.infolist():
        record.header_offset += chunk.start
    return read_torch(chunk.path, listing, key)


def _read_tensor(key: str, shape: tuple[int, ...], chunks: list[_Chunk]) -> torch.Tensor | Opaque:
    """Puts a tensor together, and raises ValueError unless its chunks cover it exactly once."""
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
        if is_filled[box].any():
            raise ValueError(f"its chunk in {chunk.path.name} overlaps another")
        whole[box], is_filled[box] = piece, True
    if whole is None or is_filled is None or not is_filled.all():
        raise ValueError("its chunks do not cover it")
    return whole


def _check_shard(chunk: _Chunk) -> None:
    if chunk.transforms:
        raise ValueError(f"saved with the extension {chunk.transforms[0]}, which is not read")
    if not chunk.path.is_file() or chunk.path.stat().st_size < chunk.end:
        raise ValueError(f"its shard {chunk.path.name} is missing or truncated")


def _listed_items(paths: list[Path]) -> dict[str, _SavedEntry]:
    """Merges the indexes of all ranks, and checks that each chunk's shard is there."""
    merged: dict[str, _SavedEntry] = {}
    slices_in = functools.cache(_slices_in)
    for path in paths:
        with blamed_on(path):
            for key, (shape, chunks) in _items(path).items():
                if merged.setdefault(key, _SavedEntry(shape, [])).shape != shape:
                    raise Trouble(path, f"{key} has another shape than in the earlier ranks")
                for listed in chunks:
                    _check_shard(listed)
                    chunk = listed
                    # Each tensor is then listed with the start of the header that they share.
                    if starts_as(head_of(listed.path, listed.start), SAFETENSORS):
                        chunk = slices_in(listed.path, listed.start)[key]
                        _check_shard(chunk)
                    merged[key].chunks.append(chunk)
    return merged


def _unlisted_items(paths: list[Path]) -> dict[str, _SavedEntry]:
    """Gathers the chunks of HuggingFaceStorageWriter's files.

    It writes no index, so a tensor reaches as far as its slices do.
    """
    slices = defaultdict(list)
    for path in paths:
        with blamed_on(path):
            read_safetensors(path)  # which checks the whole file
            for key, chunk in _slices_in(path, 0).items():
                slices[key].append(chunk)
    items = {}
    for key, chunks in slices.items():
        ends = (map(sum, zip(x.corner, x.shape, strict=False)) for x in chunks)
        items[key] = _SavedEntry(tuple(map(max, zip(*ends, strict=False))), chunks)
    return items


def _digest(chunk: _Chunk) -> bytes:
    return hashlib.sha256(chunk.mapped().numpy().data).digest()


def _contents(key: str, item: _SavedEntry, path: Path) -> Iterator[Contents]:
    """Yields the entry or the values of one key.

    Each rank may have saved its own copy of a chunk. A copy that differs gets a key of its own.
    """
    copies = defaultdict(list)
    for chunk in item.chunks:
        copies[chunk.corner, chunk.shape].append(chunk)
    firsts = [chunks[0] for chunks in copies.values()]
    if item.shape is None:
        yield from (_read_chunk(chunk, key) for chunk in firsts)
    else:
        yield Contents([Entry(key, path, functools.partial(_read_tensor, key, item.shape, firsts))])
    for first, *others in copies.values():
        digest = others and _digest(first)
        for chunk in others:
            if _digest(chunk) != digest:
                yield _read_chunk(chunk, f"{chunk.path.name}/{key}")


def read_distributed(paths: list[Path]) -> Contents:
    """Reads a checkpoint from its one index, or from the indexes or safetensors of all ranks."""
    whole = Contents([])
    for key, item in (_listed_items if is_metadata(paths[0]) else _unlisted_items)(paths).items():
        with blamed_on(paths[0]):
            for contents in _contents(key, item, paths[0]):
                whole.entries.extend(contents.entries)
                whole.values.extend(contents.values)
    return whole
