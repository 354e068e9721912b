"""backward=True: orders the backward passes, and judges the gradients."""

import functools
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

import torch

from ..._core.judge import RIGHT, Verdict, cannot_tell
from ..._core.judge.layers import RIGHT_SHARE_OF_RUN, RUNS_FOR_FEW, Error, allowance_of_gradient
from ..._core.text import counted, error_line
from ..names import listed, nearest_among
from ..pairing.weights import WeightPair
from ..reference.live import NoisyRun, noise_between
from ..tensors import operands
from ..trace.run import ROOT, Run
from ..trace.runner import Runner
from ..trace.tracer import Tracer
from .blame import ByCall
from .investigation import Replayed
from .layers import WideRuns
from .measured import failure, judged
from .port_taps import Doubt, PortTaps
from .replay import Replay
from .taps import NoisyTaps, ReferenceTaps


def _owners(run: Run) -> dict[int, list[str]]:
    owners = defaultdict[int, list[str]](list)
    for name, module in run.modules.items():
        for weight in module.weights.values():
            owners[id(weight.source)].append(name)
    return owners


def _gradient(weight: WeightPair, taps: ReferenceTaps) -> torch.Tensor:
    return weight.arrangement[0]([taps.gradient_of(x.source) for x in weight.theirs])  # type: ignore[arg-type, index]


def _measure_parameters(
    taps: PortTaps, forward: Replayed, equal: Collection[WeightPair]
) -> list[str]:
    """Returns the names of those that could not be compared, as a scaled or a folded one."""
    plan, tapped = forward.terms.plan, {name for name, number in taps.precisions if number == 0}
    owners, done = (_owners(plan.port), _owners(plan.reference)), set[int]()
    for weight in equal:
        own, *others = tensors = [x.source for x in (weight.mine, *weight.theirs)]
        learns = {isinstance(x, torch.Tensor) and x.requires_grad for x in tensors}
        sharing, key = owners[0][id(own)], (nearest_among(weight.module, tapped), 0)
        is_alike = len(learns) == 1 and all(len(owners[1][id(x)]) == len(sharing) for x in others)
        if is_alike and id(own) not in done and key in taps.precisions and key not in taps.restated:
            done.add(id(own))
            if isinstance(own, torch.Tensor) and own.requires_grad:
                source = functools.partial(_gradient, weight)
                keys = [key, *((x, 0) for x in sharing if x in tapped)]
                subject = f"the gradient of its {weight.name.removeprefix(key[0]).lstrip('.')}"
                taps.measure(
                    keys, subject, operands(taps.gradient_of(own), source(taps.reference)), source
                )
    return [
        f"{name}.{attribute}".lstrip(".")
        for name, module in plan.port.modules.items()
        for attribute, x in module.weights.items()
        if x.is_parameter and id(x.source) not in done
    ]


def _other_gradient(at: int, taps: ReferenceTaps) -> torch.Tensor:
    return taps.others[at][1]


def _measure_others(taps: PortTaps) -> Verdict:
    """Tensors that are neither parameters nor inputs pair by their shapes and values."""
    free = list(taps.others)
    for at, (values, gradient) in enumerate(taps.reference.others):
        name = f"a tensor of shape {tuple(values.shape)} from outside the model"
        errors = {
            number: operands(x, values).error()
            for number, (x, _) in enumerate(free)
            if x.shape == values.shape
        }
        if errors:
            _, own = free.pop(min(errors, key=errors.__getitem__))
            source = functools.partial(_other_gradient, at)
            taps.measure([ROOT], f"the gradient of {name}", operands(own, gradient), source)
        elif gradient.any():
            return cannot_tell(f"Only the reference gives a gradient to {name}")
    return RIGHT


def _one_pass(
    port: Runner,
    reference: Runner,
    forward: Replayed,
    blamed: ByCall,
    equal: Collection[WeightPair],
) -> tuple[ByCall, list[str]]:
    terms, run = forward.terms, forward.terms.plan.reference
    outputs = {path for x in forward.calls[ROOT].matches for path in x.theirs}
    if not outputs:
        return {}, ["The backward pass was not compared, since no outputs of the models pair."]
    first = ReferenceTaps(outputs, terms.positions)
    reference.trace(Tracer(), "differentiating the reference", len(run.records), first)
    if not any((ROOT, "output", path) in first.gradients for path in outputs):
        raise ValueError(
            "torchclose: expected an output of `expected` to require grad for `backward=True`, but "
            "none does" + " under inference mode" * torch.is_inference_mode_enabled()
        )
    replay = Replay(port.model, terms)
    taps = PortTaps(forward, replay, first)
    port.trace(replay, "differentiating the port", len(terms.plan.port.records), taps)
    skipped, verdict = _measure_parameters(taps, forward, equal), _measure_others(taps)

    @functools.cache
    def noisy(dtype: torch.dtype, seed: int) -> ReferenceTaps:
        again = NoisyTaps(first, (tracer := NoisyRun(reference, run, dtype, seed=seed)).moved)
        reference.trace(tracer, "rounding the reference's gradients", len(run.records), again)
        return again

    def allowance(doubt: Doubt, seed: int) -> Error:
        noise = noise_between(doubt.source(noisy(doubt.gap.precision, seed)), doubt.source(first))
        return allowance_of_gradient(noise.times(RIGHT_SHARE_OF_RUN))

    wrong, known = ByCall(), {key for key, x in blamed.items() if x.is_wrong}
    for doubt in taps.doubts:
        if not any(key in known or key in wrong for key in doubt.keys):
            # A gradient follows the choices of a maximum or a ReLU, of which few are near ties.
            allowances = [functools.partial(allowance, doubt, x) for x in range(RUNS_FOR_FEW)]
            finding = judged(doubt.keys[0], doubt.gap, terms, allowances)
            wrong |= {finding.key: finding} if finding.is_wrong else {}
    if not (verdict or known or wrong):
        wrong[ROOT] = failure(ROOT, verdict)
    notes = [f"Not compared, the gradients of: {listed(skipped)}."] if skipped else []
    return wrong, [*notes, f"Backward: {counted(taps.count, 'gradient')} compared."]


def check_backward(
    port: Runner,
    reference: Runner,
    forward: Replayed,
    wide: WideRuns | None,
    blamed: ByCall,
    equal: Collection[WeightPair],
) -> tuple[ByCall, list[str]]:
    """The calls whose backward alone is wrong, and notes for the report."""
    fine, lines = ByCall(), []
    if wide and wide.live:
        try:
            fine, _ = _one_pass(wide.port, wide.live, wide.forward, blamed, equal)
        except Exception as error:  # a model may refuse float32 in any way
            reason = error_line(error)
            lines = [f"Gradients judged by their noise, for want of a pass in float32: {reason}."]
            forward = forward._replace(terms=replace(forward.terms, is_tight=True))
    wrong, notes = _one_pass(port, reference, forward, blamed, equal)
    return {key: x.in_float32() for key, x in fine.items()} | wrong, notes + lines
