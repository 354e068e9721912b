"""What the accuracy fold adds up, in plain PyTorch, from whole tensors in float64."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F


class Folded(NamedTuple):
    tallies: tuple  # what is selected, and each result's mismatches with a NaN or an infinity
    fills: list  # of each population: its count, root mean squares and maxima
    rest: list
    sample: list
    slices: list  # for each dimension: each slice's start, stop, count, means and maxima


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
    starts = torch.arange(len(counts)) * width
    columns = [starts, (starts + width).clamp(max=size), counts]
    for x in figures:
        columns += [binned(x).sum(1) / counts, binned(x).amax(1)]
    return torch.stack(columns, 1)[counts > 0]


def _sample(figures):
    numel = figures[0].numel()
    count = min(numel, 1024)
    starts = [i * numel // max(count, 1) for i in range(count + 1)]
    mixed = (((i * i + 1) * 0x9E3779B97F4A7C15 % 2**64) >> 16 for i in range(count))
    at = [starts[i] + x % (starts[i + 1] - starts[i]) for i, x in enumerate(mixed)]
    sample = figures.reshape(3, numel)[:, at]
    return sample[:, sample[0] > 0].sort().values


def _population(figures):
    return [figures.shape[1], *map(_rms, figures), *F.pad(figures, (0, 1)).amax(1).tolist()]


def folded(actual, expected, baseline, mask, fold):
    tensors = actual, expected, actual if baseline is None else baseline
    wide = torch.complex128 if any(x.is_complex() for x in tensors) else torch.float64
    a, e, b = torch.broadcast_tensors(*(x.to(wide) for x in tensors))
    selected = (torch.tensor(True) if mask is None else mask).expand(e.shape)

    def nonfinite(x):
        same = (x == e) | (x.isnan() & e.isnan() & fold.equal_nan)
        return int((selected & ~same & ~(x.isfinite() & e.isfinite())).sum())

    finite = selected & a.isfinite() & e.isfinite() & b.isfinite()
    size, error, other = figures = torch.stack([e, a - e, b - e]).abs()
    low, high, cut = [math.inf] * 3 if fold.fill is None else fold.fill.tolist()
    is_fill = finite & ((size >= cut) | ((low <= size) & (size <= high)))
    is_fill &= error.maximum(other) <= fold.nearness * size
    counted = finite & ~is_fill
    fills = figures[:, is_fill]
    dims = [d for d, n in enumerate(e.shape) if n > 1] or [-1]
    return Folded(
        (int(selected.sum()), nonfinite(a), nonfinite(b)),
        _population(fills * (2.0**400 / fills[0]).clamp(max=1)),
        _population(figures[:, counted]),
        _sample(figures.where(counted, 0)),
        [_slices(counted, figures.where(counted, 0), d) for d in dims],
    )
