"""Compares what is not a tensor. Numbers and settings count. The rest is named."""

import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..._core.devices import HOST
from ..._weights.keys import labelled
from ..read.checkpoint import are_equal
from ..read.configs import Config, head_size, is_llama
from ..read.entries import LongList, UncountedValue
from ..read.formats.pickles import SET, is_node
from .naming import is_ignored

ARCHITECTURE = "general.architecture"
_ABSENT = object()
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 60
# The hyperparameters that llama.cpp's converter copies as they are, and their names in config.json.
_COPIED_TO_GGUF = {
    "rope.freq_base": ("rope_theta",),
    "rope.scaling.factor": ("rope_scaling.factor",),
    "attention.head_count": ("num_attention_heads", "n_head"),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "layer_norm_epsilon"),
    "expert_used_count": ("num_experts_per_tok",),
}
# For other architectures it may compute these.
_COPIED_FOR_LLAMA = {
    "block_count": ("num_hidden_layers",),
    "attention.head_count_kv": ("num_key_value_heads",),
    "rope.dimension_count": ("head_dim",),
}
# What loaders take for a key that is absent, by the end of the key.
_DEFAULTS = {"rope.freq_base": 10_000.0, "rope.scaling.factor": 1.0, "rope_scaling.factor": 1.0}
# Text under a key that ends like this chooses what a model computes. Other text is free.
_SETTING = re.compile(
    r"(?<![^._])(act|activation|act_fn|activation_fn|activation_function|nonlinearity|approximate"
    r"|padding_mode|schedule|pooling|(?<!general\.)(?<!device_)types?|architecture|__class__"
    r"|checkpoint_format|id2label\.\d+|ggml\.(tokens|merges))$"
)


class DifferentValue(NamedTuple):
    """Something other than a tensor that differs, as text. It is None where a side lacks it."""

    key: str
    a: str | None
    b: str | None
    counts: bool = False  # as a difference


def _numbers(value: Any) -> list[object]:
    """Lists the numbers in a value. Binary data counts as one number, and text has none."""
    if is_node(value, SET):
        return sorted(_numbers(value.elements), key=repr)
    if isinstance(value, bytes | bytearray):
        return [] if value.decode(errors="ignore").encode() == value and 0 not in value else [value]
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, int | float | complex | LongList)]


def _as_float32(number: object) -> object:
    is_float = isinstance(number, float)
    return torch.tensor(number, dtype=torch.float32, device=HOST).item() if is_float else number


def _is_a_copy(x: object, y: object) -> bool:
    """Tells whether two numbers are equal, or one is the other in float32, as GGUF may hold it."""
    return are_equal(x, y) or (0 not in (x, y) and (x == _as_float32(y) or _as_float32(x) == y))


def _counts(key: str, x: object, y: object) -> bool:
    """Tells whether two unequal values count as a difference, as numbers and settings do."""
    if any(value is _ABSENT or isinstance(value, UncountedValue) for value in (x, y)):
        return False
    in_a, in_b = _numbers(x), _numbers(y)
    if not in_a and not in_b:
        return None not in (x, y) and _SETTING.search(key) is not None
    return len(in_a) != len(in_b) or not all(map(_is_a_copy, in_a, in_b))


def differing_values(
    label: str, a: Mapping[str, object], b: Mapping[str, object], globs: Sequence[str]
) -> Iterator[DifferentValue]:
    """Yields each value that differs or is on one side only, unless one of `globs` ignores it."""
    for key in {**a, **b}:
        x, y = a.get(key, _ABSENT), b.get(key, _ABSENT)
        if not are_equal(x, y) and not is_ignored((key, labelled(label, key)), globs):
            in_a, in_b = (None if value is _ABSENT else _SHORT.repr(value) for value in (x, y))
            yield DifferentValue(labelled(label, key), in_a, in_b, _counts(key, x, y))


class _Default(float):
    """A number that a side lacks, and that a loader would assume. It says so when printed."""

    def __repr__(self) -> str:
        return f"{float(self)} (by default)"


def _default(key: str) -> object:
    return next((_Default(x) for end, x in _DEFAULTS.items() if key.endswith(end)), _ABSENT)


def with_defaults(
    a: Config, b: Config, take_defaults: Sequence[bool] = (True, True)
) -> tuple[Config, Config]:
    """Gives each side the default of a key that only the other has, if it takes defaults."""
    in_a, in_b = (
        {key: _default(key) for key in other if takes and _default(key) is not _ABSENT} | {**own}
        for own, other, takes in zip((a, b), (b, a), take_defaults, strict=True)
    )
    return in_a, in_b


def under_gguf_names(config: Config, gguf: Config) -> dict[str, object]:
    """Gives the numbers of a config.json that differ from a GGUF file's, under GGUF's keys."""
    copied, architecture = _COPIED_TO_GGUF, gguf[ARCHITECTURE]
    if is_llama(config):
        copied, config = copied | _COPIED_FOR_LLAMA, {**config, "head_dim": head_size(config)}
    # Llama 3's factor becomes a tensor, so only the base is missed where it is absent.
    base = f"{architecture}.rope.freq_base"
    gguf = {base: _default(base), **gguf}
    return {
        key: config[name]
        for end, names in copied.items()
        for key in [f"{architecture}.{end}"]
        for name in names
        if all(isinstance(x, int | float) for x in (gguf.get(key), config.get(name)))
        and not _is_a_copy(gguf[key], config[name])
    }
