"""Errors that depend on the value of expected, wherever it lies."""

import math
from collections.abc import Callable

import torch

from .. import thresholds
from ..explanation import Cause
from ..sample import Sample, quantile, shortest, usual
from .area import SearchArea

_Map = Callable[[torch.Tensor], torch.Tensor]
# Each ranks values so that the wrong ones come last: its key, the key's sign, and its words.
_SIDES: list[tuple[_Map, int, str]] = [
    (torch.positive, 1, "above"),
    (torch.neg, -1, "below"),
    (torch.abs, 1, "larger in size than"),
    (lambda x: -x.abs(), -1, "smaller in size than"),
]


def _sample(area: SearchArea) -> Sample | None:
    """Returns a sample with enough errors, even where they are rare, or None for complex values."""
    if area.sample.actual.is_complex():
        return None
    wanted = thresholds.ERRORS_WANTED * area.compared // max(area.mismatches, 1)
    if wanted <= thresholds.LARGE_SAMPLE:
        return area.sample
    return Sample(area.operands, area.positions(min(wanted, thresholds.THIN_SAMPLE)))


def _checked(
    area: SearchArea, text: str, value: float, model: Callable[..., torch.Tensor]
) -> list[Cause]:
    """Returns the cause if `model`, which takes actual and expected, gives nearly every error."""
    pairs = area.operands.at(area.positions(thresholds.CHECKED))
    left = area.exceptions(pairs, model(area.wide(pairs.actual), area.wide(pairs.expected)))
    return [] if left is None else [Cause("by_value", (), value + 0, text + area.ending(left))]


def clipped(area: SearchArea) -> list[Cause]:
    """Finds that actual is expected, clipped. The worst elements show even rarely met bounds."""
    whole, sample, worst = area.whole(), area.sample, area.overview.notable.by_tolerance_used
    if sample.actual.is_complex():
        return []
    pairs = torch.stack([sample.actual, sample.expected], 1)[area.wrong].tolist()
    pairs += [(x.actual, x.expected) for x in worst]
    lowered, raised = sorted(a for a, b in pairs if a < b), sorted(a for a, b in pairs if a > b)
    high, low = quantile(lowered or [math.inf], 0.5), quantile(raised or [-math.inf], 0.5)
    if lowered.count(high) + raised.count(low) < thresholds.MOST * len(pairs) or not low < high:
        return []
    # Values that all lie beyond a bound show only a constant.
    kept = whole.sample.expected[~whole.wrong]
    if len(kept[(low < kept) & (kept < high)].unique()) < thresholds.PROBES:
        return []
    bounds = {"below at": low, "above at": high}
    how = " and ".join(f"{words} {x:.9g}" for words, x in bounds.items() if math.isfinite(x))
    claim = area.claim(f"clipped {how}"), high if lowered else low
    found = (
        _checked(x, *claim, lambda _, y: y.clamp(low, high)) for x in dict.fromkeys([whole, area])
    )
    return next(filter(None, found), [])


def _edge(bad: torch.Tensor, good: torch.Tensor, is_signed: bool) -> float | None:
    """Returns a key above which the wrong values lie and next to no right ones, if there is one."""
    first = float(
        bad.kthvalue(1 + len(bad) // thresholds.EDGE_STRAY_EVERY).values
    )  # past any strays
    below, few = good[good < first], thresholds.OVERLAP * min(len(bad), len(good))
    if len(good) - len(below) > few:
        return None
    # An error that fades towards zero is within the tolerance just beside it.
    if is_signed and first > 0 and (below > 0).count_nonzero() <= few / 2:
        return 0.0
    last = float(below.max())
    return shortest(last, first - (first - last) / thresholds.MANY_ERRORS)


def _one_side(area: SearchArea, sample: Sample) -> list[Cause]:
    """Finds that actual is wrong only at one value of expected, or only on one side of it."""
    wrong, (a, b) = sample.beyond(*area.matching), area.names
    # In the order of their values, the wrong pairs then come in long runs.
    count, edges = torch.stack([wrong[1:], wrong[sample.order].diff()]).sum(1).tolist()
    if edges > thresholds.MOSTLY * min(count, sample.count - count) + thresholds.FEWEST_ERRORS:
        return []
    # That a mask's fill is right says nothing about values.
    bad, good = sample.expected[wrong], sample.expected[~wrong & (sample.size <= sample.outlying)]
    if (
        len(bad) < thresholds.PROBES
        or len(set(good[: thresholds.SAMPLE].tolist())) < thresholds.MANY_ERRORS
    ):
        return []
    # An even error crosses a relative tolerance at some value too.
    if usual(sample.error[~wrong]) > thresholds.LEFT_OVER * usual(sample.error[wrong]):
        return []
    if (bad == (value := float(bad.median()))).count_nonzero() > thresholds.NEARLY_ALL * len(bad):
        text = f"{a} is wrong only where {b} is {value:.9g}"
        return _checked(area, text, value, lambda x, y: y.where(y != value, x))
    edges = ((_edge(side[0](bad), side[0](good), side in _SIDES[:2]), *side) for side in _SIDES)
    if not (found := next((each for each in edges if each[0] is not None), None)):
        return []
    edge, key, sign, words = found
    value, factor = sign * edge + 0, float(f"{float((sample.actual[wrong] / bad).nanmedian()):.3g}")
    where, what = f"where {b} is {words} {value:.9g}", f"{factor:g} times {b}" if factor else "zero"
    scaled = f"{a} is {what} {where}, and right elsewhere"
    return _checked(
        area, scaled, value, lambda _, y: y.where(key(y) <= edge, y * factor)
    ) or _checked(
        area, f"{a} is wrong only {where}", value, lambda x, y: y.where(key(y) <= edge, x)
    )


def _curve(area: SearchArea, sample: Sample) -> list[Cause]:
    """Finds that the error is a smooth function of expected.

    Each wrong value then lies on the line between those of its neighbours by value.
    """
    expected, actual = sample.expected[sample.order], sample.actual[sample.order]
    errors = actual - expected
    if errors.diff().abs().sum() > errors.abs().sum():  # a quick way out, for noise
        return []
    wrong = sample.beyond(*area.matching)[sample.order[1:-1]]
    if (expected.diff()[1:] * wrong).count_nonzero() < thresholds.MANY_ERRORS:
        return []
    weight = ((expected[1:-1] - expected[:-2]) / (expected[2:] - expected[:-2])).nan_to_num_(0.5)
    left = actual[1:-1] - actual[:-2].lerp(actual[2:], weight)
    # Neither actual nor its error may be one number with noise on it.
    sides = torch.stack([actual, errors])[:, 1:-1][:, wrong]
    variety = usual((sides - sides.median(1, keepdim=True).values).abs()).min()
    if not usual(left[wrong].abs()) < thresholds.LEFT_OVER * variety:
        return []
    value, error = sides[:, sides[1].abs().argmax()].tolist()
    text = (
        f"the error{area.where()} is a function of {area.expected_name}, in a sample of "
        f"{sample.count} pairs: it reaches {error:+.2g} where that is {value - error:.3g}"
    )
    return [Cause("by_value", (), None, text)]


def by_value(area: SearchArea) -> list[Cause]:
    """Finds that the value of expected decides whether, or by how much, actual is wrong."""
    if (sample := _sample(area)) is None or sample.count < thresholds.MANY_ERRORS:
        return []
    found = _one_side(area, sample)
    # Values of one kind may crowd in a place, as outliers do in a channel.
    if not found and not area.is_everywhere and (everywhere := _sample(whole := area.whole())):
        found = _one_side(whole, everywhere)
    return found or _curve(area, sample)
