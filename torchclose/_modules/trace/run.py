"""One run of a model as data: its modules, their calls, and what each took and returned."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..._core.judge.layers import is_16_bit
from ..._weights.sketches import Outline, outline_of
from .leaves import Kind, Path, TensorLeaf, unreadable

Key = tuple[str, int]  # a module's name, and which of its calls
ROOT: Key = "", 0


class Slot(NamedTuple):
    """A leaf without its elements."""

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
class OwnWeight:
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_parameter: bool
    # The weight itself, or for a recording what reads its outline. None if it is not dense.
    source: torch.Tensor | Callable[[], Outline] | None
    is_used: bool = True  # by an operator, when the model runs

    @functools.cached_property
    def outline(self) -> Outline:
        if self.source is None:
            return Outline(self.shape, ())
        return outline_of(self.source) if isinstance(self.source, torch.Tensor) else self.source()

    @property
    def values(self) -> torch.Tensor | None:
        """All of its elements. The outline of a vector has them too."""
        if isinstance(self.source, torch.Tensor):
            return self.source.detach()
        return self.outline.lines[0][:, 0] if self.source and len(self.shape) == 1 else None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        return sum(size > 1 for size in self.shape) > 1


@dataclass(eq=False)
class Module:
    name: str  # the first, if it has several
    kind: str  # its class's name
    weights: dict[str, OwnWeight]  # its own parameters and buffers
    training: bool | None  # None if it is of a kind that eval() does not change
    is_idle: bool  # it returns its input, so a port may leave it out
    settings: dict[str, str]  # its plain attributes, such as `eps`, as text

    @functools.cached_property
    def main_weight(self) -> OwnWeight | None:
        weights = [x for x in self.weights.values() if x.numel and x.shape]
        return max(weights, key=lambda x: (x.is_parameter, x.numel), default=None)


@dataclass(eq=False)
class Record:
    """One call."""

    module: Module
    number: int
    index: int  # in the order in which calls start
    parent: "Record | None" = field(repr=False)
    precision: torch.dtype  # the coarsest in which it computes
    inputs: list[Slot]
    outputs: list[Slot] = field(default_factory=list)  # none if it raised
    children: list["Record"] = field(default_factory=list, repr=False)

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
        shape = self.outputs[0].shape if self.outputs else ()
        return shape[self.feature_dim] if len(shape) >= -self.feature_dim else 0


@dataclass(eq=False)
class Run:
    modules: dict[str, Module]  # under every name that they have
    records: list[Record]
    read: Callable[[int], torch.Tensor]  # a tensor's elements, in any shape

    @functools.cached_property
    def calls(self) -> dict[str, list[Record]]:
        """Of each module that was called."""
        calls: dict[str, list[Record]] = {}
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

    def leaves(self, values: Sequence[Slot]) -> list[TensorLeaf]:
        return [
            TensorLeaf(
                x.path,
                unreadable() if x.tensor is None else self.read(x.tensor).view(x.shape),
                x.kind,
            )
            for x in values
        ]
