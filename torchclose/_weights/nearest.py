"""Finds the samples that are nearest to a given one, among many."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import torch

from .keys import Key, likeness
from .sketches import SAMPLES, Shape, TensorSample

_CANDIDATES = 16  # with as many equal constants, content does not tell
_SURELY_NEAREST = 0.3  # of the reach
TIE = 1.5  # times the least distance

_FEW = 1024  # samples, which are all measured: more than a layer has experts

_Label = tuple[object, ...]


class Neighbour(NamedTuple):
    """A sample that a search found, and its Euclidean distance from the query."""

    distance: float
    key: Key
    variant: int  # which of that key's samples it is


def _labels(key: Key, shape: Shape) -> list[_Label]:
    """Names the groups in which to search, narrowest first.

    A new name mostly keeps the number of its layer. So `h.3.experts.7.w1` is looked for among the
    keys with the numbers (3, 7), then among those of layer 3, and then among all of its shape.
    """
    numbers = key.indices
    return [(key.part, shape, kept) for kept in dict.fromkeys((numbers, numbers[:1], None))]


class _SampleGroup:
    """Samples of one shape. Among many, only those in the same bucket as the query are measured.

    A bucket has the samples that lie on the same side of the median in a few of their elements.
    Rounding may move a copy out of one bucket, but hardly out of those of all sets of elements.
    """

    def __init__(self, samples: list[tuple[Key, int, torch.Tensor]]) -> None:
        self._owners = [(key, variant) for key, variant, _ in samples]
        self._rows = torch.stack([values for _, _, values in samples])
        self._buckets = defaultdict[tuple[int, int], list[int]](list)
        if len(samples) > _FEW and self._rows.shape[1] >= _CANDIDATES:
            self._bits = min((len(samples) // _CANDIDATES).bit_length(), _CANDIDATES)
            self._medians = self._rows.median(0).values
            for row, codes in enumerate(self._codes(self._rows)):
                for bucket in enumerate(codes):
                    self._buckets[bucket].append(row)

    def _codes(self, rows: torch.Tensor) -> list[list[int]]:
        """Gives each row the number of its bucket, for each set of elements."""
        sides = (rows > self._medians).unfold(1, self._bits, self._bits)
        return (sides * 2 ** torch.arange(self._bits, device=rows.device)).sum(2).tolist()

    def _candidates(self, sample: TensorSample) -> tuple[Sequence[int], torch.Tensor]:
        """Returns the numbers and the values of the rows that are worth measuring."""
        if not self._buckets:
            return range(len(self._rows)), self._rows
        [codes] = self._codes(sample.values[None])
        found = sorted({row for x in enumerate(codes) for row in self._buckets[x][:_FEW]})
        return found, self._rows[found]

    def ties(
        self, sample: TensorSample, radius: float, taken: Container[object]
    ) -> list[Neighbour]:
        """Returns the nearest sample within `radius`, and then those that are about as near.

        Keys in `taken` are left out. A constant query that fits too many samples finds none.
        """
        numbers, rows = self._candidates(sample)
        distances = torch.linalg.vector_norm(rows - sample.values, dim=1)
        within = (distances <= radius).nonzero()[:, 0]
        if len(within) > _CANDIDATES and sample.is_constant:
            return []
        found = zip(distances[within].tolist(), within.tolist(), strict=True)
        near = (Neighbour(distance, *self._owners[numbers[at]]) for distance, at in found)
        free = sorted((x for x in near if x.key not in taken), key=lambda x: x.distance)
        if len(free) < 2:
            return free
        least, family = free[0].distance, free[0].key.family
        # Among many experts that are alike, chance favours one the more, the fewer the elements.
        by_chance = 1 + (TIE - 1) * SAMPLES / len(sample.values)
        return [
            x
            for x in free
            if x.distance <= TIE * least
            or (x.distance <= by_chance * least and x.key.family == family)
        ]


class SampleIndex:
    """The samples of one side's tensors, searched by content.

    A key may have several samples, such as one for each layout. `Neighbour.variant` says which of
    them was found. A query meets only samples of its own shape and of its key's `part`.
    """

    def __init__(self, samples: Mapping[Key, Sequence[TensorSample | None]]) -> None:
        self._samples = defaultdict[_Label, list[tuple[Key, int, torch.Tensor]]](list)
        self._groups: dict[_Label, _SampleGroup] = {}
        for key, variants in samples.items():
            for variant, sample in enumerate(variants):
                if sample is not None:
                    for label in _labels(key, sample.shape):
                        self._samples[label].append((key, variant, sample.values))

    def _ties_in_group(
        self, label: _Label, sample: TensorSample, radius: float, taken: Container[object]
    ) -> list[Neighbour]:
        if label not in self._samples:
            return []
        if label not in self._groups:
            self._groups[label] = _SampleGroup(self._samples[label])
        return self._groups[label].ties(sample, radius, taken)

    def ties(
        self, key: Key, *samples: TensorSample | None, taken: Container[object] = ()
    ) -> list[Neighbour]:
        """Returns the nearest neighbour of any of `samples`, and then those about as near.

        `samples` are those of the other side's tensor `key`, and at least one is not None. The list
        is empty if nothing outside `taken` is near enough to be a copy.
        """
        found, queries = [], [(sample, sample.copy_radius()) for sample in samples if sample]
        # That two layers are both all ones does not make them the same layer.
        end = -1 if queries[0][0].is_constant else None
        labels = [_labels(key, sample.shape)[:end] for sample, _ in queries]
        for level in zip(*labels, strict=True):
            for label, (sample, radius) in zip(level, queries, strict=True):
                if ties := self._ties_in_group(label, sample, radius, taken):
                    if ties[0].distance <= _SURELY_NEAREST * radius:
                        return ties
                    found.append(ties)
        return min(found, key=lambda ties: ties[0].distance, default=[])

    def nearest(
        self, key: Key, *samples: TensorSample | None, taken: Container[object] = ()
    ) -> Neighbour | None:
        """Returns the likeliest copy of the tensor `key`, or None. See `ties` and `likeliest`."""
        return likeliest(key, self.ties(key, *samples, taken=taken))


def likeliest(key: Key, ties: list[Neighbour]) -> Neighbour | None:
    """Chooses the tie whose name is most like `key`, or None if there are no ties.

    Among equally good names it takes the key's own numbers, or else the lowest, so that similar
    experts keep their order.
    """
    if len(ties) == 1:
        return ties[0]
    family, indices = key.family, key.indices

    def rank(near: Neighbour) -> tuple[float, bool, tuple[int, ...]]:
        own = near.key.indices
        return -likeness(family, near.key.family), own != indices, own

    return min(ties, key=rank, default=None)
