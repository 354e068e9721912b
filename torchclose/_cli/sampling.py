"""The sketches of entries, each taken when it is first needed."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from .._core.devices import HOST
from .._weights.keys import Key
from .._weights.sketches import Sketch, sketch_of
from .entries import Entry, Trouble, loaded, values_of
from .pairs import with_progress

_T = TypeVar("_T")


def deinterleaving(rows: int, heads: int) -> torch.Tensor:
    """Takes each head's even rows and then its odd ones."""
    return torch.arange(rows).view(heads, -1, 2).transpose(1, 2).flatten()


def taken_from(entry: Entry, take: Callable[[torch.Tensor], _T]) -> _T | None:
    """None for an entry with no values. It gets no counterpart, which is a difference already."""
    try:
        with loaded(entry.dequantized(), HOST) as array:
            tensor = values_of(array)
            return take(tensor) if tensor is not None and tensor.numel() > 0 else None
    except (Trouble, RuntimeError):
        return None


class Sketches(dict[Entry, Sketch | None]):
    def __missing__(self, entry: Entry) -> Sketch | None:
        heads = entry.interleaved_heads
        self[entry] = taken_from(
            entry, lambda x: sketch_of(x, deinterleaving(len(x), heads) if heads else None)
        )
        return self[entry]

    def alike(self, side: Mapping[Key, Entry]) -> set[Key]:
        """Those that content cannot tell from others, of the entries that were sketched."""
        keys = defaultdict(list)
        for key, entry in side.items():
            if sketch := self.get(entry):
                keys[None if sketch.stored.is_constant else sketch.mark()].append(key)
        return {key for mark, group in keys.items() for key in group if not mark or len(group) > 1}

    def of(self, side: Mapping[Key, Entry]) -> dict[Key, Sketch]:
        keys = with_progress([key for key, entry in side.items() if not entry.is_scale], "matching")
        return {key: sketch for key in keys if (sketch := self[side[key]])}
