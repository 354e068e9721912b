"""Moves that have a name: a shift, reordered slices, another order of dimensions or row stride.

Each is a map from a position of actual to the position of expected whose value it holds. Thousands
of maps are tried on a few elements, and the best on the whole area.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from .. import thresholds
from ..boxes import (
    Box,
    along,
    few,
    indices_of,
    positions_in,
    row_major_strides,
    scattered,
    spread,
    volume,
)
from ..explanation import Cause
from .area import SearchArea

Order = tuple[int, ...]


def orders(shape: Sequence[int]) -> list[Order]:
    """Returns other orders of the dimensions, the simplest first. Those of size 1 do not move."""
    dims = [dim for dim, size in enumerate(shape) if size > 1]
    found = []
    for i, j in itertools.combinations(range(len(dims)), 2):
        found.append([*dims[:i], dims[j], *dims[i + 1 : j], dims[i], *dims[j + 1 :]])
    for i, j in itertools.permutations(range(len(dims)), 2):
        found.append([*dims[:i], *dims[i + 1 :]])
        found[-1].insert(j, dims[i])
    if len(dims) <= thresholds.FULLY_PERMUTED:
        found += map(list, itertools.islice(itertools.permutations(dims), 1, None))
    moves = (dict(zip(dims, order, strict=True)) for order in found)
    return list(dict.fromkeys(tuple(move.get(d, d) for d in range(len(shape))) for move in moves))


class _Addressing(NamedTuple):
    """Splits a position into digits by one set of strides, and joins them by another."""

    split: Sequence[int]
    limits: Sequence[int]  # a larger digit lies in padding, which has no source
    join: Sequence[int]
    is_written: bool  # or else read
    order: Order = ()
    stride: int = 0


def _addressings(shape: Sequence[int], with_strides: bool) -> Iterator[_Addressing]:
    strides, numel = row_major_strides(shape), math.prod(shape)
    for order in orders(shape):
        sizes = [shape[dim] for dim in order]
        stored = row_major_strides(sizes)
        yield _Addressing(stored, sizes, [strides[dim] for dim in order], True, order)
        by_dim = [stored[order.index(dim)] for dim in range(len(shape))]
        yield _Addressing(strides, shape, by_dim, False, order)
    if with_strides and len(shape) > 1 and min(shape[-2:]) > 1:
        rows, columns = shape[-2:]
        near = range(columns - thresholds.STRIDES, columns + thresholds.STRIDES + 1)
        padded = (-(-columns // n) * n for n in thresholds.PADDINGS)
        scaled = (
            x for n in range(2, thresholds.STRIDE_FACTOR + 1) for x in (columns * n, columns // n)
        )
        steps = dict.fromkeys([*near, *shape, *padded, *scaled])
        # Either the rows run on through all matrices, or each matrix starts in its own place.
        for span, step in itertools.product(dict.fromkeys([numel, rows * columns]), steps):
            is_near = max(step, columns) <= thresholds.STRIDE_FACTOR * min(step, columns)
            if is_near and step != columns:
                limits = numel // span, span // columns, columns
                yield _Addressing((span, step, 1), limits, (span, columns, 1), True, stride=step)
                yield _Addressing((span, columns, 1), limits, (span, step, 1), False, stride=step)


def _sources(maps: Sequence[_Addressing], positions: torch.Tensor, numel: int) -> torch.Tensor:
    """Returns the source of each position under each map, in a row for each map, or -1 for none."""
    rank = max(len(each.split) for each in maps)
    table = [[[*x, *[1] * (rank - len(x))] for x in each[:3]] for each in maps]
    sources, is_valid, rest = positions * 0, positions >= 0, positions
    for split, limit, join in positions.new_tensor(table).permute(2, 1, 0)[..., None]:
        digit, rest = rest // split, rest % split
        sources, is_valid = sources + digit * join, is_valid & (digit < limit)
    return sources.where(is_valid & (sources < numel), -1)


@functools.lru_cache(8)
def _probed(box: Box, shape: Sequence[int]) -> tuple[list[_Addressing], torch.Tensor, torch.Tensor]:
    """Returns the maps within a box, some positions, and where each map finds their values."""
    sizes, count = list(map(len, box)), volume(box)
    maps = list(_addressings(sizes, count == math.prod(shape)))
    # Most probes lie early in the first matrix, where every stride still reaches.
    early = scattered(thresholds.MORE_PROBES, math.prod(sizes[-2:]) // thresholds.STRIDE_FACTOR + 1)
    local = torch.cat([scattered(thresholds.PROBES, count), early])
    sources = _sources(maps, local, count) if maps else local[None]
    sources = positions_in(box, shape, sources).where(sources >= 0, -1)
    return maps, positions_in(box, shape, local)[:, None], sources.T.contiguous()


@functools.lru_cache(8)
def _shifts(shape: Sequence[int]) -> torch.Tensor:
    """Returns all shifts as rows of dimensions, distances, sizes and strides, short ones first."""
    tables = []
    for dim, (size, stride) in enumerate(zip(shape, row_major_strides(shape), strict=True)):
        count = torch.arange(1, min(size, 2 * thresholds.REACH), device="cpu")
        distances, zeros = (count + 1) // 2 * (count % 2 * 2 - 1), count * 0
        tables.append(torch.stack([zeros + dim, distances, zeros + size, zeros + stride]))
    return torch.cat(tables, 1)


def distances(area: SearchArea, targets: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
    """Returns how far actual at `targets` is from expected at `sources`.

    The distance runs from 0 for equal values to 1 for values that are not close.
    """
    rtol, atol = area.matching
    wanted = area.wide(area.operands.take(area.operands.actual, targets))
    apart = (area.wide(area.expected_at(sources)) - wanted).abs()
    return apart.div_(wanted.abs().mul_(rtol).add_(atol + 1e-38)).nan_to_num_(1).clamp_(max=1)


def _exceptions(area: SearchArea, targets: torch.Tensor, sources: torch.Tensor) -> int | None:
    """Counts the targets that their sources do not explain, or returns None if the map fails.

    Targets that have no source are left out.
    """
    if sources.min() < 0:
        targets, sources = targets[sources >= 0], sources[sources >= 0]
    claimed = area.expected_at(sources)
    return area.exceptions(area.operands.at(targets), claimed, area.evidence)


def _addressed(area: SearchArea, found: _Addressing) -> Cause | None:
    box, local = area.reordered, scattered(thresholds.CHECKED, volume(area.reordered))
    sources = _sources([found], local, volume(box))[0]
    targets, moved = (positions_in(box, area.shape, x) for x in (local, sources))
    if (exceptions := _exceptions(area, targets, moved.where(sources >= 0, -1))) is None:
        return None
    ending = area.ending(exceptions, [box])
    if found.stride:
        verb = "written" if found.is_written else "read"
        how = f"{verb} with a row stride of {found.stride} in place of {area.shape[-1]}"
        how += ", as far as that reaches" * (int(sources.min()) < 0)
        return Cause("stride", (), found.stride, area.claim(how) + ending)
    keeps_shape = list(found.limits) == list(map(len, box))
    verb = "read as if stored " if not found.is_written else "" if keeps_shape else "written "
    how = verb + area.namer.order(found.order)
    return Cause("layout", found.order, None, area.claim(how) + ending)


def _shift(area: SearchArea, dim: int, distance: int) -> Cause | None:
    size, stride = area.shape[dim], row_major_strides(area.shape)[dim]

    def exceptions_in(boxes: Sequence[Box]) -> int | None:
        targets = spread(boxes, area.shape, thresholds.CHECKED)
        at = targets // stride % size
        return _exceptions(area, targets, targets + ((at - distance) % size - at) * stride)

    # A shift leaves some slices right by luck, so the hull is tried before the boxes. The short
    # way round may be the one that wraps.
    ways = distance, distance - size if distance > 0 else distance + size
    for boxes, by in itertools.product(dict.fromkeys([(area.hull,), tuple(area.boxes)]), ways):
        reached = (along(box, dim, _within(box[dim], by, size + by)) for box in boxes)
        verb, moved = "rolled", list(boxes)
        # The slices that a roll brings round would be this many exceptions to a mere shift.
        ends = abs(by) / size * min(volume(boxes[0]), thresholds.CHECKED)
        exceptions = exceptions_in(boxes) if boxes[0][dim] == range(size) else None
        if exceptions is None or 2 * exceptions >= ends:
            verb, moved = "shifted", [box for box in reached if box[dim]]
            is_most = 2 * sum(map(volume, moved)) >= sum(map(volume, boxes))
            if not is_most or (exceptions := exceptions_in(moved)) is None:
                continue
        how = f"{verb} by {by} along {area.namer.dimension(dim)}"
        return Cause("shift", (dim,), by, area.claim(how) + area.ending(exceptions, moved))
    return None


def _within(run: range, start: int, stop: int) -> range:
    return run[bisect.bisect_left(run, start) : bisect.bisect_left(run, stop)]


def _permutation(area: SearchArea, dim: int) -> Cause | None:
    box, size, stride = area.hull, area.shape[dim], row_major_strides(area.shape)[dim]
    lines = spread([along(box, dim, range(1))], area.shape, thresholds.MORE_PROBES)
    if len(lines) < thresholds.FEWEST_ERRORS:
        return None
    # As many slices as can each be held against every slice of expected.
    most = min(max(thresholds.LOOKUPS // len(lines) // size, thresholds.PROBES), thresholds.SLICES)
    targets = sorted({at for part in area.boxes for at in part[dim][: most + 1]})
    is_partial, targets = len(targets) > most, targets[:most]
    reach = thresholds.LOOKUPS // len(lines) // len(targets)
    first = max(min(targets[len(targets) // 2] - reach // 2, size - reach), 0)
    held, offered = lines.new_tensor(targets), lines.new_tensor(range(size)[first : first + reach])
    lookups = (x[..., None] * stride + lines for x in (held[:, None], offered))
    taken = distances(area, *lookups).sum(2).argmin(1).cpu() + first
    pairs = [pair for pair in zip(targets, taken.tolist(), strict=True) if pair[0] != pair[1]]
    looked_up = along(box, dim, _within(box[dim], 0, targets[-1] + 1))
    positions = spread([looked_up], area.shape, thresholds.CHECKED)
    at = positions // stride % size
    row = torch.searchsorted(held, at)
    sources = (positions + (taken[row] - at) * stride).where(held[row] == at, -1)
    if not pairs or (exceptions := _exceptions(area, positions, sources)) is None:
        return None
    shown, more = area.namer.pairs(dim, pairs)
    text = f"at {shown[0]}, {area.actual_name} holds {area.expected_name}'s {shown[1]}{more}"
    text += area.ending(exceptions, [along(box, dim, range(size))], volume(looked_up))
    text += " (later ones were not looked up)" * is_partial
    return Cause("permutation", (dim,), None, text)


def named_move(area: SearchArea) -> list[Cause]:
    """Finds that actual is expected after a shift, a permutation, or a wrong layout or stride."""
    if not len(area.maybe_moved):
        return []
    shape, probes = area.shape, few(area.maybe_moved, thresholds.PROBES)[:, None]
    maps, targets, sources = _probed(area.reordered, shape)
    dims, shifts, sizes, strides = _shifts(shape)
    at = indices_of(probes[:, 0], shape)[:, dims]
    starts = probes - at * strides  # of the lines through the probes
    # For reordered slices, all probes are moved into the slices of one of them.
    if len(shape) > 1:
        at = torch.stack(torch.broadcast_tensors(at, at[:1], at[-1:]))
    found = distances(area, starts + at * strides, starts + (at - shifts) % sizes * strides)
    scores = list(found.mean(-2).view(-1, len(dims)))
    if maps:
        found = distances(area, targets, sources.clamp(min=0))
        # A probe with no source neither helps a map nor rules it out.
        scores.append(found.masked_fill_((sources < 0).to(found.device), thresholds.ALIKE).mean(0))
    best = torch.stack([x for score in scores for x in score.min(0)]).view(-1, 2).tolist()
    rows = [int(row) if score < thresholds.ALIKE else None for score, row in best]
    if maps and (row := rows.pop()) is not None and (cause := _addressed(area, maps[row])):
        return [cause]
    if (row := rows[0]) is not None:
        dim = int(dims[row])
        slices = sum(map(len, {part[dim] for part in area.boxes}))
        # A few slices from elsewhere are a copy first of all.
        is_few = slices <= max(shape[dim] / 2, thresholds.COPIED_SLICES)
        copies = _permutation(area, dim) if is_few else None
        shift = (
            None
            if copies and slices <= thresholds.COPIED_SLICES
            else _shift(area, dim, int(shifts[row]))
        )
        return list(filter(None, [copies, shift if is_few else shift or _permutation(area, dim)]))
    tried = dict.fromkeys(int(dims[row]) for row in rows if row is not None)
    return list(itertools.islice(filter(None, (_permutation(area, dim) for dim in tried)), 1))
