"""compare_modules: orders the runs."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .._running.state import State, restoring
from .._torch.compiled import is_compiled
from .arguments import check_model, checked_inputs, checked_limit, checked_mask, checked_path
from .check.backward import check_backward
from .check.layers import judge_layers
from .check.measured import CheckContext
from .check.output import FinalResults, check_output
from .check.positions import Positions
from .check.sequences import foreign_outputs
from .check.weights import judge_weights
from .names import Rename, listed, renamer
from .pairing.pair import pair
from .pairing.plan import Plan
from .pairing.weights import PairedWeights
from .reference.live import ReferenceRun, run_reference
from .reference.recording import open_recording
from .report import Report
from .result import Layer, ModuleComparison
from .trace.inputs import Inputs
from .trace.progress import shown_progress
from .trace.recorder import ShapeRecorder
from .trace.run import ROOT
from .trace.runner import OwnResults, Runner


def _started(
    state: State, actual: nn.Module, expected: Any, inputs: Inputs
) -> tuple[Runner, OwnResults, Runner | None, ReferenceRun]:
    """Runs each model on its own, which settles the values of the inputs that both get.

    Returns the port's runner and results, and the reference's runner and run. That runner is None
    for a recording.
    """
    progress = shown_progress(state, "compare_modules")
    port = Runner(state, actual, inputs, progress)
    if not isinstance(expected, nn.Module):
        reference = open_recording(state, expected, inputs)
        return port, port.alone("running the port"), None, reference
    live, own = Runner(state, expected, inputs, progress), port.alone("running the port")
    live.copier.round_like(port.copier)
    reference = run_reference(live, live.alone("running the reference"))
    if port.copier.round_like(live.copier):
        own = port.alone("running the port")
    return port, own, live, reference


def _check_paired(plan: Plan, models: list[nn.Module]) -> None:
    """Raises ValueError if the models call modules, but only the models themselves were paired."""
    runs = plan.port, plan.reference
    is_exported = any(isinstance(model, torch.fx.GraphModule) for model in models)
    if len(plan.taken) == 1 and sum(len(run.records) for run in runs) > 2 and not is_exported:
        mine, theirs = (listed(filter(None, run.calls)) for run in runs)
        modules = (module for model in models for module in model.modules())
        is_scripted = any(isinstance(module, torch.jit.ScriptModule) for module in modules)
        raise ValueError(
            "torchclose: expected the models to call modules with the same names, weights or "
            f"shapes, but none matched: `actual` called {mine or 'none'}, and `expected` called "
            f"{theirs or 'none'}. "
            + ("TorchScript hides its calls." if is_scripted else "Pair them with `rename`.")
        )


def _positions(mask: torch.Tensor | None, port: Runner, plan: Plan) -> Positions:
    """Prepares the mask for both models. It raises ValueError if the mask fits no output."""
    if mask is None:
        return Positions(rotary=plan.rotary)
    positions = Positions(mask, int(mask.sum()), plan.rotary)
    shapes = {x.shape for record in plan.reference.records for x in record.outputs}
    if all(positions.mask_for(shape) is None for shape in shapes):
        some = ", ".join(map(str, sorted(shapes, key=len, reverse=True)[:3]))
        raise ValueError(
            "torchclose: expected `mask` to have the leading dimensions of the reference's "
            f"outputs, such as (batch, tokens), but got {tuple(mask.shape)} for {some}"
        )
    return replace(positions, foreign=foreign_outputs(port, positions))


def _compare(
    state: State,
    actual: nn.Module,
    expected: Any,
    inputs: Inputs,
    rename: Rename,
    limit: float,
    mask: torch.Tensor | None,
    backward: bool,
) -> ModuleComparison:
    """Does the work of `compare_modules` for checked arguments. The caller restores `state`."""
    port, own, live, reference = _started(state, actual, expected, inputs)
    check_output("actual", own.returned)
    check_output("expected", reference.returned)
    port.trace(shapes := ShapeRecorder(port), "surveying the port")
    plan = pair(shapes.run, reference.run, rename)
    _check_paired(plan, [actual, expected] if live else [actual])
    context = CheckContext(plan, limit, reference.noise, _positions(mask, port, plan))
    forward, findings, notes, wide = judge_layers(port, live, reference, context, rename)

    plan, choice = forward.context.plan, forward.calls[ROOT].choice
    final = FinalResults(own, reference, forward.context, choice.mapping if choice else None)
    gaps, more = judge_weights(weights := PairedWeights(plan), findings, limit, reference.written)
    findings |= more
    if not any(x.is_wrong for x in findings.values()) and (finding := final.failure(forward, wide)):
        findings[ROOT] = finding
    if live and backward:
        equal = [x for x in weights.pairs if x not in gaps and not x.is_restated]
        more, lines = check_backward(port, live, forward, wide, findings, equal)
        findings, notes = findings | more, notes + lines
    if is_compiled(actual):
        notes.append("The layers ran uncompiled. Compiled code counts only in the final output.")

    order = {key: at for at, key in enumerate(forward.calls)}
    found = sorted(findings.values(), key=lambda x: (x.key == ROOT, order.get(x.key, len(order))))
    layers = [
        Layer(*x.key, x.grade.roundings, x.gap.comparison, weights.counterparts(x.key))
        for x in found
    ]
    text = Report(forward, found, weights, gaps).text([*notes, final.line()])
    return ModuleComparison(tuple(layers), tuple(x for x in layers if x.roundings > limit), text)


def compare_modules(
    actual: nn.Module,
    expected: nn.Module | str | os.PathLike[str],
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    rename: Mapping[str, str | None] | Callable[[str], str | None] | None = None,
    max_roundings: float = 8,
    mask: torch.Tensor | None = None,
    backward: bool = False,
) -> ModuleComparison:
    """Names every module of a port that makes an error of its own.

    Both models run on the same inputs, each in its own dtype and on its own device. Modules pair
    by name, by their weights, and by the order of their calls. Each output of a module of the port
    is measured and then replaced by the reference's, so that no error reaches later layers. A
    16-bit port is also run in float32. The weights are compared too, and whatever the reference
    writes to. The models, the inputs and the random state are left as they were.

    Args:
        actual: The port.
        expected: The reference, or the path of a file that `record` wrote.
        args: The positional arguments of both models, or one tensor.
        kwargs: Their keyword arguments.
        rename: Takes the port's names of modules to the reference's, where the automatic pairing
            is not the one that you want. None means that a module has no counterpart.
        max_roundings: The error above which a layer is wrong. One rounding is a relative error of
            the epsilon of the layer's dtype. Above 8, a 16-bit port is judged in 16 bits alone.
        mask: True at the positions to compare and False at padding, as (batch, tokens).
        backward: Whether to compare the gradients of each module's inputs and parameters too.

    Returns:
        A result that prints as a report. It is truthy if no layer is wrong and the port's own
        output is right.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: No modules pair, the models return nothing to compare, or `mask` fits no
            output. Or the recording is damaged, too new, made with other inputs, or given together
            with `backward`.
        OSError: The recording cannot be read.

    Example:
        >>> import copy, torch, torchclose
        >>> reference = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 4))
        >>> port = copy.deepcopy(reference).bfloat16()
        >>> x = torch.randn(8, 16)
        >>> bool(torchclose.compare_modules(port, reference, x))
        True
        >>> port[0].weight.data *= 2
        >>> [layer.name for layer in torchclose.compare_modules(port, reference, x).wrong]
        ['0']
    """
    check_model("actual", actual)
    if not isinstance(backward, bool):
        raise TypeError(f"torchclose: expected `backward` to be a bool, but got {backward!r}")
    if not isinstance(expected, str | os.PathLike):
        check_model("expected", expected, "an nn.Module or the path of a recording")
    elif backward:
        raise ValueError(
            "torchclose: expected `expected` to be a model for `backward=True`, but got the path "
            "of a recording, which holds no gradients"
        )
    else:
        expected = checked_path(expected)
    limit, inputs = checked_limit(max_roundings), checked_inputs(args, kwargs)
    mask = checked_mask(mask)
    return restoring(
        _compare, actual, expected, inputs, renamer(rename, actual), limit, mask, backward
    )
