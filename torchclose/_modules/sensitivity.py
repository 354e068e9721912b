"""How far rounding alone moves the reference.

A softmax of large scores, or a norm of values far from zero, multiplies the rounding of its input,
and the roundings of all layers add up in the output. No port can avoid those errors, so they must
not count against one. Nothing here depends on the port, so a recording can hold the results.
"""

import math
from typing import Any

import torch
from torch import nn

from .._core.devices import HOST
from .._core.dtypes import is_integer, wide_dtype
from .._core.memory import has_plain_memory
from .._core.precision import precision_of
from .error import Error, cast, coarsest, computes, largest, operands
from .leaves import Path, TensorLeaf, own_weights, paired
from .runs import Key, Run
from .substitution import Change, Substitution
from .tracer import Call

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
# A sum of n terms, added one by one, is off by about 0.17 sqrt(n) epsilons. This admits twice that.
_SUM_NOISE = 0.1
# In bfloat16, this lets a quarter of a top-k's indices change places with near ties.
_TIE_NOISE = 10
# A prime, so that a repeated pattern of signs lines up with no dimension.
_SIGNS = 8191


def _is_coarser(dtype: torch.dtype, tensor: torch.Tensor) -> bool:
    return computes(tensor) and precision_of(dtype).eps > precision_of(tensor.dtype).eps


def rounded(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """To `dtype`, or if that changes nothing, by one bit, as another order of summing would."""
    if _is_coarser(dtype, tensor):
        return cast(tensor, dtype).to(tensor.dtype)
    if computes(tensor):
        return (tensor.view(_BITS[tensor.itemsize]) & -2).view(tensor.dtype)
    return tensor


def _two_bits_coarser(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Veltkamp's splitting, which rounds to any number of bits."""
    wide = tensor.detach().to(wide_dtype(tensor.dtype))
    factor = 4 * precision_of(dtype, tensor.dtype).eps / precision_of(wide.dtype).eps
    scaled = wide * (factor + 1)
    high = scaled - (scaled - wide)
    return high.where(high.isfinite(), wide)


def noise_between(moved: torch.Tensor, before: torch.Tensor, dtype: torch.dtype) -> Error:
    """It is finite, so that JSON can hold it. An overflow excuses nothing."""
    error = operands(cast(moved, dtype) if _is_coarser(dtype, moved) else moved, before).error()
    return Error(*(x if x < math.inf else 0.0 for x in (error.whole, error.part)))


def sum_noise(terms: int, dtype: torch.dtype) -> float:
    """Kernels add in float32 or wider."""
    step = min(precision_of(dtype).eps, precision_of(torch.float32).eps)
    return _SUM_NOISE * math.sqrt(terms) * step


def _terms(call: Call) -> int:
    """The length of the longest sum that its weights can stand for."""
    widths = {leaf.tensor.shape[-1:] for leaf in call.inputs}
    weights = [x for x in own_weights(call.module).values() if x.dim() > 1 and x.numel()]
    # A matrix may be stored either way round.
    return max((len(x) if x.shape[:-1] in widths else x[0].numel() for x in weights), default=1)


class _AgainstItself(Substitution):
    def __init__(self, model: nn.Module, run: Run, dtype: torch.dtype) -> None:
        super().__init__(model)
        self.noise: dict[tuple[Key, Path], Error] = {}
        self._run, self._dtype = run, dtype

    def _pairs(self, call: Call, leaves: list[TensorLeaf]) -> list[tuple[TensorLeaf, TensorLeaf]]:
        """Each output with the one of the first run."""
        records = self._run.calls.get(call.name, [])[call.number : call.number + 1]
        pairs = paired(leaves, self._run.leaves(records[0].outputs)) if records else []
        return [(now, before) for now, before in pairs if now.tensor.shape == before.tensor.shape]


class Sensitivity(_AgainstItself):
    """Rounds what each call takes and its matrices, and measures and then replaces its output.

    Buffers and vectors stay as they are. They include constants such as RoPE's frequencies, which
    a right port keeps in float32.
    """

    def __init__(self, model: nn.Module, run: Run, dtype: torch.dtype) -> None:
        super().__init__(model, run, dtype)
        self._parameters: list[tuple[Call, torch.Tensor, torch.Tensor]] = []

    def on_start(self, call: Call) -> None:
        for leaf in call.inputs if self.stack else ():
            if computes(leaf.tensor):
                self.overwriter.write(leaf.tensor, rounded(leaf.tensor.detach(), self._dtype))
        for weight in call.module.parameters(recurse=False):
            is_matrix = sum(size > 1 for size in weight.shape) > 1
            if is_matrix and has_plain_memory(weight) and _is_coarser(self._dtype, weight):
                self._parameters.append((call, weight, weight.data))
                weight.data = rounded(weight.data, self._dtype)
        super().on_start(call)

    def on_return(self, call: Call, output: Any, leaves: list[TensorLeaf]) -> Any:
        # Now, and not when the run ends, so that there is no second copy of all the weights.
        while self._parameters and self._parameters[-1][0] is call:
            _, parameter, original = self._parameters.pop()
            parameter.data = original
        changes = []
        for now, before in self._pairs(call, leaves):
            moved = noise_between(now.tensor, before.tensor, self._dtype)
            inner = Error(self._inner_noise(call, now.tensor, leaves))
            self.noise[call.key, before.path] = largest([moved, inner])
            changes.append(Change(now, rounded(before.tensor, self._dtype)))
        return self.substituted(call, output, changes)

    def _inner_noise(self, call: Call, output: torch.Tensor, leaves: list[TensorLeaf]) -> float:
        """What rounding inside a module adds, which no change to its inputs reliably shows."""
        if not is_integer(output.dtype):
            return sum_noise(_terms(call), coarsest(self._dtype, output.dtype))
        values = [x.tensor for x in leaves if x.is_readable and x.tensor.is_floating_point()]
        if output.dtype == torch.bool or all(x.shape != output.shape for x in values):
            return 0.0
        return _TIE_NOISE * precision_of(self._dtype, *(x.dtype for x in values)).eps


class Drift(_AgainstItself):
    """Adds an error of one rounding to every call's output, and measures the model's.

    That is three or four times the error that a right port makes there.
    """

    def __init__(self, model: nn.Module, run: Run, dtype: torch.dtype, seed: int) -> None:
        super().__init__(model, run, dtype)
        self._generator = torch.Generator().manual_seed(seed)
        bits = torch.randint(2, (_SIGNS,), generator=self._generator, device=HOST)
        self._signs = {HOST: 2 * bits.float() - 1}

    def _pattern(self, count: int, device: torch.device) -> torch.Tensor:
        if device not in self._signs:
            self._signs[device] = self._signs[HOST].to(device)
        start = int(torch.randint(_SIGNS, (), generator=self._generator, device=HOST))
        return self._signs[device].repeat((start + count) // _SIGNS + 1)[start : start + count]

    def _shaken(self, tensor: torch.Tensor, size: float) -> torch.Tensor:
        signs = self._pattern(tensor.numel(), tensor.device).view(tensor.shape)
        # A rounded weight errs alike at every position, so no mean over positions removes that.
        for dim in {tensor.dim() - 1, 1} if tensor.dim() > 1 else ():
            line = self._pattern(tensor.shape[dim], tensor.device)
            signs = signs + line.view(-1, *[1] * (tensor.dim() - 1 - dim)) / 2
        wide = tensor.detach().to(wide_dtype(tensor.dtype))
        shaken = wide + wide * signs * size
        return shaken.where(shaken.isfinite(), wide)

    def on_start(self, call: Call) -> None:
        # For the code between modules. Unlike noise, this does not pile up in a shared input.
        for leaf in call.inputs if self.stack else ():
            if computes(leaf.tensor):
                self.overwriter.write(leaf.tensor, _two_bits_coarser(leaf.tensor, self._dtype))
        super().on_start(call)

    def on_return(self, call: Call, output: Any, leaves: list[TensorLeaf]) -> Any:
        if not self.stack:
            for now, before in self._pairs(call, leaves):
                moved = noise_between(now.tensor, before.tensor, self._dtype)
                self.noise[call.key, before.path] = moved
            return output
        dtype = coarsest(self._dtype, call.precision)
        size = max(precision_of(dtype).eps, sum_noise(_terms(call), dtype))
        items = [x for x in leaves if x.kind == "item" and x.is_readable and computes(x.tensor)]
        return self.substituted(
            call, output, [Change(x, self._shaken(x.tensor, size)) for x in items]
        )
