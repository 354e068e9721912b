"""The measure of accuracy in plain PyTorch and Python, from whole tensors in float64."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from torchclose._core.accuracy import Accuracy, Finding

NOTHING = Finding(0.0, 0.0, 0.0)


class Figures(NamedTuple):
    size: float
    error: float
    baseline: float


class Part(NamedTuple):
    count: float
    usual: Figures
    largest: Figures
    place: tuple

    def spread(self, name):
        largest = getattr(self.largest, name)
        return self.count * getattr(self.usual, name) / largest if largest else self.count


def _median(values):
    return sorted(values)[(len(values) - 1) // 2] if values else 0.0


def _nearly_largest(values):
    return sorted(values)[-1 - min(3, (len(values) + 12) // 16)] if values else 0.0


def _ratio(x, y):
    return Finding(x, 0.0, y).ratio


def _rms(values):
    top = values.max().item() if values.numel() else 0.0
    return top * (values / top).square().mean().sqrt().item() if top else 0.0


def _slice_width(size, numel):
    in_each = numel // size
    least = max(min(32, numel // 16), min(16384, numel // 1024)) if in_each < 32 else 1
    widths = (1 << shift for shift in range(63))
    return next(x for x in widths if x * in_each >= least and -(-size // x) <= 32768)


def _slices(counted, figures, dim):
    """`figures` has the size and the two errors along its first dimension."""
    size = counted.shape[dim] if dim >= 0 else 1
    width = _slice_width(size, counted.numel())

    def binned(x):
        rows = (x.movedim(dim, 0) if dim >= 0 else x).reshape(size, -1)
        return F.pad(rows, (0, 0, 0, -size % width)).reshape(-(-size // width), -1)

    counts = binned(counted.double()).sum(1)
    means = torch.stack([binned(x).sum(1) / counts for x in figures], 1).tolist()
    maxima = torch.stack([binned(x).amax(1) for x in figures], 1).tolist()
    return [
        Part(
            n, Figures(*means[i]), Figures(*maxima[i]), (dim, i * width, min(size, (i + 1) * width))
        )
        for i, n in enumerate(counts.tolist())
        if n
    ]


def _sample(figures):
    numel = figures[0].numel()
    count = min(numel, 1024)
    starts = [i * numel // max(count, 1) for i in range(count + 1)]
    mixed = (((i * i + 1) * 0x9E3779B97F4A7C15 % 2**64) >> 16 for i in range(count))
    at = [starts[i] + x % (starts[i + 1] - starts[i]) for i, x in enumerate(mixed)]
    elements = (Figures(*x) for x in figures.reshape(3, numel)[:, at].T.tolist())
    return sorted((x for x in elements if x.size), key=lambda x: x.size)


def _bands(sample):
    count = min(16, len(sample) // 8)
    bands = (
        sample[i * len(sample) // count : (i + 1) * len(sample) // count] for i in range(count)
    )
    return [
        Part(
            len(band),
            Figures(*map(_median, zip(*band, strict=True))),
            Figures(0, 0, 0),
            (-1, band[0].size, band[-1].size),
        )
        for band in bands
    ]


def _counted_as(error, rounding, least, count, eps):
    few = 1 / max(count, 1)
    if 0 < eps < 1e-6:
        room, least, most = 3 + 12 * few, 2 + 30 * few, 32 + 1000 * few
    else:
        room, least, most = 1 + 3 * few, least + few * (1 - least), 4
    return max(error, least * rounding, min(room * error, most * rounding))


def _against_sizes(parts, kind, precision, _room):
    least = max(_median([getattr(x, kind).size for x in parts if x.usual.size]), precision.tiny)
    figures = [getattr(x, kind) for x in parts]
    return [
        Finding(own.error, 0.0, max(own.size, least), *x.place)
        for x, own in zip(parts, figures, strict=True)
    ]


def _against_baseline(parts, kind, precision, room):
    def has_cancelled(part):
        is_peaked = part.count >= 16 and part.spread("size") < 4
        return is_peaked or 16 * precision.eps * part.usual.size <= part.usual.baseline

    sized = [x for x in parts if x.usual.size]
    upper = _nearly_largest([x.usual.size for x in sized])
    typical = _median([x.usual.size for x in sized])
    if 2 * sum(map(has_cancelled, sized)) > len(sized):
        typical = upper

    def scale(part):
        least = upper if has_cancelled(part) else typical
        return max(part.usual.size, least, precision.tiny)

    def relative(part):
        return _ratio(getattr(part, kind).baseline, scale(part))

    stray = [relative(x) for x in parts if x.spread("baseline") < 2.5]
    elsewhere = max([_nearly_largest(list(map(relative, parts))), *stray])
    large = _nearly_largest([getattr(x, kind).size for x in sized])
    noise = 4 * min(precision.eps, 2**-23) * large if precision.eps else 0.5

    def finding(part):
        own = getattr(part, kind)
        borrowed = max(own.baseline, elsewhere * scale(part) if scale(part) else 0)
        unit = _counted_as(borrowed, precision.eps * scale(part), 0.25, math.inf, precision.eps)
        unit = max(unit, noise) * (1 + 3 / part.spread("error")) * room
        return Finding(own.error, own.baseline, unit, *part.place)

    return list(map(finding, parts))


def _whole(ordinary, precision, has_baseline):
    largest = Figures(*F.pad(ordinary, (0, 1)).amax(1).tolist())
    rms = Figures(*map(_rms, ordinary))
    l2, other_l2 = _ratio(rms.error, rms.size), _ratio(rms.baseline, rms.size)
    if not has_baseline:
        return largest.size, Finding(largest.error, 0.0, largest.size), Finding(l2, 0.0, 1.0)
    count, eps = 2 * ordinary.shape[1] * _ratio(rms.size, largest.size) ** 2 - 1, precision.eps
    unit = _counted_as(largest.baseline, precision.rounding(largest.size), 0.5, count, eps)
    l2_unit = math.inf
    if largest.size:
        l2_unit = _counted_as(other_l2, precision.rounding(rms.size) / rms.size, 0.25, count, eps)
    findings = Finding(largest.error, largest.baseline, unit), Finding(l2, other_l2, l2_unit)
    return largest.size, *findings


def accuracy_of(actual, expected, baseline, mask, equal_nan, precision):
    tensors = actual, expected, actual if baseline is None else baseline
    wide = torch.complex128 if any(x.is_complex() for x in tensors) else torch.float64
    a, e, b = torch.broadcast_tensors(*(x.to(wide) for x in tensors))
    selected = (torch.tensor(True) if mask is None else mask).expand(e.shape)

    def nonfinite(x):
        same = (x == e) | (x.isnan() & e.isnan() & equal_nan)
        return int((selected & ~same & ~(x.isfinite() & e.isfinite())).sum())

    finite = selected & a.isfinite() & e.isfinite() & b.isfinite()
    size, error, other = figures = torch.stack([e, a - e, b - e]).abs()
    is_fill = finite & (e.real <= -900) & (error.maximum(other) <= max(precision.eps, 2**-6) * size)
    is_fill &= not (wide.is_complex or actual.dtype == expected.dtype == torch.int64)
    counted, apart = finite & ~is_fill, is_fill & (size <= 2.0**400)
    has_baseline = baseline is not None
    rest, fills = size[finite & ~apart], size[apart]
    is_mask = len(fills) > 0 and _rms(fills) >= max(16 * _rms(rest), 4 * F.pad(rest, (0, 1)).max())
    if is_mask and not has_baseline:
        is_mask = _rms(fills) >= 9000 or fills.max() <= 1.05 * _rms(fills)
    left_out, (largest_size, *whole) = 0, _whole(figures[:, finite], precision, has_baseline)
    if is_mask and _rms(rest):
        size_without, *without = _whole(figures[:, finite & ~apart], precision, has_baseline)
        first = 0 if has_baseline else 1
        if max(x.ratio for x in without[first:]) >= max(x.ratio for x in whole[first:]):
            left_out, largest_size, whole = len(fills), size_without, without

    lack_the_right = not has_baseline and not is_mask and len(fills) > len(rest)
    figures = figures.where(counted, 0)
    judged = _against_baseline if has_baseline else _against_sizes
    dims = [d for d, n in enumerate(e.shape) if n > 1] or [-1]
    dims = dims if e.numel() and not lack_the_right else []
    slices, largest, middles, evened = [], [], [], 0.0
    for parts in filter(None, (_slices(counted, figures, d) for d in dims)):
        slices += judged(parts, "usual", precision, 2)
        largest += judged(parts, "largest", precision, 2)
        by_ratio = sorted(judged(parts, "usual", precision, 1.1), key=lambda x: x.ratio)
        middles.append(by_ratio[(len(parts) - 1) // 2])
        ratios = [x.ratio for x in judged(parts, "usual", precision, 1)]
        evened = max(evened, math.hypot(*ratios) / math.sqrt(len(parts)))
    sample = _sample(figures)
    bands = [] if lack_the_right else _bands(sample)
    kinds = slices, largest, middles, judged(bands, "usual", precision, 2)
    return Accuracy(
        int(selected.sum()),
        nonfinite(a),
        nonfinite(b) if has_baseline else 0,
        largest_size,
        _median([x.size for x in sample]),
        evened,
        left_out,
        *whole,
        *(max(kind, key=lambda x: x.ratio, default=NOTHING) for kind in kinds),
    )
