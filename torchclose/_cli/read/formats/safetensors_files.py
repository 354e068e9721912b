"""safetensors files."""

import functools
import json
import re
from pathlib import Path
from typing import Any

import torch

from ..entries import Contents, Entry, Opaque

SLICES = "DCP_SHARDING_INFO"  # where the slices that one rank wrote lie in their tensors
_OF_THE_WRITER = ("format", "DCP_VERSION", SLICES)
_INTEGER, _REAL = re.compile(r"-?\d{1,99}"), re.compile(r"-?\d+(\.\d*)?([eE][-+]?\d+)?")


def _value(text: str) -> object:
    """Reads a number out of its text, since the metadata can hold only text."""
    return int(text) if _INTEGER.fullmatch(text) else float(text) if _REAL.fullmatch(text) else text


def header_of(path: Path, start: int = 0) -> tuple[dict[str, Any], int]:
    """Returns the header that begins at `start`, and its end, from which its offsets count."""
    with path.open("rb") as file:
        file.seek(start)
        length = min(int.from_bytes(file.read(8), "little"), path.stat().st_size)
        return json.loads(file.read(length)), file.tell()


@functools.cache
def dtype_named(name: str) -> torch.dtype:
    """Asks the library which dtype a name such as "BF16" stands for."""
    from safetensors.torch import load

    header = json.dumps({"": {"dtype": name, "shape": [0], "data_offsets": [0, 0]}}).encode()
    return load(len(header).to_bytes(8, "little") + header)[""].dtype


def read_safetensors(path: Path) -> Contents:
    """Lists the tensors and the metadata. A tensor of a dtype that torch lacks is opaque."""
    from safetensors import SafetensorError, safe_open

    try:
        with path.open("rb") as opened:  # the library takes only names that are UTF-8
            file = safe_open(f"/dev/fd/{opened.fileno()}", "pt")
    except SafetensorError as error:
        is_newer = "unknown variant" in str(error)
        cause = "a dtype that this safetensors lacks" if is_newer else "a truncated or damaged file"
        raise ValueError(f"{cause} ({error})") from None

    header = functools.cache(functools.partial(header_of, path))

    def read(key: str) -> torch.Tensor | Opaque:
        try:
            tensor: torch.Tensor = file.get_tensor(key)
        except (SafetensorError, AttributeError):  # a dtype that this torch lacks
            records, start = header()
            first, last = records[key]["data_offsets"]
            whole = torch.from_file(str(path), size=start + last, dtype=torch.uint8)
            return Opaque(
                records[key]["dtype"], tuple(records[key]["shape"]), whole[start + first :]
            )
        return tensor

    metadata = file.metadata() or {}
    return Contents(
        [Entry(key, path, functools.partial(read, key), True) for key in file.keys()],  # noqa: SIM118
        [
            (f"__metadata__.{key}", _value(text))
            for key, text in metadata.items()
            if key not in _OF_THE_WRITER
        ],
    )
