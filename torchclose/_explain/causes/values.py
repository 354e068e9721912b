"""Causes that show in the values of actual alone: NaN, one constant, stale memory."""

import cmath
import math
from collections import Counter

import torch

from ..._core.dtypes import is_integer
from ..._core.text import counted
from .. import thresholds
from ..explanation import Cause
from ..overview import Overview
from ..profile import NONFINITE, Levels, Request, Term
from ..sample import ordered, quantile
from ..wording import Names, PlaceNamer, percent
from .area import SearchArea


def nonfinite(overview: Overview, namer: PlaceNamer, names: Names) -> Cause:
    """Words the mismatches that have a NaN or an infinity: on which side, how many, and where."""
    a, b = names
    phrases = (
        f"{a} is NaN or infinite where {b} is finite",
        f"{b} is NaN or infinite where {a} is finite",
        f"{a} and {b} are both NaN or infinite",
    )
    counts = [int(overview.root.total(term)) for term in NONFINITE]
    sides = [
        f"{phrase}, at {counted(n, 'element')}"
        for phrase, n in zip(phrases, counts, strict=True)
        if n
    ]
    text = "; ".join(sides)
    notable = overview.notable
    leaders = notable.first + notable.by_absolute + notable.by_relative
    examples = [
        x.index for x in leaders if not cmath.isfinite(x.actual) or not cmath.isfinite(x.expected)
    ]
    if place := overview.nonfinite_place():
        share = "all" if place.hits == sum(counts) else place.hits
        is_there = overview.place and place.boxes == overview.place.boxes
        text += f", {share} of them " + ("there" if is_there else f"in {namer.place(place)}")
    elif examples and examples[0]:
        text += f"{':' if sum(counts) == 1 else ', such as'} {examples[0]}"
    if counts[2] and not overview.operands.tolerance.equal_nan:
        text += " (two NaNs are close only with equal_nan)"
    return Cause("nonfinite", (), None, text)


def constant(area: SearchArea) -> list[Cause]:
    """Finds that actual is zero, or one other number, at most of the mismatches."""
    # The sample may have met none of a few mismatches, and then the worst ones offer a value.
    values = area.sample.actual[area.wrong].tolist()
    if len(values) < thresholds.PROBES:
        values += [x.actual for x in area.overview.notable.by_tolerance_used]
    common = Counter(values).most_common(1)
    candidates = [0, *(x for x, n in common if n > max(thresholds.MOSTLY * len(values), 1))]
    # Under too tight a tolerance, the mismatches that rounding makes are not the bug's.
    total = area.mismatches
    gross = total - area.total(Term.MARGINAL, *NONFINITE)
    # Nor is a fill that was rounded a wrong constant.
    if gross < thresholds.FEWEST_ERRORS:
        gross, candidates = total, [0]
    for candidate in dict.fromkeys(candidates):
        if candidate.imag or float(candidate.real) != candidate:
            continue
        count = area.total(Term.CONSTANT)
        if candidate:
            request = Request(levels=Levels(constant=candidate.real))
            profiles = area.operands.profiles(area.boxes, request)
            count = int(sum(profile.total(Term.CONSTANT) for profile in profiles))
        if count >= max(thresholds.FEWEST_ERRORS, thresholds.MOST * gross):
            share = f"{count} of the {total} mismatches" if count < total else "every mismatch"
            shown = f"{candidate.real:.9g}" if candidate else "zero"
            text = f"{area.actual_name} is {shown} at {share}{area.where()}"
            return [Cause("constant" if candidate else "zero", (), candidate.real + 0, text)]
    return []


def _binades(sizes: list[float]) -> float:
    """Returns how many powers of two the middle half of some sorted sizes spans."""
    nonzero = [size for size in sizes if size]
    return math.log2(quantile(nonzero, 0.75)) - math.log2(quantile(nonzero, 0.25)) if nonzero else 0


def _is_spread_out(dtype: torch.dtype, actual: list[float], expected: list[float]) -> bool:
    """Whether actual's sizes spread as random bits do, unlike expected's. Both lists are sorted."""
    if is_integer(dtype):
        largest = math.inf if dtype == torch.bool else torch.iinfo(dtype).max
        middle, low, high = (quantile(actual, share) for share in (0.5, 0.25, 0.75))
        is_larger = middle > thresholds.GARBAGE_SIZE * quantile(expected, thresholds.NEARLY_ALL)
        return is_larger and min(middle, high - low) > thresholds.GARBAGE_RANGE * largest
    info = torch.finfo(dtype)
    span = math.log2(info.max) - math.log2(info.tiny)
    return _binades(actual) > max(
        thresholds.GARBAGE_SPAN * span, thresholds.GARBAGE_WIDER * _binades(expected)
    )


def garbage(area: SearchArea) -> list[Cause]:
    """Finds that actual's values look like memory that was never written."""
    sample, dtype = area.sample, area.operands.actual.dtype
    if sample.count < thresholds.PROBES or area.mismatches < thresholds.MOST * area.compared:
        return []
    sizes = ordered(sample.actual.abs())
    if not _is_spread_out(dtype, sizes, sample.sizes):
        return []
    bounds = [float(f"{quantile(sizes, share):.1g}") for share in (0.25, 0.75)]
    alone = area.operands.zeroed("expected")
    above = [alone.under(0, bound).mismatches(area.boxes) for bound in bounds]
    small, large = area.compared - above[0], above[1]
    if min(small, large) < thresholds.SCATTER * area.compared:
        return []
    text = (
        f"{area.actual_name} looks like stale memory{area.where()}: "
        f"{percent(small, area.compared)} of its values are within {bounds[0]:g} of zero, "
        f"and {percent(large, area.compared)} are not within {bounds[1]:g}"
    )
    return [Cause("garbage", (), None, text)]
