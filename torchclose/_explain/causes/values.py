"""Causes that show in the values of actual alone: NaN, one constant, stale memory."""

import cmath
import math
from collections import Counter

import torch

from ..._core.dtypes import is_integer
from ..._core.text import counted
from .. import thresholds
from ..explanation import Cause
from ..profile import NONFINITE, Levels, Request, Term
from ..sample import ordered, quantile
from ..survey import Survey
from ..wording import Geography, Names, percent
from .scene import Scene


def nonfinite(survey: Survey, geography: Geography, names: Names) -> Cause:
    a, b = names
    phrases = (
        f"{a} is NaN or infinite where {b} is finite",
        f"{b} is NaN or infinite where {a} is finite",
        f"{a} and {b} are both NaN or infinite",
    )
    counts = [int(survey.root.total(term)) for term in NONFINITE]
    sides = [
        f"{phrase}, at {counted(n, 'element')}"
        for phrase, n in zip(phrases, counts, strict=True)
        if n
    ]
    text = "; ".join(sides)
    notable = survey.notable
    leaders = notable.first + notable.by_absolute + notable.by_relative
    examples = [
        x.index for x in leaders if not cmath.isfinite(x.actual) or not cmath.isfinite(x.expected)
    ]
    if place := survey.nonfinite_place():
        share = "all" if place.hits == sum(counts) else place.hits
        is_there = survey.place and place.boxes == survey.place.boxes
        text += f", {share} of them " + ("there" if is_there else f"in {geography.of(place)}")
    elif examples and examples[0]:
        text += f"{':' if sum(counts) == 1 else ', such as'} {examples[0]}"
    if counts[2] and not survey.operands.tolerance.equal_nan:
        text += " (two NaNs are close only with equal_nan)"
    return Cause("nonfinite", (), None, text)


def constant(scene: Scene) -> list[Cause]:
    # The sample may have met none of a few mismatches, and then the worst ones offer a value.
    values = scene.sample.actual[scene.wrong].tolist()
    if len(values) < thresholds.PROBES:
        values += [x.actual for x in scene.survey.notable.by_tolerance_used]
    common = Counter(values).most_common(1)
    candidates = [0, *(x for x, n in common if n > max(thresholds.SOLID * len(values), 1))]
    # Under too tight a tolerance, the mismatches that rounding makes are not the bug's.
    total = scene.mismatches
    gross = total - scene.total(Term.MARGINAL, *NONFINITE)
    # Nor is a fill that was rounded a wrong constant.
    if gross < thresholds.FEWEST_ERRORS:
        gross, candidates = total, [0]
    for candidate in dict.fromkeys(candidates):
        if candidate.imag or float(candidate.real) != candidate:
            continue
        count = scene.total(Term.CONSTANT)
        if candidate:
            request = Request(levels=Levels(constant=candidate.real))
            profiles = scene.operands.profiles(scene.boxes, request)
            count = int(sum(profile.total(Term.CONSTANT) for profile in profiles))
        if count >= max(thresholds.FEWEST_ERRORS, thresholds.MOST * gross):
            share = f"{count} of the {total} mismatches" if count < total else "every mismatch"
            shown = f"{candidate.real:.9g}" if candidate else "zero"
            text = f"{scene.actual_name} is {shown} at {share}{scene.where()}"
            return [Cause("constant" if candidate else "zero", (), candidate.real + 0, text)]
    return []


def _binades(sizes: list[float]) -> float:
    """The width of the middle half."""
    nonzero = [size for size in sizes if size]
    return math.log2(quantile(nonzero, 0.75)) - math.log2(quantile(nonzero, 0.25)) if nonzero else 0


def _is_spread_out(dtype: torch.dtype, actual: list[float], expected: list[float]) -> bool:
    """For sizes in ascending order."""
    if is_integer(dtype):
        largest = math.inf if dtype == torch.bool else torch.iinfo(dtype).max
        middle, low, high = (quantile(actual, share) for share in (0.5, 0.25, 0.75))
        return (
            middle > largest / 4
            and high - low > largest / 4
            and middle > 4 * quantile(expected, 0.9)
        )
    info = torch.finfo(dtype)
    span = math.log2(info.max) - math.log2(info.tiny)
    return _binades(actual) > max(
        thresholds.GARBAGE_SPAN * span, thresholds.TREND * _binades(expected)
    )


def garbage(scene: Scene) -> list[Cause]:
    sample, dtype = scene.sample, scene.operands.actual.dtype
    if sample.count < thresholds.PROBES or scene.mismatches < thresholds.MOST * scene.compared:
        return []
    sizes = ordered(sample.actual.abs())
    if not _is_spread_out(dtype, sizes, sample.sizes):
        return []
    bounds = [float(f"{quantile(sizes, share):.1g}") for share in (0.25, 0.75)]
    alone = scene.operands.zeroed("expected")
    above = [alone.under(0, bound).mismatches(scene.boxes) for bound in bounds]
    small, large = scene.compared - above[0], above[1]
    if min(small, large) < thresholds.SCATTER * scene.compared:
        return []
    text = (
        f"{scene.actual_name} looks like stale memory{scene.where()}: "
        f"{percent(small, scene.compared)} of its values are within {bounds[0]:g} of zero, "
        f"and {percent(large, scene.compared)} are not within {bounds[1]:g}"
    )
    return [Cause("garbage", (), None, text)]
