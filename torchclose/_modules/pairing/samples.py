"""What the outlines of weights say about a link. A recording has no more of a matrix."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from ..._core.precision import precision_of
from ..._weights.layouts import nearest_rotary
from ..._weights.sketches import across, sample_of
from ..trace.run import OwnWeight, Record
from .plan import Link, Links, Plan, Turn

Samples = tuple[torch.Tensor, torch.Tensor]  # of the port and the reference, a row for each slice


def _ways(
    mine: OwnWeight, theirs: Sequence[OwnWeight], link: Link, may_transpose: bool = True
) -> Iterator[Samples]:
    own, others = mine.outline, [x.outline for x in theirs]
    if link.is_plain and own.shape == others[0].shape and own.lines and others[0].lines:
        dims = [dim for dim, x in enumerate(own.lines) if x.shape[1] == own.lines[0].shape[1]]
        a, b = (torch.cat([side.lines[dim] for dim in dims]) for side in (own, others[0]))
        yield a, b
        if len(own.shape) == 2 and may_transpose:
            yield own.lines[0], others[0].lines[1]
        return
    for dim, other in itertools.product(
        range(len(own.lines)), range(min(len(x.lines) for x in others))
    ):
        lines = [x.lines[other] for x in others]
        is_alike = all(across(x.shape, other) == across(own.shape, dim) for x in others)
        if is_alike and link.can_join(lines, 0):
            yield own.lines[dim], link.joined(lines, 0)


def sampled(
    mine: OwnWeight, theirs: Sequence[OwnWeight], link: Link, may_transpose: bool = True
) -> Samples | None:
    """In the layout that fits best."""
    ways = [(a, b) for a, b in _ways(mine, theirs, link, may_transpose) if a.shape == b.shape]
    return min(ways, key=lambda way: float(torch.dist(*way) / way[0].numel() ** 0.5), default=None)


def _main_weights(link: Link) -> list[OwnWeight]:
    """Of each counterpart, or of none."""
    weights = [weight for x in link.records if (weight := x.module.main_weight)]
    return weights if len(weights) == len(link.records) else []


def weight_distance(record: Record, link: Link) -> float:
    """The relative L2 error of the samples of a call's main weight."""
    mine, theirs = record.module.main_weight, _main_weights(link)
    if not (mine and theirs and (found := sampled(mine, theirs, link))):
        return math.inf
    return float(torch.dist(*found)) / max(float(found[1].norm()), 1e-30)


def weights_differ(record: Record, link: Link) -> bool:
    weights = (x.module.main_weight for x in (record, *link.records))
    step = precision_of(torch.float32, *(x.dtype for x in weights if x)).eps
    return weight_distance(record, link) > step


def _turns(record: Record, link: Link) -> Iterator[tuple[Turn, int]]:
    """Each with the number of projections that it stands for."""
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
            if rotary and distance <= sample.reach():
                yield Turn(start, length, rotary), count


def with_turns(plan: Plan) -> Links:
    """The links of queries and keys that are permuted alike. One of the two alone is a bug."""
    found = defaultdict[object, list[tuple[Record, Turn, int]]](list)
    for record in plan.port.records:
        if (link := plan.links.get(record.key)) and not link.folded:
            for turn, count in _turns(record, link):
                found[record.parent, turn.rotary].append((record, turn, count))
    links: Links = {}
    for group in found.values():
        for record, turn, _ in group if sum(count for *_, count in group) == 2 else ():
            link = links.get(record.key, plan.links[record.key])
            links[record.key] = link._replace(turns=(*link.turns, turn))
    return links
