"""What the replay learns about one call of a module."""

from dataclasses import dataclass, field

import torch

from .._core.comparison import Comparison
from .._explain.diagnosis import Diagnosis, diagnose
from .._torch.context import isolated
from .error import Error
from .tracer import Key


@dataclass
class Finding:
    name: str
    key: Key
    number: int
    roundings: float
    comparison: Comparison | None  # None if the shapes differ
    path: str = ""  # of the output with the largest error
    lines: list[str] = field(default_factory=list)  # its diagnosis
    input_roundings: float | None = None  # measured only if it is wrong
    arose_in: str | None = None  # if its input was wrong: the module that computed that


def diagnosis(actual: torch.Tensor, expected: torch.Tensor, error: Error) -> Diagnosis:
    """That of `explain`, for an error above its limit."""
    with isolated():
        operands = actual.detach(), expected.detach().to(actual.device)
        return diagnose(*operands, error.tolerance, error.comparison, ("actual", "expected"))


def shape_line(actual: torch.Tensor, expected: torch.Tensor) -> str:
    return f"the shape is {tuple(actual.shape)}, but {tuple(expected.shape)} in the reference"
