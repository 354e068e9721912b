"""The single elements that a failure's message names."""

import struct
from dataclasses import dataclass
from typing import Any

from .._core.indexing import Index, unravel
from .operands import Operands
from .profile import Profile


@dataclass(frozen=True)
class Element:
    index: Index
    score: float
    actual: Any
    expected: Any


@dataclass(frozen=True)
class Notable:
    """The leading mismatches by each measure. The last list has only finite pairs."""

    first: list[Element]
    by_absolute: list[Element]
    by_relative: list[Element]
    by_tolerance_used: list[Element]


def _score(bits: int) -> float:
    return float(struct.unpack("d", struct.pack("q", bits))[0])


def read_notable(operands: Operands, profile: Profile) -> Notable:
    leaders = [leader for leader in profile.outputs.notable.tolist() if leader[1] >= 0]
    pairs = operands.pairs_at([position for _, position in leaders])
    elements = [
        Element(unravel(position, operands.shape), _score(rank), pair.actual, pair.expected)
        for (rank, position), pair in zip(leaders, pairs, strict=True)
    ]
    return Notable(elements[:1], elements[1:2], elements[2:3], elements[3:])
