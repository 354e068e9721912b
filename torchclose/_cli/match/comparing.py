"""Compares one entry of A with one of B."""

import math
import os
import threading
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from tqdm import tqdm

from ..._core.comparison import Comparison, compare_under
from ..._core.indexing import unravel
from ..._core.operators import allclose
from ..._core.text import counted
from ..._core.tolerance import Tolerance
from ..._explain.diagnosis import diagnose, swap_line
from ..._weights.layouts import WeightLayout, layout_between
from ..read.entries import (
    Array,
    Dequantized,
    Entry,
    Opaque,
    Trouble,
    bytes_of,
    dtype_of,
    loaded,
    one_line,
    rearranged,
    values_of,
)
from ..read.sparse import Sparse, stored_places
from .flags import Flags
from .tolerance import EXACT, NearMiss, near_miss, tolerance_of

NEEDS_DEQUANTIZING = "quantized. To compare the values, add --dequantize"
_NAMES = ("A", "B")
_CODES = {"int8", "uint8", "int16", "uint16", "int32", "uint32"}
_T = TypeVar("_T")


@dataclass(frozen=True)
class Pair:
    """The verdict on one tensor of A against one of B. It holds none of their elements.

    `key` is B's. `shapes` and `dtypes` are A's and then B's. `entries` can read the two again.
    """

    key: str
    entries: tuple[Entry, Entry]  # both in B's layout
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    dtypes: tuple[str, str]
    close: bool = False
    tolerance: Tolerance = EXACT  # of an atol for each element, only the largest
    comparison: Comparison | None = None  # only where the values differ
    diagnosis: tuple[str, ...] = ()
    near_miss: NearMiss | None = None
    layout: WeightLayout = field(default_factory=WeightLayout)  # what makes A from B
    by_bytes: bool = False
    is_dequantized: bool = False
    key_in_a: str | None = None  # where `key` is only B's

    @property
    def is_as_stored(self) -> bool:
        """Whether a side is quantized in a known scheme, and was compared without --dequantize."""
        return not self.is_dequantized and any(
            x.dequantize and not x.unknown_scheme for x in self.entries
        )

    def rank(self) -> tuple[bool, bool, int, float]:
        """Sorts the worst first: by shapes, then NaN and infinity, then the relative error."""
        if self.comparison is None:
            return self.close, self.shapes[0] == self.shapes[1], 0, 0
        return False, True, -self.comparison.nonfinite_mismatches, -self.comparison.relative_l2


@dataclass(frozen=True)
class Skipped:
    """A tensor or a file that could not be compared, and why. It never counts as close."""

    key: str
    cause: str


class _NeedsDequantizing(Exception):
    """The two sides are stored so differently that only their dequantized values compare."""

    pass


def with_progress(items: Collection[_T], task: str) -> Iterable[_T]:
    """Iterates with a progress bar, if standard error is a terminal."""
    # Its own lock is a semaphore, of which Python 3.14 warns after a Ctrl-C.
    tqdm.set_lock(threading.RLock())
    shown: Iterable[_T] = tqdm(
        items, task, unit="tensor", leave=False, disable=not (items and os.isatty(2))
    )
    return shown


def operands_of(a: Array, b: Array) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives two arrays of numbers as dense tensors.

    Of two sparse ones it gives only the elements that either of them stores.
    """
    if isinstance(a, Sparse) and isinstance(b, Sparse):
        places = stored_places(a, b)
        return a.at(places), b.at(places)
    x, y = (side.dense() if isinstance(side, Sparse) else values_of(side) for side in (a, b))
    assert x is not None and y is not None
    return x, y


def _check_for_codes(a: Array, b: Array) -> None:
    """Raises ValueError for a matrix of integers that differs from one of real numbers.

    Those integers are codes, whose scales were not found.
    """
    for codes, other in (a, b), (b, a):
        is_real = isinstance(other, Dequantized) or dtype_of(other).startswith(("float", "bfloat"))
        is_matrix = isinstance(codes, torch.Tensor) and codes.dim() > 1
        if is_matrix and dtype_of(codes) in _CODES and is_real:
            raise ValueError(f"it is {dtype_of(codes)}, with no scales that diff knows")


def _without_tensors(tolerance: Tolerance) -> Tolerance:
    """Replaces an atol for each element by its largest, so that a `Pair` keeps no tensor."""
    if (each := tolerance.atol_tensor) is None:
        return tolerance
    return tolerance._replace(atol=float(each.max()) if each.numel() else 0.0, atol_tensor=None)


def _among_all(pair: Pair, found: Comparison, places: torch.Tensor) -> Pair:
    """Restates the comparison of two sparse tensors' stored elements for their whole shape."""
    shape, lines = pair.shapes[1], [f"They store {counted(len(places), 'element')} between them."]
    if (worst := found.worst_index) is not None:
        worst = unravel(int(places[worst]), shape)
        lines.append(f"The worst is at {worst}.")
    found = replace(found, numel=math.prod(shape), worst_index=worst)
    return replace(pair, comparison=found, diagnosis=(" ".join(lines),))


def _by_values(pair: Pair, a: Array, b: Array, flags: Flags) -> Pair:
    """Completes the pair by comparing the numbers as they lie."""
    if a.shape != b.shape and (isinstance(a, Sparse) or isinstance(b, Sparse)):
        return pair
    x, y = operands_of(a, b)
    tolerance = tolerance_of(a, b, pair.entries, flags)
    close = x.shape == y.shape and bool(allclose(x, y, *tolerance))
    pair = replace(pair, close=close, tolerance=_without_tensors(tolerance))
    if close:
        return pair
    if x.shape != y.shape:
        return replace(pair, diagnosis=tuple(swap_line(x, y, tolerance, _NAMES)))
    found = compare_under(x, y, tolerance)
    pair = replace(pair, comparison=found, near_miss=near_miss(a, b, found, pair.entries))
    if isinstance(a, Sparse) and isinstance(b, Sparse):
        return _among_all(pair, found, stored_places(a, b))
    if not flags.diagnoses:
        return pair
    was_given = flags.rtol is not None or flags.atol is not None
    diagnosis = diagnose(x, y, tolerance, found, _NAMES, tolerance_was_given=was_given)
    return replace(pair, diagnosis=tuple(diagnosis.pattern))


def _in_any_layout(pair: Pair, a: Array, b: Array, flags: Flags) -> Pair:
    """Completes the pair like `_by_values`, but undoes a transposition or permutation of A."""
    x, y, (in_a, in_b) = values_of(a), values_of(b), pair.entries
    if x is None or y is None:
        return _by_values(pair, a, b, flags)
    if (as_it_is := _by_values(pair, a, b, replace(flags, diagnoses=False))).close:
        return as_it_is
    if layout := layout_between(x, y, not (in_a.has_fixed_rows or in_b.has_fixed_rows)):
        entries, shapes = (in_a.rearranged(layout.undo), in_b), (pair.shapes[1],) * 2
        turned = replace(pair, entries=entries, shapes=shapes, layout=layout)
        return _by_values(turned, rearranged(a, layout.undo), b, flags)
    return _by_values(pair, a, b, flags) if flags.diagnoses else as_it_is


def _by_bytes(pair: Pair, a: torch.Tensor, b: torch.Tensor, caveat: str) -> Pair:
    """Completes the pair by comparing bytes. With a `caveat`, other bytes raise ValueError."""
    if len(a) != len(b):
        finding = f"A has {len(a)} bytes and B has {len(b)}"
    elif allclose(a, b, 0, 0):
        return replace(pair, close=True, by_bytes=True)
    else:
        finding = f"{compare_under(a, b, EXACT).mismatches} of {len(a)} bytes differ"
    if caveat:
        raise ValueError(f"{finding}, which does not prove that the values do, and {caveat}")
    return replace(pair, diagnosis=(f"{finding}.",), by_bytes=True)


def _compared(pair: Pair, a: Array, b: Array, flags: Flags) -> Pair:
    """Completes the pair by values or by bytes, whichever the two arrays allow.

    It raises ValueError or `_NeedsDequantizing` if neither gives a verdict.
    """
    entries, is_one_dtype = pair.entries, pair.dtypes[0] == pair.dtypes[1]
    is_one_shape, is_dtype_wrong = a.shape == b.shape, flags.check_dtype and not is_one_dtype
    is_packed = [x.is_packed and not (flags.dequantize and x.dequantize) for x in entries]
    if any(is_packed) and is_one_dtype and not is_one_shape:
        return replace(pair, by_bytes=True)
    if all(is_packed) or (any(is_packed) and is_one_dtype):
        data = bytes_of(a), bytes_of(b)
        if len(data[0]) == len(data[1]):  # a wider dtype stores the same codes in another shape
            return _by_bytes(replace(pair, shapes=(pair.shapes[1],) * 2), *data, "")
    if any(x.dequantize for x in entries) and not flags.dequantize and not is_one_dtype:
        if is_dtype_wrong or not (is_one_shape or any(is_packed) or flags.by_content):
            return pair
        if unknown := entries[0].unknown_scheme or entries[1].unknown_scheme:
            raise ValueError(unknown)
        raise _NeedsDequantizing
    if opaque := [array for array in (a, b) if isinstance(array, Opaque)]:
        # Two elements packed into one halve a shape, so across dtypes it proves nothing.
        if not is_one_dtype and not is_dtype_wrong:
            reason = opaque[0].caveat or f"{opaque[0].dtype} is compared only by its bytes"
            raise ValueError(f"it is {pair.dtypes[0]} in A and {pair.dtypes[1]} in B, and {reason}")
        if is_dtype_wrong or not is_one_shape:
            return replace(pair, by_bytes=True)
        return _by_bytes(pair, bytes_of(a), bytes_of(b), opaque[0].caveat)
    pair = (_in_any_layout if flags.by_content else _by_values)(pair, a, b, flags)
    if flags.dequantize and not pair.close and not is_dtype_wrong:
        _check_for_codes(a, b)
    return pair


def compare_pair(x: str, in_a: Entry, y: str, in_b: Entry, flags: Flags) -> Pair | Skipped:
    """Reads and compares the entries `in_a` and `in_b`, whose keys are `x` and `y`.

    Whatever keeps the two from being read or judged gives a `Skipped`, with the cause.
    """
    if flags.dequantize:
        in_a, in_b = in_a.dequantized(), in_b.dequantized()
    try:
        with loaded(in_a, flags.device) as a, loaded(in_b, flags.device) as b:
            pair = Pair(
                y,
                (in_a, in_b),
                (tuple(a.shape), tuple(b.shape)),
                (dtype_of(a), dtype_of(b)),
                is_dequantized=isinstance(a, Dequantized) or isinstance(b, Dequantized),
                key_in_a=None if x == y else x,
            )
            pair = _compared(pair, a, b, flags)
    except _NeedsDequantizing:
        return Skipped(y, NEEDS_DEQUANTIZING)
    except Trouble as trouble:
        return Skipped(y, str(trouble))
    except (ValueError, RuntimeError, MemoryError) as error:
        return Skipped(y, f"{in_a.path} and {in_b.path}: {one_line(error)}")
    is_dtype_wrong = flags.check_dtype and pair.dtypes[0] != pair.dtypes[1]
    return replace(pair, close=False, near_miss=None) if is_dtype_wrong else pair


def compare_again(pair: Pair, flags: Flags, layout: WeightLayout | None = None) -> Pair | Skipped:
    """Reads and compares a pair once more. With a `layout`, that is undone on A first."""
    in_a, in_b = pair.entries
    in_a = in_a.rearranged(layout.undo) if layout else in_a
    flags = replace(flags, by_content=False, dequantize=pair.is_dequantized)
    return compare_pair(pair.key, in_a, pair.key, in_b, flags)
