"""What `baseline=` and `max_relative_l2=` have against a tensor, from its measured accuracy."""

from collections.abc import Sequence
from typing import NamedTuple

from .._core.accuracy import Accuracy, Finding
from .._core.text import printable

__tracebackhide__ = True

# One scale for a whole tensor gives its smaller slices larger relative errors, and rightly so.
# Slices object to `max_relative_l2` only where large values shrink the error of the whole by this
# factor, and where a mean error and a largest error are beyond these multiples of the limit.
_HIDDEN = 4
_ROOM_OF_MEAN = 2
_ROOM_OF_LARGEST = 8
_HALF_LOST = 0.5  # is enough for the largest error, whatever the limit
# A quantizer can make a value zero, but is never off by more than the value.
_WORSE_THAN_ZERO = 1.2


class Objection(NamedTuple):
    """An error of the tensor, or of a part of it, beside what it may be."""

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


class Ruling(NamedTuple):
    objections: list[Objection]
    share_used: float


class Places(NamedTuple):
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


def _refuse_poor_baseline(found: Accuracy, factor: float) -> None:
    if found.baseline_nonfinite:
        raise ValueError(
            "torchclose: expected `baseline` to have a NaN or an infinity only where "
            f"`expected` has the same, but {found.baseline_nonfinite} of its elements differ"
        )
    if 0 < found.largest_size <= factor * found.largest.unit and factor * found.l2.unit >= 1:
        raise ValueError(
            "torchclose: expected `baseline` to be accurate enough that zeros would fail, but its "
            f"relative L2 error counts as {found.l2.unit:.3g}, and `baseline_factor` is {factor:g}"
        )


def against_baseline(found: Accuracy, factor: float, places: Places) -> Ruling:
    """Raises ValueError if a pass would mean nothing."""
    if not found.nonfinite:  # a NaN is wrong whatever the baseline is worth
        _refuse_poor_baseline(found, factor)
    if (ratio := found.ratio) <= factor:
        return Ruling([], ratio / factor)
    whole = [(_without_fills("Largest error", found), found.largest)]
    if found.largest_size:  # against all zeros, no error has a relative size
        whole.append((_without_fills("Relative L2 error", found), found.l2))
    band, middle = found.band, found.median_slice
    parts = [
        (f"Mean error in {places.name(found.slice)}", found.slice),
        (f"Largest error in {places.name(found.slice_largest)}", found.slice_largest),
        (f"Mean error in {places.name(middle)}, which is like most", middle),
        (f"Median error {_band_name(band)}", band),
    ]
    named = whole if any(finding.ratio > factor for _, finding in whole) else []
    named += [part for part in parts if part[1].ratio > factor and (places.ndim or not named)][:1]
    objections = [Objection(name, x.error, factor, x.baseline, x.unit) for name, x in named]
    return Ruling(objections, ratio / factor)


def _share(error: float, limit: float) -> float:
    return Finding(error, 0.0, limit).ratio


def against_limit(found: Accuracy, limit: float, places: Places) -> Ruling:
    of_whole = _share(found.l2.error, limit)
    if not found.l2.error <= limit:
        name = _without_fills("Relative L2 error", found)
        return Ruling([Objection(name, found.l2.error, limit)], of_whole)
    # A bad slice alone is allowed for, like a bad element, unless only large values outweigh it.
    of_slices = min(
        _share(found.evened, max(limit, _HIDDEN * found.l2.error)),
        _share(found.slice.ratio, _ROOM_OF_MEAN * limit),
        _share(found.slice_largest.ratio, min(_ROOM_OF_LARGEST * limit, _HALF_LOST)),
    )
    in_band = max(_WORSE_THAN_ZERO, _ROOM_OF_LARGEST * limit)
    objections = []
    if of_slices > 1:
        name = f"Relative error in {places.name(found.slice)}"
        objections = [
            Objection("Relative error with each slice given the same weight", found.evened, limit),
            Objection(name, found.slice.ratio, _ROOM_OF_MEAN * limit),
        ]
    elif found.band.ratio > in_band:
        name = f"Median relative error {_band_name(found.band)}"
        objections = [Objection(name, found.band.ratio, in_band)]
    # The slices' share is left out of a pass: a right quantizer can come near it and stay there.
    return Ruling(objections, max(of_whole, 1.0) if objections else of_whole)
