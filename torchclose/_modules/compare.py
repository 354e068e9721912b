"""compare_modules: orders the runs."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .._running.state import State, restoring
from .._torch.compiled import is_compiled
from .arguments import check_model, checked_inputs, checked_limit, checked_mask, checked_path
from .backward import check_backward
from .inputs import Inputs
from .investigation import Investigation
from .links import Plan
from .live import run_reference
from .names import Rename, listed, renamer
from .pairing import pair
from .positions import Positions
from .progress import shown_progress
from .recorder import Surveyor
from .recording import open_recording
from .report import Report
from .result import Layer, ModuleComparison
from .rules import Rules
from .runner import Runner
from .runs import ROOT, Run
from .verdict import check_output, judge_output


def _check_paired(plan: Plan, models: list[nn.Module]) -> None:
    runs = plan.port, plan.reference
    if len(plan.taken()) == 1 and sum(len(run.records) for run in runs) > 2:
        mine, theirs = (listed(filter(None, run.calls)) for run in runs)
        modules = (module for model in models for module in model.modules())
        is_scripted = any(isinstance(module, torch.jit.ScriptModule) for module in modules)
        raise ValueError(
            "torchclose: expected the models to call modules with the same names, weights or "
            f"shapes, but none matched: `actual` called {mine or 'none'}, and `expected` called "
            f"{theirs or 'none'}. "
            + ("TorchScript hides its calls." if is_scripted else "Pair them with `rename`.")
        )


def _checked_positions(mask: torch.Tensor | None, reference: Run) -> Positions:
    positions = Positions(mask)
    shapes = {x.shape for record in reference.records for x in record.outputs}
    if mask is not None and all(positions.mask_for(shape) is None for shape in shapes):
        some = ", ".join(map(str, sorted(shapes, key=len, reverse=True)[:3]))
        raise ValueError(
            "torchclose: expected `mask` to have the leading dimensions of the reference's "
            f"outputs, such as (batch, tokens), but got {tuple(mask.shape)} for {some}"
        )
    return positions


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
    progress = shown_progress(state, "compare_modules")
    port = Runner(state, actual, inputs, progress)
    live = Runner(state, expected, inputs, progress) if isinstance(expected, nn.Module) else None
    if live:
        own_output = port.alone("running the port")
        live.feeder.round_like(port.feeder)
        reference = run_reference(live, live.alone("running the reference"))
        if port.feeder.round_like(live.feeder):
            own_output = port.alone("running the port")
    else:
        reference = open_recording(state, expected, inputs)
        own_output = port.alone("running the port")
    positions = _checked_positions(mask, reference.run)
    check_output("actual", own_output.returned)
    check_output("expected", reference.own_output)

    port.trace(survey := Surveyor(actual), "surveying the port")
    plan = pair(survey.run, reference.run, rename)
    _check_paired(plan, [actual, expected] if live else [actual])
    replay = Investigation(port, reference, rename).replay(Rules(plan, limit, positions))
    line, finding = judge_output(own_output, reference, replay)

    findings, notes = dict(replay.findings), list[str]()
    if finding:
        findings[ROOT] = finding
    if live and backward:
        wrong, notes = check_backward(port, live, replay)
        findings |= {x.key: x for x in wrong}
    if is_compiled(actual):
        notes.append("The layers ran uncompiled. Compiled code counts only in the final output.")
    found = sorted(findings.values(), key=lambda x: replay.returns[x.key])
    layers = [Layer(*x.key, x.roundings, x.comparison, replay.counterparts(x.key)) for x in found]
    wrong_layers = tuple(layer for layer in layers if layer.roundings > limit)
    return ModuleComparison(
        tuple(layers), wrong_layers, Report(replay, found, [*notes, line]).text()
    )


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
    is measured and then replaced by the reference's, so that no error reaches later layers. The
    models, the inputs and the random state are left as they were.

    Args:
        actual: The port.
        expected: The reference, or the path of a file that `record` wrote.
        args: The positional arguments of both models, or one tensor.
        kwargs: Their keyword arguments.
        rename: Takes the port's names of modules to the reference's, where the automatic pairing
            is not the one that you want. None means that a module has no counterpart.
        max_roundings: The error above which a layer is wrong. One rounding is a relative error of
            the epsilon of the layer's dtype.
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
    limit, inputs, mask = (
        checked_limit(max_roundings),
        checked_inputs(args, kwargs),
        checked_mask(mask),
    )
    return restoring(
        _compare, actual, expected, inputs, renamer(rename, actual), limit, mask, backward
    )
