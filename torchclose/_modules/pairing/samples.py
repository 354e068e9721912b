"""What the sampled lines of weights say about a link. A recording has no more of a matrix."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from ..._core.precision import precision_of
from ..._weights.layouts import nearest_rotary
from ..._weights.sketches import across, sample_of
from ..trace.run import CallRecord, WeightRecord
from .plan import Link, Links, Plan, RotarySpan

Samples = tuple[torch.Tensor, torch.Tensor]  # of the port and the reference, a row for each slice


def _ways(
    mine: WeightRecord, theirs: Sequence[WeightRecord], link: Link, may_transpose: bool = True
) -> Iterator[Samples]:
    """Yields the lines of the port's weight and of the reference's, in each layout that may fit."""
    own, others = mine.sampled_lines, [x.sampled_lines for x in theirs]
    if link.is_plain and own.shape == others[0].shape and own.lines and others[0].lines:
        dims = [dim for dim, x in enumerate(own.lines) if x.shape[1] == own.lines[0].shape[1]]
        a, b = (torch.cat([side.lines[dim] for dim in dims]) for side in (own, others[0]))
        yield a, b
        if len(own.shape) == 2 and may_transpose:
            yield own.lines[0], others[0].lines[1]
        return
    their_dims = range(min(len(x.lines) for x in others))
    for dim, other in itertools.product(range(len(own.lines)), their_dims):
        lines = [x.lines[other] for x in others]
        is_alike = all(across(x.shape, other) == across(own.shape, dim) for x in others)
        if is_alike and link.can_join(lines, 0):
            yield own.lines[dim], link.joined(lines, 0)


def sampled(
    mine: WeightRecord, theirs: Sequence[WeightRecord], link: Link, may_transpose: bool = True
) -> Samples | None:
    """Returns the lines of both sides in the layout that fits best, or None if none fits."""
    ways = [(a, b) for a, b in _ways(mine, theirs, link, may_transpose) if a.shape == b.shape]
    return min(ways, key=lambda way: float(torch.dist(*way) / way[0].numel() ** 0.5), default=None)


def _main_weights(link: Link) -> list[WeightRecord]:
    """Lists the main weight of each of the link's calls. It is empty if one of them has none."""
    weights = [weight for x in link.records if (weight := x.module.main_weight)]
    return weights if len(weights) == len(link.records) else []


def weight_distance(record: CallRecord, link: Link) -> float:
    """Gives the relative L2 error of the samples of a call's main weight, or infinity for none."""
    mine, theirs = record.module.main_weight, _main_weights(link)
    if not (mine and theirs and (found := sampled(mine, theirs, link))):
        return math.inf
    return float(torch.dist(*found)) / max(float(found[1].norm()), 1e-30)


def weights_differ(record: CallRecord, link: Link) -> bool:
    """Tells whether the samples of the main weights are more than one rounding apart."""
    weights = (x.module.main_weight for x in (record, *link.records))
    step = precision_of(torch.float32, *(x.dtype for x in weights if x)).eps
    return weight_distance(record, link) > step


def _rotary_spans(record: CallRecord, link: Link) -> Iterator[tuple[RotarySpan, int]]:
    """Yields the spans of a weight that are permuted for RoPE.

    With each comes the number of projections that it holds, which is 2 for fused queries and keys.
    """
    mine, theirs = record.module.main_weight, _main_weights(link)
    if not (mine and len(mine.shape) == 2 and theirs and weights_differ(record, link)):
        return
    # A link with a piece is sampled along its features alone.
    probe = link._replace(piece=link.piece or (0, sum(x.width for x in link.records)))
    for a, b in _ways(mine, theirs, probe) if record.width else ():
        widths = [x.width for x in link.records] if len(theirs) > 1 else [len(a)]
        spans = [(*x, 1) for x in zip(itertools.accumulate([0, *widths]), widths, strict=False)]
        if link.is_plain and a.shape == b.shape:
            # Where both models fuse them, Q and K end a row after the last that has moved.
            moved = ((a - b).norm(dim=1) > b.norm(dim=1) / 2).nonzero()
            spans += [(0, int(moved[-1]) + 2, 2)] if len(moved) and moved[-1] + 2 < len(a) else []
        for start, length, count in spans if a.shape == b.shape else ():
            sample = sample_of(b[start : start + length])
            distance, rotary = nearest_rotary(a[start : start + length], sample)
            if rotary and distance <= sample.copy_radius():
                yield RotarySpan(start, length, rotary), count


def with_rotary_spans(plan: Plan) -> Links:
    """Returns the links of queries and keys that are permuted alike, with their spans added.

    If only one of the two is permuted, that is a bug, and its link stays as it is.
    """
    found = defaultdict[object, list[tuple[CallRecord, RotarySpan, int]]](list)
    for record in plan.port.records:
        if (link := plan.links.get(record.key)) and not link.folded:
            for span, count in _rotary_spans(record, link):
                found[record.parent, span.rotary].append((record, span, count))
    links: Links = {}
    for group in found.values():
        for record, span, _ in group if sum(count for *_, count in group) == 2 else ():
            link = links.get(record.key, plan.links[record.key])
            links[record.key] = link._replace(rotary_spans=(*link.rotary_spans, span))
    return links
