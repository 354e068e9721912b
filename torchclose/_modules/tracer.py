"""Follows the calls of a model's modules during one run."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .._core.precision import computing_precision
from .error import coarsest
from .leaves import TensorLeaf, input_leaves, is_long, model_leaves, output_leaves, own_weights
from .runs import Key

# A tensor is taken for the cache of all layers once this many calls were handed it, if it is also
# this many times the size of the largest output.
_CACHE_USES, _CACHE_SIZE = 3, 2


@dataclass(eq=False)
class Call:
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
        """Whether that part of the output is the cache that it took, or a longer copy of that."""
        return id(value) in self.closed or (
            is_long(value) and any(map(is_long, self.closed.values()))
        )


def _precision(tensors: Iterable[torch.Tensor], convolves: bool = False) -> torch.dtype:
    kinds = {(x.dtype, x.device) for x in tensors if x.itemsize > 1}  # float8 only stores
    return coarsest(*(computing_precision(*kind, convolves).dtype for kind in kinds))


def _own_precision(module: nn.Module, inputs: list[TensorLeaf]) -> torch.dtype:
    # A coarse buffer of constants, such as RoPE's frequencies, is a mistake and excuses nothing.
    weights = [
        x for x in own_weights(module).values() if isinstance(x, nn.Parameter) or x.dim() > 1
    ]
    convolves = isinstance(module, nn.RNNBase | nn.Conv1d | nn.Conv2d | nn.Conv3d) or any(
        x.dim() > 2 and x.is_floating_point() for x in weights
    )
    return _precision([*(x.tensor for x in inputs), *weights], convolves)


class Tracer:
    """While `on_start` and `on_return` run, `stack` holds the calls around theirs."""

    def __init__(self) -> None:
        self.stack: list[Call] = []
        self.started = 0
        self.numbers: Counter[str] = Counter()  # of calls, by the module's name
        self._uses: Counter[tuple[int, int]] = Counter()  # of large inputs, by their place
        self._largest = 0

    def _is_cache(self, tensor: torch.Tensor) -> bool:
        if tensor.numel() <= _CACHE_SIZE * self._largest or not self._largest:
            return False
        place = tensor.data_ptr(), tensor.numel()
        self._uses[place] += 1
        return self._uses[place] > _CACHE_USES

    def enter(self, name: str, module: nn.Module, args: Sequence[Any], kwargs: Any) -> Call:
        leaves, objects = input_leaves(args, kwargs)
        objects += [x.tensor for x in leaves if self._is_cache(x.tensor)]
        closed = {id(x): x for x in objects}
        inputs = [x for x in leaves if id(x.tensor) not in closed]
        call = Call(
            name, module, self.numbers[name], inputs, closed, _own_precision(module, leaves)
        )
        self.started += 1
        self.numbers[name] += 1
        self.on_start(call)
        self.stack.append(call)
        return call

    def leave(self, module: nn.Module, output: Any) -> tuple[Call, Any]:
        # A call that raised, in a model that caught the exception, never returns.
        while (call := self.stack.pop()).module is not module:
            pass
        leaves = output_leaves(output, call.is_cache) if self.stack else model_leaves(output)
        tensors = [x.tensor for x in leaves if x.kind in ("item", "held") and x.is_readable]
        call.precision = coarsest(call.precision, returned := _precision(tensors))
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
        """What the caller gets in place of `output`."""
        return output

    def close(self) -> None:
        """Undoes what the tracer changed. It may be called twice."""
        self.stack.clear()
