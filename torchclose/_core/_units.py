# mypy: ignore-errors
# ruff: noqa
from typing import NamedTuple
import torch


class Slice(NamedTuple):
    rms: float
    dim: int
    start: int
    stop: int
    elements: int


class InUnits(NamedTuple):
    largest: float
    nonfinite: int
    whole: Slice
    slices: tuple


def in_units(a, e, u, least_in_slice=1):
    a = a.to(e.dtype)
    fin = a.isfinite() & e.isfinite()
    bad = ~fin & ~((a == e) | (a.isnan() & e.isnan()))
    z = ((a - e).abs().double() / u).where(fin & (a != e), 0)
    sq = z.square()
    sl = []
    for d in range(z.dim()):
        n = z.numel() // z.shape[d]
        if n >= least_in_slice:
            m = sq.movedim(d, 0).flatten(1).mean(1).sqrt()
            i = int(m.argmax())
            sl.append(Slice(float(m[i]), d, i, i + 1, n))
    return InUnits(
        float(z.max()),
        int(bad.sum()),
        Slice(float(sq.mean().sqrt()), -1, 0, 0, z.numel()),
        tuple(sl),
    )
