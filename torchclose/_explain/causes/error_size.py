"""Causes that show in the size and the sign of the error: rounding, bias, a trend, even noise."""

import itertools
import math

import torch

from ..._core.accuracy import accuracy_of
from ..._core.precision import precision_of
from .. import thresholds
from ..boxes import volume
from ..explanation import Cause
from ..profile import Profile, Request, Term
from ..sample import ordered, quantile, sums_in_itself
from ..wording import but_for, percent
from .area import SearchArea


def _means(area: SearchArea) -> tuple[float, ...]:
    """Returns the number of the area's pairs that are no strays, and four means over those.

    The means are of the signed error, the error away from zero, the absolute error, and the size of
    expected.
    """
    if len(area.boxes) == 1:
        profiles = [area.sums(area.hull)]
    else:
        profiles = area.operands.profiles(area.boxes, Request(sums=True, levels=area.levels))
    count = sum(profile.population(None, Term.UNSUMMED)[0] for profile in profiles)
    terms = Term.ERROR, Term.OUTWARD_ERROR, Term.ABS_ERROR, Term.SIZE
    return count, *(sum(x.total(term) for x in profiles) / max(count, 1) for term in terms)


def bias(area: SearchArea) -> list[Cause]:
    """Finds that nearly all of the error has one direction: up, down, to zero or away from it."""
    sample, precision = area.sample, area.precision
    # Counted by signs first, which a fill's rounding or a few strays cannot decide.
    signs = (sample.actual - sample.expected).real.sign() * (sample.size <= sample.outlying)
    outwards = signs * sample.expected.real.sign()
    count, *leads = torch.stack([signs.abs(), signs, outwards]).sum(1).abs().tolist()
    if count < thresholds.MANY_ERRORS or 2 * max(leads) < count:
        return []
    _, upward, outward, error, size = _means(area)
    # Beside values that are all positive, both directions say the same.
    lean = outward if abs(outward) >= abs(upward) else upward
    # An error that dwarfs expected only shows the sign of actual, or that it has none in common.
    most = size if lean == outward < 0 else thresholds.OUTLIER * size
    least = precision.rounding(size) * thresholds.LEAST_MEAN
    if not (abs(lean) > thresholds.ONE_SIDED * error and least < error <= most):
        return []
    sides = ("away from zero", "towards zero") if lean == outward else ("upwards", "downwards")
    # Strays were left out of the sums, so the share is never worded as 100%.
    share = percent(min(error + abs(lean), 1.998 * error), 2 * error)
    text = f"{share} of the error{area.where()} is {sides[lean < 0]}: it is typically {error:.2g}"
    text += f" on values of {size:.2g}"
    if error < precision.rounding(size):
        text += f", less than a step of {precision.name}" + ", as in truncation" * (
            lean == outward < 0
        )
    return [Cause("bias", (), None, text)]


def rounding(area: SearchArea) -> list[Cause]:
    """Finds that the mismatches are as small as rounding, or that a bias of that size made them."""
    precision, overview, operands = area.precision, area.overview, area.operands
    rounded = area.total(Term.MARGINAL)
    level = quantile(area.sample.levels, thresholds.ONE_SIDED)
    # Rounding does not explain a few gross errors amid pairs that are close.
    if 2 * rounded <= area.mismatches or level > overview.reach or not precision.eps:
        return []
    # The errors of a place stand out from the rounding of the rest.
    if (one_sided := bias(area)) or not area.is_everywhere:
        return one_sided
    exceptions = area.mismatches - rounded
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
    """Pools a dimension's bins into `groups`, and returns their counts and each term's means.

    Groups that have no data are left out.
    """
    columns = [profile.population(dim, Term.UNSUMMED)] + [profile.along(x, dim) for x in terms]
    bins = len(columns[0])
    if groups < bins:
        edges = list(itertools.pairwise(bins * i // groups for i in range(groups + 1)))
        columns = [[sum(column[start:stop]) for start, stop in edges] for column in columns]
    counts, *sums = columns
    means = ([x / n for x, n in zip(column, counts, strict=True) if n] for column in sums)
    return [list(filter(None, counts)), *means]


def _growth(profile: Profile, dim: int) -> tuple[float, float, float] | None:
    """Returns how plainly the error grows or shrinks along `dim`, and its first and last mean.

    It returns None if the error has no trend of its own along that dimension.
    """
    if len(profile.box[dim]) < thresholds.TREND_STEPS // 2:
        return None
    counts, errors, sizes = _pooled(profile, dim, thresholds.TREND_STEPS, Term.ABS_ERROR, Term.SIZE)
    if 2 * len(counts) < thresholds.TREND_STEPS or min(counts) < thresholds.PROBES:
        return None
    ends, chance = (errors[0], errors[-1]), thresholds.DEVIATIONS / math.sqrt(min(counts))
    if ends[0] > ends[1]:
        errors, sizes = errors[::-1], sizes[::-1]
    low, high = errors[0], errors[-1]
    rises = sum(after > thresholds.RISE * before for before, after in itertools.pairwise(errors))
    falls = any(
        after < (1 / thresholds.RISE - chance) * before
        for before, after in itertools.pairwise(errors)
    )
    # An error that only follows the size of the values has no trend of its own.
    is_own = high * sizes[0] > thresholds.OWN_TREND * low * sizes[-1] or not sizes[-1]
    is_gradual = rises >= max(thresholds.FEWEST_RISES, len(errors) // 2) and not falls
    is_trend = is_own and is_gradual and high > (thresholds.TREND + 2 * chance) * low
    return (high / (low + high / thresholds.STEEPEST), *ends) if is_trend else None


def trend(area: SearchArea) -> list[Cause]:
    """Finds that the error grows or shrinks gradually along one dimension."""
    # Averaged over whole rows, the steps between full boxes would look like a slope.
    is_stepped = len(area.boxes) > 1 and area.mismatches > thresholds.NEARLY_ALL * area.compared
    if is_stepped or area.band or not quantile(area.sample.levels, thresholds.MOST):
        return []
    # A place begins only where the error has grown, so the trend is sought beyond it.
    whole = area.operands.box
    box = whole if volume(area.hull) > thresholds.SCATTER * volume(whole) else area.hull
    profile = area.sums(box)
    found = [(growth, dim) for dim in profile.dims if (growth := _growth(profile, dim))]
    if not found:
        return []
    (_, first, last), dim = max(found)
    text = (
        f"the error {'grows' if last > first else 'shrinks'} along {area.namer.dimension(dim)}"
        f"{area.where([box])}, from typically {first:.2g} at its start to {last:.2g} at its end"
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
    chance = thresholds.SLICE_DEVIATIONS * sum(
        x / math.sqrt(n) for x, n in zip(errors, counts, strict=True)
    )
    return max(sum(map(abs, means)) for means in directed) > chance + thresholds.SLICE_LEAN * sum(
        errors
    )


def noise(area: SearchArea) -> list[Cause]:
    """Finds that a small error with no direction and no pattern was added to the values."""
    errors = ordered(area.sample.error)
    middling, large = (quantile(errors, share) for share in thresholds.NOISE_QUANTILES)
    if len(errors) < thresholds.MANY_ERRORS or not middling > large / thresholds.NOISE_SPREAD:
        return []
    count, upward, outward, error, size = _means(area)
    # Mismatches that the even error is too small to have caused are not explained by it.
    strays = area.compared - count
    if strays > min(area.mismatches / 2, (1 - thresholds.NEARLY_ALL) * area.compared):
        return []
    is_added = area.sample.keeps_expected(area.sample.level <= area.sample.stray_level)
    if not (math.isfinite(error + size) and 0 < error <= thresholds.SMALL * size and is_added):
        return []
    if (
        max(abs(upward), abs(outward))
        > (thresholds.LEAN + thresholds.DEVIATIONS / math.sqrt(count)) * error
    ):
        return []
    profile = area.sums(max(area.boxes, key=volume))
    if any(_has_pattern(profile, dim) for dim in profile.dims):
        return []
    roundings = area.precision.roundings(error, size)
    measure = f", or {roundings:.2g} roundings of {area.precision.name}" * (
        roundings < thresholds.FEW_ROUNDINGS
    )
    for narrow in map(precision_of, (torch.float16, torch.bfloat16)):
        is_like = thresholds.LEAST_MEAN < narrow.roundings(error, size) < thresholds.NARROW_MEAN
        if is_like and not measure and area.precision.eps and size > narrow.tiny:
            measure = f", or about that of rounding to {narrow.name}"
    text = (
        f"{area.actual_name} is off by noise{area.where()}, typically {error:.2g} on values of "
        f"{size:.2g}{measure}"
    )
    return [Cause("noise", (), roundings if math.isfinite(roundings) else None, text)]
