"""A 16-bit model's run in float32, with no second copy of its weights."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._core.judge.layers import is_16_bit
from ..._core.memory import addresses, has_plain_memory
from ..._running.watch import storage_of
from ..._running.wider import Widened
from ..._torch.modes import Handler, mapped, tensors_in, written_by
from ..tensors import cast, has_floats


class ExactWeight(NamedTuple):
    """A weight, and a function that gives the values to use for it in a run in float32."""

    tensor: torch.Tensor
    values: Callable[[], torch.Tensor]


class Float32Run:
    """An operator handler that computes in float32, and follows where 16-bit rounding still shows.

    It shows in a narrow tensor that is no `ExactWeight`, such as a folded weight, in what code
    outside PyTorch's own operators makes, and in all that is computed from those. `narrow` is the
    model's own dtype, and `inner` runs the widened operators. A model that cannot be widened, such
    as one that reads the bits of its numbers, gets a RuntimeError.
    """

    def __init__(self, weights: Iterable[ExactWeight], narrow: torch.dtype, inner: Handler) -> None:
        self.narrow, self._inner = narrow, inner
        self._others = Widened(torch.float32, [], least_bytes=2)
        self._weights = defaultdict[int, list[ExactWeight]](list)
        for weight in weights:
            self._weights[storage_of(weight.tensor)].append(weight)
        self._changed: dict[int, torch.Tensor] = {}  # wide copies of weights that were written to
        self._is_rounded = weakref.WeakKeyDictionary[torch.UntypedStorage, bool]()

    @staticmethod
    def widened(dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if is_16_bit(dtype) else dtype

    def _weight_of(self, tensor: torch.Tensor) -> ExactWeight | None:
        """Finds the exact weight of which the tensor is a view, if there is one."""
        for weight in self._weights.get(storage_of(tensor), ()):
            own = weight.tensor
            if tensor.data_ptr() in addresses(own) and tensor.dtype == own.dtype:
                return weight
        return None

    def is_rounded(self, tensor: torch.Tensor) -> bool:
        """Tells whether the rounding to 16 bits or fewer shows in the tensor's values."""
        if not has_plain_memory(tensor):
            return True
        if (storage := tensor.untyped_storage()) not in self._is_rounded:
            is_narrow = tensor.itemsize <= 2 and tensor.is_floating_point()
            is_narrow |= isinstance(tensor, nn.Parameter) and tensor.itemsize == 1
            if not is_narrow or self._weight_of(tensor):
                return False
            # An empty cache and a mask are exact in any dtype.
            values = tensor.detach().float().nan_to_num(0, 0, 0)
            self._is_rounded[storage] = bool(((values != 0) & (values != 1)).any())
        return self._is_rounded[storage]

    def widen_weights(self, model: nn.Module, has_backward: bool) -> None:
        """Gives float32 data to the weights whose dtype counts outside operators.

        Norms and attention check the dtype of vectors and buffers, and an RNN that of its matrices.
        A gradient has the dtype of its parameter, so `has_backward` widens them all.
        """
        parameters = [x for x in model.parameters() if x.dim() < 2 or has_backward]
        rnns = (x for x in model.modules() if isinstance(x, nn.RNNBase))
        for x in (*parameters, *(x for rnn in rnns for x in rnn.parameters()), *model.buffers()):
            if is_16_bit(x.dtype) and has_plain_memory(x):
                is_rounded, weight = self.is_rounded(x), self._weight_of(x)
                values = (weight.values() if weight else x).detach()
                x.data = torch.empty_like(x, dtype=torch.float32).copy_(values)
                self._is_rounded[x.untyped_storage()] = is_rounded

    def trust(self, tensor: torch.Tensor) -> None:
        """Counts the tensor as exact from here on, since the other model gets these values."""
        self._is_rounded[tensor.untyped_storage()] = False

    def _wide(self, value: Any, written: list[torch.Tensor]) -> Any:
        """Gives an operator's argument in float32, with the exact values if it is a weight."""
        if not (isinstance(value, torch.Tensor) and (weight := self._weight_of(value))):
            return self._others.widen(value)
        own = weight.tensor
        if (wide := self._changed.get(id(own))) is None:
            wide = own.new_empty_strided(own.shape, own.stride(), dtype=self.widened(own.dtype))
            wide.copy_(weight.values())
        if any(value is x for x in written):
            self._changed[id(own)] = wide
        start = value.storage_offset() - own.storage_offset()
        return wide.as_strided(value.shape, value.stride(), start)

    def values_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Gives the values that operators left in the tensor's wide copy.

        They are cast to 16 bits if that rounding shows in them.
        """
        is_rounded, values = self.is_rounded(tensor), self._wide(tensor.detach(), [])
        return cast(values, self.narrow) if is_rounded and has_floats(values) else values

    def __call__(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is torch.ops.aten.view.dtype and args[0].dtype != args[1]:
            raise RuntimeError("it reads the bits of its numbers")
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        written = written_by(func, args, kwargs)
        is_rounded = func.namespace != "aten" or "empty" in func.__name__
        is_rounded |= any(map(self.is_rounded, tensors_in(*args, *kwargs.values())))

        def wide(value: Any) -> Any:
            return mapped(lambda x: self._wide(x, written), value)

        result = self._inner(func, wide(args), {key: wide(x) for key, x in kwargs.items()})
        if is_rounded and isinstance(result, float):
            raise RuntimeError("it takes a rounded number out of a tensor")
        for tensor in filter(has_plain_memory, tensors_in(result, written) if is_rounded else ()):
            self._is_rounded[tensor.untyped_storage()] = True
        return result
