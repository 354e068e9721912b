"""actual as expected times, or plus, one number for each block.

A block may span a dimension or be one position long, so this covers one number for the whole, and
one for each row or column. Two elements of a block agree on its number, which gives its lengths.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ..._core.precision import WORST_ERROR
from .. import thresholds
from ..boxes import Box, corner, few, row_major_strides, volume
from ..explanation import Cause
from ..operands import Operands
from ..profile import Axis, Request, Term
from ..sample import ordered, quantile, read_wide, shortest, usual
from ..wording import but_for, span
from .area import SearchArea


class _Fit(NamedTuple):
    """A guess that actual is expected times, or plus, one number or a number for each block."""

    noise: float  # what it usually leaves of an error
    is_factor: bool
    value: float = math.nan  # if there is one for the whole
    lengths: Mapping[int, int] = {}  # of the blocks, along each dimension that it varies along


def _one_number(area: SearchArea) -> _Fit | None:
    """Returns the one factor or offset that fits the sample better, or None if neither fits."""
    sample = area.sample
    difference = sample.actual - sample.expected
    is_large = sample.size >= sample.size.median()  # those tell a factor best
    ratios = (sample.actual / sample.expected).real.where(is_large, math.nan)
    guesses = torch.stack([ratios, difference.real])
    factor, offset = guesses.nanmedian(1).values.tolist()
    left = sample.actual - factor * sample.expected, difference - offset
    *noises, error, size = usual(torch.stack([*left, difference, sample.actual]).abs()).tolist()
    is_factor = noises[0] <= noises[1]
    noise, middle = (noises[0], factor) if is_factor else (noises[1], offset)
    if not noise <= thresholds.LEFT_OVER * error or not (error and math.isfinite(middle)):
        return None
    # Unrelated values near 200 and near 100 are not one twice the other.
    variety = sample.variety * abs(factor if is_factor else 1)
    rounding = area.precision.rounding(size) * WORST_ERROR
    if noise > max(thresholds.LEFT_OVER * variety, rounding):
        return None
    apart = guesses[0 if is_factor else 1] - middle
    middle += float(apart[apart.abs() <= thresholds.FIT_OUTLIER * apart.abs().nanmedian()].mean())
    slack = max(
        thresholds.SLACK_OF_NOISE * noise, min(rounding, thresholds.SLACK_OF_ERROR * error) - noise
    )
    slack *= abs(middle) / size if is_factor and size else 1
    value = shortest(middle - slack, middle + slack)
    return _Fit(noise, is_factor, value) if value and math.isfinite(value) else None


@functools.lru_cache(16)
def _candidates(box: Box, shape: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns a row for each dimension and block length to try, and random numbers for each row."""
    rows = []
    for dim, stride in enumerate(row_major_strides(shape)):
        run, size = box[dim], shape[dim]
        divisors = [n for n in range(2, thresholds.DIVISORS) if size % n == 0]
        common = [
            base << shift for base in thresholds.BLOCK_BASES for shift in range(size.bit_length())
        ]
        lengths = {*common, *divisors, *(size // n for n in divisors)}
        lengths = {n for n in lengths if n > run.step and run[0] // n < run[-1] // n} | {size}
        if len(run) > 1:
            rows += [[dim, n, size, stride, run[0], run[-1], run.step] for n in sorted(lengths)]
    generator, sizes = torch.Generator().manual_seed(0), (len(rows), thresholds.PAIRS_PER_LENGTH)
    random = torch.randint(1 << 40, sizes, generator=generator, device="cpu")
    return random.new_tensor(rows), random


def _disagreements(area: SearchArea) -> tuple[list[list[int]], list[list[float]], float, float]:
    """Measures how far two errors in one block disagree on a factor, and on an offset.

    It returns each candidate's dimension and block length, both disagreements for each candidate,
    the usual error, and the usual size of actual.
    """
    sample = area.sample
    erring = ((sample.level >= quantile(sample.levels, 0.25)) & (sample.error > 0)).nonzero()[:, 0]
    anchors = few(erring, thresholds.PAIRS_PER_LENGTH)
    rows, random = _candidates(area.hull, area.shape)
    _, length, size, stride, first, last, step = rows.T[..., None]
    positions, a, b = sample.positions[anchors], sample.actual[anchors], sample.expected[anchors]
    # Each anchor gets a partner at random among the others of its block along the dimension.
    at = positions // stride % size
    start = at - at % length
    before = (at - start.maximum(first)) // step
    others = before + ((start + length - 1).minimum(last) - at) // step
    turn = (before + 1 + random[:, : len(anchors)] % others.clamp(min=1)) % (others + 1)
    x, y, usable = read_wide(area.operands, positions + (turn - before) * step * stride)
    usable &= others > 0
    # A value far smaller than the anchors agrees with any factor.
    usable = torch.stack([usable & (y.abs() > b.abs().median() / thresholds.FAR_SMALLER), usable])
    norm = b.abs().hypot(y.abs())
    left = torch.stack([a * (y / norm) - x * (b / norm), (a - b - x + y) / math.sqrt(2)]).abs()
    left, counts = left.nan_to_num_(0).mul_(usable), usable.sum(2)
    means = (left.sum(2) - left.amax(2)) / (counts - 1)  # the largest may be a stray's
    means = means.where(counts > thresholds.PROBES, math.nan)
    error, size_of_actual = usual(torch.stack([a - b, a]).abs()).tolist()
    return rows[:, :2].tolist(), means.tolist(), error, size_of_actual


def _block_length(left: dict[int, float], steady: float) -> int:
    """Returns a dimension's block length, from the disagreement within blocks of each length."""
    length = max((n for n, x in left.items() if x <= steady), default=1)
    longer = [x for n, x in left.items() if n > length]
    # A number that drifts also agrees with its neighbours, but it makes no jump.
    edge = [x for n, x in left.items() if n >= 2 * length][:1] or longer[-1:]
    return 1 if length > 1 and edge and edge[0] < thresholds.STEADY * left[length] else length


def _by_block(area: SearchArea) -> list[_Fit]:
    """Returns the fits that have a number for each block, with the better fit first."""
    if volume(area.hull) < 2 * thresholds.SMALLEST_BLOCK:
        return []
    rows, means, error, size = _disagreements(area)
    fits = []
    for is_factor, found in zip((True, False), means, strict=True):
        left: dict[int, dict[int, float]] = {dim: {} for dim, _ in rows}
        for (dim, length), mean in zip(rows, found, strict=True):
            if not math.isnan(mean):
                left[dim][length] = mean
        least = min((x for each in left.values() for x in each.values()), default=math.inf)
        if least < thresholds.LEFT_OVER * min(error, size) and error > area.precision.eps * size:
            floor = max(least, area.precision.eps * size * thresholds.LEAST_DISAGREEMENT)
            steady = min(thresholds.STEADY * floor, thresholds.LEFT_IN_BLOCK * error)
            lengths = {dim: _block_length(each, steady) for dim, each in left.items()}
            noise = max((left[dim][n] for dim, n in lengths.items() if n > 1), default=math.inf)
            varying = {dim: n for dim, n in lengths.items() if n < area.shape[dim]}
            fits.append(_Fit(noise, is_factor, lengths=varying))
    return sorted(fits, key=lambda fit: fit.noise)


def _fitted(area: SearchArea, box: Box, fit: _Fit) -> torch.Tensor:
    """Returns the factor or offset of each block, in a shape that broadcasts to the box."""
    operands, shared = area.operands, [dim for dim in range(len(box)) if dim not in fit.lengths]
    box = corner(box, thresholds.FITTED, shared)
    # An axis of the grid can cut one dimension into blocks, and keep the positions of any others.
    cut = [dim for dim, length in fit.lengths.items() if length > 1][-2:]
    kept = [dim for dim in fit.lengths if dim not in cut]
    axes, cell = [], torch.zeros((), dtype=torch.int64, device=operands.device)
    for dims in (kept + cut[:-1], cut[-1:]):
        base, width, bins, weights, along_axis = 0, 1, 1, [0] * len(box), cell * 0
        for dim in reversed(dims):
            run = box[dim]
            if dim in cut:
                width, weights[dim] = fit.lengths[dim], run.step
                base, bins = run.start % width, run[-1] // width - run.start // width + 1
            else:
                weights[dim], bins = bins * width, bins * len(run)
            steps = torch.arange(len(run), device=cell.device) * weights[dim]
            along_axis = along_axis + steps.view([-1 if d == dim else 1 for d in range(len(box))])
        axes.append(Axis(base, width, bins, weights))
        cell = cell * bins + (along_axis + base) // width
    request = Request(sums=True, grid=(axes[0], axes[1]), levels=area.levels)
    sums = operands.fold(box, request).cells[:, 1:]
    if fit.is_factor:
        return (sums[Term.OUTWARD_ERROR] / sums[Term.SIZE]).nan_to_num_(0, 0, 0).add_(1)[cell]
    section = sums.new_full((cell.numel(),), volume(box) // cell.numel())
    summed = (-sums[Term.UNSUMMED]).index_add_(0, cell.flatten(), section)
    return (sums[Term.ERROR] / summed).nan_to_num_(0, 0, 0)[cell]


def _checker(area: SearchArea, fit: _Fit) -> tuple[Operands, float, str]:
    """Returns what is needed to check a fit.

    That is the operands under a tolerance that allows for the fit's noise, the number of errors
    that exceed this tolerance without the fit, and the word that admits to the noise.
    """
    sample, given, precision = area.sample, area.operands.tolerance, area.precision
    error = quantile(ordered(sample.error), 0.5)
    rounding = precision.eps * (sample.typical + error * (not fit.is_factor) + precision.tiny)
    noise = thresholds.NOISE_OF_FIT * fit.noise
    # The given tolerance serves only as far as it is well below the errors to be explained.
    atol = max(min(given.atol, error / 2), noise, rounding)
    rtol = max(min(given.rtol, quantile(sample.levels, 0.5) / 2), precision.eps)
    allowed = given.atol + given.rtol * sample.typical
    is_rough = noise > max(allowed, thresholds.NARROW_REACH * rounding)
    errors = sample.share(sample.beyond(rtol, atol)) * area.compared
    return area.operands.under(rtol, atol), errors, "about " * is_rough


def _uniform_cause(area: SearchArea, fit: _Fit) -> Cause | None:
    checker, errors, about = _checker(area, fit)
    factor, offset = (fit.value, 0) if fit.is_factor else (1, fit.value)
    exceptions = checker.mismatches(area.boxes, *map(checker.coefficient, (factor, offset)))
    if not area.is_explained(exceptions, errors):
        return None
    a, b = area.names
    relation = f"{b} {'plus' if offset > 0 else 'minus'} {abs(offset):.12g}"
    relation = f"{factor:.12g} times {b}" if fit.is_factor else relation
    text = f"{a} is {about}{relation}{area.where()}{but_for(exceptions)}"
    return Cause("factor" if fit.is_factor else "offset", (), fit.value, text)


def _varying_cause(area: SearchArea, fit: _Fit) -> Cause | None:
    box, dims = area.hull, list(fit.lengths)
    block = math.prod(min(fit.lengths.get(d, len(run)), len(run)) for d, run in enumerate(box))
    if not dims or block < thresholds.SMALLEST_BLOCK:
        return None
    # The numbers take memory, so a claim about very many is made of the first of them.
    section = math.prod(len(run) for dim, run in enumerate(box) if dim not in dims)
    box = corner(box, min(thresholds.NUMBERS * block, thresholds.COEFFICIENTS * section), dims)
    checker, errors, about = _checker(area, fit)
    numbers, neutral = _fitted(area, box, fit), checker.coefficient(0 if fit.is_factor else 1)
    pair = (numbers, neutral) if fit.is_factor else (neutral, numbers)
    exceptions = checker.mismatches([box], *pair)
    if not area.is_explained(exceptions, errors if box == area.hull else checker.mismatches([box])):
        return None
    low, high = torch.stack(numbers.aminmax()).tolist()
    if not low < high:
        return None
    verb, noun = ("times a", "factor") if fit.is_factor else ("plus an", "offset")
    dimensions, cut = area.namer.dimensions, [dim for dim in dims if fit.lengths[dim] > 1]
    how = f"that varies only along {dimensions(dims)}"
    if cut:
        sides = " x ".join(str(fit.lengths[dim]) for dim in cut)
        how = f"for each block of {sides} along {dimensions(cut)}"
        if others := [dim for dim in dims if dim not in cut]:
            how += f", and each position along {dimensions(others)}"
    text = (
        f"{area.actual_name} is {about}{area.expected_name} {verb} {noun} {span(low, high)} "
        f"{how}{area.where([box])}{but_for(exceptions)}"
    )
    if cut:
        return Cause(f"{noun}_by_block", tuple(cut), fit.lengths[cut[-1]], text)
    return Cause(f"{noun}_along", tuple(dims), None, text)


def factor_or_offset(area: SearchArea) -> list[Cause]:
    """Finds that actual is expected times, or plus, one number or a number for each block."""
    sample = area.sample
    least = max(thresholds.FEWEST_ERRORS, sample.count / thresholds.STRAY_EVERY)
    if sample.error.count_nonzero() < least or area.operands.actual.dtype == torch.bool:
        return []
    one = _one_number(area)
    # One number may only seem to fit, if it leaves more than rounding would.
    size = float(usual(sample.actual.abs())) if one else 0
    is_clean = one and one.noise <= area.precision.rounding(size) * thresholds.ONCE_ROUNDED
    if one and is_clean and (cause := _uniform_cause(area, one)):
        return [cause]
    fits = [] if area.band else _by_block(area)
    if one and not is_clean:
        fits.insert(sum(thresholds.NO_BETTER * fit.noise < one.noise for fit in fits), one)
    causes = ((_uniform_cause if fit is one else _varying_cause)(area, fit) for fit in fits)
    return [cause] if (cause := next(filter(None, causes), None)) else []
