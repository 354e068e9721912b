"""Runs the fold of csrc/core/accuracy.h on a tensor of any device, whole or in parts."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch

from .devices import HOST, device_for, has_kernel, moved_to
from .fold import Held, fold_over, parts, reading_device
from .indexing import unravel
from .records import MAXIMA, SUMS
from .sharding import is_sharded

_fold = torch.ops.torchclose._accuracy.default
_sampled_positions = torch.ops.torchclose._accuracy_sample.default


class Compared(NamedTuple):
    """The tensors that the accuracy fold reads. The task "units" takes the units as `baseline`."""

    actual: torch.Tensor
    expected: torch.Tensor
    baseline: torch.Tensor | None
    mask: torch.Tensor | None

    @property
    def shape(self) -> torch.Size:
        return self.actual.shape or self.expected.shape

    def operands(self) -> tuple[torch.Tensor | None, ...]:
        """Returns the operator's tensors, in which actual stands in for a missing baseline."""
        return self._replace(baseline=self.actual) if self.baseline is None else self

    def to(self, device: torch.device) -> "Compared":
        return Compared(*(x if x is None else moved_to(device, x) for x in self))  # type: ignore[arg-type]

    def placed(self) -> "Compared":
        """Returns the tensors where the fold will read them, so that no later step copies them.

        Only DTensors, and tensors that go to the host in pieces, stay on a device with no kernel.
        """
        if device_for(*self).type == "cpu" or self._is_sharded():
            return self
        device = reading_device(*self)
        return self if device is None else self.to(device)

    def goes_in_pieces(self) -> bool:
        """Whether tensors that are `placed` must go to the host a piece at a time."""
        return not has_kernel(device_for(*self)) and not self._is_sharded()

    def _is_sharded(self) -> bool:
        return is_sharded(self.actual) or is_sharded(self.expected)


def merged(of_parts: Iterator[torch.Tensor]) -> torch.Tensor:
    """Returns the cells of a tensor, from those of one or more parts of it."""
    total = next(of_parts)
    for part in of_parts:
        total[:, SUMS] += part[:, SUMS]
        total[:, MAXIMA] = total[:, MAXIMA].maximum(part[:, MAXIMA])
    return total


class Fold(NamedTuple):
    """The operator's arguments after its tensors, which accuracy::Problem explains."""

    fill: torch.Tensor | None
    task: Literal["errors", "sample", "units"]
    equal_nan: bool
    nearness: float
    shape: Sequence[int]

    def cells(self, inputs: Compared, held: Held | None = None) -> torch.Tensor:
        """Returns the cells of `placed` inputs, which are whole or a shard that holds `held`."""
        if held is None and not inputs.goes_in_pieces():
            return _fold(*inputs.operands(), *self, ())  # type: ignore[no-any-return]
        return fold_over(
            parts(inputs, self.shape, held),
            run=lambda part: _fold(*Compared(*part.arguments).operands(), *self, part.origin),
            merge=merged,
        )


def sample_cells(inputs: Compared) -> torch.Tensor:
    """Returns the cells up to the sample's, for `placed` inputs. It reads no other element."""
    if inputs.goes_in_pieces():
        shape = inputs.shape
        positions = torch.tensor(_sampled_positions(shape.numel()), device=HOST)
        index = unravel(positions, shape)
        sample: list[Any] = [x if x is None else x.expand(shape)[index] for x in inputs]
        inputs = Compared(*sample).to(HOST)
    return Fold(None, "sample", True, 0.0, inputs.shape).cells(inputs)
