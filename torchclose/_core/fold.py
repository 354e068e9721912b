"""Runs a fold over the parts of a tensor, and merges the parts' results.

An operator reads its tensors in one call wherever it can. It needs parts in two cases, which may
occur together: a device with no kernel sends its tensors to the host a bounded piece at a time,
and a rank holds only a shard, which may consist of several stretches of the whole tensor.
"""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from .devices import HOST, device_for, has_kernel
from .indexing import Box, blocks, ravel, unravel, whole

# So many elements of each tensor go to the host at a time. That is at most 32 MiB, and enough for
# the copy to outweigh the wait for it.
PIECE_ELEMENTS = 1 << 21

# For each dimension, the positions of a whole tensor that a smaller one holds, in its own order.
# Rows 2, 3, 6 and 7 of an 8 x 5 matrix are [[range(2, 4), range(6, 8)], [range(5)]].
Held = Sequence[Sequence[range]]

_Result = TypeVar("_Result")


class Part(NamedTuple):
    """A box of a whole tensor, with what an operator needs to read it in one call."""

    arguments: tuple[Any, ...]  # each tensor is 0-d, or is cut to the box
    box: Box  # the part's positions in the whole tensor
    origin: list[int]  # the index of its first element within the box that was asked for
    whole_shape: Sequence[int]


def reading_device(*tensors: torch.Tensor | None) -> torch.device | None:
    """Returns the device on which a fold can read these tensors whole, or None if it needs pieces.

    Tensors that fit in one piece are best moved there once, however many folds follow.
    """
    device = device_for(*tensors)
    if has_kernel(device):
        return device
    return HOST if all(x is None or x.numel() <= PIECE_ELEMENTS for x in tensors) else None


def _shape_of(held: Held) -> list[int]:
    return [sum(map(len, runs)) for runs in held]


def _stretches(runs: Sequence[range], wanted: range) -> list[tuple[range, int]]:
    """Along one dimension, finds the stretches of `wanted` that `runs` hold; at least an empty one.

    Each comes as its indices into `wanted`, and the shift from a whole tensor's position to the
    holder's.
    """
    found, passed = [], 0
    for run in runs:
        if indices := range(*(bisect.bisect_left(wanted, end) for end in (run.start, run.stop))):
            found.append((indices, passed - run.start))
        passed += len(run)
    return found or [(range(0), 0)]


def parts(
    arguments: Sequence[Any], shape: Sequence[int], held: Held | None = None, within: Box = ()
) -> Iterator[Part]:
    """Yields parts that cover each element once. There is at least one, which may be empty.

    The parts are views, unless the device has no kernel. Then they are copies on the host, of at
    most PIECE_ELEMENTS each.

    Args:
        arguments: An operator's arguments. Their tensors broadcast to `shape`, or to the shard.
        shape: The shape of the whole tensor.
        held: The positions that the tensors hold, if they are a shard.
        within: The box of the whole tensor that is wanted; by default, all of it.
    """
    held, within = held or [[run] for run in whole(shape)], within or whole(shape)
    to_host = not has_kernel(device_for(*arguments))

    def cut(value: Any, index: list[slice]) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        view = value.expand(_shape_of(held))[tuple(index)] if value.dim() else value
        return view.cpu() if to_host else view

    for stretches in itertools.product(*map(_stretches, held, within)):
        sizes = [len(indices) for indices, _ in stretches]
        in_pieces = to_host and all(sizes)
        for block in blocks(sizes, PIECE_ELEMENTS) if in_pieces else [tuple(map(slice, sizes))]:
            box, origin, index = [], [], []
            for wanted, (indices, shift), span in zip(within, stretches, block, strict=True):
                run = wanted[indices[span].start : indices[span].stop]
                box.append(run)
                origin.append(indices[span].start)
                index.append(slice(run.start + shift, run.stop + shift, run.step))
            yield Part(tuple(cut(value, index) for value in arguments), tuple(box), origin, shape)


def _nth(runs: Sequence[range], n: int) -> int:
    for run in runs:
        if n < len(run):
            break
        n -= len(run)
    return run[n]


def relocate(positions: torch.Tensor, held: Held, shape: Sequence[int]) -> None:
    """Turns row-major positions in a tensor that holds `held` into those in the whole `shape`.

    It changes the vector in place, and waits for its device. A -1 stands for no element, and stays.
    """
    for row, position in enumerate(positions.tolist()):
        if position >= 0:
            positions[row] = ravel(list(map(_nth, held, unravel(position, _shape_of(held)))), shape)


def fold_over(
    parts: Iterable[Part],
    run: Callable[[Part], _Result],
    merge: Callable[[Iterator[_Result]], _Result],
    positions: Callable[[_Result], torch.Tensor] | None = None,
) -> _Result:
    """Returns what `run` would give for all of the parts together.

    `merge` takes the results one by one, so only one piece is on the host at a time. If a result
    names elements, `positions` gives the view of it that holds their row-major positions in the
    part. Those become positions in the whole tensor before the merge, which waits for the device.
    """

    def result_of(part: Part) -> _Result:
        result = run(part)
        if positions:
            relocate(positions(result), [[side] for side in part.box], part.whole_shape)
        return result

    return merge(map(result_of, parts))
