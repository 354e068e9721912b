"""Where a set of mismatches lies: the box that holds it, and its period along each dimension."""

import math
from collections.abc import Sequence

import torch

from .._core.indexing import Block

# A pattern is named only if scattered mismatches would form it less often than this.
_CHANCE = 1e-4


class _Axis:
    """The positions along one dimension at which there is a mismatch."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.low = size
        self.high = -1
        self.period = 0  # the greatest common divisor of their distances
        self._most_by_start: dict[int, int] = {}

    def add(self, start: int, hits: bytearray) -> None:
        """Takes a 1 for each such position from `start` on."""
        first = start + hits.find(1)
        if self.high >= 0:
            self.period = math.gcd(self.period, first - self.low)
        self.low = min(self.low, first)
        self.high = max(self.high, start + hits.rfind(1))
        self._most_by_start[start] = max(self._most_by_start.get(start, 0), hits.count(1))
        rest = hits[first - start :]
        rest[0] = 0
        while self.period != 1:
            if self.period:
                rest[:: self.period] = bytes(len(range(0, len(rest), self.period)))
            stray = rest.find(1)
            if stray < 0:
                break
            self.period = math.gcd(self.period, stray)

    def is_periodic(self) -> bool:
        distinct = sum(self._most_by_start.values())  # at the least
        if self.period < 2 or distinct < 3:
            return False
        well_covered = 4 * distinct >= 3 * (self.size // self.period)
        return well_covered or (distinct - 2) * math.log(self.period) > -math.log(_CHANCE)

    def share(self) -> float:
        """Of the dimension. A period that runs from end to end leaves none of it out."""
        step = self.period if self.is_periodic() else 1
        if self.low < step and self.high + step >= self.size:
            return 1.0
        return (self.high - self.low + 1) / self.size

    def slice_text(self) -> str:
        return ":" if self.share() == 1 else f"{self.low}:{self.high + 1}"


class Footprint:
    def __init__(self, shape: Sequence[int]) -> None:
        self.count = 0
        self._axes = [_Axis(size) for size in shape]

    def add(self, block: Block, misses: torch.Tensor) -> None:
        count = int(torch.count_nonzero(misses))
        if count == 0:
            return
        self.count += count
        for dim, axis in enumerate(self._axes):
            others = [other for other in range(misses.dim()) if other != dim]
            projection = misses.view(torch.uint8).amax(others) if others else misses
            hits = bytearray(len(projection))
            torch.frombuffer(hits, dtype=torch.uint8).copy_(projection)
            axis.add(block[dim].start, hits)

    def is_everywhere(self) -> bool:
        """Whether it has neither box nor period, whatever else is added."""
        return all(
            axis.low == 0 and axis.high == axis.size - 1 and axis.period < 2 for axis in self._axes
        )

    def box_text(self) -> str:
        return f"[{', '.join(axis.slice_text() for axis in self._axes)}]"

    def is_clustered(self) -> bool:
        """Whether the box is too small for as many mismatches to have fallen into it by chance."""
        chance = 1.0
        for axis in self._axes:
            chance *= min(1.0, self.count * axis.share() ** (self.count - 1))
        return chance < _CHANCE

    def period_texts(self) -> list[str]:
        texts = []
        for dim, axis in enumerate(self._axes):
            # A few mismatches often share a small period.
            if axis.is_periodic() and axis.size * float(axis.period) ** (1 - self.count) < _CHANCE:
                names = {len(self._axes) - 1: "columns", len(self._axes) - 2: "rows"}
                name = names.get(dim, f"dimension {dim}, positions")
                name = name if len(self._axes) > 1 else "positions"
                texts.append(f"{name} {axis.low % axis.period} mod {axis.period}")
        return texts

    def region(self) -> Block:
        """The smallest regular slice that holds all the mismatches."""
        return tuple(
            slice(axis.low, axis.high + 1, axis.period if axis.is_periodic() else 1)
            for axis in self._axes
        )
