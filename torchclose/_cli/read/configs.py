"""The files beside a model's weights that say how those are used."""

import json
from collections.abc import Iterator
from pathlib import Path

from .entries import Remark, blamed_on

MODEL_CONFIG = "config.json"
CONFIGS = (MODEL_CONFIG, "adapter_config.json")
_LLAMAS = ("llama", "mistral", "mixtral")  # their makers' own code interleaves each head
_OF_STORAGE = {"quantization_config", "compression_config", "quantization"}


def _leaves(value: object, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], object]]:
    if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _leaves(item, (*path, str(name)))
    else:
        yield path, value


def read_config(path: Path) -> dict[str, object]:
    """Nested keys are joined with dots."""
    with blamed_on(path):
        return {
            ".".join(names): value if _OF_STORAGE.isdisjoint(names) else Remark(value)
            for names, value in _leaves(json.loads(path.read_bytes()), ())
        }


def holds_llama(folder: Path) -> bool:
    config = folder / MODEL_CONFIG
    return config.is_file() and read_config(config).get("model_type") in _LLAMAS
