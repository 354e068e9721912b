"""Causes that show in the size and the sign of the error: rounding, bias, a trend, even noise."""

import itertools
import math
from collections.abc import Sequence

import torch

from ..boxes import volume
from ..explanation import Cause
from ..profile import Profile, Request, Term
from ..sample import Precision, quantile
from ..wording import but_for, percent
from .scene import Scene

# The most roundings that a right result shows on average, if it sums in float32, or in itself.
_FEW_ROUNDINGS, _SUMMED_ROUNDINGS = 3.5, 64
_TREND_STEPS = 8


def _totals(profiles: Sequence[Profile], *terms: Term) -> list[float]:
    return [sum(profile.total(term) for profile in profiles) for term in terms]


def _summed(profiles: Sequence[Profile]) -> float:
    return sum(profile.population(None, Term.UNSUMMED)[0] for profile in profiles)


def _box_sums(scene: Scene) -> list[Profile]:
    if len(scene.boxes) == 1:
        return [scene.sums(scene.hull)]
    return [
        scene.operands.profile(box, Request(sums=True, levels=scene.levels)) for box in scene.boxes
    ]


def _beyond(scene: Scene, rtol: float, atol: float) -> int:
    checker = scene.operands.under(rtol, atol)
    return sum(checker.profile(box).mismatches for box in scene.boxes)


def _bias(scene: Scene, profiles: Sequence[Profile]) -> Cause | None:
    error, outward, size = _totals(profiles, Term.ERROR, Term.OUTWARD_ERROR, Term.ABS_ERROR)
    if scene.mismatches < 16 or not max(abs(error), abs(outward)) > 0.85 * size:
        return None
    precision = scene.precision
    # The sum that was rounded has noise of its own, which shows beside values near zero.
    exceptions = _beyond(
        scene, precision.eps, precision.eps * (scene.sample.typical / 4 + precision.tiny)
    )
    if not scene.excuses(exceptions):
        return None
    if abs(outward) >= abs(error):
        side, lean = "away from zero" if outward > 0 else "towards zero, as in truncation", outward
    else:
        side, lean = "upwards" if error > 0 else "downwards", error
    share = percent(min((size + abs(lean)) / 2, size * 0.999), size)
    text = (
        f"{scene.actual_name} is within about a step of {precision.name}{scene.where()}"
        f"{but_for(exceptions)}, and {share} of the error is {side}"
    )
    return Cause("bias", (), None, text)


def _within_reach(scene: Scene) -> int:
    """The mismatches that rounding could have made."""
    survey = scene.survey
    if survey.levels.gross >= scene.precision.reach and not survey.root.total(Term.MARGINAL):
        return 0
    typical = scene.sample.typical + scene.precision.tiny
    request = Request(levels=scene.levels._replace(typical=typical, gross=scene.precision.reach))
    profiles = [scene.operands.profile(box, request) for box in scene.boxes]
    return int(_totals(profiles, Term.MARGINAL)[0])


def rounding_or_bias(scene: Scene) -> list[Cause]:
    precision, sample = scene.precision, scene.sample
    if not sample.points or quantile(sample.levels, 0.85) > precision.reach or not precision.eps:
        return []
    # Rounding does not explain a few gross errors amid pairs that are close.
    rounded = _within_reach(scene)
    if 2 * rounded <= scene.mismatches:
        return []
    profiles = _box_sums(scene)
    if bias := _bias(scene, profiles):
        return [bias]
    summed = max(_summed(profiles), 1)
    error, size = (x / summed for x in _totals(profiles, Term.ABS_ERROR, Term.SIZE))
    most = _SUMMED_ROUNDINGS if precision.sums_in_itself else _FEW_ROUNDINGS
    if max(sample.levels) > 0.6 * precision.eps and precision.roundings(error, size) > most:
        return []
    exceptions = scene.mismatches - rounded
    text = (
        f"the mismatches{scene.where()} are within the rounding of {precision.name}"
        f"{but_for(exceptions)}: the tolerance is too tight{' for the others' * bool(exceptions)}"
    )
    return [Cause("rounding", (), None, text)]


def _pooled(profile: Profile, dim: int, groups: int) -> list[tuple[float, float, float]]:
    """The count, mean error and mean size of runs of about equal length, where there is data."""
    columns = (
        profile.population(dim, Term.UNSUMMED),
        profile.along(Term.ABS_ERROR, dim),
        profile.along(Term.SIZE, dim),
    )
    bins = len(columns[0])
    groups = max(min(groups, bins), 1)
    edges = [bins * i // groups for i in range(groups + 1)]
    sums = (
        [sum(column[start:stop]) for column in columns] for start, stop in itertools.pairwise(edges)
    )
    return [(count, error / count, size / count) for count, error, size in sums if count]


def _growth(profile: Profile, dim: int) -> tuple[float, float, float] | None:
    """How plainly the error grows or shrinks along `dim`, and its first and last mean."""
    steps = _pooled(profile, dim, _TREND_STEPS)
    if len(steps) < 4 or min(count for count, _, _ in steps) < 8:
        return None
    ends = steps[0][1], steps[-1][1]
    steps = steps if ends[0] < ends[1] else steps[::-1]
    chance = 3 / math.sqrt(min(count for count, _, _ in steps))
    errors = [error for _, error, _ in steps]
    rises = sum(after > 1.08 * before for before, after in itertools.pairwise(errors))
    falls = sum(after < (0.9 - chance) * before for before, after in itertools.pairwise(errors))
    (_, low, low_size), (_, high, high_size) = steps[0], steps[-1]
    # An error that only follows the size of the values has no trend of its own.
    is_own = high * low_size > 1.8 * low * high_size or not high_size
    is_gradual = rises >= max(3, len(steps) // 2) and not falls
    return (
        (high / (low + high / 1e6), *ends)
        if is_own and is_gradual and high > (2.2 + 2 * chance) * low
        else None
    )


def trend(scene: Scene) -> list[Cause]:
    whole = scene.operands.box
    # Mismatches begin only where the error has grown, so the trend is sought beyond them.
    box = whole if 20 * volume(scene.hull) > volume(whole) else scene.hull
    if box == whole and not scene.survey.has_sums and not quantile(scene.survey.sample.levels, 0.8):
        return []
    profile = scene.sums(box)
    found = [(growth, dim) for dim in profile.dims if (growth := _growth(profile, dim))]
    if not found:
        return []
    (_, first, last), dim = max(found)
    text = (
        f"the error {'grows' if last > first else 'shrinks'} along {scene.geography.dimension(dim)}"
        f"{scene.where([box])}, from typically {first:.2g} at its start to {last:.2g} at its end"
    )
    return [Cause("trend", (dim,), None, text)]


def _is_even(profile: Profile, dim: int) -> bool:
    """Either in itself, or as a share of the values."""
    steps = _pooled(profile, dim, min(int(_summed([profile])) // 64, 512))
    absolute = [error for _, error, _ in steps]
    relative = [error / size for _, error, size in steps if size]
    for errors in filter(None, (absolute, relative)):
        mean = sum(errors) / len(errors)
        if sum(abs(error - mean) for error in errors) <= 0.25 * mean * len(errors):
            return True
    return False


def _yardstick(scene: Scene, error: float, size: float) -> str:
    if error > 0.7 * size:
        return ", which is about as large as the values" * (error < 3 * size)
    for dtype in (torch.float16, torch.bfloat16):
        narrow = Precision.of(dtype)
        if (
            narrow.eps > 8 * scene.precision.eps > 0
            and 0.5 < narrow.roundings(error, size) < _FEW_ROUNDINGS
        ):
            return f", or about that of rounding to {narrow.name}"
    return ""


def noise(scene: Scene) -> list[Cause]:
    errors = [point.error for point in scene.sample.points]
    if len(errors) < 16 or not quantile(errors, 0.6) > quantile(errors, 0.9) / 8:
        return []
    profiles = _box_sums(scene)
    summed = _summed(profiles)
    if summed < 0.9 * scene.compared or not all(
        _is_even(p, dim) for p in profiles for dim in p.dims
    ):
        return []
    lean, outward, error, size = (
        x / summed
        for x in _totals(profiles, Term.ERROR, Term.OUTWARD_ERROR, Term.ABS_ERROR, Term.SIZE)
    )
    # Mismatches that the even error is too small to have caused are not explained by it.
    is_enough = scene.compared - summed < scene.mismatches / 2
    if not (math.isfinite(error + size) and error and is_enough):
        return []
    # Unrelated values lean inwards only because expected's own part of the error does.
    if abs(lean) > 0.6 * error or (abs(outward) > 0.6 * error and error < 0.7 * size):
        return []
    roundings = scene.precision.roundings(error, size)
    measure = f", or {roundings:.2g} roundings of {scene.precision.name}" * (roundings < 100)
    text = (
        f"{scene.actual_name} is off by noise{scene.where()}, typically {error:.2g} on values of "
        f"{size:.2g}{measure or _yardstick(scene, error, size)}"
    )
    return [Cause("noise", (), roundings if math.isfinite(roundings) else None, text)]
