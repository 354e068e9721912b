"""Causes that show in the values of actual alone: NaN, one constant, stale memory."""

import math
from collections import Counter

import torch

from ..._core.dtypes import is_integer
from ..._core.text import counted
from ..explanation import Cause
from ..profile import NONFINITE, Levels, Request, Term
from ..sample import quantile
from ..survey import Survey
from ..wording import Geography, Names, percent, share_of
from .scene import MIN_MISMATCHES, Scene


def nonfinite(survey: Survey, geography: Geography, names: Names, example: str) -> Cause:
    """`example` names one such element, for when they have no place."""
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
    if place := survey.nonfinite_place():
        where = (
            geography.band(place.band.box, place.band.diagonals or range(0))
            if place.band
            else geography.place(place.boxes)
        )
        share = "all" if place.hits == sum(counts) else place.hits
        text += f", {share} of them " + ("there" if place is survey.place else f"in {where}")
    elif example:
        text += f"{':' if sum(counts) == 1 else ', such as'} {example}"
    if counts[2] and not survey.operands.tolerance.equal_nan:
        text += " (two NaNs are close only with equal_nan)"
    return Cause("nonfinite", (), None, text)


def constant(scene: Scene, example: complex) -> list[Cause]:
    """`example` is a candidate from the worst mismatches, since the sample may have met none."""
    common = Counter(point.actual for point in scene.sample.points if point.error)
    value, count = common.most_common(1)[0] if common else (0, 0)
    is_usual = 2 * count > common.total() >= MIN_MISMATCHES
    is_sparse = 4 * scene.mismatches < scene.compared
    for candidate in dict.fromkeys([0, *[value] * is_usual, *[example] * is_sparse]):
        if candidate.imag or not abs(candidate) <= (
            2**53 if isinstance(candidate, int) else 1.8e308
        ):
            continue
        profiles = scene.profiles
        if candidate:
            request = Request(levels=Levels(constant=candidate.real))
            profiles = [scene.operands.profile(box, request) for box in scene.boxes]
        count = int(sum(profile.total(Term.CONSTANT) for profile in profiles))
        # Under too tight a tolerance, the marginal mismatches are not the bug's.
        gross = scene.mismatches
        if scene.is_everywhere and quantile(scene.sample.levels, 0.5) <= scene.precision.reach:
            gross -= scene.total(Term.MARGINAL)
        if (
            count >= MIN_MISMATCHES
            and count >= 0.8 * gross
            and (gross >= MIN_MISMATCHES or count == scene.mismatches)
        ):
            share = share_of(count, scene.mismatches, "mismatch")
            shown = f"{candidate.real:.9g}" if candidate else "zero"
            text = f"{scene.actual_name} is {shown} at {share}{scene.where()}"
            return [Cause("constant" if candidate else "zero", (), candidate.real + 0, text)]
    return []


def _binades(sizes: list[float]) -> float:
    """The width of the middle half."""
    nonzero = [size for size in sizes if size]
    return math.log2(quantile(nonzero, 0.75)) - math.log2(quantile(nonzero, 0.25)) if nonzero else 0


def _is_spread_out(scene: Scene) -> bool:
    dtype, points = scene.operands.actual.dtype, scene.sample.points
    actual, expected = (
        [abs(x) for x in side]
        for side in zip(*((p.actual, p.expected) for p in points), strict=True)
    )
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
    return _binades(actual) > max(0.3 * span, 2.5 * _binades(expected))


def garbage(scene: Scene) -> list[Cause]:
    points = scene.sample.points
    if len(points) < 12 or scene.mismatches < 0.8 * scene.compared or not _is_spread_out(scene):
        return []
    sizes = [abs(point.actual) for point in points]
    bounds = [float(f"{quantile(sizes, share):.1g}") for share in (0.25, 0.75)]
    alone = scene.operands.against_zero()
    above = [
        sum(alone.under(0, bound).profile(box).mismatches for box in scene.boxes)
        for bound in bounds
    ]
    small, large = scene.compared - above[0], above[1]
    if min(small, large) < 0.08 * scene.compared:
        return []
    text = (
        f"{scene.actual_name} looks like stale memory{scene.where()}: "
        f"{percent(small, scene.compared)} of its values are within {bounds[0]:g} of zero, "
        f"and {percent(large, scene.compared)} are not within {bounds[1]:g}"
    )
    return [Cause("garbage", (), None, text)]
