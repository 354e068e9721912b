"""Turns a run into data."""

import weakref
from collections.abc import Container
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from ..._core.memory import has_plain_memory
from ..._running.state import State, restoring
from ..._running.watch import storage_of
from ..names import named_modules
from ..tensors import is_same
from .leaves import TensorLeaf, own_weights
from .run import CallRecord, Key, LeafRecord, ModuleRecord, Run, WeightRecord
from .runner import Runner
from .tracer import Call, Tracer

_LONGEST_SETTING = 40  # characters


def _has_modes(module: nn.Module) -> bool:
    """Tells whether eval() changes what the module computes, as for dropout and batch norms."""
    rate = getattr(module, "dropout", None)
    drops = "Drop" in type(module).__name__ or (isinstance(rate, float) and rate > 0)
    return drops or hasattr(module, "running_mean")


def _is_plain(value: Any) -> bool:
    items = value if isinstance(value, tuple) else (value,)
    return (
        all(isinstance(x, int | float | str) for x in items)
        and len(repr(value)) <= _LONGEST_SETTING
    )


def _settings(module: nn.Module) -> dict[str, str]:
    """Gives the module's short, public attributes as text, such as `{"eps": "1e-05"}`."""
    classes = [x for x in reversed(type(module).__mro__) if x not in (nn.Module, object)]
    found = {name: x for owner in (*classes, module) for name, x in vars(owner).items()}
    public = (x for x in found if not x.startswith("_") and x != "training")
    return {name: repr(found[name]) for name in public if _is_plain(found[name])}


def _parametrized(state: State, module: Any) -> dict[str, torch.Tensor]:
    """Works out the module's parametrized weights, such as that of a weight norm.

    That may change the module's buffers, which `state` puts back.
    """
    state.save_tree(module)
    torch.set_grad_enabled(False)
    return {name: getattr(module, name).clone() for name in module.parametrizations}


def _described(name: str, module: nn.Module, used: Container[int]) -> ModuleRecord:
    """Describes a module. `used` has the storages that the model's operators took."""
    made = restoring(_parametrized, module) if parametrize.is_parametrized(module) else {}
    weights = {
        attribute: WeightRecord(
            tuple(x.shape),
            x.dtype,
            isinstance(x, nn.Parameter) or attribute in made,
            x if has_plain_memory(x) else None,
            storage_of(x) in used,
        )
        for attribute, x in (own_weights(module) | made).items()
    }
    kind = type(module)
    is_idle = kind is nn.Identity or (kind is nn.Dropout and not (module.training and module.p))
    training = module.training if _has_modes(module) else None
    return ModuleRecord(name, kind.__name__, weights, training, is_idle, _settings(module))


class ShapeRecorder(Tracer):
    """Fills `run` with the calls and the shapes of their tensors, and keeps no elements."""

    def __init__(self, runner: Runner) -> None:
        super().__init__()
        modules, described = named_modules(runner.model), dict[int, ModuleRecord]()
        for name, module in modules.items():
            if id(module) not in described:
                described[id(module)] = _described(name, module, runner.used)
        self.tensors: list[torch.Tensor] = []
        by_name = {name: described[id(module)] for name, module in modules.items()}
        self.run = Run(by_name, [], self.tensors.__getitem__)
        self._records: weakref.WeakKeyDictionary[Call, CallRecord] = weakref.WeakKeyDictionary()
        self._seen: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}
        self._count = 0

    def _number(self, tensor: torch.Tensor) -> int:
        """Gives the tensor a number, which is the same wherever that object appears."""
        if id(tensor) not in self._seen or self._seen[id(tensor)][0]() is not tensor:
            self._count += 1
            self._seen[id(tensor)] = weakref.ref(tensor), self._count
        return self._seen[id(tensor)][1]

    def _leaf_record(self, leaf: TensorLeaf) -> LeafRecord:
        path, tensor, kind = leaf
        if not leaf.is_readable:
            return LeafRecord(path, kind, (), torch.uint8, None)
        return LeafRecord(path, kind, tuple(tensor.shape), tensor.dtype, self._number(tensor))

    def values(self, leaves: list[TensorLeaf]) -> list[LeafRecord]:
        """Records these leaves, so that `run` can refer to them."""
        return [self._leaf_record(leaf) for leaf in leaves]

    def on_start(self, call: Call) -> None:
        parent = self._records[self.stack[-1]] if self.stack else None
        module, index = self.run.modules[call.name], len(self.run.records)
        record = CallRecord(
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


class TensorRecorder(ShapeRecorder):
    """Also keeps a copy of each tensor, which `run.leaves` reads.

    In a run in float32, `handed_on` has the calls whose outputs the port will get. Those outputs
    then count as exact.
    """

    def __init__(self, runner: Runner, handed_on: Container[Key] = ()) -> None:
        super().__init__(runner)
        self._handed_on = handed_on
        self._latest: dict[tuple[Any, ...], int] = {}

    def on_return(self, call: Call, output: Any, leaves: list[TensorLeaf]) -> Any:
        if wide := self.wide:
            rounded = [x.tensor for x in leaves if x.is_readable and wide.is_rounded(x.tensor)]
            call.precision = wide.narrow if rounded else call.precision
            for tensor in rounded if call.key in self._handed_on else ():
                wide.trust(tensor)
        return super().on_return(call, output, leaves)

    def _number(self, tensor: torch.Tensor) -> int:
        """Keeps a copy of the tensor unless it has one, and gives that copy's number.

        One module's output is often the input of the next, and its caller's output too.
        """
        tensor = tensor.detach()
        place = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.numel()
        known = self._latest.get(place)
        # By value, since kernels can write to a tensor without counting up its version.
        if known is None or not is_same(self.tensors[known].view(tensor.shape), tensor):
            known = self._latest[place] = len(self.tensors)
            self.tensors.append(tensor.clone(memory_format=torch.contiguous_format))
        return known
