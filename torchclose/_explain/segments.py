"""Divides one profile into the bins where mismatches crowd and those where they do not.

A division's gain is its log-likelihood ratio over evenly scattered mismatches, less the nats that
it takes to describe it. So a gain of g comes by chance about once in exp(g) times.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from operator import mul, sub
from typing import NamedTuple

from . import thresholds
from .boxes import gaps


class Division(NamedTuple):
    """The bins of a profile in which hits crowd, and the nats by which that beats chance."""

    gain: float
    runs: list[range]  # of bins; with a step, they are lanes


def _likelihood(hits: float, total: float) -> float:
    return sum(count * math.log(count / total) for count in (hits, total - hits) if count > 0)


def sum_over(values: Sequence[float], run: range) -> float:
    return sum(values[run.start : run.stop : run.step])


def _evidence(hits: Sequence[float], totals: Sequence[float], runs: Sequence[range]) -> float:
    """Returns the log-likelihood ratio of one density in `runs` and a lower one outside them."""
    all_hits, everything = sum(hits), sum(totals)
    inside, room = (sum(sum_over(values, run) for run in runs) for values in (hits, totals))
    if inside * (everything - room) < thresholds.DENSER_BINS * (all_hits - inside) * room:
        return 0.0
    apart = _likelihood(inside, room) + _likelihood(all_hits - inside, everything - room)
    return apart - _likelihood(all_hits, everything)


def _cost(runs: Sequence[range], size: int, width: int) -> float:
    """Returns the nats that it takes to describe the runs, or their gaps if that is shorter."""

    def of(parts: Sequence[range]) -> float:
        inner = [len(part) * width for part in parts if part.start > 0 and part.stop < size]
        return len(parts) * math.log(size * width) + sum(map(math.log, inner))

    return min(of(runs), of(gaps(runs, size)))


def _runs(flags: Sequence[bool]) -> list[range]:
    edges = [
        i for i, (x, y) in enumerate(zip([False, *flags], [*flags, False], strict=True)) if x != y
    ]
    return list(map(range, edges[::2], edges[1::2]))


def _scores(hits: Sequence[float], totals: Sequence[float]) -> list[float] | None:
    """Returns each bin's log odds of being crowded, or None if no bin can be told from others."""
    found, everything, largest = sum(hits), sum(totals), max(totals)
    if found < thresholds.FEWEST_HITS or found == everything:
        return None
    # The density around a mismatch, in its own bin or in the next.
    own = (sum(map(mul, hits, hits)) - found) / max(sum(map(mul, hits, totals)) - found, 1)
    beside = sum(map(mul, hits, hits[1:])) / (found * largest)
    high = min(
        max(own, beside, found / everything, 0.5 / largest if largest < 2 else 0),
        thresholds.FULLEST,
    )
    floor = sorted(hits)[len(hits) // 2] / largest
    low = max(high / thresholds.CONTRAST, floor if floor < high / thresholds.DENSER_BINS else 0)
    per_element = math.log((1 - high) / (1 - low))
    per_hit = math.log(high / low) - per_element
    return [per_hit * x + per_element * n for x, n in zip(hits, totals, strict=True)]


def _smoothed(scores: Sequence[float], penalty: float) -> list[range]:
    """Returns the runs with the best total score, when each edge costs `penalty` (Viterbi)."""
    leads, lead = [], 0.0
    for score in scores:
        lead = score + (penalty if lead > penalty else -penalty if lead < -penalty else lead)
        leads.append(lead)
    runs, stop, inside = [], len(leads), lead > 0
    for i in reversed(range(len(leads) - 1)):
        if inside and leads[i] < -penalty:
            runs.append(range(i + 1, stop))
            inside = False
        elif not inside and leads[i] > penalty:
            stop, inside = i + 1, True
    return [range(stop)] * inside + runs[::-1]


def _periods(scores: Sequence[float]) -> set[int]:
    crowded = [i for i, score in enumerate(scores) if score > 0]
    starts = [i for before, i in itertools.pairwise([-2, *crowded]) if i != before + 1]
    starts = starts[: thresholds.PERIOD_STARTS]
    periods, least = set(), max(2, len(starts) / thresholds.PERIOD_EVERY)
    for lag in (1, 2):
        distances = Counter(b - a for a, b in zip(starts, starts[lag:], strict=False))
        periods |= {p for p, count in distances.most_common(1) if count >= least}
    return {period for period in periods if thresholds.PERIOD_REPEATS * period <= len(scores)}


def _lanes(
    hits: Sequence[float], totals: Sequence[float], scores: Sequence[float], period: int
) -> Division:
    residues = [range(residue, len(hits), period) for residue in range(period)]
    shares = [sum_over(hits, lane) / max(sum_over(totals, lane), 1) for lane in residues]
    least = (max(shares) + min(shares)) / 2
    flags = [share > least for share in shares]
    lanes = list(itertools.compress(residues, flags))
    cost = 2 * math.log(period) + _cost(_runs(flags), period, 1)
    return Division(_evidence(hits, totals, lanes) - cost, lanes)


def _looks_even(hits: Sequence[float], totals: Sequence[float]) -> bool:
    """Whether no bin and no stretch of bins is odd. This spares most profiles the search."""
    found, everything, bins = sum(hits), sum(totals), len(hits)
    if found in (0, everything):
        return True
    share = found / everything
    excess = [x - n * share for x, n in zip(hits, totals, strict=True)]
    variance = found * (1 - share)
    chi_square = sum(map(mul, excess, excess)) * bins / variance
    if chi_square < thresholds.LEAST_GAIN:  # no division can gain more
        return True
    running = list(itertools.accumulate(excess))
    return (
        everything >= thresholds.MANY_ERRORS * bins  # a bin of one element cannot look odd
        and chi_square < bins + thresholds.UNEVEN * math.sqrt(2 * bins)
        and max(running) - min(running) < thresholds.DRIFT * math.sqrt(variance)
    )


def _densest_division(
    hits: Sequence[float], totals: Sequence[float], width: int
) -> Division | None:
    scores = _scores(hits, totals)
    if scores is None or min(scores) >= 0:
        return None
    runs = _smoothed(scores, thresholds.EDGE_COST * math.log(len(hits)))
    best = Division(_evidence(hits, totals, runs) - _cost(runs, len(hits), width), runs)
    for period in sorted(_periods(scores)) if width == 1 else ():
        lanes = _lanes(hits, totals, scores, period)
        if lanes.gain > best.gain and (len(lanes.runs) <= max(len(runs), thresholds.FEW_LANES)):
            best = lanes
    return best if best.gain > thresholds.LEAST_GAIN else None


def divide(hits: Sequence[float], totals: Sequence[float], width: int = 1) -> Division | None:
    """Returns the bins in which hits crowd, or None if chance would explain the profile.

    Each bin has `width` positions, `totals` elements and `hits` among those. Lanes are looked for
    only in bins of one position.
    """
    if _looks_even(hits, totals):
        return None
    found = _densest_division(hits, totals, width)
    if found or 2 * sum(hits) < sum(totals):
        return found
    # Where most pairs mismatch, it is the close ones that can crowd.
    spared = _densest_division(list(map(sub, totals, hits)), totals, width)
    if spared is None or spared.runs[0].step > 1:
        return None
    return Division(spared.gain, gaps(spared.runs, len(hits)))
