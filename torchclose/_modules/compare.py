"""compare_modules: checks its arguments, and orders the runs."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import nn

from .names import listed, match, renamer
from .progress import shown_progress
from .recording import Recording
from .replay import Replay, Rules
from .report import Report, final_line, is_compiled
from .result import Layer, ModuleComparison
from .runner import Inputs, Runner
from .sensitivity import Sensitivity
from .tree import paired


def _check_model(name: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"torchclose: expected `{name}` to be an nn.Module, but got {type(model).__name__}"
        )
    for key, weight in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(weight) or weight.is_meta:
            state = "on the meta device" if weight.is_meta else "not initialized"
            raise ValueError(
                f"torchclose: expected `{name}` to have its weights, but {key!r} is {state}"
            )


def _checked_inputs(args: object, kwargs: object) -> Inputs:
    # A named tuple, such as a PackedSequence, is one argument.
    if isinstance(args, torch.Tensor) or hasattr(args, "_fields"):
        args = (args,)
    if not isinstance(args, tuple | list):
        hint = "; pass it as `kwargs`" * isinstance(args, Mapping)
        raise TypeError(
            "torchclose: expected `args` to be a tuple, a list or a tensor, "
            f"but got {type(args).__name__}{hint}"
        )
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(
            f"torchclose: expected `kwargs` to be a mapping, but got {type(kwargs).__name__}"
        )
    return tuple(args), dict(kwargs or {})


def _check_limit(limit: object) -> None:
    message = f"torchclose: expected `max_roundings` to be a finite number >= 0, but got {limit!r}"
    if not isinstance(limit, Real):
        raise TypeError(message)
    if not 0 <= float(limit) < math.inf:
        raise ValueError(message)


def _check_matched(replay: Replay, port: Runner, reference: Runner) -> None:
    if len(replay.paired) == 1 and replay.started + replay.recording.started > 2:
        mine, theirs = (listed(filter(None, x.numbers)) for x in (replay, replay.recording))
        modules = (site.module for site in port.sites + reference.sites)
        is_scripted = any(isinstance(module, torch.jit.ScriptModule) for module in modules)
        raise ValueError(
            "torchclose: expected the models to call modules of the same names, but none matched: "
            f"`actual` called {mine or 'none'}, and `expected` called {theirs or 'none'}. "
            + ("TorchScript hides its calls." if is_scripted else "Pair them with `rename`.")
        )


def _final_line(port: Runner, reference: Runner) -> str:
    theirs, mine = reference.alone("running the reference"), port.alone("running the port")
    if not (pairs := paired(mine, theirs)):
        name = "expected" if paired(mine, mine) else "actual"
        raise ValueError(f"torchclose: expected `{name}` to return a dense tensor, but got none")
    return final_line(pairs)


def _replayed(port: Runner, reference: Runner, rules: Rules) -> Replay:
    recording = Recording()
    reference.trace(recording, "recording the reference")

    def run() -> Replay:
        replay = Replay(port.model, recording, rules)
        port.trace(replay, "checking the port", recording.started)
        return replay

    replay = run()
    _check_matched(replay, port, reference)
    # If a module is called more often in one model, its error may be that of a wrong pairing.
    groups = {group for group, _ in replay.suspects}
    rules.ignored = {x for x in groups if recording.counts[x] not in (0, replay.counts[x])}
    if rules.ignored:
        replay = run()
    if replay.wrong:
        sensitivity = Sensitivity(reference.model, recording, replay.dtypes, replay.suspects)
        reference.trace(sensitivity, "rounding the reference", recording.started)
        rules.noise = sensitivity.noise
        if replay.is_outdated():
            replay = run()
    return replay


def compare_modules(
    actual: nn.Module,
    expected: nn.Module,
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    rename: Mapping[str, str | None] | Callable[[str], str | None] | None = None,
    max_roundings: float = 8,
) -> ModuleComparison:
    """Names every module of the port `actual` that makes an error of its own.

    Both models run on `args` and `kwargs`, each in its own dtype and on its own device. Each output
    of a module of the port is measured and then replaced by that of the reference `expected`, so
    no error reaches later layers. A layer is wrong if its relative L2 error is more than
    `max_roundings` times its dtype's epsilon. `rename` takes the port's names to the reference's.
    The models, the inputs and the random state are left as they were.
    """
    _check_model("actual", actual)
    _check_model("expected", expected)
    _check_limit(max_roundings)
    inputs = _checked_inputs(args, kwargs)
    renamed = renamer(rename, actual)
    mine, theirs = match(actual, expected, renamed)
    with shown_progress() as progress:
        port = Runner(actual, mine, inputs, progress)
        reference = Runner(expected, theirs, inputs, progress)
        final = [_final_line(port, reference)]
        replay = _replayed(port, reference, Rules(float(max_roundings)))
    if is_compiled(actual):
        final.insert(0, "The layers ran uncompiled. Compiled code counts only in the next line.")
    layers = [Layer(x.name, x.number, x.roundings, x.comparison) for x in replay.findings.values()]
    wrong = [layer for layer in layers if layer.roundings > max_roundings]
    return ModuleComparison(tuple(layers), tuple(wrong), Report(replay, mine, renamed).text(final))
