"""The files beside a model's weights that say how those are used."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..._weights.sketches import LARGEST_HEAD
from .entries import Remark, blamed_on

MODEL_CONFIG = "config.json"
CONFIGS = (MODEL_CONFIG, "adapter_config.json", "params.json", "scheduler_config.json")
Config = Mapping[str, object]
_LLAMAS = ("llama", "mistral", "mixtral")  # their makers' own code interleaves each head
_OF_STORAGE = {"quantization_config", "compression_config", "quantization"}
_OF_USE = {"use_cache", "gradient_checkpointing", "inference_mode"}
_OF_ROPE = re.compile(r"\brope_(?:parameters|scaling)\.(?:(rope_theta)|(?:rope_)?(type))?")


def _leaves(value: object, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], object]]:
    if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _leaves(item, (*path, str(name)))
    else:
        yield path, value


def _usual_name(names: tuple[str, ...]) -> str:
    """Versions of transformers keep RoPE's settings under different keys."""
    return _OF_ROPE.sub(lambda x: x[1] or f"rope_scaling.{x[2] or ''}", ".".join(names))


def read_config(path: Path, dequantize: bool = True) -> dict[str, object]:
    """Nested keys are joined with dots. Codes that are compared as stored need one scheme."""
    remarks = _OF_USE | _OF_STORAGE if dequantize else _OF_USE
    with blamed_on(path):
        return {
            _usual_name(names): Remark(value) if remarks & {*names} else value
            for names, value in _leaves(json.loads(path.read_bytes()), ())
        }


def model_config(folder: Path) -> Config:
    """Empty if there is none."""
    path = folder / MODEL_CONFIG
    return read_config(path) if path.is_file() else {}


def is_llama(config: Config) -> bool:
    return config.get("model_type") in _LLAMAS


def head_size(config: Config) -> int | None:
    size, width, heads = map(config.get, ("head_dim", "hidden_size", "num_attention_heads"))
    if size is None and isinstance(width, int) and isinstance(heads, int) and heads > 0:
        size = width // heads
    return size if isinstance(size, int) and 0 < size <= LARGEST_HEAD and size % 2 == 0 else None
