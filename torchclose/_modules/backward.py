"""backward=True: orders the backward passes, and judges the gradients."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch

from .._core.text import counted
from .error import MAX_UNIT, Error, coarsest, largest, operands, unit_of
from .finding import MAX_DIAGNOSED, CallFinding, judged
from .names import listed
from .port_taps import Doubt, PortTaps
from .replay import Replay
from .rules import NOISE_SHARE
from .runner import Runner
from .runs import ROOT, Key, OwnWeight, Run
from .sensitivity import Sensitivity, noise_between, sum_noise
from .taps import ReferenceTaps, RoundingTaps
from .tracer import Tracer
from .weights import Piece, arrangement, paired_weights, weights_of

# A gradient that rounding moves by this much is nothing but rounding, as that of a bias before a
# softmax is. Only an error far above that rounding shows a bug there.
_ALL_NOISE, _ALL_NOISE_SHARE = 0.5, 4.0


def _owners(run: Run) -> dict[int, list[str]]:
    owners: dict[int, list[str]] = {}
    for name, module in run.modules.items():
        for weight in module.weights.values():
            owners.setdefault(id(weight.source), []).append(name)
    return owners


def _measure_parameter(
    taps: PortTaps, keys: list[Key], name: str, weights: list[OwnWeight], piece: Piece
) -> bool:
    """`weights` has the port's and then its counterparts. Returns whether nothing was skipped."""
    tensors = [x.source for x in weights if isinstance(x.source, torch.Tensor)]
    if len(tensors) < max(2, len(weights)):
        return False
    if not all(x.requires_grad for x in tensors):
        return not any(x.requires_grad for x in tensors)
    own, *others = tensors
    values = [x.detach() for x in others]
    arranged = arrangement(own, values, piece, may_transpose=True)
    if not arranged or (same := arranged(values)) is None:
        return False
    # The gradient of a weight that was scaled or folded is another one.
    if operands(own, same).error().roundings(unit_of(coarsest(own.dtype, same.dtype))) > 1:
        return False

    def source(reference: ReferenceTaps) -> torch.Tensor:
        gradient = arranged([reference.gradient_of(x) for x in others])
        assert gradient is not None
        return gradient

    pair = operands(taps.gradient_of(own), source(taps.reference))
    taps.measure(keys, f"the gradient of its {name}", pair, source)
    return True


def _measure_parameters(taps: PortTaps, forward: Replay) -> list[str]:
    """Returns the names of those that could not be compared."""
    plan, names = forward.rules.plan, forward.judged_names()
    owners = _owners(plan.port), _owners(plan.reference)
    skipped, done = [], set()
    for key in (x for x in taps.precisions if x[1] == 0):
        link, mine = plan.links[key], weights_of(plan.port, key[0], names[0])
        theirs = [weights_of(plan.reference, x.module.name, names[1]) for x in link.records]
        partners = dict(paired_weights(mine, theirs))
        for name, weight in mine.items():
            if not weight.is_parameter or id(weight.source) in done:
                continue
            done.add(id(weight.source))
            others = [side[x] for side, x in zip(theirs, partners.get(name, ()), strict=False)]
            sharing = owners[0][id(weight.source)]
            keys = [key, *((x, 0) for x in sharing if (x, 0) in taps.precisions)]
            is_tied_alike = all(len(owners[1][id(x.source)]) == len(sharing) for x in others)
            weights = [weight, *others]
            if not (is_tied_alike and _measure_parameter(taps, keys, name, weights, link.piece)):
                skipped.append(f"{key[0]}.{name}".lstrip("."))
    return skipped


def _longest_sum(run: Run) -> int:
    """A gradient is a sum over a weight's outputs, or over all positions."""
    positions = [x.outputs[0].numel // x.width for x in run.records if x.width]
    return max([1, *positions, *(x.width for x in run.records if x.module.main_weight)])


def _unit(doubt: Doubt, first: ReferenceTaps, rounded: ReferenceTaps, terms: int) -> Error:
    noise = noise_between(doubt.source(rounded), doubt.source(first), doubt.precision)
    if noise.whole > _ALL_NOISE:
        return unit_of(doubt.precision, noise.times(_ALL_NOISE_SHARE), cap=math.inf)
    noise = largest([noise, Error(sum_noise(terms, doubt.precision))])
    return unit_of(doubt.precision, noise.times(NOISE_SHARE), cap=MAX_UNIT)


def _findings(
    taps: PortTaps, forward: Replay, rounded: Callable[[torch.dtype], ReferenceTaps]
) -> list[CallFinding]:
    limit, terms = forward.rules.limit, _longest_sum(forward.rules.plan.reference)
    wrong = {finding.key: finding for finding in forward.wrong}
    for doubt in taps.doubts:
        if not any(key in wrong for key in doubt.keys):
            unit = _unit(doubt, taps.reference, rounded(doubt.precision), terms)
            if doubt.error.roundings(unit) > limit:
                key, diagnoses = doubt.keys[0], len(wrong) < MAX_DIAGNOSED
                finding = judged(key, doubt.pair, doubt.error, unit, limit, diagnoses)
                wrong[key] = replace(finding, subject=f"its backward, in {doubt.subject}")
    return list(wrong.values())


def check_backward(
    port: Runner, reference: Runner, forward: Replay
) -> tuple[list[CallFinding], list[str]]:
    """The calls whose forward or backward is wrong, and notes for the report."""
    rules, run = forward.rules, forward.rules.plan.reference
    outputs = {path for x in forward.compared.get(ROOT, ()) for path in x.theirs}
    if not outputs:
        return [], ["The backward pass was not compared, since no outputs of the models pair."]
    first = ReferenceTaps(outputs, rules.positions)
    reference.trace(Tracer(), "differentiating the reference", len(run.records), first)
    if not any((ROOT, "output", path) in first.gradients for path in outputs):
        raise ValueError(
            "torchclose: expected an output of `expected` to require grad for `backward=True`, but "
            "none does" + " under inference mode" * torch.is_inference_mode_enabled()
        )
    replay = Replay(port.model, rules, diagnoses=False)
    taps = PortTaps(forward, replay, first)
    port.trace(replay, "differentiating the port", len(rules.plan.port.records), taps)
    skipped = _measure_parameters(taps, forward)

    @functools.cache
    def rounded(dtype: torch.dtype) -> ReferenceTaps:
        again, tracer = RoundingTaps(first, dtype), Sensitivity(reference.model, run, dtype)
        reference.trace(tracer, "rounding the reference's gradients", len(run.records), again)
        return again

    notes = [f"Not compared, the gradients of: {listed(skipped)}."] * bool(skipped)
    notes.append(f"Backward: {counted(taps.count, 'gradient')} compared.")
    return _findings(taps, forward, rounded), notes
