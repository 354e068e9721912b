"""Finds the nearest of many samples."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import torch

from .keys import NUMBER, Key, likeness
from .sketches import Sample, Shape

_CANDIDATES = 16  # with as many equally near, content does not tell
_SURELY_NEAREST = 0.3  # of the reach
TIE = 1.5  # times the least distance

_Shelf = tuple[object, ...]


class Near(NamedTuple):
    distance: float
    key: Key
    variant: int  # which of that key's samples it is


def _shelves(key: Key, shape: Shape) -> list[_Shelf]:
    """Where to look, narrowest first: a new name mostly keeps the number of its layer."""
    numbers = tuple(NUMBER.findall(key.name))
    return [(key.part, shape, kept) for kept in dict.fromkeys((numbers, numbers[:1], None))]


class Catalog:
    def __init__(self, samples: Mapping[Key, Sequence[Sample | None]]) -> None:
        shelves = defaultdict(list)
        for key, variants in samples.items():
            for variant, sample in enumerate(variants):
                if sample is not None:
                    for shelf in _shelves(key, sample.shape):
                        shelves[shelf].append(((key, variant), sample.values))
        self._shelves = {
            shelf: ([owner for owner, _ in rows], torch.stack([values for _, values in rows]))
            for shelf, rows in shelves.items()
        }

    def _on_shelf(
        self, shelf: _Shelf, sample: Sample, reach: float, taken: Container[object]
    ) -> list[Near]:
        if shelf not in self._shelves:
            return []
        owners, rows = self._shelves[shelf]
        distances = torch.cdist(sample.values[None], rows, 2, "donot_use_mm_for_euclid_dist")[0]
        least, at = distances.topk(min(_CANDIDATES, len(owners)), largest=False)
        near = [Near(d, *owners[i]) for d, i in zip(least.tolist(), at.tolist(), strict=True)]
        free = [x for x in near if x.distance <= reach and x.key not in taken]
        if not free or (len(owners) > _CANDIDATES and near[-1].distance <= TIE * free[0].distance):
            return []
        return [x for x in free if x.distance <= TIE * free[0].distance]

    def ties(self, key: Key, *samples: Sample | None, taken: Container[object] = ()) -> list[Near]:
        """The nearest to any of the samples of `key`, and those that are about as near."""
        found, queries = [], [(sample, sample.reach()) for sample in samples if sample]
        # That two layers are both all ones does not make them the same layer.
        end = -1 if queries[0][0].is_constant else None
        shelves = [_shelves(key, sample.shape)[:end] for sample, _ in queries]
        for level in zip(*shelves, strict=True):
            for shelf, (sample, reach) in zip(level, queries, strict=True):
                if ties := self._on_shelf(shelf, sample, reach, taken):
                    if ties[0].distance <= _SURELY_NEAREST * reach:
                        return ties
                    found.append(ties)
        return min(found, key=lambda ties: ties[0].distance, default=[])

    def nearest(
        self, key: Key, *samples: Sample | None, taken: Container[object] = ()
    ) -> Near | None:
        """The likeness of the names breaks a tie."""
        ties = self.ties(key, *samples, taken=taken)
        if len(ties) == 1:
            return ties[0]
        return max(ties, key=lambda near: likeness(key, near.key), default=None)
