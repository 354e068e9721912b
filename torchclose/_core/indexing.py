"""Positions in a shape, and ways to go through it a bounded piece at a time."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch

_Position = TypeVar("_Position", int, torch.Tensor)

Index = tuple[int, ...]
Block = tuple[slice, ...]
# A part of a tensor, as the positions that it takes along each dimension.
Box = tuple[range, ...]


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def unravel(flat: _Position, shape: Sequence[int]) -> tuple[_Position, ...]:
    """Returns the index of a row-major position, or the indices of a tensor of positions."""
    index = []
    for size in reversed(shape):
        index.append(flat % size)
        flat = flat // size
    return tuple(reversed(index))


def ravel(index: Sequence[int], shape: Sequence[int]) -> int:
    """Returns the row-major position of an index."""
    flat = 0
    for position, size in zip(index, shape, strict=True):
        flat = flat * size + position
    return flat


def blocks(shape: Sequence[int], limit: int) -> Iterator[Block]:
    """Yields blocks of at most `limit` elements that cover a shape, in row-major order."""
    cuts = []
    for size in reversed(shape):
        step = max(1, min(size, limit))
        cuts.append([slice(start, min(start + step, size)) for start in range(0, size, step)])
        limit //= max(size, 1)
    return itertools.product(*reversed(cuts))
