"""One run of a model as data: its modules, their calls, and what each took and returned."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..._core.judge.layers import is_16_bit
from ..._weights.sketches import SampledLines, sampled_lines_of
from .leaves import Kind, Path, TensorLeaf, unreadable

Key = tuple[str, int]  # a module's name, and which of its calls
ROOT: Key = "", 0


class LeafRecord(NamedTuple):
    """A `TensorLeaf` without its elements, which `Run.leaves` reads."""

    path: Path
    kind: Kind
    shape: tuple[int, ...]
    dtype: torch.dtype
    tensor: int | None  # equal for the same tensor; None if it cannot be read

    @property
    def is_readable(self) -> bool:
        return self.tensor is not None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class WeightRecord:
    """A parameter or a buffer that a module holds itself, and not through a child."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_parameter: bool
    # The weight itself, or for a recording what reads its lines. None if it is not dense.
    source: torch.Tensor | Callable[[], SampledLines] | None
    is_used: bool = True  # by an operator, when the model runs

    @functools.cached_property
    def sampled_lines(self) -> SampledLines:
        if isinstance(self.source, torch.Tensor):
            return sampled_lines_of(self.source)
        return self.source() if self.source else SampledLines(self.shape, ())

    @property
    def values(self) -> torch.Tensor | None:
        """All of its elements, or None. Of a recording, only vectors are read as a whole."""
        if isinstance(self.source, torch.Tensor):
            return self.source.detach()
        return self.sampled_lines.lines[0][:, 0] if self.source and len(self.shape) == 1 else None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        return sum(size > 1 for size in self.shape) > 1


@dataclass(eq=False)
class ModuleRecord:
    """What a comparison needs to know of one module, with or without the model at hand."""

    name: str  # the first, if it has several
    kind: str  # its class's name
    weights: dict[str, WeightRecord]  # its own parameters and buffers
    training: bool | None  # None if it is of a kind that eval() does not change
    is_idle: bool  # it returns its input, so a port may leave it out
    settings: dict[str, str]  # its plain attributes, such as `eps`, as text

    @functools.cached_property
    def main_weight(self) -> WeightRecord | None:
        """Its largest parameter, or else its largest buffer.

        Scalars and empty ones do not count.
        """
        weights = [x for x in self.weights.values() if x.numel and x.shape]
        return max(weights, key=lambda x: (x.is_parameter, x.numel), default=None)


@dataclass(eq=False)
class CallRecord:
    """One call of a module. `number` counts the calls of that module, from 0."""

    module: ModuleRecord
    number: int
    index: int  # in the order in which calls start
    parent: "CallRecord | None" = field(repr=False)
    precision: torch.dtype  # the coarsest in which it computes
    inputs: list[LeafRecord]
    outputs: list[LeafRecord] = field(default_factory=list)  # none if it raised
    children: list["CallRecord"] = field(default_factory=list, repr=False)

    @property
    def key(self) -> Key:
        return self.module.name, self.number

    @property
    def feature_dim(self) -> int:
        """The index of the features in its first output: -3 for a Conv2d, -1 for a Linear."""
        weight = self.module.main_weight
        return 1 - len(weight.shape) if weight and len(weight.shape) > 2 else -1

    @property
    def width(self) -> int:
        """The number of features in its first output, or 0 if that has no such dimension."""
        shape = self.outputs[0].shape if self.outputs else ()
        return shape[self.feature_dim] if len(shape) >= -self.feature_dim else 0


@dataclass(eq=False)
class Run:
    """One run of a model. `records` are in the order in which calls start, the model's first."""

    modules: dict[str, ModuleRecord]  # under every name that they have
    records: list[CallRecord]
    read: Callable[[int], torch.Tensor]  # a tensor's elements, in any shape

    @functools.cached_property
    def calls(self) -> dict[str, list[CallRecord]]:
        """The calls of each module that was called, by the module's name."""
        calls: dict[str, list[CallRecord]] = {}
        for record in self.records:
            calls.setdefault(record.module.name, []).append(record)
        return calls

    @functools.cached_property
    def children(self) -> dict[str, list[str]]:
        """The full names of the modules that each module holds."""
        children: dict[str, list[str]] = {name: [] for name in self.modules}
        for name in filter(None, self.modules):
            children.setdefault(name.rpartition(".")[0], []).append(name)
        return children

    @property
    def has_16_bits(self) -> bool:
        return any(
            is_16_bit(x.dtype) for call in self.records for x in (*call.inputs, *call.outputs)
        )

    def leaves(self, values: Sequence[LeafRecord]) -> list[TensorLeaf]:
        """Reads the elements of recorded leaves. The tensors may be the run's own: do not write."""
        return [
            TensorLeaf(
                x.path,
                unreadable() if x.tensor is None else self.read(x.tensor).view(x.shape),
                x.kind,
            )
            for x in values
        ]
