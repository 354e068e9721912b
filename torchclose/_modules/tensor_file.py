"""A safetensors file of byte-exact tensors with checksums, read one tensor at a time.

The safetensors package is no dependency, so a reference's environment needs only torch. It would
also map the whole file into memory, and crash if the file were cut short meanwhile.
"""

import ctypes
import json
import math
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .._core.devices import HOST
from .._core.text import printable
from .._running.state import State

MAX_HEADER = 100_000_000  # the format's own limit
_CHUNK = 1 << 20
_CODES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"},
    **{torch.uint8: "U8", torch.bool: "BOOL"},
}


def _memory(tensor: torch.Tensor) -> memoryview:
    """Of a contiguous tensor on the host, which must outlive it."""
    if not tensor.nbytes:
        return memoryview(bytearray())
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(HOST).resolve_conj().resolve_neg().contiguous()


def checksum(tensor: torch.Tensor) -> int:
    copy = _on_host(tensor)
    return zlib.crc32(_memory(copy))


def write_tensors(
    path: Path, tensors: Mapping[str, torch.Tensor], metadata: dict[str, str]
) -> None:
    """A tensor of a dtype that not every reader of the format knows is stored as its bytes."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)  # keeps all aligned
    header, end = dict[str, Any](__metadata__=metadata), 0
    for name, tensor in ordered:
        header[name] = {
            "dtype": _CODES.get(tensor.dtype, "U8"),
            "shape": list(tensor.shape) if tensor.dtype in _CODES else [tensor.nbytes],
            "data_offsets": [end, end := end + tensor.nbytes],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER:
        raise ValueError(
            f"torchclose: expected a run whose description fits in {MAX_HEADER:,} bytes, but "
            f"it needs {len(text):,}. Record fewer calls of modules."
        )
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            copy = _on_host(tensor)
            file.write(_memory(copy))


class Unusable(ValueError):
    def __init__(self, path: Path, got: str) -> None:
        super().__init__(
            "torchclose: expected `expected` to be a recording that torchclose.record wrote, but "
            f"{printable(str(path))} {got}"
        )


class TensorFile:
    """Stays open until `state` is restored, so a newer file of the same name changes nothing."""

    def __init__(self, state: State, path: Path) -> None:
        self.path = path
        if path.exists() and not path.is_file():
            raise Unusable(path, "is no regular file")
        self._file = path.open("rb")
        state.on_restore(self._file.close)
        self._size = os.fstat(self._file.fileno()).st_size
        length = int.from_bytes(self._file.read(8), "little")
        if self._file.peek(1)[:1] != b"{" or length > MAX_HEADER:
            raise Unusable(path, "is no safetensors file, or is damaged")
        self._start = 8 + length
        if self._start > self._size:
            raise self.damaged("it is cut short")
        try:
            self._header = json.loads(self._file.read(length))
            self.metadata: dict[str, Any] = dict(self._header.pop("__metadata__", {}))
        except (ValueError, TypeError, RecursionError):
            raise self.damaged("its header cannot be read") from None

    def damaged(self, how: str) -> Unusable:
        return Unusable(self.path, f"is damaged: {how}. Record it again.")

    def _span(self, name: str) -> tuple[int, int]:
        first, last = self._header[name]["data_offsets"]
        if not 0 <= first <= last <= self._size - self._start:
            raise self.damaged("it is cut short")
        return self._start + first, last - first

    def check_size(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        if self._span(name)[1] != math.prod(shape) * dtype.itemsize or min(shape, default=0) < 0:
            raise self.damaged(f"the tensor {name!r} has the wrong size")

    def verify(self, name: str, expected: int) -> None:
        start, length = self._span(name)
        self._file.seek(start)
        found = 0
        for at in range(0, length, _CHUNK):
            found = zlib.crc32(self._file.read(min(_CHUNK, length - at)), found)
        if found != expected:
            raise self.damaged(f"the tensor {name!r} does not match its checksum")

    def read(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        """With one dimension."""
        start, length = self._span(name)
        tensor = torch.empty(length // dtype.itemsize, dtype=dtype, device=HOST)
        self._file.seek(start)
        if self._file.readinto(_memory(tensor)) != length:
            raise self.damaged("it was cut short while it was read")
        return tensor
