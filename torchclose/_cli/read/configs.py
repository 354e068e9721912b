"""The files beside a model's weights that say how those are used."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..._weights.sketches import LARGEST_HEAD
from .entries import UncountedValue, blamed_on

MODEL_CONFIG = "config.json"
CONFIGS = (MODEL_CONFIG, "adapter_config.json", "params.json", "scheduler_config.json")
Config = Mapping[str, object]
_LLAMAS = ("llama", "mistral", "mixtral")  # their makers' own code interleaves each head
_OF_STORAGE = {"quantization_config", "compression_config", "quantization"}
_OF_USE = {"use_cache", "gradient_checkpointing", "inference_mode"}
_OF_ROPE = re.compile(r"\brope_(?:parameters|scaling)\.(?:(rope_theta)|(?:rope_)?(type))?")


def _leaves(value: object, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], object]]:
    """Yields each value within nested JSON, with its path. A list of plain values is one value."""
    if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _leaves(item, (*path, str(name)))
    else:
        yield path, value


def _usual_name(names: tuple[str, ...]) -> str:
    """Joins a path with dots, and gives RoPE's settings one key in any version of transformers."""
    return _OF_ROPE.sub(lambda x: x[1] or f"rope_scaling.{x[2] or ''}", ".".join(names))


def read_json(path: Path, what: str) -> object:
    """Reads a JSON file, or raises a `Trouble` which says that `what` was expected."""
    with blamed_on(path):
        try:
            return json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"expected {what}, but it is not JSON ({error})") from None


def read_config(path: Path, dequantize: bool = True) -> dict[str, object]:
    """Reads a JSON configuration as a flat dict, whose nested keys are joined with dots.

    Settings of use, such as `use_cache`, become an `UncountedValue`. With `dequantize`, those of
    quantization do too: only codes that are compared as stored need the same scheme. It raises
    `Trouble` if the file cannot be read as JSON.
    """
    uncounted = _OF_USE | _OF_STORAGE if dequantize else _OF_USE
    with blamed_on(path):
        return {
            _usual_name(names): UncountedValue(value) if uncounted & {*names} else value
            for names, value in _leaves(read_json(path, "a configuration"), ())
        }


def model_config(folder: Path) -> Config:
    """Reads the folder's config.json. The result is empty if there is none."""
    path = folder / MODEL_CONFIG
    return read_config(path) if path.is_file() else {}


def is_llama(config: Config) -> bool:
    return config.get("model_type") in _LLAMAS


def head_size(config: Config) -> int | None:
    """Gives the number of features in an attention head, or None if RoPE could not use it."""
    size, width, heads = map(config.get, ("head_dim", "hidden_size", "num_attention_heads"))
    if size is None and isinstance(width, int) and isinstance(heads, int) and heads > 0:
        size = width // heads
    return size if isinstance(size, int) and 0 < size <= LARGEST_HEAD and size % 2 == 0 else None
