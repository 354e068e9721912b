"""The verdicts of `baseline=` and `max_relative_l2=`, from a tensor's measured accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._core.judge import Outcome, Verdict, baseline, relative
from .._core.judge.findings import Accuracy, Finding
from .._core.text import printable

__tracebackhide__ = True


class ExcessError(NamedTuple):
    """An error of a tensor, or of a part of it, that is larger than allowed, for a message."""

    name: str
    error: float
    allowed: float  # with a baseline, as a multiple of `unit`
    baseline: float | None = None
    unit: float = 0.0  # what the baseline's error counts as

    def summary(self) -> str:
        return f"{self.name}: {self.error:.4g}"

    def line(self) -> str:
        if self.baseline is None:
            return f"{self.summary()} (up to {self.allowed:g} allowed)"
        ratio = f"{self.error / self.baseline:.4g}x" if self.baseline else "against"
        if self.unit > self.baseline:
            limit = f", counted as {self.unit:.3g}; up to {self.allowed:g}x that allowed"
        else:
            limit = f"; up to {self.allowed:g}x allowed" if self.unit else "; none allowed"
        return f"{self.name}: {self.error:.3g}, {ratio} the baseline's ({self.baseline:.3g}{limit})"


@dataclass(frozen=True)
class CheckVerdict(Verdict):
    """The verdict on a check, with what its message and the audit need."""

    elements_fail: bool = False  # under the tolerance that the user gave, or its default
    nonfinite: int = 0  # mismatches with a NaN or an infinity, where there is no such tolerance
    excesses: tuple[ExcessError, ...] = ()
    share_used: float = 0.0  # the largest, among the bounds on the tensor and its slices
    typical_size: float = 0.0  # of expected


def _verdict_of(excesses: Sequence[ExcessError], share_used: float) -> CheckVerdict:
    return CheckVerdict(
        Outcome.WRONG if excesses else Outcome.RIGHT,
        "; ".join(excess.summary() for excess in excesses),
        excesses=tuple(excesses),
        share_used=share_used,
    )


class SliceNamer(NamedTuple):
    """Names the slices of one tensor."""

    ndim: int
    dims: Sequence[str] | None = None

    def name(self, finding: Finding) -> str:
        start, stop = int(finding.start), int(finding.stop)
        span = str(start) if stop == start + 1 else f"{start}:{stop}"
        index = ", ".join(span if dim == finding.dim else ":" for dim in range(self.ndim))
        if self.dims is None or len(self.dims) != self.ndim or finding.dim < 0:
            return f"the slice [{index}]"
        return f"the slice [{index}] ({printable(self.dims[finding.dim])} {span})"


def _without_fills(name: str, found: Accuracy) -> str:
    return f"{name} without the {found.fills} elements of a mask's fill" if found.fills else name


def _band_name(band: Finding) -> str:
    return f"where |expected| is {band.start:.3g} to {band.stop:.3g}"


def against_baseline(found: Accuracy, factor: float, namer: SliceNamer) -> CheckVerdict:
    """Judges whether actual's errors are at most `factor` times those of the baseline.

    The verdict is "cannot tell" if the baseline is so poor that a pass would mean nothing.
    """
    # A NaN is wrong whatever the baseline is worth.
    if not found.nonfinite and not (fitness := baseline.fitness(found, factor)):
        return CheckVerdict(fitness.outcome, fitness.reason)
    if (ratio := found.ratio) <= factor:
        return _verdict_of([], ratio / factor)
    whole = [(_without_fills("Largest error", found), found.largest)]
    if found.largest_size:  # against all zeros, no error has a relative size
        whole.append((_without_fills("Relative L2 error", found), found.l2))
    band, middle = found.band, found.median_slice
    parts = [
        (f"Mean error in {namer.name(found.slice)}", found.slice),
        (f"Largest error in {namer.name(found.slice_largest)}", found.slice_largest),
        (f"Mean error in {namer.name(middle)}, which is like most", middle),
        (f"Median error {_band_name(band)}", band),
    ]
    named = whole if any(finding.ratio > factor for _, finding in whole) else []
    named += [part for part in parts if part[1].ratio > factor and (namer.ndim or not named)][:1]
    excesses = [ExcessError(name, x.error, factor, x.baseline, x.unit) for name, x in named]
    return _verdict_of(excesses, ratio / factor)


def _share(error: float, limit: float) -> float:
    return Finding(error, 0.0, limit).ratio


def against_limit(found: Accuracy, limit: float, namer: SliceNamer) -> CheckVerdict:
    """Judges whether the relative L2 error is at most `limit`, and hides no wrong slice or band."""
    of_whole = _share(found.l2.error, limit)
    if not found.l2.error <= limit:
        name = _without_fills("Relative L2 error", found)
        return _verdict_of([ExcessError(name, found.l2.error, limit)], of_whole)
    in_band = relative.limit_of_bands(limit)
    excesses = []
    if relative.hides_wrong_slices(found, limit):
        name = f"Relative error in {namer.name(found.slice)}"
        excesses = [
            ExcessError(
                "Relative error with each slice given the same weight", found.evened, limit
            ),
            ExcessError(name, found.slice.ratio, relative.limit_of_slices(limit)),
        ]
    elif found.band.ratio > in_band:
        name = f"Median relative error {_band_name(found.band)}"
        excesses = [ExcessError(name, found.band.ratio, in_band)]
    # The slices' share is left out of a pass: a right quantizer can come near it and stay there.
    return _verdict_of(excesses, max(of_whole, 1.0) if excesses else of_whole)
