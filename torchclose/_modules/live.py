"""A reference that can be run."""

import functools

import torch

from .._core.dtypes import is_integer
from .error import is_same, largest
from .leaves import TensorLeaf
from .recorder import Recorder
from .runner import OwnResults, Runner
from .runs import Noise, ReferenceRun, Run, Slot
from .sensitivity import Drift, Sensitivity

# A few elements, or a choice among near ties, may stay where they are by luck.
_FEW, _REPEATS = 64, 4


def _repeats(run: Run) -> int:
    chooses = any(
        any(is_integer(x.dtype) and x.kind == "item" for x in record.outputs)
        and any(x.dtype.is_floating_point for x in record.inputs)
        for record in run.records
    )
    outputs = [x for x in run.records[0].outputs if x.kind != "detail"]
    is_small = any(x.numel < _FEW or is_integer(x.dtype) for x in outputs)
    return _REPEATS if chooses or is_small else 1


def _kept(leaves: list[TensorLeaf], recorder: Recorder) -> list[Slot]:
    """Without a second copy of what the run with hooks returned too."""
    run = recorder.run
    traced = {x.path: x for x in run.records[0].outputs if x.tensor is not None}

    def is_known(leaf: TensorLeaf) -> bool:
        if leaf.path not in traced or not leaf.is_readable:
            return False
        return is_same(leaf.tensor, run.leaves([traced[leaf.path]])[0].tensor)

    return [traced[x.path] if is_known(x) else recorder.values([x])[0] for x in leaves]


def run_reference(runner: Runner, alone: OwnResults) -> ReferenceRun:
    recorder = Recorder(runner.model)
    runner.trace(recorder, "recording the reference")
    run = recorder.run

    def measured(tracer: Sensitivity | Drift) -> Noise:
        runner.trace(tracer, "rounding the reference", len(run.records))
        return tracer.noise

    @functools.cache
    def noise(dtype: torch.dtype) -> Noise:
        return measured(Sensitivity(runner.model, run, dtype))

    @functools.cache
    def drift(dtype: torch.dtype) -> Noise:
        found = [measured(Drift(runner.model, run, dtype, seed)) for seed in range(_repeats(run))]
        outputs = {output for one in found for output in one}
        return {x: largest(one[x] for one in found if x in one) for x in sorted(outputs, key=repr)}

    return ReferenceRun(
        run, _kept(alone.returned, recorder), noise, drift, recorder.values(alone.written)
    )
