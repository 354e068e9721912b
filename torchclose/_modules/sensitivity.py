"""How far rounding alone moves each layer of the reference.

A softmax of large scores, or a norm of values far from zero, multiplies the rounding of its input.
No port can avoid that error, so it must not count against one.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .._core.dtypes import is_integer
from .error import cast, epsilon, measure
from .recording import Recording
from .substitution import Substitution
from .tracer import Call, Key, own_weights
from .tree import Leaf, is_plain, paired

# The port's dtypes in a call, by the reference's paths and names.
Dtypes = Mapping[tuple[Key, str, str], torch.dtype]
Noise = dict[tuple[Key, str], float]

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
# A sum of n terms, added one by one, is off by about 0.17 sqrt(n) epsilons. This admits twice that.
_SUM_NOISE = 0.1
# In bfloat16, this lets a quarter of a top-k's indices change places with near ties.
_TIE_NOISE = 10


def _is_coarser(dtype: torch.dtype, tensor: torch.Tensor) -> bool:
    is_real = dtype.is_floating_point and tensor.is_floating_point()
    return is_real and epsilon(dtype) > epsilon(tensor.dtype)


def _stored(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return cast(tensor, dtype) if _is_coarser(dtype, tensor) else tensor


def _rounded(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """To `dtype`, or if that changes nothing, by one bit, as another order of summing would."""
    if _is_coarser(dtype, tensor):
        return cast(tensor, dtype).to(tensor.dtype)
    if tensor.is_floating_point() and tensor.itemsize in _BITS:
        return (tensor.view(_BITS[tensor.itemsize]) & -2).view(tensor.dtype)
    return tensor


def _terms(call: Call) -> int:
    """The length of the longest sum that its weights can stand for."""
    widths = {leaf.tensor.shape[-1:] for leaf in call.inputs}
    weights = [x for x in own_weights(call.site.module).values() if x.dim() > 1 and x.numel()]
    # A matrix may be stored either way round.
    return max((len(x) if x.shape[:-1] in widths else x[0].numel() for x in weights), default=1)


class Sensitivity(Substitution):
    """Replays the reference against itself, with values as coarse as the port's."""

    def __init__(
        self, model: nn.Module, recording: Recording, dtypes: Dtypes, suspects: set[Key]
    ) -> None:
        super().__init__(model, recording)
        self.noise: Noise = {}
        self._dtypes, self._suspects = dtypes, suspects
        self._parameters: list[tuple[Call, torch.Tensor, torch.Tensor]] = []

    def on_start(self, call: Call) -> None:
        if call.key in self._suspects:
            for path, tensor, _ in call.inputs:
                if dtype := self._dtypes.get((call.key, "input", path)):
                    self.overwriter.write(tensor, _rounded(tensor.detach(), dtype))
            self._round_weights(call)
        super().on_start(call)

    def _round_weights(self, call: Call) -> None:
        for name, weight in own_weights(call.site.module).items():
            dtype = self._dtypes.get((call.key, "weight", name), weight.dtype)
            if is_plain(weight) and _is_coarser(dtype, weight) and dtype.itemsize > 1:
                # Buffers may carry state to the next call, and are restored after the run anyway.
                if isinstance(weight, nn.Parameter):
                    self._parameters.append((call, weight, weight.data))
                weight.data = _rounded(weight.data, dtype)

    def _restore_parameters(self, call: Call | None) -> None:
        while self._parameters and call in (None, self._parameters[-1][0]):
            _, parameter, original = self._parameters.pop()
            parameter.data = original

    def on_return(self, call: Call, output: Any, leaves: list[Leaf]) -> Any:
        self._restore_parameters(call)
        record = self.recording.records.get(call.key)
        changes = []
        for now, before in paired(leaves, record.outputs if record else []):
            dtype = self._dtypes.get((call.key, "output", before.path))
            if dtype and now.tensor.shape == before.tensor.shape:
                if call.key in self._suspects:
                    self.noise[call.key, before.path] = max(
                        measure(_stored(now.tensor, dtype), before.tensor).size,
                        self._inner_noise(call, now.tensor, dtype, leaves),
                    )
                changes.append((now, _rounded(before.tensor, dtype), False))
        return self.substituted(call, output, changes) if changes else output

    def _inner_noise(
        self, call: Call, output: torch.Tensor, dtype: torch.dtype, leaves: list[Leaf]
    ) -> float:
        """What rounding inside a module adds, which no change to its inputs reliably shows."""
        if not is_integer(output.dtype):
            step = max(epsilon(dtype), epsilon(output.dtype))
            return _SUM_NOISE * math.sqrt(_terms(call)) * min(step, epsilon(torch.float32))
        values = [x for x in leaves if x.tensor.is_floating_point()]
        if output.dtype == torch.bool or all(x.tensor.shape != output.shape for x in values):
            return 0.0
        dtypes = [self._dtypes.get((call.key, "output", x.path), x.tensor.dtype) for x in values]
        return _TIE_NOISE * max(map(epsilon, dtypes))

    def close(self) -> None:
        self._restore_parameters(None)
        super().close()
