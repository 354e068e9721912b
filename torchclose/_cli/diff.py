"""Compares two checkpoints, a pair of tensors at a time."""

import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from tqdm import tqdm

from .._core.comparison import Comparison, compare_under
from .._core.operators import allclose
from .._core.text import printable
from .._core.tolerance import Tolerance, tolerance_for
from .._explain.diagnosis import diagnose, swap_line
from .._explain.plot import plot
from .checkpoint import Checkpoint

_NAMES = ("A", "B")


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
    shapes: tuple[torch.Size, torch.Size]
    dtypes: tuple[torch.dtype, torch.dtype]
    tolerance: Tolerance
    close: bool
    comparison: Comparison | None  # only where the values differ
    diagnosis: list[str]

    def rank(self) -> tuple[bool, bool, int, float]:
        """Least for the worst: shapes, then NaN and infinity, then the tolerance used."""
        if self.comparison is None:
            return self.close, self.shapes[0] == self.shapes[1], 0, 0
        return False, True, -self.comparison.nonfinite_mismatches, -self.comparison.tolerance_used


@dataclass(frozen=True)
class Result:
    pairs: list[Pair]  # worst first
    only_in_a: list[str]
    only_in_b: list[str]
    not_numeric: list[str]
    prefixes: list[str]  # stripping these would match up keys

    @property
    def close(self) -> bool:
        return not self.only_in_a and not self.only_in_b and all(pair.close for pair in self.pairs)


def _compare_pair(key: str, a: torch.Tensor, b: torch.Tensor, settings: Settings) -> Pair:
    tolerance = tolerance_for(
        a, b, settings.rtol, settings.atol, settings.equal_nan, settings.symmetric
    )
    facts = key, (a.shape, b.shape), (a.dtype, b.dtype), tolerance
    if a.shape != b.shape:
        return Pair(*facts, False, None, swap_line(a, b, tolerance, _NAMES))
    if allclose(a, b, *tolerance):
        return Pair(*facts, a.dtype == b.dtype or not settings.check_dtype, None, [])
    found = compare_under(a, b, tolerance)
    return Pair(*facts, False, found, diagnose(a, b, tolerance, found, _NAMES).pattern)


def _prefixes(only_in_a: list[str], only_in_b: list[str]) -> list[str]:
    """The prefix of one side, or one of each, without which most unmatched keys match."""

    def by_rest(keys: list[str]) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for key in keys:
            cuts = [0, *(at + 1 for at, character in enumerate(key) if character in "./")]
            for cut in cuts[:4]:
                found.setdefault(key[cut:], []).append(key[:cut])
        return found

    a, b = by_rest(only_in_a), by_rest(only_in_b)
    # A rest that many keys share, such as "weight", says nothing, and pairing them all is slow.
    votes = Counter(
        (x, y)
        for rest in a.keys() & b.keys()
        if len(a[rest]) * len(b[rest]) <= 4
        for x in a[rest]
        for y in b[rest]
    )
    best = min(votes, key=lambda pair: (-votes[pair], len("".join(pair)), pair), default=None)
    if best is None or 2 * votes[best] <= min(len(only_in_a), len(only_in_b)):
        return []
    # One renamed layer is no common prefix.
    return (
        sorted(filter(None, best), key=len, reverse=True) if "" in best or votes[best] > 2 else []
    )


def diff(a: Checkpoint, b: Checkpoint, settings: Settings) -> Result:
    a.name_like(b)
    b.name_like(a)

    def compare_key(key: str) -> Pair | None:
        with a.tensor(key, settings.device) as x, b.tensor(key, settings.device) as y:
            if x is None and y is None:
                return None
            try:
                if x is None or y is None:
                    raise TypeError("only one side is numeric")
                return _compare_pair(key, x, y, settings)
            except (TypeError, RuntimeError) as error:
                raise ValueError(
                    f"cannot compare {key} of {a.path} and {b.path}: {error}"
                ) from None

    shared = [key for key in a.entries if key in b.entries]
    outcomes = {
        key: compare_key(key) for key in tqdm(shared, unit="tensor", leave=False, disable=None)
    }
    only_in_a, only_in_b = (
        sorted(a.entries.keys() - b.entries),
        sorted(b.entries.keys() - a.entries),
    )
    return Result(
        sorted(filter(None, outcomes.values()), key=lambda pair: (pair.rank(), pair.key)),
        only_in_a,
        only_in_b,
        [key for key, outcome in outcomes.items() if outcome is None],
        _prefixes(only_in_a, only_in_b),
    )


def save_plot(a: Checkpoint, b: Checkpoint, result: Result, settings: Settings, path: Path) -> None:
    worst = next((pair for pair in result.pairs if pair.comparison is not None), None)
    if worst is None:
        print("torchclose: no values differ, so no picture was saved", file=sys.stderr)
        return
    with a.tensor(worst.key, settings.device) as x, b.tensor(worst.key, settings.device) as y:
        assert x is not None and y is not None
        rtol, atol, equal_nan, symmetric = worst.tolerance[:4]
        figure = plot(x, y, rtol=rtol, atol=atol, equal_nan=equal_nan, symmetric=symmetric)
    figure.suptitle(f"{printable(worst.key)}\n{figure.get_suptitle()}", parse_math=False)
    figure.savefig(path)
