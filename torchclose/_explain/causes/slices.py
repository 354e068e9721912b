"""actual as other slices of expected along one dimension: shifted, reordered or repeated."""

import bisect
import functools
import itertools
from collections.abc import Sequence

import torch

from ..boxes import Box, along, as_slices, corner, row_major_strides, volume
from ..explanation import Cause
from ..operands import take
from ..sample import draws
from ..wording import but_for
from .matching import COPY_LIMIT, PROBES, Matcher

# How far along a dimension a slice's source is looked for, and how many slices are looked up.
_REACH = 2048
_MAX_SLICES = 256
_MAX_RUNS = 12
_SLICE_PROBES = PROBES + 4


@functools.lru_cache(8)
def _moves(shape: tuple[int, ...]) -> tuple[torch.Tensor, ...]:
    """Columns of a dimension, a distance, its size and its stride; the shortest moves first."""
    tables = []
    for dim, (size, stride) in enumerate(zip(shape, row_major_strides(shape), strict=True)):
        count = torch.arange(1, min(size, 2 * _REACH), device="cpu")
        distances = (count + 1) // 2 * (count % 2 * 2 - 1)
        tables.append(
            distances[:, None] * count.new_tensor([0, 1, 0, 0])
            + count.new_tensor([dim, 0, size, stride])
        )
    return tuple(torch.cat(tables).split(1, 1))


def _views(
    matcher: Matcher, target: Box, source: Box
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    mask, at = matcher.mask, as_slices(target)
    return (
        matcher.actual[at],
        matcher.expected[as_slices(source)],
        None if mask is None else mask[at],
    )


def _misses(matcher: Matcher, box: Box, dim: int, targets: range, distance: int) -> int:
    sources = range(targets.start - distance, targets.stop - distance, targets.step)
    return matcher.misses(*_views(matcher, along(box, dim, targets), along(box, dim, sources)))


def _shift(matcher: Matcher, dim: int, distance: int) -> Cause | None:
    scene, size = matcher.scene, matcher.actual.shape[dim]
    # A shift leaves some slices right by luck, so its hull is tried before the boxes.
    for boxes in dict.fromkeys([(scene.hull,), tuple(scene.boxes[:_MAX_RUNS])]):
        ends = (max(distance, 0), size + min(distance, 0))
        cut = (
            along(box, dim, box[dim][slice(*(bisect.bisect_left(box[dim], end) for end in ends))])
            for box in boxes
        )
        moved = [box for box in cut if box[dim]]
        exceptions = sum(_misses(matcher, box, dim, box[dim], distance) for box in moved)
        if not matcher.explains(exceptions, sum(map(volume, moved))):
            continue
        verb, where = "shifted", moved
        if len(boxes) == 1 and boxes[0][dim] == range(size):
            rest = range(distance) if distance > 0 else range(size + distance, size)
            wrapped = _misses(
                matcher, boxes[0], dim, rest, distance - size if distance > 0 else distance + size
            )
            if wrapped <= 0.12 * volume(along(boxes[0], dim, rest)):
                verb, where, exceptions = "rolled", list(boxes), exceptions + wrapped
        how = f"{verb} by {distance} along {scene.geography.dimension(dim)}{scene.where(where)}"
        return Cause("shift", (dim,), distance, scene.claim(how, exceptions))
    return None


def _sources(matcher: Matcher, dim: int, targets: Sequence[int]) -> list[int] | None:
    """For each slice of actual, the slice of expected that a few of its elements match best."""
    box, shape = matcher.scene.hull, matcher.actual.shape
    strides, section = row_major_strides(shape), along(box, dim, range(1))
    bases = []
    for rest in draws(_SLICE_PROBES, volume(section)):
        bases.append(0)
        for run, stride in zip(reversed(section), reversed(strides), strict=True):
            rest, at = divmod(rest, len(run))
            bases[-1] += run[at] * stride
    reach = COPY_LIMIT // len(bases) // len(targets)
    first = max(min(targets[len(targets) // 2] - reach // 2, shape[dim] - reach), 0)
    offered = torch.arange(first, min(first + reach, shape[dim]), device=matcher.actual.device)
    across = matcher.indices(bases)
    wanted = matcher.values(
        matcher.actual, matcher.indices(targets)[:, None] * strides[dim] + across
    )
    distances = matcher.distances(
        wanted[:, None], matcher.values(matcher.expected, offered[:, None] * strides[dim] + across)
    )
    least, rows = distances.min(1)
    return [first + row for row in rows.tolist()] if float(least.mean()) < 0.55 else None


def _permutation(matcher: Matcher, dim: int) -> list[Cause]:
    scene, box = matcher.scene, matcher.scene.hull
    # As many as can each be held against every slice of expected.
    most = min(max(COPY_LIMIT // _SLICE_PROBES // matcher.actual.shape[dim], 8), _MAX_SLICES)
    targets = sorted({at for part in scene.boxes for at in part[dim][: most + 1]})
    is_partial, targets = len(targets) > most, targets[:most]
    if volume(box) < 4 * len(box[dim]) or not (sources := _sources(matcher, dim, targets)):
        return []
    pairs = [
        (target, source)
        for target, source in zip(targets, sources, strict=True)
        if target != source
    ]
    runs = [
        (range(group[0][0], group[-1][0] + 1), group[0][0] - group[0][1])
        for _, found in itertools.groupby(
            enumerate(pairs), lambda e: (e[1][0] - e[0], e[1][0] - e[1][1])
        )
        if (group := [pair for _, pair in found])
    ]
    if len(runs) <= _MAX_RUNS:
        exceptions = sum(_misses(matcher, box, dim, *run) for run in runs)
    else:
        others = [other for other in range(len(box)) if other != dim]
        box = along(
            corner(along(box, dim, range(len(pairs))), COPY_LIMIT, others),
            dim,
            range(matcher.actual.shape[dim]),
        )
        actual, expected, mask = _views(matcher, box, box)
        held, taken = (matcher.indices(side) for side in zip(*pairs, strict=True))
        mask = None if mask is None else _slices(mask, dim, held)
        exceptions = matcher.misses(_slices(actual, dim, held), _slices(expected, dim, taken), mask)
    checked = volume(along(box, dim, range(len(pairs))))
    if not pairs or not matcher.explains(exceptions, checked, 0 if is_partial else 0.5):
        return []
    label = scene.geography.label
    shown = [", ".join(str(pair[side]) for pair in pairs[:6]) for side in (0, 1)]
    if len(pairs) > 6 and len(runs) <= 3:
        shown = [
            ", ".join(f"{run.start - side * by}:{run.stop - side * by}" for run, by in runs)
            for side in (0, 1)
        ]
    more = f", and likewise {len(pairs) - 6} more" * (len(pairs) > 6 and len(runs) > 3)
    more += " (later ones were not looked up)" * is_partial
    section = along(box, dim, scene.operands.box[dim])
    text = (
        f"at {label(dim, shown[0], len(pairs) > 1)}, {scene.actual_name} holds "
        f"{scene.expected_name}'s {label(dim, shown[1], len(pairs) > 1)}{more}"
        f"{scene.where([section])}{but_for(exceptions)}"
    )
    return [Cause("permutation", (dim,), None, text)]


def _slices(tensor: torch.Tensor, dim: int, chosen: torch.Tensor) -> torch.Tensor:
    """As index_select, for every dtype."""
    shape = [len(chosen) if d == dim else size for d, size in enumerate(tensor.shape)]
    before, after = tensor.shape[:dim].numel(), tensor.shape[dim + 1 :].numel()
    outer, inner = (torch.arange(count, device=tensor.device) for count in (before, after))
    positions = (outer[:, None] * tensor.shape[dim] + chosen)[..., None] * after + inner
    return take(tensor, positions).view(shape)


def moved_slices(matcher: Matcher) -> list[Cause]:
    scene, wrong, shape = matcher.scene, matcher.wrong, tuple(matcher.actual.shape)
    dims, distances, sizes, strides = (x.to(matcher.actual.device) for x in _moves(shape))
    positions = matcher.indices([point.position for point in wrong])
    at = matcher.indices([scene.sample.index(point) for point in wrong]).T[dims[:, 0]]
    starts = positions - at * strides  # of the lines through the probes

    def best(wanted: torch.Tensor, targets: torch.Tensor) -> int | None:
        sources = starts + (targets - distances) % sizes * strides
        return matcher.best(wanted, matcher.values(matcher.expected, sources))

    shift = None
    if (row := best(matcher.values(matcher.actual, positions), at)) is not None:
        dim, distance = int(dims[row]), int(distances[row])
        # The short way round may be the one that wraps.
        other = distance - shape[dim] if distance > 0 else distance + shape[dim]
        shift = _shift(matcher, dim, distance) or _shift(matcher, dim, other)
        slices = sum(map(len, {box[dim] for box in scene.boxes}))
        if shift and slices > max(shape[dim] / 2, 2):
            return [shift]
        # A few slices from elsewhere are a copy first of all.
        copies = _permutation(matcher, dim)
        return [*copies, shift] if shift and (slices > 2 or not copies) else copies
    # All probes are moved into the slices of one of them.
    for anchor in (0, len(wrong) // 2):
        targets = at[:, anchor, None]
        if (
            row := best(matcher.values(matcher.actual, starts + targets * strides), targets)
        ) is not None:
            return _permutation(matcher, int(dims[row]))
    return []
