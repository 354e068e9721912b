"""Judges the layers of a port: in its own dtype, and a 16-bit one in float32 too."""

from dataclasses import replace
from typing import NamedTuple

from ..._core.judge.layers import USUAL_LIMIT, is_16_bit
from ..._core.text import error_line
from ..names import Rename, listed
from ..pairing.weights import PairedWeights
from ..reference.live import ReferenceRun, run_reference
from ..trace.runner import OwnResults, Runner
from .blame import ByCall, blame, usual_readings
from .investigation import Replayed, investigate
from .measured import Terms


class WideRuns(NamedTuple):
    """Both models in float32."""

    port: Runner
    live: Runner | None
    reference: ReferenceRun
    forward: Replayed


class JudgedLayers(NamedTuple):
    forward: Replayed  # in the port's own dtype
    findings: ByCall  # of all replays
    notes: list[str]
    wide: WideRuns | None = None


def _in_float32(
    port: Runner, live: Runner | None, reference: ReferenceRun, terms: Terms, rename: Rename
) -> WideRuns:
    """The port with the reference's weights, wherever they are its own before their rounding."""
    plan = terms.plan
    mine, theirs = PairedWeights(plan).exact()
    if plan.reference.has_16_bits:
        if not live:
            raise ValueError("the recording is in 16 bits")
        handed_on = {record.key for record in plan.taken}
        live = live.in_float32(theirs, plan.precision)
        reference = run_reference(live, OwnResults([], []), handed_on)
        terms = replace(terms, plan=plan.against(reference.run), noise=reference.noise)
    port = port.in_float32(mine, plan.precision)
    return WideRuns(port, live, reference, investigate(port, replace(terms, is_tight=True), rename))


def judge_layers(
    port: Runner, live: Runner | None, reference: ReferenceRun, terms: Terms, rename: Rename
) -> JudgedLayers:
    has_16_bits = terms.plan.port.has_16_bits or terms.plan.reference.has_16_bits
    # Whoever raises the limit accepts more than rounding, and so more than float32's.
    is_tight, wide, notes = has_16_bits and terms.limit <= USUAL_LIMIT, None, []
    try:
        wide = _in_float32(port, live, reference, terms, rename) if is_tight else None
    except Exception as error:  # a model may refuse float32 in any way
        notes = [f"Judged by its noise, for want of a run in float32: {error_line(error)}."]
    if not wide:
        own = investigate(port, replace(terms, is_tight=is_tight), rename)
        findings = blame(own.calls, own.own, own.terms.plan)
        return JudgedLayers(own, findings, notes)
    fine = wide.forward
    plan = fine.terms.plan.against(terms.plan.reference)
    own = investigate(port, replace(terms, plan=plan, readings=usual_readings(fine.calls)), rename)
    findings = blame(own.calls, own.own, own.terms.plan)
    suspects = fine.suspects()
    for key, x in blame(fine.calls, fine.own, fine.terms.plan).items():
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
