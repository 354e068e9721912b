"""Follows the calls of a model's modules during one run."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._core.judge.layers import coarsest
from ..._core.memory import has_plain_memory, overlaps_itself, write
from ..._core.precision import computing_precision
from ..._running.watch import storage_of
from ..._torch.modes import Handler
from ..tensors import cast, is_same
from .leaves import (
    TensorLeaf,
    input_leaves,
    is_long,
    model_leaves,
    output_leaves,
    own_weights,
    with_tensors,
)
from .run import Key
from .widening import Float32Run

# A tensor is taken for the cache of all layers once this many calls were handed it, if it is also
# this many times the size of the largest output.
_CACHE_USES, _CACHE_SIZE = 3, 2
# These use the weights of the modules inside them without a call that a hook could see.
_OPAQUE = torch.jit.ScriptModule, torch.fx.GraphModule


@dataclass(eq=False)
class Call:
    """A call of a module while it runs. A `CallRecord` is what remains of it."""

    name: str
    module: nn.Module
    number: int  # among the calls of this very module
    inputs: list[TensorLeaf]
    closed: dict[int, Any]  # by id: its arguments that are not followed, such as caches
    precision: torch.dtype  # the coarsest among its inputs, its weights and its children's outputs
    originals: list[TensorLeaf] = field(default_factory=list)  # the inputs as they came
    is_compared: bool = True

    @property
    def key(self) -> Key:
        return self.name, self.number

    def is_cache(self, value: Any) -> bool:
        """Tells whether a part of the output is the cache that the call took, or a longer copy."""
        return id(value) in self.closed or (
            is_long(value) and any(map(is_long, self.closed.values()))
        )


class Tracer:
    """Is told of each call in one run. A subclass overrides `on_start` and `on_return`.

    While those two run, `stack` holds the calls around theirs, so it is empty for the model's own
    call.
    """

    def __init__(self) -> None:
        self.stack: list[Call] = []
        self.started = 0
        self.handler: Handler | None = None  # of the model's operators
        self.wide: Float32Run | None = None
        self._numbers: Counter[str] = Counter()  # of calls, by the module's name
        self._uses: Counter[tuple[int, int]] = Counter()  # of large inputs, by their place
        self._largest = 0

    def computing_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Gives the dtype in which this run computes with tensors of `dtype`."""
        return self.wide.widened(dtype) if self.wide else dtype

    def precision_in(self, call: Call, leaves: Iterable[TensorLeaf]) -> torch.dtype:
        """Gives the call's precision, or 16 bits if their rounding still shows in these leaves."""
        if self.wide and any(self.wide.is_rounded(x.tensor) for x in leaves):
            return coarsest(call.precision, self.wide.narrow)
        return call.precision

    def _precision(self, tensors: Iterable[torch.Tensor], convolves: bool = False) -> torch.dtype:
        # float8 only stores.
        kinds = {(self.computing_dtype(x.dtype), x.device) for x in tensors if x.itemsize > 1}
        return coarsest(*(computing_precision(*kind, convolves).dtype for kind in kinds))

    def _own_precision(self, module: nn.Module, inputs: list[TensorLeaf]) -> torch.dtype:
        # A coarse buffer of constants, as of RoPE's frequencies, is a mistake and excuses nothing.
        weights = [
            x for x in own_weights(module).values() if isinstance(x, nn.Parameter) or x.dim() > 1
        ]
        if isinstance(module, _OPAQUE):
            weights += module.parameters()
        convolves = isinstance(module, nn.RNNBase | nn.Conv1d | nn.Conv2d | nn.Conv3d) or any(
            x.dim() > 2 and x.is_floating_point() for x in weights
        )
        return self._precision([*(x.tensor for x in inputs), *weights], convolves)

    def _is_cache(self, tensor: torch.Tensor) -> bool:
        """Counts a use of an input, and tells whether it now counts as all layers' cache."""
        if tensor.numel() <= _CACHE_SIZE * self._largest or not self._largest:
            return False
        place = tensor.data_ptr(), tensor.numel()
        self._uses[place] += 1
        return self._uses[place] > _CACHE_USES

    def enter(self, name: str, module: nn.Module, args: Sequence[Any], kwargs: Any) -> Call:
        """Begins a call, before the module's forward."""
        leaves, objects = input_leaves(args, kwargs)
        objects += [x.tensor for x in leaves if self._is_cache(x.tensor)]
        closed = {id(x): x for x in objects}
        inputs = [x for x in leaves if id(x.tensor) not in closed]
        call = Call(
            name, module, self._numbers[name], inputs, closed, self._own_precision(module, leaves)
        )
        self.started += 1
        self._numbers[name] += 1
        self.on_start(call)
        self.stack.append(call)
        return call

    def leave(self, module: nn.Module, output: Any) -> tuple[Call, Any]:
        """Ends the module's innermost call, and returns it with the output that the caller gets."""
        # A call that raised, in a model that caught the exception, never returns.
        while (call := self.stack.pop()).module is not module:
            pass
        leaves = output_leaves(output, call.is_cache) if self.stack else model_leaves(output)
        tensors = [x.tensor for x in leaves if x.kind in ("item", "held") and x.is_readable]
        call.precision = coarsest(call.precision, returned := self._precision(tensors))
        output = self.on_return(call, output, leaves)
        if self.stack:
            parent = self.stack[-1]
            hidden = returned if call.is_compared else call.precision
            parent.precision = coarsest(parent.precision, hidden)
        given = {id(x.tensor) for x in call.inputs}
        self._largest = max([self._largest, *(x.numel() for x in tensors if id(x) not in given)])
        return call, output

    def on_start(self, call: Call) -> None:
        pass

    def on_return(self, call: Call, output: Any, leaves: list[TensorLeaf]) -> Any:
        """Returns what the caller gets in place of `output`, whose tensors are `leaves`."""
        return output


class Change(NamedTuple):
    """The values that one output is to have, and whether its own values seem wrong."""

    leaf: TensorLeaf
    values: torch.Tensor
    is_wrong: bool = False  # the leaf's own values


def shares_storage(tensor: torch.Tensor, leaves: Sequence[TensorLeaf]) -> bool:
    return any(storage_of(tensor) == storage_of(leaf.tensor) for leaf in leaves)


class Substitution(Tracer):
    """A tracer that gives modules' outputs other values. It keeps each call's `originals`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        weights = (*model.parameters(), *model.buffers())
        self._weights = {storage_of(x) for x in weights if has_plain_memory(x)}

    def on_start(self, call: Call) -> None:
        call.originals = [x._replace(tensor=x.tensor.detach().clone()) for x in call.inputs]

    def overwrite(self, tensor: torch.Tensor, values: torch.Tensor) -> bool:
        """Writes to the tensor unless it is a weight or overlaps itself, and tells whether it did.

        The runner puts back any tensor that outlives the run.
        """
        if can := storage_of(tensor) not in self._weights and not overlaps_itself(tensor):
            write(tensor, cast(values, tensor.dtype))
        return can

    def substituted(self, call: Call, output: Any, changes: Sequence[Change]) -> Any:
        """Returns `output` with the changes made. The model's own output is never changed.

        A tensor is replaced by a copy where it can be. One that an object holds, or that the module
        wrote in place, is overwritten.
        """
        copies = {}
        for (_, tensor, kind), values, is_wrong in changes if self.stack else ():
            if tensor.is_complex() != values.is_complex() or kind not in ("item", "held"):
                continue
            # The caller may go on with the input of an in-place module.
            in_place = any(
                shares_storage(tensor, [now]) and not is_same(now.tensor, before.tensor)
                for now, before in zip(call.inputs, call.originals, strict=True)
            )
            if (kind == "held" or in_place) and self.overwrite(tensor, values):
                continue
            # A view stays one if it can: the caller may write to it.
            if kind == "item" and (is_wrong or not shares_storage(tensor, call.inputs)):
                # A clone has the tensor's layout, and its place in autograd's graph.
                copy = copies[id(tensor)] = tensor.clone().to(self.computing_dtype(tensor.dtype))
                copy.detach().copy_(cast(values, copy.dtype))
        try:
            return with_tensors(output, copies, call.is_cache)
        except TypeError:  # a container that cannot be copied
            for leaf, values, _ in changes:
                if id(leaf.tensor) in copies:
                    self.overwrite(leaf.tensor, values)
            return output
