"""What a comparison learns about one call of a module."""

import math
from dataclasses import dataclass, field

import torch

from .._core.comparison import Comparison
from .._core.tolerance import Tolerance
from .._explain.diagnosis import Diagnosis, diagnose
from .._torch.context import isolated
from .error import Comparands, Error
from .runs import Key

MAX_DIAGNOSED = 10


@dataclass
class CallFinding:
    key: Key
    roundings: float = math.inf
    comparison: Comparison | None = None  # None if the shapes differ
    subject: str = ""  # the tensor with the largest error, unless that is the only output
    lines: list[str] = field(default_factory=list)  # its diagnosis
    input_roundings: float | None = None  # measured only if it is wrong
    arose_in: str | None = None  # if its input was wrong: the module that computed that
    is_indirect: bool = False  # the error was seen at another call, or came with the input

    @property
    def name(self) -> str:
        return self.key[0]


def diagnosis(pair: Comparands, tolerance: Tolerance, found: Comparison) -> Diagnosis:
    with isolated():
        names = "actual", "expected"
        return diagnose(*pair[:2], tolerance, found, names, tolerance_was_given=False)


def judged(
    key: Key, pair: Comparands, error: Error, unit: Error, limit: float, diagnoses: bool
) -> CallFinding:
    tolerance = pair.tolerance(error, limit * unit.whole)
    found = pair.comparison(tolerance)
    finding = CallFinding(key, error.roundings(unit), found)
    if diagnoses and finding.roundings > limit and not found:
        count = f"{found.mismatches} of {found.numel} elements mismatch."
        finding.lines = diagnosis(pair, tolerance, found).pattern or [count]
    return finding


def shape_line(actual: torch.Tensor, expected: torch.Tensor) -> str:
    return f"the shape is {tuple(actual.shape)}, but {tuple(expected.shape)} in the reference"
