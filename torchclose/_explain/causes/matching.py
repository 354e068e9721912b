"""What the causes that move elements share: trying many moves on a few, and one move on all."""

import itertools
import math
from collections.abc import Sequence

import torch

from ..._core.comparison import compare_under
from ..._core.dtypes import wide_dtype
from ..._core.operators import allclose
from ..._core.tolerance import Tolerance
from ..operands import take
from .scene import Scene

PROBES = 8
# The most elements that are copied where no view will do.
COPY_LIMIT = 1 << 19


class Matcher:
    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        operands, sample = scene.operands, scene.sample
        self.actual, self.expected, self.mask = (
            operands.actual,
            operands.expected,
            operands.tolerance.mask,
        )
        given, reach = operands.tolerance, scene.precision.reach
        self._rtol = max(given.rtol, reach)
        self._atol = max(given.atol, reach * (sample.typical + scene.precision.tiny))
        self._wide = wide_dtype(self.actual.dtype, self.expected.dtype)
        points = sample.points
        # Zeros match anywhere, and are often what a shift leaves behind.
        self.wrong = [p for p in points if not self._match(p.actual, p.expected) and p.actual]
        self._share_wrong = len(self.wrong) / max(len(points), 1)
        lucky = sum(self._match(p.actual, q.expected) for p, q in itertools.pairwise(points))
        self._evidence_of_match = math.log((len(points) + 1) / (lucky + 1))
        self.wrong = self.wrong[:: max(len(self.wrong) // PROBES, 1)][:PROBES]

    def _match(self, a: complex, b: complex) -> bool:
        return abs(a - b) <= self._atol + self._rtol * abs(b)

    def indices(self, values: Sequence[int] | Sequence[Sequence[int]]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.actual.device)

    def values(self, tensor: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return take(tensor, positions.to(tensor.device)).to(self._wide)

    def distances(self, wanted: torch.Tensor, offered: torch.Tensor) -> torch.Tensor:
        """Along the last dimension, from 0 if all are equal to 1 if none is close."""
        bound = wanted.abs().mul_(self._rtol).add_(self._atol + 1e-38)
        return (offered - wanted).abs().div_(bound).nan_to_num_(1).clamp_(max=1).mean(-1)

    def best(self, wanted: torch.Tensor, offered: torch.Tensor) -> int | None:
        """The row of `offered` that is most like `wanted`, if it is much like it."""
        distance, row = self.distances(wanted, offered).min(0)
        return int(row) if float(distance) < 0.55 else None

    def misses(
        self, actual: torch.Tensor, expected: torch.Tensor, mask: torch.Tensor | None
    ) -> int:
        tolerance = Tolerance(self._rtol, self._atol, True, False, mask)
        # A few strays need the count, but most true claims have none, and this is quicker.
        if actual.numel() > COPY_LIMIT and allclose(actual, expected, *tolerance):
            return 0
        return compare_under(actual, expected, tolerance).mismatches

    def explains(self, exceptions: int, checked: int, part: float = 0.5) -> bool:
        """Whether a move that holds so well is neither luck, nor true only of what was close."""
        scene = self.scene
        wrong = min(scene.mismatches, self._share_wrong * scene.compared, checked)
        is_no_luck = (wrong - exceptions) * self._evidence_of_match > 16
        return is_no_luck and checked >= part * wrong and scene.excuses(exceptions, int(wrong))


def reshaped(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor | None:
    """None if that would copy too much."""
    is_free = tensor.is_contiguous() or tuple(shape) == tensor.shape
    return tensor.reshape(shape) if is_free or tensor.numel() <= COPY_LIMIT else None
