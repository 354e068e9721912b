"""Judges the layers of a port: in its own dtype, and a 16-bit one in float32 too."""

from dataclasses import replace
from typing import NamedTuple

from ..._core.judge.layers import USUAL_LIMIT, is_16_bit
from ..._core.text import error_line
from ..names import Rename, listed
from ..pairing.weights import PairedWeights
from ..reference.live import ReferenceRun, run_reference
from ..trace.runner import OwnResults, Runner
from .blame import ByCall, blame, usual_mappings
from .measured import CheckContext
from .retries import ReplayResult, replay_with_retries


class WideRuns(NamedTuple):
    """Both models in float32, and the replay of that port. `live` is None for a recording."""

    port: Runner
    live: Runner | None
    reference: ReferenceRun
    forward: ReplayResult


class JudgedLayers(NamedTuple):
    """The findings for a port's calls, with the report's notes on how they were judged."""

    forward: ReplayResult  # in the port's own dtype
    findings: ByCall  # of all replays
    notes: list[str]
    wide: WideRuns | None = None


def _in_float32(
    port: Runner,
    live: Runner | None,
    reference: ReferenceRun,
    context: CheckContext,
    rename: Rename,
) -> WideRuns:
    """Replays the port in float32, with the reference's weights where its own are those, rounded.

    It raises if a model refuses float32, or if the reference is a recording in 16 bits.
    """
    plan = context.plan
    mine, theirs = PairedWeights(plan).exact()
    if plan.reference.has_16_bits:
        if not live:
            raise ValueError("the recording is in 16 bits")
        handed_on = {record.key for record in plan.taken}
        live = live.in_float32(theirs, plan.precision)
        reference = run_reference(live, OwnResults([], []), handed_on)
        context = replace(context, plan=plan.against(reference.run), noise=reference.noise)
    port = port.in_float32(mine, plan.precision)
    forward = replay_with_retries(port, replace(context, is_tight=True), rename)
    return WideRuns(port, live, reference, forward)


def judge_layers(
    port: Runner,
    live: Runner | None,
    reference: ReferenceRun,
    context: CheckContext,
    rename: Rename,
) -> JudgedLayers:
    """Replays the port, and returns a finding for each call that was compared or is to blame.

    If either model has 16-bit tensors, and the limit is not raised, a replay in float32 can blame
    more calls. Where that fails, each 16-bit layer is held to its measured noise instead. `live`
    runs the reference, and is None for a recording.
    """
    has_16_bits = context.plan.port.has_16_bits or context.plan.reference.has_16_bits
    # Whoever raises the limit accepts more than rounding, and so more than float32's.
    is_tight, wide, notes = has_16_bits and context.limit <= USUAL_LIMIT, None, []
    try:
        wide = _in_float32(port, live, reference, context, rename) if is_tight else None
    except Exception as error:  # a model may refuse float32 in any way
        notes = [f"Judged by its noise, for want of a run in float32: {error_line(error)}."]
    if not wide:
        own = replay_with_retries(port, replace(context, is_tight=is_tight), rename)
        findings = blame(own.calls, own.own, own.context.plan)
        return JudgedLayers(own, findings, notes)
    fine = wide.forward
    plan = fine.context.plan.against(context.plan.reference)
    context = replace(context, plan=plan, mappings=usual_mappings(fine.calls))
    own = replay_with_retries(port, context, rename)
    findings = blame(own.calls, own.own, own.context.plan)
    suspects = fine.suspects()
    for key, x in blame(fine.calls, fine.own, fine.context.plan).items():
        is_known = key in findings and findings[key].is_wrong
        if x.is_wrong and not is_known:
            findings[key] = x.in_float32()
        elif is_known and key in suspects and findings[key].gap.is_extra:
            findings[key] = x  # its cache has the error of a layer that only float32 shows
    rounded = [
        key[0] for key in fine.own if any(is_16_bit(x.precision) for x in fine.calls[key].gaps)
    ]
    note = f"Also judged in float32: {len(fine.own) - len(rounded)} of {len(fine.own)} layers."
    if rounded:
        note += f" By their noise in 16 bits: {listed(rounded)}."
    return JudgedLayers(own, findings, [note], wide)
