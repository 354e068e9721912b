"""Runs the fold of csrc/core/accuracy.h on a tensor of any device, whole or in parts."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import torch

from .devices import HOST, device_for, has_kernel, moved_to
from .indexing import Block, blocks
from .records import MAXIMA, SUMS
from .sharding import is_sharded

_fold = torch.ops.torchclose._accuracy.default
_sampled_positions = torch.ops.torchclose._accuracy_sample.default

# So many elements at a time go to the host from a device that has no kernel.
PIECE_ELEMENTS = 1 << 20


class Compared(NamedTuple):
    actual: torch.Tensor
    expected: torch.Tensor
    baseline: torch.Tensor | None
    mask: torch.Tensor | None

    @property
    def shape(self) -> torch.Size:
        return self.actual.shape or self.expected.shape

    def operands(self) -> tuple[torch.Tensor | None, ...]:
        """For the operator, actual stands in for a baseline that is not given."""
        return self._replace(baseline=self.actual) if self.baseline is None else self

    def part(self, shape: Sequence[int], index: Block | tuple[torch.Tensor, ...]) -> "Compared":
        return Compared(*(x if x is None else x.expand(shape)[index] for x in self))  # type: ignore[arg-type]

    def to(self, device: torch.device) -> "Compared":
        return Compared(*(x if x is None else moved_to(device, x) for x in self))  # type: ignore[arg-type]

    def placed(self) -> "Compared":
        """Where the fold will read them, so that no later step copies them again.

        Only tensors that go to the host in pieces stay on a device that has no kernel.
        """
        device = device_for(*self)
        if device.type == "cpu" or is_sharded(self.actual) or is_sharded(self.expected):
            return self
        if has_kernel(device):
            return self.to(device)
        return self.to(HOST) if self.shape.numel() <= PIECE_ELEMENTS else self

    def goes_in_pieces(self) -> bool:
        """For tensors that are `placed`."""
        if has_kernel(device_for(*self)):
            return False
        return not (is_sharded(self.actual) or is_sharded(self.expected))


def merged(parts: Iterable[torch.Tensor]) -> torch.Tensor:
    """The cells of a tensor, from those of one or more parts of it."""
    parts = iter(parts)
    total = next(parts)
    for part in parts:
        total[:, SUMS] += part[:, SUMS]
        total[:, MAXIMA] = total[:, MAXIMA].maximum(part[:, MAXIMA])
    return total


class Fold(NamedTuple):
    """The operator's arguments, which accuracy::Problem explains."""

    fill: torch.Tensor | None
    task: Literal["errors", "sample", "units"]
    equal_nan: bool
    nearness: float
    shape: Sequence[int]

    def cells(self, inputs: Compared, origin: Sequence[int] = ()) -> torch.Tensor:
        """Of the whole tensor, or of the part that begins at `origin`. `inputs` are `placed`."""
        if not inputs.goes_in_pieces():
            return _fold(*inputs.operands(), *self, origin)  # type: ignore[no-any-return]
        shape = inputs.shape
        corner = origin or [0] * len(shape)
        return merged(
            self.cells(
                inputs.part(shape, block).to(HOST),
                [at + part.start for at, part in zip(corner, block, strict=True)],
            )
            for block in blocks(shape, PIECE_ELEMENTS)
        )


def sample_cells(inputs: Compared) -> torch.Tensor:
    """The cells up to the sample's, without reading any other element. `inputs` are `placed`."""
    if inputs.goes_in_pieces():
        shape = inputs.shape
        positions = torch.tensor(_sampled_positions(shape.numel()), device=HOST)
        index = tuple(positions // math.prod(shape[d + 1 :]) % n for d, n in enumerate(shape))
        inputs = inputs.part(shape, index).to(HOST)
    return Fold(None, "sample", True, 0.0, inputs.shape).cells(inputs)
