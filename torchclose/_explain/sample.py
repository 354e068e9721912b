"""A few pairs, from which hypotheses are formed. No claim rests on them alone."""

import cmath
import functools
import math
import random
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .._core.dtypes import is_integer
from .._core.indexing import Index, unravel
from .boxes import Box, row_major_strides, volume
from .operands import Operands

_SIZE = 96
# The mean error of rounding once, as a share of the value, in units of epsilon.
_ONE_ROUNDING = 0.18


class Precision(NamedTuple):
    """That of the coarser operand; `eps` is 0 between integers."""

    name: str
    eps: float
    tiny: float

    @staticmethod
    @functools.cache
    def of(*dtypes: torch.dtype) -> "Precision":
        floats = [dtype.to_real() for dtype in dtypes if not is_integer(dtype)]
        dtype = max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=dtypes[0])
        eps, tiny = (torch.finfo(dtype).eps, torch.finfo(dtype).tiny) if floats else (0.0, 0.0)
        return Precision(str(dtype).removeprefix("torch."), eps, tiny)

    @property
    def sums_in_itself(self) -> bool:
        """Narrower results are summed in float32, and so rounded only a few times."""
        return self.eps < 1e-6

    @property
    def reach(self) -> float:
        """What rounding can add to one element of a right result, as a level."""
        return 64 * self.eps if self.sums_in_itself else min(4 * self.eps, max(self.eps, 0.04))

    def roundings(self, mean_error: float, mean_size: float) -> float:
        unit = _ONE_ROUNDING * self.eps * (mean_size + self.tiny)
        return mean_error / unit if unit else math.inf


class Point(NamedTuple):
    position: int  # row-major
    box: Box
    actual: Any
    expected: Any
    error: float


def quantile(values: Iterable[float], share: float) -> float:
    ordered = sorted(values)
    return ordered[int(share * len(ordered))] if ordered else 0.0


@functools.lru_cache(64)
def draws(count: int, size: int) -> list[int]:
    """The same ones every time, so that a message can be reproduced, and ranks agree."""
    return random.Random(size).sample(range(size), min(count, size))


def _positions(box: Box, shape: Sequence[int], count: int) -> list[int]:
    rests = draws(count, volume(box))
    if volume(box) == math.prod(shape):
        return rests
    positions, stride = [0] * len(rests), 1
    for run, size in zip(reversed(box), reversed(shape), strict=True):
        length = len(run)
        positions = [
            at + run[rest % length] * stride for at, rest in zip(positions, rests, strict=True)
        ]
        rests, stride = [rest // length for rest in rests], stride * size
    return positions


def points_at(operands: Operands, places: Sequence[tuple[int, Box]]) -> list[Point | None]:
    """None for a pair that is masked out, not finite, or too large to compute with."""
    points: list[Point | None] = []
    for place, (a, b, selected) in zip(
        places, operands.pairs_at([at for at, _ in places]), strict=True
    ):
        usable = selected and cmath.isfinite(a * 8) and cmath.isfinite(b * 8)
        points.append(Point(*place, a, b, abs(a - b)) if usable else None)
    return points


class Sample:
    """Spread evenly over some boxes."""

    def __init__(self, operands: Operands, boxes: Sequence[Box]) -> None:
        self._shape, self._strides = operands.shape, row_major_strides(operands.shape)
        total = sum(map(volume, boxes))
        count = _SIZE if operands.tolerance.mask is None else 4 * _SIZE
        places = [
            (position, box)
            for box in boxes
            for position in _positions(box, self._shape, -(-count * volume(box) // total))
        ]
        self.points = [point for point in points_at(operands, places) if point]
        sizes = sorted(abs(point.expected) for point in self.points)
        # A mean without the largest, which may be a mask's filler.
        usual = sizes[: len(sizes) - len(sizes) // 16]
        self.typical = sum(size / len(usual) for size in usual)
        self.levels = [self.level(point) for point in self.points]

    def level(self, point: Point) -> float:
        yardstick = abs(point.expected) + self.typical
        return point.error / yardstick if yardstick else math.inf if point.error else 0.0

    @property
    def wild(self) -> float:
        """The level of the strays that would swamp a sum."""
        return 8 * quantile(self.levels, 0.95) or math.inf

    def index(self, point: Point) -> Index:
        return unravel(point.position, self._shape)

    def beside(self, point: Point, dim: int, turn: int) -> int:
        """Another position in the point's box, which differs only along `dim`."""
        run, stride = point.box[dim], self._strides[dim]
        at, steps = point.position // stride % self._shape[dim], draws(16, len(run) - 1)
        other = run[(run.index(at) + 1 + steps[turn % len(steps)]) % len(run)]
        return point.position + (other - at) * stride
