"""The measure of accuracy in plain PyTorch."""
# ruff: noqa: ANN001, ANN202

import math
from typing import NamedTuple

import torch

from .precision import FILL, WORST_ERROR
from .sharding import is_sharded

SAMPLES, BANDS, MAX_BINS = 2048, 16, 32768
NOTHING = (0.0, 0.0, 0.0)


class Part(NamedTuple):
    count: float
    size: float
    error: float
    baseline: float
    largest: float
    baseline_largest: float
    place: tuple


def width_along(size, numel):
    least = min(32, max(1, numel // 16))
    return max(-(-least * size // numel), -(-size // MAX_BINS))


def sampled(numel):
    if numel <= SAMPLES:
        return list(range(numel))
    starts = [i * numel // SAMPLES for i in range(SAMPLES + 1)]
    mixed = (((i * i + 1) * 0x9E3779B97F4A7C15 % 2**64) >> 16 for i in range(SAMPLES))
    return [starts[i] + x % (starts[i + 1] - starts[i]) for i, x in enumerate(mixed)]


def fold(actual, expected, baseline, mask, equal_nan, precision):
    def wide(x):
        x = (x.full_tensor() if is_sharded(x) else x).detach().cpu()
        return torch.atleast_1d(x.to(torch.complex128 if x.is_complex() else torch.float64))

    a, e = wide(actual), wide(expected)
    b = e if baseline is None else wide(baseline)
    selected = torch.tensor(True) if mask is None else wide(mask) != 0
    selected = selected.expand(e.shape)

    def nonfinite(x):
        same = (x == e) | (x.isnan() & e.isnan() & equal_nan)
        return int((selected & ~same & ~(x.isfinite() & e.isfinite())).sum())

    counted = selected & a.isfinite() & e.isfinite() & b.isfinite()
    size, error, other = (x.abs().where(counted, 0) for x in (e, a - e, b - e))
    whole = [int(selected.sum()), nonfinite(a), 0 if baseline is None else nonfinite(b)]
    whole += [int(counted.sum())]
    if not e.numel():
        return whole + [0.0] * 6, [], []
    whole += [x.max().item() for x in (size, error, other)]
    whole += [x.square().sum().sqrt().item() for x in (size, error, other)]
    counted &= ~((e.real <= FILL) & (error.maximum(other) <= precision.eps * size))
    size, error, other = (x.where(counted, 0) for x in (size, error, other))
    other = size if baseline is None else other
    families = []
    for dim, length in enumerate(e.shape):
        width = width_along(length, e.numel())
        if length == 1 and (dim or e.numel() > 1):
            continue

        def binned(x, dim=dim, length=length, width=width):
            x = x.movedim(dim, 0).reshape(length, -1)
            x = torch.nn.functional.pad(x, (0, 0, 0, -length % width))
            return x.reshape(-(-length // width), -1)

        columns = [binned(x).sum(1) for x in (counted.double(), size, error, other)]
        columns += [binned(x).amax(1) for x in (error, other)]
        rows = enumerate(torch.stack(columns, 1).tolist())
        families.append(
            [
                Part(n, s / n, x / n, y / n, *most, (dim, i * width, min(length, (i + 1) * width)))
                for i, (n, s, x, y, *most) in rows
                if n
            ]
        )
    at = torch.tensor(sampled(e.numel()))
    sample = torch.stack([x.flatten()[at] for x in (size, error, other)], 1).tolist()
    return whole, families, sorted(x for x in sample if x[0])


def quantile(values, share):
    values = sorted(values)
    return values[int(share * (len(values) - 1))] if values else 0.0


def bands_of(sample):
    count = min(BANDS, len(sample) // 8)
    cuts = [i * len(sample) // max(count, 1) for i in range(count + 1)]
    bands = [sample[cuts[i] : cuts[i + 1]] for i in range(count)]
    medians = [[quantile(x, 0.5) for x in zip(*band, strict=True)] for band in bands]
    return [
        Part(len(band), *middle, 0, 0, (-1, band[0][0], band[-1][0]))
        for band, middle in zip(bands, medians, strict=True)
    ]


def ratio(finding):
    error, _, unit, *_ = finding
    return error / unit if unit else math.inf if error else 0.0


def allowed(baseline, rounding, floor, count, precision):
    """What the baseline's error counts as."""
    few = 1 / max(count, 1)
    if 0 < precision.eps < 1e-6:
        room, least, most = 3 + 12 * few, 2 + 30 * few, 32 + 1000 * few
    else:
        room, least, most = 1 + 3 * few, floor + few * (1 - floor), 4
    return max(baseline, least * rounding, min(room * baseline, most * rounding))


def nearly_largest(values):
    return sorted(values)[-1 - min(3, len(values) // 16)] if values else 0.0


def judge_parts(parts, precision, has_baseline, largest=False):
    sizes = [x.size for x in parts if x.size]
    median, upper = quantile(sizes, 0.5), nearly_largest(sizes)

    def has_cancelled(part):
        return 16 * precision.eps * part.size <= part.baseline

    if has_baseline and 2 * sum(x.size > 0 and has_cancelled(x) for x in parts) > len(sizes):
        median = upper

    def scale(part):
        return max(part.size, upper if has_cancelled(part) else median, precision.tiny)

    def spread(part, mean, most):
        return part.count * mean / most if most else part.count

    if not has_baseline and largest:
        peak = quantile([x.baseline_largest for x in parts if x.size], 0.5)
        return [
            (x.largest, 0.0, max(x.baseline_largest, peak, precision.tiny), *x.place) for x in parts
        ]
    if not has_baseline:
        return [(x.error, 0.0, max(x.size, median, precision.tiny), *x.place) for x in parts]
    errors = [(x.largest, x.baseline_largest) if largest else (x.error, x.baseline) for x in parts]
    relative = [ratio((own, 0, scale(x))) for x, (_, own) in zip(parts, errors, strict=True)]
    stray = [
        r
        for r, x in zip(relative, parts, strict=True)
        if spread(x, x.baseline, x.baseline_largest) < 2
    ]
    usual = max([nearly_largest(relative), *stray])
    findings = []
    for part, (error, own) in zip(parts, errors, strict=True):
        rounding = precision.eps * scale(part)
        count = spread(part, part.error, part.largest)
        unit = allowed(max(own, usual * scale(part)), rounding, 0.25, math.inf, precision)
        unit = max(unit, 4 * min(precision.eps, 2**-23) * upper if precision.eps else 0.5)
        findings.append((error, own, unit * (1 + 3 / count), *part.place))
    return findings


def widened(findings, slack):
    return [(error, own, unit * slack, *place) for error, own, unit, *place in findings]


def judge(cells, precision, has_baseline):
    whole, families, sample = cells
    *facts, count, size, error, other, norm, error_norm, other_norm = whole
    l2, other_l2 = (ratio((x, 0, norm)) for x in (error_norm, other_norm))
    largest, relative = (error, other, size), (l2, other_l2, 1.0)
    if has_baseline:
        few = 2 * (norm / size) ** 2 - 1 if size else count
        rounding = precision.rounding(size)
        largest = (error, other, allowed(other, rounding, WORST_ERROR, few, precision))
        rms = norm / math.sqrt(count) if size else 0
        rounding = precision.rounding(rms) / rms if size else math.inf
        relative = (l2, other_l2, allowed(other_l2, rounding, 0.25, few, precision))
    slices, peaks, middles, evened = [], [], [], 0.0
    slack = (2, 2, 1.1, 2) if has_baseline else (1, 1, 1, 1)
    for parts in filter(None, families):
        found = judge_parts(parts, precision, has_baseline)
        slices += found
        middles.append(sorted(found, key=ratio)[(len(found) - 1) // 2])
        evened = max(evened, math.hypot(*map(ratio, found)) / math.sqrt(len(found)))
        peaks += judge_parts(parts, precision, has_baseline, largest=True)
    bands = judge_parts(bands_of(sample), precision, has_baseline)
    kinds = map(widened, (slices, peaks, middles, bands), slack)
    worst = [max(kind, key=ratio, default=NOTHING) for kind in kinds]
    typical = quantile([x[0] for x in sample], 0.5)
    return (*facts, size, typical, evened), [largest, relative, *worst]
