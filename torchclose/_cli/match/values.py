"""Compares what is not a tensor. A number that both sides have counts. The rest is named."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from ..._core.devices import HOST
from ..._weights.keys import labelled
from ..read.checkpoint import are_equal
from ..read.entries import LongList, Remark
from .naming import is_ignored

_ABSENT = object()
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 60
# The hyperparameters that llama.cpp's converter copies as they are, and their names in config.json.
_COPIED_TO_GGUF = {
    "rope.freq_base": ("rope_theta", "rope_parameters.rope_theta"),
    "attention.head_count": ("num_attention_heads", "n_head"),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "layer_norm_epsilon"),
    "expert_used_count": ("num_experts_per_tok",),
}


class Value(NamedTuple):
    """Something other than a tensor that differs, as text. None where a side lacks it."""

    key: str
    a: str | None
    b: str | None
    counts: bool = False  # as a difference


def _numbers(value: object) -> list[object]:
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, int | float | complex | LongList)]


def _as_float32(number: object) -> object:
    is_float = isinstance(number, float)
    return torch.tensor(number, dtype=torch.float32, device=HOST).item() if is_float else number


def _is_a_copy(x: object, y: object) -> bool:
    """GGUF and NumPy may hold a Python float as float32."""
    return are_equal(x, y) or (0 not in (x, y) and (x == _as_float32(y) or _as_float32(x) == y))


def _numbers_differ(x: object, y: object) -> bool:
    if any(value is _ABSENT or isinstance(value, Remark) for value in (x, y)):
        return False
    in_a, in_b = _numbers(x), _numbers(y)
    return len(in_a) != len(in_b) or not all(map(_is_a_copy, in_a, in_b))


def differing_values(
    label: str, a: Mapping[str, object], b: Mapping[str, object], globs: Sequence[str]
) -> Iterator[Value]:
    for key in {**a, **b}:
        x, y = a.get(key, _ABSENT), b.get(key, _ABSENT)
        if not are_equal(x, y) and not is_ignored((key, labelled(label, key)), globs):
            in_a, in_b = (None if value is _ABSENT else _SHORT.repr(value) for value in (x, y))
            yield Value(labelled(label, key), in_a, in_b, _numbers_differ(x, y))


def under_gguf_names(config: Mapping[str, object], gguf: Mapping[str, object]) -> dict[str, object]:
    """The numbers of a config.json that the metadata of a GGUF file has too, but otherwise."""
    return {
        key: config[name]
        for end, names in _COPIED_TO_GGUF.items()
        for key in [f"{gguf.get('general.architecture')}.{end}"]
        for name in names
        if all(isinstance(x, int | float) for x in (gguf.get(key), config.get(name)))
        and not _is_a_copy(gguf[key], config[name])
    }
