"""Compares one entry of A with one of B."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch
from tqdm import tqdm

from .._core.comparison import Comparison, compare_under
from .._core.operators import allclose
from .._core.precision import precision_of
from .._core.tolerance import Tolerance, tolerance_for
from .._explain.diagnosis import diagnose, swap_line
from .entries import Array, Dequantized, Entry, Opaque, dtype_of, loaded, values_of
from .quantized.bounds import explained

NEEDS_DEQUANTIZING = "quantized. To compare the values, add --dequantize"
_NAMES = ("A", "B")
_EXACT = Tolerance(0.0, 0.0)
_CODES = {"int8", "uint8", "int16", "uint16", "int32", "uint32"}
_T = TypeVar("_T")


@dataclass(frozen=True)
class Flags:
    rtol: float | None
    atol: float | None
    equal_nan: bool
    symmetric: bool
    check_dtype: bool
    dequantize: bool
    by_content: bool
    device: torch.device


@dataclass(frozen=True)
class Pair:
    key: str
    entries: tuple[Entry, Entry]
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    dtypes: tuple[str, str]
    tolerance: Tolerance  # of an atol for each element, only the largest
    close: bool
    comparison: Comparison | None  # only where the values differ
    diagnosis: list[str]
    by_bytes: bool = False
    is_numeric: bool = True
    is_dequantized: bool = False
    key_in_a: str | None = None  # where `key` is only B's

    @property
    def is_as_stored(self) -> bool:
        """Whether it is quantized, and was compared without --dequantize."""
        return not self.is_dequantized and any(
            x.dequantize and not x.unknown_scheme for x in self.entries
        )

    def rank(self) -> tuple[bool, bool, int, float]:
        """Least for the worst: shapes, then NaN and infinity, then the tolerance used."""
        if self.comparison is None:
            return self.close, self.shapes[0] == self.shapes[1], 0, 0
        return False, True, -self.comparison.nonfinite_mismatches, -self.comparison.tolerance_used


class NeedsDequantizing(Exception):
    pass


def with_progress(items: Collection[_T], task: str) -> Iterable[_T]:
    shown: Iterable[_T] = tqdm(
        items, task, unit="tensor", leave=False, disable=not (items and os.isatty(2))
    )
    return shown


def tolerance_of(a: Array, b: Array, entries: tuple[Entry, Entry], flags: Flags) -> Tolerance:
    x, y = values_of(a), values_of(b)
    assert x is not None and y is not None
    rtol = flags.rtol
    atol: torch.Tensor | float | None = flags.atol
    if isinstance(a, Dequantized) or isinstance(b, Dequantized):
        own_rtol, own_atol = explained(a, b)
        rtol, atol = own_rtol if rtol is None else rtol, own_atol if atol is None else atol
        if atol is None:
            dtypes = f"{dtype_of(a)} against {dtype_of(b)}"
            raise ValueError(f"no bound is known for the error of {dtypes}; give --atol")
    elif any(entry.is_factor for entry in entries):
        atol = 0.0 if x.dtype == y.dtype else precision_of(x.dtype, y.dtype).rounding(0)
        rtol = rtol if x.is_floating_point() else 0.0  # an integer scale is an exponent
    return tolerance_for(x, y, rtol, atol, flags.equal_nan, flags.symmetric)


def _check_for_codes(a: Array, b: Array) -> None:
    """Integers that are not the other side's numbers are codes, whose scales were not found."""
    for codes, other in (a, b), (b, a):
        is_real = isinstance(other, Dequantized) or dtype_of(other).startswith(("float", "bfloat"))
        if (
            isinstance(codes, torch.Tensor)
            and codes.dim() > 1
            and dtype_of(codes) in _CODES
            and is_real
        ):
            raise ValueError(f"it is {dtype_of(codes)}, with no scales that diff knows")


def _without_tensors(tolerance: Tolerance) -> Tolerance:
    if (each := tolerance.atol_tensor) is None:
        return tolerance
    return tolerance._replace(atol=float(each.max()) if each.numel() else 0.0, atol_tensor=None)


def _by_values(
    a: torch.Tensor, b: torch.Tensor, tolerance: Tolerance
) -> tuple[bool, Comparison | None, list[str]]:
    if a.shape != b.shape:
        return False, None, swap_line(a, b, tolerance, _NAMES)
    if allclose(a, b, *tolerance):
        return True, None, []
    found = compare_under(a, b, tolerance)
    return False, found, diagnose(a, b, tolerance, found, _NAMES).pattern


def _by_bytes(a: Opaque, b: Opaque) -> tuple[bool, list[str]]:
    if len(a.data) != len(b.data):
        finding = f"A has {len(a.data)} bytes and B has {len(b.data)}"
    elif allclose(a.data, b.data, 0, 0):
        return True, []
    else:
        finding = (
            f"{compare_under(a.data, b.data, _EXACT).mismatches} of {len(a.data)} bytes differ"
        )
    if a.caveat:
        raise ValueError(f"{finding}, which does not prove that the values do, and {a.caveat}")
    return False, [f"{finding}."]


def compare_pair(key: str, entries: tuple[Entry, Entry], flags: Flags) -> Pair:
    """Raises where it can reach no verdict."""
    if flags.dequantize:
        entries = entries[0].dequantized(), entries[1].dequantized()
    with loaded(entries[0], flags.device) as a, loaded(entries[1], flags.device) as b:
        shapes, dtypes = (tuple(a.shape), tuple(b.shape)), (dtype_of(a), dtype_of(b))
        facts = key, entries, shapes, dtypes
        is_dtype_wrong = flags.check_dtype and dtypes[0] != dtypes[1]
        is_quantized = any(entry.dequantize for entry in entries)
        if is_quantized and not flags.dequantize and dtypes[0] != dtypes[1]:
            is_packed = any(entry.is_packed for entry in entries)
            if is_dtype_wrong or (shapes[0] != shapes[1] and not is_packed):
                return Pair(*facts, _EXACT, False, None, [])
            if unknown := entries[0].unknown_scheme or entries[1].unknown_scheme:
                raise ValueError(unknown)
            raise NeedsDequantizing
        x, y = values_of(a), values_of(b)
        if x is not None and y is not None:
            tolerance = tolerance_of(a, b, entries, flags)
            close, found, lines = _by_values(x, y, tolerance)
            if flags.dequantize and not close and not is_dtype_wrong:
                _check_for_codes(a, b)
            verdict = _without_tensors(tolerance), close and not is_dtype_wrong, found, lines
            return Pair(*facts, *verdict, is_dequantized=is_quantized and flags.dequantize)

        opaque = [array for array in (a, b) if isinstance(array, Opaque)]
        # Two elements packed into one halve a shape, so across dtypes it proves nothing.
        if dtypes[0] != dtypes[1] and not is_dtype_wrong:
            reason = opaque[0].caveat or f"{opaque[0].dtype} is compared only by its bytes"
            raise ValueError(f"it is {dtypes[0]} in A and {dtypes[1]} in B, and {reason}")
        close, lines = (
            (False, []) if is_dtype_wrong or shapes[0] != shapes[1] else _by_bytes(*opaque)
        )
        return Pair(*facts, _EXACT, close, None, lines, True, all(x.is_numeric for x in opaque))
