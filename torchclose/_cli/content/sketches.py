"""A few elements of each tensor, at places that depend only on its shape, and a search among them.

Unlike a hash, they survive rounding, quantization and local damage. They only propose a
counterpart: a comparison of all the elements decides what is reported.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Container, Mapping
from difflib import SequenceMatcher
from typing import NamedTuple

import torch

from ..entries import CPU, INTEGERS, Entry, Trouble, loaded, values_of
from ..keys import NUMBER, Key
from ..pairs import with_progress

_SAMPLES = 64
_CANDIDATES = 16  # with as many equally near, content does not tell
_SURELY_NEAREST = 0.3  # of the reach

Shape = tuple[int, ...]


class Sample(NamedTuple):
    shape: Shape  # without dimensions of size 1
    values: torch.Tensor

    @property
    def is_constant(self) -> bool:
        return bool((self.values == self.values[0]).all())

    def reach(self) -> float:
        """How far a copy may be. An unrelated tensor is 1.4 times its spread away."""
        trust = min(1.0, len(self.values) / 16)
        spread = (self.values - self.values.mean()).norm()
        return float(0.4 * trust * spread + 0.008 * self.values.norm())

    def distance(self, other: "Sample") -> float:
        return float(self.values.dist(other.values)) if self.shape == other.shape else math.inf


class Sketch(NamedTuple):
    shape: Shape
    stored: Sample
    deinterleaved: Sample | None = None
    transposed: Sample | None = None


class Near(NamedTuple):
    distance: float
    key: Key


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1) or (1,)


@functools.lru_cache(maxsize=256)
def _places(shape: Shape) -> tuple[torch.Tensor, ...]:
    flat = torch.arange(min(math.prod(shape), _SAMPLES))
    if math.prod(shape) > _SAMPLES:
        flat = torch.randint(
            math.prod(shape), flat.shape, generator=torch.Generator().manual_seed(0)
        )
    return tuple(flat // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))


def sample_of(tensor: torch.Tensor, rows: torch.Tensor | None = None) -> Sample:
    """`rows` is an order in which to take the first dimension."""
    shape = squeezed(tuple(tensor.shape))
    first, *others = _places(shape)
    real = tensor.real.resolve_neg().view(shape)
    bits = real.view(INTEGERS[real.element_size()])  # not every dtype can be indexed
    values = bits[(first if rows is None else rows[first], *others)].view(real.dtype)
    return Sample(shape, values.float().nan_to_num(0, 0, 0).clamp(-1e18, 1e18))


def deinterleaving(rows: int, heads: int) -> torch.Tensor:
    """Takes each head's even rows and then its odd ones."""
    return torch.arange(rows).view(heads, -1, 2).transpose(1, 2).flatten()


class Sketches(dict[Entry, Sketch | None]):
    """Reads an entry when it is first asked for. None for those that have no values."""

    def __missing__(self, entry: Entry) -> Sketch | None:
        self[entry] = None
        try:
            with loaded(entry.dequantized(), CPU) as array:
                tensor = values_of(array)
                if tensor is not None and tensor.numel() > 0:
                    stored, heads = sample_of(tensor), entry.interleaved_heads
                    self[entry] = Sketch(
                        tuple(tensor.shape),
                        stored,
                        sample_of(tensor, deinterleaving(len(tensor), heads)) if heads else None,
                        sample_of(tensor.squeeze().T) if len(stored.shape) == 2 else None,
                    )
        except (Trouble, RuntimeError):
            pass  # it stays without a counterpart, which is a difference already
        return self[entry]


def likeness(a: Key, b: Key) -> float:
    return SequenceMatcher(None, a.name, b.name, autojunk=False).ratio()


def _shelves(key: Key, shape: Shape) -> list[tuple[object, ...]]:
    """Where to look, narrowest first: a new name mostly keeps the number of its layer."""
    numbers = tuple(NUMBER.findall(key.name))
    return [(key.part, shape, kept) for kept in dict.fromkeys((numbers, numbers[:1], None))]


class Catalog:
    def __init__(self, sketches: Mapping[Key, Sketch]) -> None:
        shelves = defaultdict(list)
        for key, sketch in sketches.items():
            for sample in filter(None, (sketch.stored, sketch.deinterleaved)):
                for shelf in _shelves(key, sample.shape):
                    shelves[shelf].append((key, sample.values))
        self._shelves = {
            shelf: ([key for key, _ in rows], torch.stack([values for _, values in rows]))
            for shelf, rows in shelves.items()
        }

    def _on_shelf(
        self,
        shelf: tuple[object, ...],
        key: Key,
        sample: Sample,
        reach: float,
        taken: Container[object],
    ) -> Near | None:
        keys, rows = self._shelves[shelf]
        distances = torch.cdist(sample.values[None], rows, 2, "donot_use_mm_for_euclid_dist")[0]
        least, at = distances.topk(min(_CANDIDATES, len(keys)), largest=False)
        near = [Near(d, keys[i]) for d, i in zip(least.tolist(), at.tolist(), strict=True)]
        free = [x for x in near if x.distance <= reach and x.key not in taken]
        if not free:
            return None
        limit = 1.5 * free[0].distance
        if len(keys) > _CANDIDATES and near[-1].distance <= limit:
            return None
        ties = [x for x in free if x.distance <= limit]
        return ties[0] if len(ties) == 1 else max(ties, key=lambda x: likeness(key, x.key))

    def nearest(
        self, key: Key, *samples: Sample | None, taken: Container[object] = ()
    ) -> Near | None:
        found, queries = [], [(sample, sample.reach()) for sample in samples if sample]
        # That two layers are both all ones does not make them the same layer.
        end = -1 if queries[0][0].is_constant else None
        shelves = [_shelves(key, sample.shape)[:end] for sample, _ in queries]
        for level in zip(*shelves, strict=True):
            for shelf, (sample, reach) in zip(level, queries, strict=True):
                if shelf in self._shelves and (
                    near := self._on_shelf(shelf, key, sample, reach, taken)
                ):
                    if near.distance <= _SURELY_NEAREST * reach:
                        return near
                    found.append(near)
        return min(found, key=lambda near: near.distance, default=None)


def sketched(side: Mapping[Key, Entry], sketches: Sketches) -> dict[Key, Sketch]:
    keys = with_progress([key for key, entry in side.items() if not entry.is_scale], "matching")
    return {key: sketch for key in keys if (sketch := sketches[side[key]])}
