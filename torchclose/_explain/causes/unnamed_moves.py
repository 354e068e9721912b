"""actual as values of expected from other places, in an order that has no name.

Either all values of some part are still in that part, or runs of actual are found in expected.
"""

import math

import torch

from ..._core.indexing import unravel
from .. import thresholds
from ..boxes import Box, along, few, indices_of, positions_in, volume
from ..explanation import Cause
from ..profile import Term
from .area import SearchArea
from .named_moves import distances


def _crossed_dims(area: SearchArea, box: Box) -> list[int]:
    """Returns the dimensions along which values may have changed places within the box.

    Errors cancel in a part whose values only changed places. The result has the dimensions whose
    slices are no such parts, and is empty unless the box is one.
    """
    sums = area.sums(box)
    mean = sums.total(Term.ABS_ERROR) / volume(box)

    def cancels(dim: int | None) -> bool:
        errors = sums.along(Term.ERROR, dim)
        chance = mean * math.sqrt(volume(box) * len(errors))
        return sum(map(abs, errors)) < thresholds.CANCELLED * chance

    crossed = [dim for dim in sums.dims if not cancels(dim)]
    pooled = [dim for dim in sums.dims if sums.widths[dim] > 1]
    return (crossed or pooled or sums.dims) if cancels(None) or crossed != sums.dims else []


def _halved(box: Box, dims: list[int], limit: int) -> Box:
    """Returns a corner of at most `limit` elements along `dims`, cut at powers of two."""
    while math.prod(len(box[dim]) for dim in dims) > limit:
        dim = max(dims, key=lambda dim: len(box[dim]))
        box = along(box, dim, box[dim][: 1 << (len(box[dim]) - 1).bit_length() - 1])
    return box


def _sorts_alike(area: SearchArea, box: Box, dims: list[int]) -> bool:
    """Whether actual and expected hold the same values along `dims`, in any order.

    Large samples of one distribution nearly sort alike too, but their sums differ by chance.
    """
    local = torch.arange(volume(box), device="cpu").view(list(map(len, box)))
    groups = local.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims))
    groups = groups.reshape(-1, groups.shape[-1])
    pairs = area.operands.at(positions_in(box, area.shape, groups))
    a, b = (area.wide(x).real for x in pairs[:2])
    if pairs.mask is not None:
        a, b = a.where(pairs.mask, 0), b.where(pairs.mask, 0)
    gaps = (a.sort().values - b.sort().values).abs(), a - b, a.abs() - b.abs(), b.abs()
    gap, *leans, size = torch.stack([x.mean() for x in gaps]).abs().tolist()
    rounding = thresholds.ONCE_ROUNDED * area.precision.eps
    noise = size * min(max(rounding, thresholds.LEAST_NOISE), thresholds.MOST_NOISE)
    return bool(gap < noise and max(leans) * math.sqrt(volume(box)) < thresholds.UNEVEN * noise)


def _rearranged(area: SearchArea) -> Cause | None:
    box = area.reordered
    if not (dims := _crossed_dims(area, box)):
        return None
    others = [dim for dim in range(len(box)) if dim not in dims]
    for limit in (thresholds.CHECKED, thresholds.SORTED):
        part = _halved(box, dims, limit)
        part = _halved(part, others, thresholds.CHECKED // math.prod(len(part[d]) for d in dims))
        if _sorts_alike(area, part, dims):
            checked = f" (checked in {area.namer.boxes([part])})" if part != box else ""
            text = (
                f"{area.actual_name} holds {area.expected_name}'s values in another order along "
                f"{area.namer.dimensions(dims)}{area.where([box])}{checked}"
            )
            return Cause("moved", tuple(dims), None, text)
    return None


def _found_runs(area: SearchArea, probes: torch.Tensor) -> Cause | None:
    shape, numel = area.shape, math.prod(area.shape)
    length = min(thresholds.RUN, shape[-1])
    width = min(thresholds.WINDOW, numel)
    if length * area.evidence < math.log(width) + math.log(thresholds.RUNS):
        return None
    columns = probes % shape[-1]
    starts = probes - columns + (columns // length * length).clamp(max=shape[-1] - length)
    # A large tensor is searched at its start, where an index wraps to, and around each run.
    window = torch.arange(width, device="cpu")
    if width < numel:
        # The second half of the window is centred on the run.
        near = (starts - 3 * width // 4).clamp(0, numel - width)
        window = window + near[:, None] * (window >= width // 2)
    run = torch.arange(length, device="cpu")
    values = area.wide(area.operands.at(starts[:, None] + run).actual)
    offered = area.wide(area.expected_at(window))
    lags = range(0, length, 2)
    apart = sum((offered[..., i : width - length + 1 + i] - values[:, i, None]).abs() for i in lags)
    nearest = torch.as_tensor(apart).nan_to_num_(math.inf).argmin(1).cpu()
    sources = window.expand(len(starts), -1).gather(1, nearest[:, None])
    is_found = (distances(area, starts[:, None] + run, sources + run).amax(1) < 1).cpu()
    starts, sources = starts[is_found], sources[is_found, 0]
    if len(starts) < max(thresholds.MOST * len(probes), thresholds.FEWEST_ERRORS):
        return None
    dims = (indices_of(starts, shape) != indices_of(sources, shape)).any(0).nonzero()[:, 0].tolist()
    text = (
        f"{area.actual_name} holds {area.expected_name}'s values from other places"
        f"{area.where()}, in {len(starts)} of {len(probes)} runs of {length} that were looked up: "
        f"the run at {unravel(int(starts[0]), shape)} is from {unravel(int(sources[0]), shape)}"
    )
    return Cause("moved", tuple(dims), None, text)


def unnamed_move(area: SearchArea) -> list[Cause]:
    """Finds that actual holds values of expected from other places, in an order with no name."""
    if not len(area.maybe_moved) or area.sample.keeps_expected(area.wrong):
        return []
    cause = _rearranged(area) or _found_runs(area, few(area.maybe_moved, thresholds.RUNS))
    return [cause] if cause else []
