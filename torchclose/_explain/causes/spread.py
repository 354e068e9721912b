"""Causes that show in the size and the sign of the error: rounding, bias, a trend, even noise."""

import itertools
import math

import torch

from ..._core.accuracy import accuracy_of
from ..._core.precision import MEAN_ERROR, precision_of
from .. import thresholds
from ..boxes import volume
from ..explanation import Cause
from ..profile import Profile, Request, Term
from ..sample import ordered, quantile, sums_in_itself
from ..wording import but_for, percent
from .scene import Scene


def _means(scene: Scene) -> tuple[float, ...]:
    """How many pairs of the scene are no strays, and their mean error: signed, away from zero, and
    absolute. Last, their mean size."""
    if len(scene.boxes) == 1:
        profiles = [scene.sums(scene.hull)]
    else:
        profiles = scene.operands.profiles(scene.boxes, Request(sums=True, levels=scene.levels))
    count = sum(profile.population(None, Term.UNSUMMED)[0] for profile in profiles)
    terms = Term.ERROR, Term.OUTWARD_ERROR, Term.ABS_ERROR, Term.SIZE
    return count, *(sum(x.total(term) for x in profiles) / max(count, 1) for term in terms)


def bias(scene: Scene) -> list[Cause]:
    sample, precision = scene.sample, scene.precision
    # Counted by signs first, which a fill's rounding or a few strays cannot decide.
    signs = (sample.actual - sample.expected).real.sign() * (sample.size <= sample.outlying)
    outwards = signs * sample.expected.real.sign()
    count, *leads = torch.stack([signs.abs(), signs, outwards]).sum(1).abs().tolist()
    if count < thresholds.CROWD or 2 * max(leads) < count:
        return []
    _, upward, outward, error, size = _means(scene)
    # Beside values that are all positive, both directions say the same.
    lean = outward if abs(outward) >= abs(upward) else upward
    # An error that dwarfs expected only shows the sign of actual, or that it has none in common.
    most = size if lean == outward < 0 else thresholds.OUTLIER * size
    least = precision.rounding(size) * MEAN_ERROR / 2
    if not (abs(lean) > thresholds.ONE_SIDED * error and least < error <= most):
        return []
    sides = ("away from zero", "towards zero") if lean == outward else ("upwards", "downwards")
    share = percent(min(error + abs(lean), 1.998 * error), 2 * error)
    text = f"{share} of the error{scene.where()} is {sides[lean < 0]}: it is typically {error:.2g}"
    text += f" on values of {size:.2g}"
    if error < precision.rounding(size):
        text += f", less than a step of {precision.name}" + ", as in truncation" * (
            lean == outward < 0
        )
    return [Cause("bias", (), None, text)]


def rounding(scene: Scene) -> list[Cause]:
    """Or a bias that is as small as rounding."""
    precision, survey, operands = scene.precision, scene.survey, scene.operands
    rounded = scene.total(Term.MARGINAL)
    level = quantile(scene.sample.levels, thresholds.ONE_SIDED)
    # Rounding does not explain a few gross errors amid pairs that are close.
    if 2 * rounded <= scene.mismatches or level > survey.reach or not precision.eps:
        return []
    # The errors of a place stand out from the rounding of the rest.
    if (one_sided := bias(scene)) or not scene.is_everywhere:
        return one_sided
    exceptions = scene.mismatches - rounded
    found = accuracy_of(*operands.given[:2], mask=operands.given[2], precision=precision)
    most = thresholds.SUMMED_MEAN if sums_in_itself(precision) else thresholds.NARROW_MEAN
    usual, worst = found.median_slice.ratio, found.slice.ratio / thresholds.SLICE_ALLOWANCE
    # The exceptions, which the line counts, would be all the error of their slices.
    error = min(usual, found.band.ratio) if exceptions else max(usual, worst)
    if precision.roundings(error) > most:
        return []
    text = (
        f"the mismatches are within the rounding of {precision.name}{but_for(exceptions)}: "
        f"the tolerance is too tight{' for the others' * bool(exceptions)}"
    )
    return [Cause("rounding", (), None, text)]


def _pooled(profile: Profile, dim: int, groups: int, *terms: Term) -> list[list[float]]:
    """The counts of runs of about equal length that have data, and each term's means in them."""
    columns = [profile.population(dim, Term.UNSUMMED)] + [profile.along(x, dim) for x in terms]
    bins = len(columns[0])
    if groups < bins:
        edges = list(itertools.pairwise(bins * i // groups for i in range(groups + 1)))
        columns = [[sum(column[start:stop]) for start, stop in edges] for column in columns]
    counts, *sums = columns
    means = ([x / n for x, n in zip(column, counts, strict=True) if n] for column in sums)
    return [list(filter(None, counts)), *means]


def _growth(profile: Profile, dim: int) -> tuple[float, float, float] | None:
    """How plainly the error grows or shrinks along `dim`, and its first and last mean."""
    if len(profile.box[dim]) < thresholds.TREND_STEPS // 2:
        return None
    counts, errors, sizes = _pooled(profile, dim, thresholds.TREND_STEPS, Term.ABS_ERROR, Term.SIZE)
    if 2 * len(counts) < thresholds.TREND_STEPS or min(counts) < thresholds.PROBES:
        return None
    ends, chance = (errors[0], errors[-1]), 3 / math.sqrt(min(counts))
    if ends[0] > ends[1]:
        errors, sizes = errors[::-1], sizes[::-1]
    low, high = errors[0], errors[-1]
    rises = sum(after > thresholds.RISE * before for before, after in itertools.pairwise(errors))
    falls = any(
        after < (1 / thresholds.RISE - chance) * before
        for before, after in itertools.pairwise(errors)
    )
    # An error that only follows the size of the values has no trend of its own.
    is_own = high * sizes[0] > thresholds.MOST * thresholds.TREND * low * sizes[-1] or not sizes[-1]
    is_gradual = rises >= max(3, len(errors) // 2) and not falls
    is_trend = is_own and is_gradual and high > (thresholds.TREND + 2 * chance) * low
    return (high / (low + high / 1e6), *ends) if is_trend else None


def trend(scene: Scene) -> list[Cause]:
    # Averaged over whole rows, the steps between full boxes would look like a slope.
    is_stepped = len(scene.boxes) > 1 and scene.mismatches > thresholds.NEARLY_ALL * scene.compared
    if is_stepped or scene.band or not quantile(scene.sample.levels, thresholds.MOST):
        return []
    # A place begins only where the error has grown, so the trend is sought beyond it.
    whole = scene.operands.box
    box = whole if volume(scene.hull) > thresholds.SCATTER * volume(whole) else scene.hull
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


def _is_even(errors: list[float]) -> bool:
    mean = sum(errors) / max(len(errors), 1)
    return sum(abs(error - mean) for error in errors) <= thresholds.EVEN * sum(errors)


def _has_pattern(profile: Profile, dim: int) -> bool:
    """Whether the error's size differs between the slices, or its direction does."""
    groups = max(profile.compared // thresholds.ERRORS_WANTED, 1)
    terms = Term.ABS_ERROR, Term.SIZE, Term.ERROR, Term.OUTWARD_ERROR
    counts, errors, sizes, *directed = _pooled(profile, dim, groups, *terms)
    if not (
        _is_even(errors)
        or _is_even([x / size for x, size in zip(errors, sizes, strict=True) if size])
    ):
        return True
    # In a slice of n elements, noise leans by about its size over the root of n.
    chance = 2 * sum(x / math.sqrt(n) for x, n in zip(errors, counts, strict=True))
    return (
        max(sum(map(abs, means)) for means in directed) > chance + thresholds.LEAN * sum(errors) / 2
    )


def noise(scene: Scene) -> list[Cause]:
    errors = ordered(scene.sample.error)
    if (
        len(errors) < thresholds.CROWD
        or not quantile(errors, 0.6) > quantile(errors, 0.9) / thresholds.WILD
    ):
        return []
    count, upward, outward, error, size = _means(scene)
    # Mismatches that the even error is too small to have caused are not explained by it.
    strays = scene.compared - count
    if strays > min(scene.mismatches / 2, (1 - thresholds.NEARLY_ALL) * scene.compared):
        return []
    is_added = scene.sample.keeps_expected(scene.sample.level <= scene.sample.wild)
    if not (math.isfinite(error + size) and 0 < error <= thresholds.SMALL * size and is_added):
        return []
    if max(abs(upward), abs(outward)) > (thresholds.LEAN + 3 / math.sqrt(count)) * error:
        return []
    profile = scene.sums(max(scene.boxes, key=volume))
    if any(_has_pattern(profile, dim) for dim in profile.dims):
        return []
    roundings = scene.precision.roundings(error, size)
    measure = f", or {roundings:.2g} roundings of {scene.precision.name}" * (roundings < 100)
    for narrow in map(precision_of, (torch.float16, torch.bfloat16)):
        is_like = MEAN_ERROR / 2 < narrow.roundings(error, size) < thresholds.NARROW_MEAN
        if is_like and not measure and scene.precision.eps and size > narrow.tiny:
            measure = f", or about that of rounding to {narrow.name}"
    text = (
        f"{scene.actual_name} is off by noise{scene.where()}, typically {error:.2g} on values of "
        f"{size:.2g}{measure}"
    )
    return [Cause("noise", (), roundings if math.isfinite(roundings) else None, text)]
