"""What must hold for a pair of tensors, judged from the few numbers that the operators return."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._core.dtypes import is_integer

__tracebackhide__ = True

# The results of the operator calls in `Check.measure`, by name.
Readings = dict[str, list[float]]


class Errors(NamedTuple):
    """Some of a Comparison's fields."""

    numel: float
    mismatches: float
    nonfinite: float
    largest: float
    relative_l2: float

    @staticmethod
    def of(name: str, readings: Readings) -> "Errors":
        counts, figures = readings[f"{name} counts"], readings[f"{name} figures"]
        return Errors(counts[0], counts[1], counts[2], figures[0], figures[4])


def half_step(dtype: torch.dtype, size: float) -> float:
    """The most that rounding moves a value up to this size. Integers are not rounded."""
    if is_integer(dtype):
        return 0.0
    limits = torch.finfo(dtype.to_real())
    return limits.eps * max(size, limits.smallest_normal) / 2


class _Ratio(NamedTuple):
    name: str
    error: float
    baseline: float
    floor: float  # on few elements, a baseline can be exact by luck

    def limit(self, factor: float) -> float:
        return factor * max(self.baseline, self.floor)

    def line(self, factor: float) -> str:
        unit = self.limit(1)
        ratio = f"{self.error / unit:.4g}x" if unit else "against"
        note = f", counted as {unit:.3g}" if unit > self.baseline else ""
        return (
            f"{self.name}: {self.error:.3g}, {ratio} the baseline's "
            f"({self.baseline:.3g}{note}; up to {factor:g}x allowed)"
        )


def _ratios(readings: Readings, dtype: torch.dtype) -> tuple[_Ratio, _Ratio]:
    actual, baseline, zeros = (Errors.of(x, readings) for x in ("actual", "baseline", "zeros"))
    floor = half_step(dtype, zeros.largest)
    relative_floor = floor / zeros.largest if zeros.largest else math.inf
    return (
        _Ratio("Largest error", actual.largest, baseline.largest, floor),
        _Ratio("Relative L2 error", actual.relative_l2, baseline.relative_l2, relative_floor),
    )


def _against_baseline(readings: Readings, dtype: torch.dtype, factor: float) -> list[str]:
    actual, baseline, zeros = (Errors.of(x, readings) for x in ("actual", "baseline", "zeros"))
    largest, l2 = _ratios(readings, dtype)
    # A NaN is wrong whatever the baseline is worth.
    if not actual.nonfinite:
        if baseline.nonfinite:
            raise ValueError(
                "torchclose: expected `baseline` to have a NaN or an infinity only where "
                f"`expected` has the same, but {baseline.nonfinite:.0f} of its elements differ"
            )
        if 0 < zeros.largest <= largest.limit(factor) and l2.limit(factor) >= 1:
            raise ValueError(
                "torchclose: expected `baseline` to be accurate enough that zeros would fail, but "
                f"its relative L2 error counts as {l2.limit(1):.3g}, and `baseline_factor` is "
                f"{factor:g}"
            )
        if all(ratio.error <= ratio.limit(factor) for ratio in (largest, l2)):
            return []
    # Against all zeros, no error has a relative size.
    return [ratio.line(factor) for ratio in ((largest, l2) if zeros.largest else (largest,))]


def _share(error: float, limit: float) -> float:
    if error == 0 or limit == math.inf:
        return 0.0
    return error / limit if limit else math.inf


@dataclass(frozen=True)
class Criteria:
    elementwise: bool = True
    max_mismatch_fraction: float = 0.0
    max_relative_l2: float | None = None
    baseline_factor: float | None = None

    def needs_statistics(self) -> bool:
        return self != _EVERY_ELEMENT

    def bounds_the_whole(self) -> bool:
        return self.baseline_factor is not None or self.max_relative_l2 is not None

    def share_used(self, readings: Readings, dtype: torch.dtype) -> float:
        """The largest, among the bounds on the tensor as a whole."""
        shares = []
        if (factor := self.baseline_factor) is not None:
            shares += [_share(x.error, x.limit(factor)) for x in _ratios(readings, dtype)]
        if self.max_relative_l2 is not None:
            shares.append(_share(Errors.of("actual", readings).relative_l2, self.max_relative_l2))
        return max(shares)

    def judge(self, readings: Readings, dtype: torch.dtype) -> tuple[bool, list[str]]:
        """Whether the elements pass one by one, and what there is against the tensor as a whole.

        Raises ValueError if a pass would mean nothing.
        """
        if readings.get("mask is all False") == [True]:
            raise ValueError(
                "torchclose: expected `mask` to select an element, but it selects none"
            )
        if not self.needs_statistics():
            return bool(readings["close"][0]), []
        actual = Errors.of("actual", readings)
        elements_pass = not actual.nonfinite and readings.get("atol is valid") != [False]
        if self.elementwise and actual.mismatches:
            elements_pass &= actual.mismatches / actual.numel <= self.max_mismatch_fraction
        objections = []
        if actual.nonfinite and not self.elementwise:
            objections.append(
                f"Mismatches with a NaN or an infinity: {actual.nonfinite:.0f} (none allowed; "
                "the errors are those of the finite pairs)"
            )
        if self.baseline_factor is not None:
            objections += _against_baseline(readings, dtype, self.baseline_factor)
        if self.max_relative_l2 is not None and not actual.relative_l2 <= self.max_relative_l2:
            allowed = f"up to {self.max_relative_l2:g} allowed"
            objections.append(f"Relative L2 error: {actual.relative_l2:.4g} ({allowed})")
        return elements_pass, objections

    def hold(self, readings: Readings, dtype: torch.dtype) -> bool:
        try:
            return self.judge(readings, dtype) == (True, [])
        except ValueError:
            return False


_EVERY_ELEMENT = Criteria()
