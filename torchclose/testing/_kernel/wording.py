"""The text of a failure."""

import math
from collections.abc import Iterator, Sequence

import torch

from ..._core.accuracy import InUnits
from ..._core.comparison import compare_under
from ..._core.indexing import unravel
from ..._core.judge import noise
from ..._core.text import counted
from ..._core.tolerance import tolerance_for
from ..._explain.diagnosis import diagnose
from ..._torch.context import isolated
from .terms import Fault

_MOST_FAULTS = 4  # in one check
_MOST_CAUSES = 3
# A factor is offered with this much to spare, for the variations that it lets be judged.
_SPARE = 1.5


def elements(where: torch.Tensor) -> str:
    """Describes a mask, as in "256 of 6400 elements, from index (96, 0) to (99, 63)"."""
    if not where.dim() or not where.numel():
        return "its only element" if where.numel() else "its shape"
    flat = where.reshape(-1).to(torch.uint8)
    count, first, from_end = torch.stack(
        [flat.sum(), flat.argmax(), flat.flip(0).argmax()]
    ).tolist()
    start, end = (unravel(x, where.shape) for x in (first, len(flat) - 1 - from_end))
    place = f"at index {start}" if count == 1 else f"from index {start} to {end}"
    return f"{count} of {len(flat)} elements, {place}"


def _times(units: float) -> str:
    figure = f"{units:.3g}" if units < 999 else f"{units:,.0f}" if units < 1e6 else "over a million"
    return f"{figure} times its noise"


def in_units(found: InUnits, limit: float) -> str:
    """Says which limit a result is beyond, and by how much."""
    if found.nonfinite:
        return f"a NaN or an infinity does not match in {counted(found.nonfinite, 'element')}"
    if found.largest > (most := noise.WORST_ELEMENT * limit):
        return f"the worst element is off by {_times(found.largest)} (up to {most:g} allowed)"
    worst = found.whole
    most = round(noise.WORST_SLICE * noise.room_for_few(worst.elements) * limit, 1)
    worst = worst if worst.rms > most else max((worst, *found.slices), key=lambda x: x.rms)
    place = f"the slice {worst.start}:{worst.stop} of dimension {worst.dim}"
    place = "it" if worst.dim < 0 else place
    return f"{place} is typically off by {_times(worst.rms)} (up to {most:g} allowed)"


def diagnosis(
    actual: torch.Tensor, expected: torch.Tensor, atol: float | torch.Tensor
) -> list[str]:
    """Returns the lines that say what is wrong and where, and name the worst element."""
    actual = actual.to(expected.device)
    tolerance = tolerance_for(actual, expected, 0.0, atol, True, False, None)
    with isolated():
        if (found := compare_under(actual, expected, tolerance)).close:
            return []
        names = "actual", "expected"
        told = diagnose(actual, expected, tolerance, found, names, tolerance_was_given=False)
    causes = [line for line in told.pattern if line.startswith("What")]
    lines = causes[:_MOST_CAUSES] + [line for line in told.pattern if line not in causes]
    for worst in told.notable.by_tolerance_used[:1]:
        a, b = f"{worst.actual:.7g}", f"{worst.expected:.7g}"
        a, b = (repr(worst.actual), repr(worst.expected)) if a == b else (a, b)
        values = f"actual {a}, expected {b}"
        lines.append(f"Worst: {values}" + f", at index {worst.index}." * bool(actual.dim()))
    return lines


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def _lines(alike: Sequence[Fault], is_explained: bool) -> Iterator[str]:
    """Of one statement, which these faults make under several variations."""
    first, *others = alike
    circumstance = first.variation.circumstance
    yield (
        f"- {circumstance}, {first.verdict.reason}" if circumstance else f"- {first.verdict.reason}"
    )
    if first.details and is_explained:
        yield from (f"    {line}" for line in first.details())
    if first.summary:
        yield f"    {_sentence(first.summary)}"
    if others:
        more = f", and in {counted(len(others) - 1, 'more way')}" if others[1:] else ""
        yield f"    Also {others[0].variation.circumstance}{more}."


def _section(faults: Sequence[Fault], said: set[object]) -> Iterator[str]:
    """Only the first fault has a diagnosis, and none if an earlier check has named its cause."""
    statements: dict[str, list[Fault]] = {}
    for found in faults:
        statements.setdefault(found.verdict.reason, []).append(found)
    for number, alike in enumerate(list(statements.values())[:_MOST_FAULTS]):
        slot = alike[0].slot
        follows = slot in said or (slot is not None and slot.is_gradient and bool(said))
        yield from _lines(alike, number == 0 and not follows)
    if len(statements) > _MOST_FAULTS:
        yield f"- and {len(statements) - _MOST_FAULTS} more"
    said.update(x.slot for x in faults if x.slot and not x.variation.circumstance)


def _ways_out(sections: dict[str, list[Fault]], factor: float) -> Iterator[str]:
    faults = [found for section in sections.values() for found in section]
    if needed := [x.factor for x in faults if x.factor]:
        least = factor * max(needed) * _SPARE
        step = 10 ** max(math.floor(math.log10(least)) - 1, 0)
        offer = f"baseline_factor={math.ceil(least / step) * step}"
        which = "this" if len(needed) == len(faults) else "the smaller errors"
        yield f"If that is precise enough, {offer} accepts {which}."
    if names := tuple(
        dict.fromkeys(x.variation.name for x in faults if x.variation.name and not x.is_quiet)
    ):
        yield f"To leave a variation out, name it in `skip`, as in skip={names!r}."


def report(sections: dict[str, list[Fault]], factor: float) -> str:
    """Returns the whole message. `sections` has the faults by the check that found them."""
    shown = {name: [x for x in faults if not x.is_quiet] for name, faults in sections.items()}
    failed = {name: faults for name, faults in shown.items() if faults}
    paragraphs = [f"The kernel failed these checks: {', '.join(failed)}."]
    said: set[object] = set()
    paragraphs += ["\n".join([f"{name}:", *_section(x, said)]) for name, x in failed.items()]
    return "\n\n".join(filter(None, [*paragraphs, "\n".join(_ways_out(sections, factor))]))
