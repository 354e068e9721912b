"""Parts of a tensor, as the positions that they take along each dimension."""

import itertools
import math
from collections.abc import Sequence

import torch

from .._core.indexing import Box as Box
from .._core.indexing import whole as whole


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def row_major_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def along(box: Box, dim: int, positions: range) -> Box:
    """Returns the box with other positions along one dimension."""
    return (*box[:dim], positions, *box[dim + 1 :])


def as_slices(box: Box) -> tuple[slice, ...]:
    return tuple(
        slice(run[0], run[-1] + 1, run.step if len(run) > 1 and run.step > 1 else None)
        for run in box
    )


def indices_of(positions: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Returns the indices of row-major positions, along a new last dimension."""
    strides, sizes = positions.new_tensor([row_major_strides(shape), shape])
    return positions[..., None].floor_divide(strides).remainder(sizes)


def positions_in(box: Box, shape: Sequence[int], local: torch.Tensor) -> torch.Tensor:
    """Turns row-major positions within a box into those within the whole shape."""
    if volume(box) == math.prod(shape):
        return local
    strides = row_major_strides(shape)
    first = sum(run.start * stride for run, stride in zip(box, strides, strict=True))
    steps = local.new_tensor([run.step * stride for run, stride in zip(box, strides, strict=True)])
    return (indices_of(local, list(map(len, box))) * steps).sum(-1) + first


def scattered(count: int, size: int) -> torch.Tensor:
    """Returns up to `count` distinct numbers below `size`, of which any first few spread evenly.

    They are the same every time, so that a message can be reproduced, and ranks agree.
    """
    golden = round(size * (math.sqrt(5) - 1) / 2)
    step = next(step for step in itertools.count(max(golden, 1)) if math.gcd(step, size) == 1)
    return torch.arange(step, step * (min(count, size) + 1), step, device="cpu") % size


def few(values: torch.Tensor, count: int) -> torch.Tensor:
    """Returns up to `count` of the values, at even distances."""
    return values[:: max(len(values) // count, 1)][:count]


def spread(boxes: Sequence[Box], shape: Sequence[int], count: int) -> torch.Tensor:
    """Returns about `count` row-major positions spread over the boxes, or all if they are fewer."""
    total = sum(map(volume, boxes))
    shares = ((box, scattered(-(-count * volume(box) // total), volume(box))) for box in boxes)
    return torch.cat([positions_in(box, shape, local) for box, local in shares])


def hull(boxes: Sequence[Box]) -> Box:
    """Returns the least box that holds all of the boxes."""
    return tuple(
        runs[0]
        if len(set(runs)) == 1
        else range(min(run[0] for run in runs), max(run[-1] for run in runs) + 1)
        for runs in zip(*boxes, strict=True)
    )


def corner(box: Box, limit: int, dims: Sequence[int]) -> Box:
    """Returns the start of a box: `dims` are cut in their order until `limit` elements are left."""
    for dim in dims:
        kept = len(box[dim]) * limit // volume(box)
        box = along(box, dim, box[dim][: max(kept, 1)])
    return box


def runs_along(boxes: Sequence[Box], dim: int) -> dict[Box, list[range]]:
    """Groups the boxes that differ only along `dim`. A key is empty there."""
    groups: dict[Box, list[range]] = {}
    for box in sorted(boxes, key=lambda box: (box[dim].start % box[dim].step, box[dim].start)):
        groups.setdefault(along(box, dim, range(0)), []).append(box[dim])
    return groups


def gaps(runs: Sequence[range], size: int) -> list[range]:
    """Returns the runs of range(size) that sorted runs of step 1 leave out."""
    stops, starts = [0, *(run.stop for run in runs)], [*(run.start for run in runs), size]
    return [gap for gap in map(range, stops, starts) if gap]


def join_runs(runs: Sequence[range]) -> list[range]:
    """Joins each of sorted runs to the one before it, where it continues that."""
    joined = list(runs[:1])
    for run in runs[1:]:
        last = joined[-1]
        if (
            run.step == last.step
            and run.start <= last[-1] + last.step
            and (run.start - last.start) % run.step == 0
        ):
            joined[-1] = range(last.start, max(run[-1], last[-1]) + 1, run.step)
        else:
            joined.append(run)
    return joined


def merged(boxes: Sequence[Box]) -> list[Box]:
    """Returns the same elements in row-major order, with boxes that continue each other joined."""
    boxes, before = list(boxes), math.inf
    while 1 < len(boxes) < before:
        before = len(boxes)
        for dim in reversed(range(len(boxes[0]))):
            groups = runs_along(boxes, dim).items()
            boxes = [along(rest, dim, run) for rest, runs in groups for run in join_runs(runs)]
    return sorted(boxes, key=lambda box: [run.start for run in box])
