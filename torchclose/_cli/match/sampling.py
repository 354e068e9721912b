"""The sketches of entries, each taken when it is first needed."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from ..._core.devices import HOST
from ..._weights.keys import Key
from ..._weights.layouts import Rotary
from ..._weights.sketches import Sketch, sketch_of
from ..read.entries import Entry, Trouble, loaded, values_of
from ..read.sparse import Sparse
from .comparing import with_progress

_T = TypeVar("_T")


def interleaving_of(rows: int, heads: int) -> Rotary:
    """Gives the permutation that GGUF's converter applies to a weight with so many heads."""
    return Rotary(rows // heads, rows // heads, True)


def taken_from(entry: Entry, take: Callable[[torch.Tensor], _T]) -> _T | None:
    """Reads an entry's dequantized values, and returns `take` of them, or None if it has none.

    An entry without values gets no counterpart, which is a difference already. A large sparse
    tensor is known by the values that it stores.
    """
    try:
        with loaded(entry.dequantized(), HOST) as array:
            tensor = array.values if isinstance(array, Sparse) else values_of(array)
            return take(tensor) if tensor is not None and tensor.numel() > 0 else None
    except (Trouble, RuntimeError):
        return None


class Sketches(dict[Entry, Sketch | None]):
    """A cache that sketches an entry when it is first looked up. One without values gives None."""

    def __missing__(self, entry: Entry) -> Sketch | None:
        def take(tensor: torch.Tensor) -> Sketch:
            if not entry.interleaved_heads:
                return sketch_of(tensor)
            undoing = interleaving_of(len(tensor), entry.interleaved_heads).inverse
            return sketch_of(tensor, undoing.sources(torch.arange(len(tensor))))

        self[entry] = taken_from(entry, take)
        return self[entry]

    def alike(self, side: Mapping[Key, Entry]) -> set[Key]:
        """Returns the keys that content cannot tell from others, among those sketched so far."""
        keys = defaultdict(list)
        for key, entry in side.items():
            if sketch := self.get(entry):
                keys[None if sketch.stored.is_constant else sketch.equality_key()].append(key)
        return {key for mark, group in keys.items() for key in group if not mark or len(group) > 1}

    def of(self, side: Mapping[Key, Entry]) -> dict[Key, Sketch]:
        """Sketches the entries of a side, but for scales and for those without values."""
        keys = with_progress([key for key, entry in side.items() if not entry.is_scale], "matching")
        return {key: sketch for key in keys if (sketch := self[side[key]])}
