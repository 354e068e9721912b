"""actual as expected in another order of dimensions, or with another row stride."""

import functools
import itertools
import math
from collections.abc import Sequence

import torch

from ..._core.indexing import unravel
from ..boxes import as_slices, row_major_strides, volume
from ..explanation import Cause
from ..sample import draws
from .matching import PROBES, Matcher, reshaped

Order = tuple[int, ...]

# Beyond this many dimensions, only those orders are tried that swap two or move one.
_MAX_FULLY_PERMUTED = 5


def orders(shape: Sequence[int]) -> list[Order]:
    """The simplest first. Dimensions of size 1 stay where they are."""
    dims = [dim for dim, size in enumerate(shape) if size > 1]
    found = []
    for i, j in itertools.combinations(range(len(dims)), 2):
        found.append([*dims[:i], dims[j], *dims[i + 1 : j], dims[i], *dims[j + 1 :]])
    for i, j in itertools.permutations(range(len(dims)), 2):
        found.append([*dims[:i], *dims[i + 1 :]])
        found[-1].insert(j, dims[i])
    if len(dims) <= _MAX_FULLY_PERMUTED:
        found += map(list, itertools.islice(itertools.permutations(dims), 1, None))
    moves = (dict(zip(dims, order, strict=True)) for order in found)
    return list(dict.fromkeys(tuple(move.get(d, d) for d in range(len(shape))) for move in moves))


@functools.lru_cache(8)
def _probes(shape: tuple[int, ...]) -> tuple[list[Order], torch.Tensor, torch.Tensor]:
    """The orders, some row-major positions, and where each order of dimensions puts them."""
    candidates, positions = orders(shape), draws(2 * PROBES, math.prod(shape))
    weights = []
    for order in candidates:
        strides = dict(zip(order, row_major_strides([shape[dim] for dim in order]), strict=True))
        weights.append([strides[dim] for dim in range(len(shape))])
    indices = torch.tensor([unravel(at, shape) for at in positions], device="cpu")
    moved = indices.new_tensor(weights).view(-1, len(shape)) @ indices.T
    return candidates, indices.new_tensor(positions), moved


def layout(matcher: Matcher) -> list[Cause]:
    scene, geography = matcher.scene, matcher.scene.geography
    # Reordering leaves some elements in place, but a single tile can be transposed too.
    box = scene.operands.box if 2 * volume(scene.hull) > volume(scene.operands.box) else scene.hull
    actual, expected, mask = matcher.actual, matcher.expected, matcher.mask
    if box != scene.operands.box:
        at = as_slices(box)
        actual, expected, mask = actual[at], expected[at], None if mask is None else mask[at]
    candidates, positions, moved = _probes(tuple(actual.shape))
    for is_written in (True, False) if candidates else ():
        plain, reordered = (expected, actual) if is_written else (actual, expected)
        row = matcher.best(matcher.values(plain, positions), matcher.values(reordered, moved))
        if row is None:
            continue
        order = candidates[row]
        plain = plain.permute(order)
        view = reshaped(reordered, plain.shape)
        selected = (
            None
            if mask is None
            else reshaped(mask, plain.shape)
            if is_written
            else mask.permute(order)
        )
        if view is None or (selected is None and mask is not None):
            continue
        exceptions = matcher.misses(*((view, plain) if is_written else (plain, view)), selected)
        if matcher.explains(exceptions, view.numel()):
            how = geography.order(order)
            verb = (
                ""
                if plain.shape == actual.shape and is_written
                else "written "
                if is_written
                else "read as if stored "
            )
            text = scene.claim(f"{verb}{how}{scene.where([box])}", exceptions)
            return [Cause("layout", order, None, text)]
    return []


@functools.lru_cache(8)
def _stride_probes(shape: tuple[int, ...]) -> tuple[list[int], torch.Tensor, torch.Tensor]:
    """Likely row strides, some positions in the first matrix, and where each stride puts them."""
    rows, columns = shape[-2:]
    near = range(max(columns - 128, 1), columns + 129)
    padded = (-(-columns // step) * step for step in (256, 512, 1024))
    others = (
        *shape,
        *padded,
        *(columns * n for n in (2, 3, 4)),
        *(columns // n for n in (2, 3, 4)),
    )
    strides = [
        s
        for s in dict.fromkeys([*near, *others])
        if columns <= 4 * s <= 16 * columns and s != columns
    ]
    height, width = max((rows - 1) // 4, 1), max(columns // 4, 1)
    row, column = torch.tensor(
        [divmod(at, width) for at in draws(2 * PROBES, height * width)], device="cpu"
    ).T
    moved = row.new_tensor(strides)[:, None] * (row + 1) + column
    return strides, (row + 1) * columns + column, moved.clamp_(max=math.prod(shape) - 1)


def _restrided(
    tensor: torch.Tensor | None, shape: Sequence[int], span: int, stride: int
) -> torch.Tensor | None:
    """Matrices that begin `span` elements apart, with rows `stride` apart."""
    flat = None if tensor is None else reshaped(tensor, [-1])
    return (
        None
        if flat is None
        else flat.as_strided(shape, [step * flat.stride(0) for step in (span, stride, 1)])
    )


def stride(matcher: Matcher) -> list[Cause]:
    scene, shape = matcher.scene, tuple(matcher.actual.shape)
    if len(shape) < 2 or min(shape[-2:]) < 2 or not scene.is_most:
        return []
    strides, positions, moved = _stride_probes(shape)
    columns, numel = shape[-1], math.prod(shape)
    for is_written in (True, False):
        plain, strided = (
            (matcher.expected, matcher.actual) if is_written else (matcher.actual, matcher.expected)
        )
        row = matcher.best(matcher.values(plain, positions), matcher.values(strided, moved))
        if row is None:
            continue
        step = strides[row]
        width = min(step, columns) if is_written else columns
        # Either the rows run on through all matrices, or each matrix starts in its own place.
        for span in dict.fromkeys([numel, shape[-2] * columns]):
            part = numel // span, min(span // columns, (span - width) // step + 1), width
            steps = (step, columns, step) if is_written else (columns, step, columns)
            tensors = matcher.actual, matcher.expected, matcher.mask
            a, b, mask = (
                _restrided(x, part, span, by) for x, by in zip(tensors, steps, strict=True)
            )
            if a is None or b is None or (mask is None and matcher.mask is not None):
                return []
            exceptions = matcher.misses(a, b, mask)
            if matcher.explains(exceptions, a.numel(), part=0.2):
                reached = f", at the {a.numel()} elements that this reaches" * (a.numel() < numel)
                verb = "written" if is_written else "read"
                how = f"{verb} with a row stride of {step} in place of {columns}{reached}"
                text = scene.claim(how, exceptions)
                return [Cause("stride", (), step, text)]
    return []
