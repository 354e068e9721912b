"""safetensors files."""

import functools
import json
from pathlib import Path
from typing import Any

import torch

from ..entries import Contents, Entry, Opaque


def read_safetensors(path: Path) -> Contents:
    from safetensors import SafetensorError, safe_open

    try:
        with path.open("rb") as opened:  # the library takes only names that are UTF-8
            file = safe_open(f"/dev/fd/{opened.fileno()}", "pt")
    except SafetensorError as error:
        is_newer = "unknown variant" in str(error)
        cause = "a dtype that this safetensors lacks" if is_newer else "a truncated or damaged file"
        raise ValueError(f"{cause} ({error})") from None

    @functools.cache
    def header() -> tuple[dict[str, Any], int]:
        with path.open("rb") as opened:
            return json.loads(opened.read(int.from_bytes(opened.read(8), "little"))), opened.tell()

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
        # "format" only names the framework that wrote the file.
        [(f"__metadata__.{key}", value) for key, value in metadata.items() if key != "format"],
    )
