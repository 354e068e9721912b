"""Turns a run into data."""

import weakref
from typing import Any

import torch
from torch import nn

from .._core.memory import has_plain_memory
from .error import is_same
from .leaves import TensorLeaf, own_weights
from .names import named_modules
from .runs import Module, OwnWeight, Record, Run, Slot
from .tracer import Call, Tracer


def _has_modes(module: nn.Module) -> bool:
    rate = getattr(module, "dropout", None)
    drops = "Drop" in type(module).__name__ or (isinstance(rate, float) and rate > 0)
    return drops or hasattr(module, "running_mean")


def _described(name: str, module: nn.Module) -> Module:
    weights = {
        attribute: OwnWeight(
            tuple(x.shape), x.dtype, isinstance(x, nn.Parameter), x if has_plain_memory(x) else None
        )
        for attribute, x in own_weights(module).items()
    }
    kind = type(module)
    is_idle = kind is nn.Identity or (kind is nn.Dropout and not (module.training and module.p))
    training = module.training if _has_modes(module) else None
    return Module(name, kind.__name__, weights, training, is_idle)


class Surveyor(Tracer):
    """Notes the calls and the shapes of their tensors, and keeps no elements."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        modules, described = named_modules(model), dict[int, Module]()
        for name, module in modules.items():
            if id(module) not in described:
                described[id(module)] = _described(name, module)
        self.tensors: list[torch.Tensor] = []
        by_name = {name: described[id(module)] for name, module in modules.items()}
        self.run = Run(by_name, [], self.tensors.__getitem__)
        self._records: weakref.WeakKeyDictionary[Call, Record] = weakref.WeakKeyDictionary()
        self._seen: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}
        self._count = 0

    def _number(self, tensor: torch.Tensor) -> int:
        if id(tensor) not in self._seen or self._seen[id(tensor)][0]() is not tensor:
            self._count += 1
            self._seen[id(tensor)] = weakref.ref(tensor), self._count
        return self._seen[id(tensor)][1]

    def values(self, leaves: list[TensorLeaf]) -> list[Slot]:
        return [
            Slot(x.path, x.kind, tuple(x.tensor.shape), x.tensor.dtype, self._number(x.tensor))
            if x.is_readable
            else Slot(x.path, x.kind, (), torch.uint8, None)
            for x in leaves
        ]

    def on_start(self, call: Call) -> None:
        parent = self._records[self.stack[-1]] if self.stack else None
        module, index = self.run.modules[call.name], len(self.run.records)
        record = Record(
            module, call.number, index, parent, call.precision, self.values(call.inputs)
        )
        self._records[call] = record
        self.run.records.append(record)
        if parent:
            parent.children.append(record)

    def on_return(self, call: Call, output: Any, leaves: list[TensorLeaf]) -> Any:
        record = self._records[call]
        record.outputs, record.precision = self.values(leaves), call.precision
        return output


class Recorder(Surveyor):
    """Keeps a copy of each tensor too."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._latest: dict[tuple[Any, ...], int] = {}

    def _number(self, tensor: torch.Tensor) -> int:
        """One module's output is the input of the next and its caller's output: it is kept once."""
        tensor = tensor.detach()
        place = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.numel()
        known = self._latest.get(place)
        # By value, since kernels can write to a tensor without counting up its version.
        if known is None or not is_same(self.tensors[known].view(tensor.shape), tensor):
            known = self._latest[place] = len(self.tensors)
            self.tensors.append(tensor.clone(memory_format=torch.contiguous_format))
        return known
