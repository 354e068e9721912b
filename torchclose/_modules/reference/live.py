"""A reference that can be run, and how far rounding alone moves it.

A softmax of large scores, or a norm of values far from zero, multiplies the rounding of its input,
and the roundings of all layers add up in the output. No port can avoid those errors, so they must
not count against one. Nothing here depends on the port, so a recording can hold the results.
"""

import functools
import math
import weakref
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import torch

from ..._core.dtypes import is_integer
from ..._core.judge.layers import (
    FEW_VALUES,
    RIGHT_SHARE_OF_RUN,
    RUNS_FOR_FEW,
    TIE_NOISE,
    Error,
    largest,
)
from ..._core.precision import precision_of
from ..._running.noise import RoundingNoise
from ..tensors import cast, has_floats, is_same, operands
from ..trace.leaves import Path, TensorLeaf, paired
from ..trace.recorder import TensorRecorder
from ..trace.run import ROOT, Key, LeafRecord, Run
from ..trace.runner import OwnResults, Runner
from ..trace.tracer import Call, Change, Substitution

Noise = Mapping[tuple[Key, Path], Error]


class ReferenceRun(NamedTuple):
    """All that a port is compared with, whether it comes from a model or from a recording."""

    run: Run
    returned: list[LeafRecord]  # by a run without hooks
    written: list[LeafRecord]  # by that run, to its arguments and its state
    # For a dtype: how far rounding to it moves each output of each call, all else being right,
    noise: Callable[[torch.dtype], Noise]
    # and how far an error of one rounding in every call moves the model's own results.
    drift: Callable[[torch.dtype], Noise]


def noise_between(moved: torch.Tensor, before: torch.Tensor) -> Error:
    """Measures how far a noisy run has moved a tensor.

    An infinite error counts as 0: an overflow excuses nothing, and JSON could not hold it.
    """
    error = operands(moved, before).error() if moved.shape == before.shape else Error()
    return Error(*(x if x < math.inf else 0.0 for x in (error.whole, error.part)))


class NoisyRun(Substitution):
    """Moves what operators and calls take by random roundings, and measures the calls' outputs.

    Each output then gives way to that of the first run, in `dtype` as the port gets it, so that
    only a call's own noise shows. With `adds_up`, errors travel on instead.
    """

    def __init__(
        self, runner: Runner, run: Run, dtype: torch.dtype, adds_up: bool = False, seed: int = 0
    ) -> None:
        super().__init__(runner.model)
        self.noise: dict[tuple[Key, Path], Error] = {}
        self._run, self._dtype, self._adds_up = run, dtype, adds_up
        self._eps = precision_of(dtype).eps
        self._source, self._size = RoundingNoise(dtype), 1.0 if adds_up else 0.5
        self._noisy = self._source.handler(seed, self._size)
        self.handler = functools.partial(_but_for_outer_products, self._noisy)
        self._moved = weakref.WeakSet[torch.UntypedStorage]()

    def moved(self, tensor: torch.Tensor) -> torch.Tensor:
        """Moves each value at random by up to one rounding. Integers stay as they are."""
        if not has_floats(tensor):
            return tensor
        eps = max(self._eps, precision_of(self.computing_dtype(tensor.dtype)).eps)
        moved = self._source.moved(tensor.detach(), eps / self._size)
        return moved.where(moved.isfinite(), tensor.detach())

    def on_start(self, call: Call) -> None:
        # For the code between modules. An input that all layers share is moved only once, and
        # the model's own are the same for both models.
        for _, tensor, _ in call.inputs:
            if has_floats(tensor) and tensor.untyped_storage() not in self._moved:
                self._moved.add(tensor.untyped_storage())
                if self.stack:
                    self.overwrite(tensor, self.moved(tensor))
        super().on_start(call)

    def _ties(self, output: torch.Tensor, leaves: list[TensorLeaf]) -> Error:
        """Gives the noise of a top-k's indices, of which one run swaps too few to measure it."""
        values = [x.tensor for x in leaves if x.is_readable and x.tensor.is_floating_point()]
        is_index = is_integer(output.dtype) and output.dtype != torch.bool
        return Error(
            TIE_NOISE * self._eps * (is_index and any(x.shape == output.shape for x in values))
        )

    def on_return(self, call: Call, output: Any, leaves: list[TensorLeaf]) -> Any:
        if self._adds_up and self.stack:
            items = [x for x in leaves if x.kind == "item" and x.is_readable]
            return self.substituted(call, output, [Change(x, self.moved(x.tensor)) for x in items])
        changes, records = [], self._run.calls.get(call.name, [])[call.number : call.number + 1]
        for now, before in paired(leaves, self._run.leaves(records[0].outputs)) if records else ():
            noise = noise_between(now.tensor, before.tensor)
            if not self._adds_up:
                noise = largest([noise.times(RIGHT_SHARE_OF_RUN), self._ties(now.tensor, leaves)])
            self.noise[call.key, before.path] = noise
            if now.tensor.shape == before.tensor.shape:
                values = before.tensor
                if has_floats(values) and values.itemsize > self._dtype.itemsize:
                    values = cast(values, self._dtype)
                changes.append(Change(now, values))
        return self.substituted(call, output, changes)


def _but_for_outer_products(noisy: Any, func: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operator with noise, unless it is a matrix product that sums nothing.

    Such a product, as of RoPE's positions and frequencies, needs no narrower dtype.
    """
    is_product = func in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default)
    return func(*args) if is_product and args[0].shape[-1] == 1 else noisy(func, args, kwargs)


def _runs_for_drift(run: Run) -> int:
    """Gives the number of noisy runs: several if the model makes choices, or returns few values."""
    chooses = any(
        any(is_integer(x.dtype) and x.kind == "item" for x in record.outputs)
        and any(x.dtype.is_floating_point for x in record.inputs)
        for record in run.records
    )
    outputs = [x for x in run.records[0].outputs if x.kind != "detail"]
    return RUNS_FOR_FEW if chooses or any(x.numel < FEW_VALUES for x in outputs) else 1


def run_reference(
    runner: Runner, alone: OwnResults, handed_on: Container[Key] = ()
) -> ReferenceRun:
    """Records one run of the reference, whose results without hooks are `alone`.

    The noise and the drift of the result run the model again, once for each dtype that is asked
    for, so the runner must still be usable then. `handed_on` is described at `TensorRecorder`.
    """
    recorder = TensorRecorder(runner, handed_on)
    held = runner.trace(recorder, "recording the reference")
    run, written = recorder.run, recorder.values(held if recorder.wide else alone.written)
    traced = {x.path: x for x in run.records[0].outputs if x.is_readable}

    def kept(leaf: TensorLeaf) -> LeafRecord:
        """Records a result, without a second copy of what the run with hooks returned too."""
        slot = traced.get(leaf.path) if leaf.is_readable else None
        is_known = slot and is_same(leaf.tensor, run.leaves([slot])[0].tensor)
        return slot if slot and is_known else recorder.values([leaf])[0]

    def measured(dtype: torch.dtype, adds_up: bool = False, seed: int = 0) -> Noise:
        tracer = NoisyRun(runner, run, dtype, adds_up, seed)
        try:
            held = runner.trace(tracer, "rounding the reference", len(run.records))
        except Exception:  # a model may refuse moved values in any way, which excuses no error
            return tracer.noise
        for now, before in paired(held, run.leaves(written)) if adds_up else ():
            tracer.noise[ROOT, before.path] = noise_between(now.tensor, before.tensor)
        return tracer.noise

    def drift(dtype: torch.dtype) -> Noise:
        found = [measured(dtype, True, seed) for seed in range(_runs_for_drift(run))]
        return {x: largest(one.get(x, Error()) for one in found) for x in found[0]}

    returned = [kept(leaf) for leaf in alone.returned]
    return ReferenceRun(run, returned, written, functools.cache(measured), functools.cache(drift))
