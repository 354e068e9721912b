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
from .gradients import NoisyGradients, ReferenceGradients
from .layers import WideRuns
from .measured import failure, judged
from .port_gradients import PortGradients, SuspectGradient
from .replay import Replay
from .retries import ReplayResult


def _owners(run: Run) -> dict[int, list[str]]:
    """Maps the id of each weight to the names of the modules that hold it."""
    owners = defaultdict[int, list[str]](list)
    for name, module in run.modules.items():
        for weight in module.weights.values():
            owners[id(weight.source)].append(name)
    return owners


def _gradient(weight: WeightPair, hooks: ReferenceGradients) -> torch.Tensor:
    """Joins the reference's gradients for a weight, in the layout of the port's."""
    return weight.arrangement[0]([hooks.gradient_of(x.source) for x in weight.theirs])  # type: ignore[arg-type, index]


def _measure_parameters(
    hooks: PortGradients, forward: ReplayResult, equal: Collection[WeightPair]
) -> list[str]:
    """Measures the gradient of each parameter that equals the reference's.

    Returns the names of the parameters that it could not compare, such as scaled or folded ones.
    """
    plan, hooked = forward.context.plan, {name for name, number in hooks.precisions if number == 0}
    owners, done = (_owners(plan.port), _owners(plan.reference)), set[int]()
    for weight in equal:
        own, *others = tensors = [x.source for x in (weight.mine, *weight.theirs)]
        learns = {isinstance(x, torch.Tensor) and x.requires_grad for x in tensors}
        sharing, key = owners[0][id(own)], (nearest_among(weight.module, hooked), 0)
        is_alike = len(learns) == 1 and all(len(owners[1][id(x)]) == len(sharing) for x in others)
        is_comparable = is_alike and key in hooks.precisions and key not in hooks.restated
        if is_comparable and id(own) not in done:
            done.add(id(own))
            if isinstance(own, torch.Tensor) and own.requires_grad:
                source = functools.partial(_gradient, weight)
                keys = [key, *((x, 0) for x in sharing if x in hooked)]
                subject = f"the gradient of its {weight.name.removeprefix(key[0]).lstrip('.')}"
                hooks.measure(
                    keys, subject, operands(hooks.gradient_of(own), source(hooks.reference)), source
                )
    return [
        f"{name}.{attribute}".lstrip(".")
        for name, module in plan.port.modules.items()
        for attribute, x in module.weights.items()
        if x.is_parameter and id(x.source) not in done
    ]


def _other_gradient(at: int, hooks: ReferenceGradients) -> torch.Tensor:
    return hooks.others[at][1]


def _measure_others(hooks: PortGradients) -> Verdict:
    """Measures the gradients of tensors that are neither parameters nor inputs.

    They pair by their shapes and values. If only the reference has one, the verdict is "cannot
    tell".
    """
    free = list(hooks.others)
    for at, (values, gradient) in enumerate(hooks.reference.others):
        name = f"a tensor of shape {tuple(values.shape)} from outside the model"
        errors = {
            number: operands(x, values).error()
            for number, (x, _) in enumerate(free)
            if x.shape == values.shape
        }
        if errors:
            _, own = free.pop(min(errors, key=errors.__getitem__))
            source = functools.partial(_other_gradient, at)
            hooks.measure([ROOT], f"the gradient of {name}", operands(own, gradient), source)
        elif gradient.any():
            return cannot_tell(f"Only the reference gives a gradient to {name}")
    return RIGHT


def _one_pass(
    port: Runner,
    reference: Runner,
    forward: ReplayResult,
    blamed: ByCall,
    equal: Collection[WeightPair],
) -> tuple[ByCall, list[str]]:
    """Runs and compares the backward passes in one precision.

    It returns as `check_backward` does.
    """
    context, run = forward.context, forward.context.plan.reference
    outputs = {path for x in forward.calls[ROOT].matches for path in x.theirs}
    if not outputs:
        return {}, ["The backward pass was not compared, since no outputs of the models pair."]
    first = ReferenceGradients(outputs, context.positions)
    reference.trace(Tracer(), "differentiating the reference", len(run.records), first)
    if not any((ROOT, "output", path) in first.gradients for path in outputs):
        raise ValueError(
            "torchclose: expected an output of `expected` to require grad for `backward=True`, but "
            "none does" + " under inference mode" * torch.is_inference_mode_enabled()
        )
    replay = Replay(port.model, context)
    hooks = PortGradients(forward, replay, first)
    port.trace(replay, "differentiating the port", len(context.plan.port.records), hooks)
    skipped, verdict = _measure_parameters(hooks, forward, equal), _measure_others(hooks)

    @functools.cache
    def noisy(dtype: torch.dtype, seed: int) -> ReferenceGradients:
        again = NoisyGradients(first, (tracer := NoisyRun(reference, run, dtype, seed=seed)).moved)
        reference.trace(tracer, "rounding the reference's gradients", len(run.records), again)
        return again

    def allowance(suspect: SuspectGradient, seed: int) -> Error:
        noise = noise_between(
            suspect.source(noisy(suspect.gap.precision, seed)), suspect.source(first)
        )
        return allowance_of_gradient(noise.times(RIGHT_SHARE_OF_RUN))

    wrong, known = ByCall(), {key for key, x in blamed.items() if x.is_wrong}
    for suspect in hooks.suspects:
        if not any(key in known or key in wrong for key in suspect.keys):
            # A gradient follows the choices of a maximum or a ReLU, of which few are near ties.
            allowances = [functools.partial(allowance, suspect, x) for x in range(RUNS_FOR_FEW)]
            finding = judged(suspect.keys[0], suspect.gap, context, allowances)
            wrong |= {finding.key: finding} if finding.is_wrong else {}
    if not (verdict or known or wrong):
        wrong[ROOT] = failure(ROOT, verdict)
    notes = [f"Not compared, the gradients of: {listed(skipped)}."] if skipped else []
    return wrong, [*notes, f"Backward: {counted(hooks.count, 'gradient')} compared."]


def check_backward(
    port: Runner,
    reference: Runner,
    forward: ReplayResult,
    wide: WideRuns | None,
    blamed: ByCall,
    equal: Collection[WeightPair],
) -> tuple[ByCall, list[str]]:
    """Returns the calls whose backward alone is wrong, and notes for the report.

    `blamed` has the findings of the forward pass, whose wrong calls are not blamed again. `equal`
    are the weights whose gradients can be compared. With `wide` runs of a live reference, the
    passes are compared in float32 too. It raises ValueError if no output of the reference requires
    grad.
    """
    fine, lines = ByCall(), []
    if wide and wide.live:
        try:
            fine, _ = _one_pass(wide.port, wide.live, wide.forward, blamed, equal)
        except Exception as error:  # a model may refuse float32 in any way
            reason = error_line(error)
            lines = [f"Gradients judged by their noise, for want of a pass in float32: {reason}."]
            forward = forward._replace(context=replace(forward.context, is_tight=True))
    wrong, notes = _one_pass(port, reference, forward, blamed, equal)
    return {key: x.in_float32() for key, x in fine.items()} | wrong, notes + lines
