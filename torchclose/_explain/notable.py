"""The single elements that a failure's message names."""

import struct
from dataclasses import dataclass
from typing import Any

import torch

from .._core.indexing import Index, unravel
from .operands import Operands
from .profile import NOTABLE_ROWS, Profile


@dataclass(frozen=True)
class Element:
    """One mismatch, with its two values and its score by the measure that singled it out."""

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
    """Reads the values of the elements that a profile with `notable=True` has singled out."""
    ranks, positions = zip(*profile.notable_rows, strict=True)
    pairs = operands.read(torch.tensor([max(at, 0) for at in positions], device="cpu"))
    elements = [
        Element(unravel(at, operands.shape), _score(rank), a, b) if at >= 0 else None
        for rank, at, a, b in zip(
            ranks, positions, pairs.actual.tolist(), pairs.expected.tolist(), strict=True
        )
    ]
    return Notable(**{name: [*filter(None, elements[rows])] for name, rows in NOTABLE_ROWS.items()})
