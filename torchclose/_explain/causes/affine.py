"""actual as expected times or plus a number, for the whole or for each row, column or channel."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..boxes import Box, corner, hull, volume
from ..explanation import Cause
from ..operands import Operands
from ..profile import Axis, Request, Term
from ..sample import Point, points_at, quantile
from ..wording import but_for
from .scene import MIN_MISMATCHES, Scene

# A fit must leave no more than this share of the error, and of the values' own variety.
_LEFT_OVER = 0.2
_MAX_GROUPS = 1 << 15
_MAX_BOXES = 6
_ANCHORS = 16


class _Fit(NamedTuple):
    is_factor: bool
    value: float
    residuals: list[float]
    left_over: float  # the usual residual, as a share of the usual error


def _mean_of_most(values: Sequence[float]) -> float:
    """Without the largest eighth, which may be strays."""
    kept = sorted(values)[: len(values) - len(values) // 8]
    return sum(kept) / len(kept) if kept else 0.0


def _residuals(points: Sequence[Point], is_factor: bool, value: float) -> list[float]:
    factor, offset = (value, 0) if is_factor else (1, value)
    return [abs(p.actual - factor * p.expected - offset) for p in points]


def _estimate(points: Sequence[Point], is_factor: bool) -> float:
    """The median, refined by the points that agree with it. Large values tell a factor best."""
    if is_factor:
        least = quantile((abs(p.expected) for p in points), 0.5)
        values = [
            (p.actual / p.expected).real for p in points if abs(p.expected) >= least and p.expected
        ]
    else:
        values = [(p.actual - p.expected).real for p in points]
    middle = quantile(values, 0.5)
    reach = 4 * quantile((abs(value - middle) for value in values), 0.5)
    near = [value - middle for value in values if abs(value - middle) <= reach]
    return middle + sum(near) / len(near) if near else math.nan


def _is_hopeless(points: Sequence[Point], is_factor: bool) -> bool:
    residuals = _residuals(points, is_factor, _estimate(points, is_factor))
    return _mean_of_most(residuals) > 3 * _LEFT_OVER * _mean_of_most([p.error for p in points])


def _uniform_fit(scene: Scene, is_factor: bool) -> _Fit | None:
    points = scene.sample.points
    if len(points) > 64 and _is_hopeless(points[::4], is_factor):
        return None
    value, error = _estimate(points, is_factor), _mean_of_most([p.error for p in points])
    if not (error and value and math.isfinite(value)):
        return None
    residuals = _residuals(points, is_factor, value)
    residual = _mean_of_most(residuals)
    if not residual <= _LEFT_OVER * error:
        return None
    # Unrelated values near 200 and near 100 are not one twice the other.
    middle = quantile((p.expected.real for p in points), 0.5)
    variety = _mean_of_most([abs(p.expected - middle) for p in points]) * (
        abs(value) if is_factor else 1
    )
    rounding = scene.precision.eps * _mean_of_most([abs(p.actual) for p in points])
    if residual > max(_LEFT_OVER * variety, rounding / 2):
        return None
    allowed = max(1.1 * residual, min(rounding / 2, error / 50))
    for digits in range(1, 17):
        short = float(f"{value:.{digits}g}")
        if _mean_of_most(candidate := _residuals(points, is_factor, short)) <= allowed:
            return _Fit(is_factor, short, candidate, residual / error)
    return _Fit(is_factor, value, residuals, residual / error)


def _checker(scene: Scene, residuals: Sequence[float], offset: float = 0) -> tuple[Operands, str]:
    """The operands under a tolerance that allows for the noise, and the word that admits it."""
    given, eps = scene.operands.tolerance, scene.precision.eps
    rounding = eps * (scene.sample.typical + abs(offset) + scene.precision.tiny)
    noise = 3 * quantile(residuals, 0.85)
    # The given tolerance serves only as far as it is well below the errors to be explained.
    error = quantile((point.error for point in scene.sample.points), 0.5)
    atol = max(min(given.atol, error / 2), noise, rounding)
    rtol = max(min(given.rtol, quantile(scene.sample.levels, 0.5)), eps)
    is_rough = noise > max(given.atol + given.rtol * scene.sample.typical, 4 * rounding)
    return scene.operands.under(rtol, atol), "about " * is_rough


def _uniform(scene: Scene, fit: _Fit) -> Cause | None:
    factor, offset = (fit.value, 0) if fit.is_factor else (1, fit.value)
    checker, about = _checker(scene, fit.residuals, offset)
    coefficients = checker.coefficient(factor), checker.coefficient(offset)
    exceptions = sum(
        checker.profile(box, Request(), *coefficients).mismatches for box in scene.boxes
    )
    if not scene.excuses(exceptions):
        return None
    a, b = scene.actual_name, scene.expected_name
    relation = (
        f"{factor:.12g} times {b}"
        if fit.is_factor
        else f"{b} {'plus' if offset > 0 else 'minus'} {abs(offset):.12g}"
    )
    text = f"{a} is {about}{relation}{scene.where()}{but_for(exceptions)}"
    return Cause("factor" if fit.is_factor else "offset", (), fit.value, text)


def _neighbours(scene: Scene) -> dict[int, list[tuple[Point, Point]]]:
    """For each dimension, pairs of points that differ only along it."""
    sample, dims = scene.sample, range(len(scene.hull))
    usual = quantile(sample.levels, 0.25)
    anchors = [
        p
        for p, level in zip(sample.points, sample.levels, strict=True)
        if level >= usual and p.error
    ]
    anchors = anchors[:: max(len(anchors) // (_ANCHORS if len(dims) < 7 else 8), 1)]
    wanted = [
        (dim, turn, p) for dim in dims for turn, p in enumerate(anchors) if len(p.box[dim]) > 1
    ]
    found = points_at(
        scene.operands, [(sample.beside(p, dim, turn), p.box) for dim, turn, p in wanted]
    )
    pairs: dict[int, list[tuple[Point, Point]]] = {}
    for (dim, _, anchor), other in zip(wanted, found, strict=True):
        if other:
            pairs.setdefault(dim, []).append((anchor, other))
    return pairs


def _disagreement(p: Point, q: Point, is_factor: bool) -> float:
    """What is left of their errors when one number is fitted to both."""
    if not is_factor:
        return float(abs((p.actual - p.expected) - (q.actual - q.expected)) / math.sqrt(2))
    size = math.hypot(abs(p.expected), abs(q.expected))
    return float(
        abs(p.actual * (q.expected / size) - q.actual * (p.expected / size)) if size else p.error
    )


def _fitted(scene: Scene, box: Box, dims: Sequence[int], is_factor: bool) -> torch.Tensor:
    grid = Axis(0, 1, 1, [0] * len(box)), Axis.over(box, dims, _MAX_GROUPS)
    cells = scene.operands.profile(
        box, Request(sums=True, grid=grid, levels=scene.levels)
    ).tile_tensor()
    if is_factor:
        values = (cells[Term.OUTWARD_ERROR] / cells[Term.SIZE]).nan_to_num_(0, 0, 0).add_(1)
    else:
        summed = volume(box) // grid[1].bins - cells[Term.UNSUMMED]
        values = (cells[Term.ERROR] / summed).nan_to_num_(0, 0, 0)
    return values.view([len(run) if dim in dims else 1 for dim, run in enumerate(box)])


def _along(scene: Scene, is_factor: bool, dims: list[int], residuals: list[float]) -> Cause | None:
    shared = [dim for dim in range(len(scene.hull)) if dim not in dims]
    boxes = sorted(scene.boxes, key=volume, reverse=True)[:_MAX_BOXES]
    if len(scene.boxes) > len(boxes) and all(
        box[d] == scene.hull[d] for box in scene.boxes for d in shared
    ):
        boxes = [scene.hull]
    group = [math.prod(len(box[dim]) for dim in shared) for box in boxes]
    if min(group) < 3:
        return None
    # The numbers take memory, so a claim about very many is made of the first of them.
    parts = sorted(
        (corner(box, _MAX_GROUPS * size, dims) for box, size in zip(boxes, group, strict=True)),
        key=lambda box: [run.start for run in box],
    )
    checker, about = _checker(
        scene, residuals, 0 if is_factor else _mean_of_most([p.error for p in scene.sample.points])
    )
    neutral, exceptions, ends = checker.coefficient(0 if is_factor else 1), 0, []
    for box in parts:
        values = _fitted(scene, box, dims, is_factor)
        exceptions += checker.profile(
            box, Request(), *((values, neutral) if is_factor else (neutral, values))
        ).mismatches
        ends += torch.stack(values.aminmax()).tolist()
    mismatches = (
        None
        if parts == scene.boxes
        else sum(scene.operands.profile(box).mismatches for box in parts)
    )
    if not scene.excuses(exceptions, mismatches):
        return None
    verb, noun = ("times a", "factor") if is_factor else ("plus an", "offset")
    text = (
        f"{scene.actual_name} is {about}{scene.expected_name} {verb} "
        f"{noun} from {min(ends):.3g} to {max(ends):.3g} that varies only along "
        f"{scene.geography.dimensions(dims)}{scene.where(parts)}{but_for(exceptions)}"
    )
    return Cause(f"{noun}_along", tuple(dims), None, text)


def _unequal_boxes(scene: Scene, fit: _Fit) -> list[int]:
    """The dimensions along which the boxes lie apart, if each has a number of its own."""
    by_box: dict[Box, list[Point]] = {}
    for point in scene.sample.points:
        by_box.setdefault(point.box, []).append(point)
    groups = [points for points in by_box.values() if len(points) >= 8]
    values = [_estimate(points, fit.is_factor) for points in groups]
    if len(groups) < 2 or not all(map(math.isfinite, values)):
        return []
    own = [
        r
        for points, v in zip(groups, values, strict=True)
        for r in _residuals(points, fit.is_factor, v)
    ]
    if statistics.fmean(own) > 0.8 * statistics.fmean(fit.residuals):
        return []
    return [
        dim for dim, run in enumerate(hull(list(by_box))) if any(box[dim] != run for box in by_box)
    ]


def _varying(scene: Scene, fit: _Fit | None) -> Cause | None:
    pairs = {dim: found for dim, found in _neighbours(scene).items() if len(found) >= 6}
    guesses = []
    for is_factor in (True, False) if fit is None else (fit.is_factor,):
        left = {
            dim: [_disagreement(*pair, is_factor) for pair in found] for dim, found in pairs.items()
        }
        usual = {dim: _mean_of_most(values) for dim, values in left.items()}
        if not usual:
            continue
        best = min(usual, key=usual.__getitem__)
        error = _mean_of_most([p.error for pair in pairs[best] for p in pair])
        size = _mean_of_most([abs(p.actual) for pair in pairs[best] for p in pair])
        if not usual[best] < _LEFT_OVER * min(error, size) or error < scene.precision.eps * size:
            continue
        floor = max(usual[best], scene.precision.eps * size / 8)
        steady = [dim for dim in usual if usual[dim] <= min(2.5 * floor, 2 * _LEFT_OVER * error)]
        dims = {dim for dim, run in enumerate(scene.hull) if len(run) > 1 and dim not in steady}
        if fit is not None:
            dims = (dims & set(usual)) | set(_unequal_boxes(scene, fit))
        if dims:
            residuals = [r for dim in steady for r in left[dim]]
            guesses.append((usual[best] / error, is_factor, sorted(dims), residuals))
    return next(filter(None, (_along(scene, *guess[1:]) for guess in sorted(guesses))), None)


def _can_fit(scene: Scene) -> bool:
    erring = sum(point.error > 0 for point in scene.sample.points)
    is_common = erring >= max(MIN_MISMATCHES, len(scene.sample.points) / 8)
    return is_common and scene.operands.actual.dtype != torch.bool


def _best_fit(scene: Scene) -> _Fit | None:
    fits = filter(None, (_uniform_fit(scene, is_factor) for is_factor in (True, False)))
    return min(fits, key=lambda fit: fit.left_over, default=None)


def one_number(scene: Scene) -> list[Cause]:
    fit = _best_fit(scene) if _can_fit(scene) else None
    cause = None if fit is None else _uniform(scene, fit)
    return [cause] if cause else []


def factor_or_offset(scene: Scene) -> list[Cause]:
    if not _can_fit(scene):
        return []
    fit = _best_fit(scene)
    size = _mean_of_most([abs(point.actual) for point in scene.sample.points])
    # One number may only seem to fit, if it leaves more than rounding would.
    is_clean = fit is not None and scene.precision.roundings(_mean_of_most(fit.residuals), size) < 2
    cause = None if is_clean or (fit and not any(fit.residuals)) else _varying(scene, fit)
    if cause is None and fit is not None:
        cause = _uniform(scene, fit) or (_varying(scene, None) if is_clean else None)
    return [cause] if cause else []
