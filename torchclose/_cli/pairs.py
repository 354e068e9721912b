"""Compares one entry of A with one of B."""

from dataclasses import dataclass

import torch

from .._core.comparison import Comparison, compare_under
from .._core.operators import allclose
from .._core.tolerance import Tolerance, tolerance_for
from .._explain.diagnosis import diagnose, swap_line
from .entries import Entry, Opaque, dtype_name, loaded

_NAMES = ("A", "B")
_EXACT = Tolerance(0.0, 0.0)


@dataclass(frozen=True)
class Settings:
    rtol: float | None
    atol: float | None
    equal_nan: bool
    symmetric: bool
    check_dtype: bool
    device: torch.device


@dataclass(frozen=True)
class Pair:
    key: str
    entries: tuple[Entry, Entry]
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    dtypes: tuple[str, str]
    tolerance: Tolerance
    close: bool
    comparison: Comparison | None  # only where the values differ
    diagnosis: list[str]
    by_bytes: bool = False
    is_numeric: bool = True

    def rank(self) -> tuple[bool, bool, int, float]:
        """Least for the worst: shapes, then NaN and infinity, then the tolerance used."""
        if self.comparison is None:
            return self.close, self.shapes[0] == self.shapes[1], 0, 0
        return False, True, -self.comparison.nonfinite_mismatches, -self.comparison.tolerance_used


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


def _dtype_of(array: torch.Tensor | Opaque) -> str:
    return array.dtype if isinstance(array, Opaque) else dtype_name(array.dtype)


def compare_pair(key: str, entries: tuple[Entry, Entry], settings: Settings) -> Pair:
    """Raises where it can reach no verdict."""
    with loaded(entries[0], settings.device) as a, loaded(entries[1], settings.device) as b:
        shapes, dtypes = (tuple(a.shape), tuple(b.shape)), (_dtype_of(a), _dtype_of(b))
        facts = key, entries, shapes, dtypes
        is_dtype_wrong = settings.check_dtype and dtypes[0] != dtypes[1]
        if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
            tolerance = tolerance_for(
                a, b, settings.rtol, settings.atol, settings.equal_nan, settings.symmetric
            )
            close, found, lines = _by_values(a, b, tolerance)
            return Pair(*facts, tolerance, close and not is_dtype_wrong, found, lines)

        opaque = [array for array in (a, b) if isinstance(array, Opaque)]
        # Two elements packed into one halve a shape, so across dtypes it proves nothing.
        if dtypes[0] != dtypes[1] and not is_dtype_wrong:
            reason = opaque[0].caveat or f"{opaque[0].dtype} is compared only by its bytes"
            raise ValueError(f"it is {dtypes[0]} in A and {dtypes[1]} in B, and {reason}")
        close, lines = (
            (False, []) if is_dtype_wrong or shapes[0] != shapes[1] else _by_bytes(*opaque)
        )
        return Pair(*facts, _EXACT, close, None, lines, True, all(x.is_numeric for x in opaque))
