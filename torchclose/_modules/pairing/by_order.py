"""Pairs the calls that neither names nor weights pair, by their shapes and their places.

Calls are sorted into buckets. Where both models have as many calls in one bucket, they pair in
order. The layers with weights that are paired already say where a call lies.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable

from ..trace.run import CallRecord, Run
from .plan import Link, Links, Plan, can_be_joined, linked
from .samples import weight_distance

_MAX_PERMUTED = 4

Unit = list[CallRecord]  # one call, or several that may be the pieces of a fused one
Place = Callable[["_Side", CallRecord], Hashable]


def source_of(record: CallRecord) -> tuple[int | None, int]:
    """Gives the number and the size of the call's first real input, or else of its first input."""
    values = [x for x in record.inputs if x.dtype.is_floating_point] or record.inputs
    return (values[0].tensor, values[0].numel) if values else (None, 0)


class _Side:
    """One model's unpaired calls, `free`, and what sorts them into buckets.

    `ids` has a number for each paired call, which its counterparts have too. A call's bucket is its
    `signature` and one of the three methods that give a place. A method that returns the call
    itself puts it in a bucket of its own.
    """

    def __init__(
        self, run: Run, ids: dict[CallRecord, int], paired_layers: set[CallRecord]
    ) -> None:
        self.ids = ids
        self.free = [x for x in run.records if x not in ids and x.outputs and not x.module.is_idle]
        self._after: dict[CallRecord, int | None] = {}
        latest = None
        for record in run.records:
            self._after[record] = latest
            latest = ids[record] if record in paired_layers else latest
        self._inside = defaultdict[CallRecord, set[int]](set)
        self._rank = defaultdict[CallRecord, int](int)  # 2 if it holds a matrix, 1 for a vector
        for record in reversed(run.records):
            if (weight := record.module.main_weight) and (weight.is_parameter or weight.is_matrix):
                self._rank[record] = max(self._rank[record], 1 + weight.is_matrix)
            if parent := record.parent:
                self._rank[parent] = max(self._rank[parent], self._rank[record])
                self._inside[parent] |= self._inside[record]
                if record in paired_layers:
                    self._inside[parent].add(ids[record])

    def between_paired_layers(self, record: CallRecord) -> Hashable:
        """Places a call by the paired layers inside it, or else by the last one before it."""
        inside = self._inside[record]
        return frozenset(inside) if inside else self._after[record]

    def in_its_caller(self, record: CallRecord) -> Hashable:
        """Places a call by its caller, if that is paired and the call holds no paired layer."""
        caller = record.parent
        is_placed = caller in self.ids and not self._inside[record]
        return self.ids[caller] if caller and is_placed else record

    def anywhere(self, record: CallRecord) -> Hashable:
        """Gives one place to all calls that call no other module."""
        return record if record.children else None

    def signature(self, unit: Unit) -> Hashable:
        """Gives the sizes that the unit takes and returns, and the rank of its weights."""
        taken = 0 if self._inside[unit[0]] else source_of(unit[0])[1]
        returned = sum(x.outputs[0].numel for x in unit)
        return taken, returned, sum(x.width for x in unit), self._rank[unit[0]]

    def layers(self) -> list[Unit]:
        """Groups the free calls with weights. Matrix layers that take one tensor form one unit."""
        groups = defaultdict[object, Unit](list)
        for record in self.free:
            if (weight := record.module.main_weight) and not self._inside[record]:
                source, _ = source_of(record)
                is_piece = source is not None and weight.is_matrix and not record.children
                groups[(record.parent, source) if is_piece else record].append(record)
        return list(groups.values())


def _sides(plan: Plan) -> tuple[_Side, _Side]:
    ids: tuple[dict[CallRecord, int], dict[CallRecord, int]] = {}, {}
    paired_layers: set[CallRecord] = set()
    for record in plan.port.records:
        if link := plan.links.get(record.key):
            ids[0][record] = link.records[0].index
            ids[1].update(dict.fromkeys(link.all_records, link.records[0].index))
            if record.parent and record.module.main_weight and link.records[0].module.main_weight:
                paired_layers.update((record, *link.all_records))
    mine = _Side(plan.port, ids[0], paired_layers)
    theirs = _Side(plan.reference, ids[1], paired_layers)
    mine.free = [x for x in mine.free if x.module.name not in plan.declined]
    return mine, theirs


def _matches(
    sides: tuple[_Side, _Side], units: Iterable[list[Unit]], place: Place
) -> Iterable[tuple[Unit, Unit]]:
    """Yields the units of the port and the reference in pairs, from each bucket that is even."""
    buckets = defaultdict[Hashable, tuple[list[Unit], list[Unit]]](lambda: ([], []))
    for at, (side, own) in enumerate(zip(sides, units, strict=True)):
        for unit in own:
            buckets[place(side, unit[0]), side.signature(unit)][at].append(unit)
    for mine, theirs in buckets.values():
        if len(mine) == len(theirs):
            yield from zip(mine, theirs, strict=True)


def _arranged(whole: CallRecord, pieces: Unit) -> Unit:
    """Puts the pieces in the order that their weights suggest, of which one may be damaged."""

    def distance(order: tuple[CallRecord, ...]) -> int:
        """Counts the pieces whose weights are not at their place in the whole."""
        starts = itertools.accumulate((x.width for x in order), initial=0)
        links = (
            Link((whole,), "order", (at, x.width)) for x, at in zip(order, starts, strict=False)
        )
        return sum(distance > 0.5 for distance in map(weight_distance, order, links))

    if len(pieces) > _MAX_PERMUTED:
        return pieces
    return list(min(itertools.permutations(pieces), key=distance))


def _pair_fused(plan: Plan, place: Place, distrusted: Collection[str]) -> Plan:
    """Adds the links of one call with several, whichever model has fused them."""
    for is_port_fused in True, False:
        sides, links = _sides(plan), Links()
        units = (
            [x for x in side.layers() if (len(x) == 1) == is_fused]
            for side, is_fused in zip(sides, (is_port_fused, not is_port_fused), strict=True)
        )
        for mine, theirs in _matches(sides, units, place):
            whole, pieces = (mine[0], theirs) if is_port_fused else (theirs[0], mine)
            if can_be_joined(whole, pieces):
                if all(x.module.name not in distrusted for x in mine):
                    pieces[:] = _arranged(whole, pieces)
                links |= linked(mine, theirs, "order")
        plan = plan.adding(links)
    return plan


def _pair_single(plan: Plan, place: Place, has_weights: bool) -> Plan:
    """Adds the links of one call with one. `has_weights` keeps to innermost calls with weights."""
    sides = _sides(plan)
    units = (
        [[x] for x in side.free if not has_weights or (x.module.main_weight and not x.children)]
        for side in sides
    )
    return plan.adding({a[0].key: Link((b[0],), "order") for a, b in _matches(sides, units, place)})


def pair_layers_by_order(plan: Plan, distrusted: Collection[str]) -> Plan:
    """Adds links for the free calls with weights. Those of `distrusted` modules order no pieces."""
    if all(side.free for side in _sides(plan)):
        for place in _Side.between_paired_layers, _Side.anywhere, _Side.between_paired_layers:
            plan = _pair_single(_pair_fused(plan, place, distrusted), place, True)
    return plan


def pair_rest_by_order(plan: Plan) -> Plan:
    """Adds links for the calls that are still free, such as activations and whole blocks."""
    count = 0
    if all(side.free for side in _sides(plan)):
        plan = _pair_single(plan, _Side.between_paired_layers, False)
        while count < len(plan.links):  # one level of the tree each time
            count = len(plan.links)
            plan = _pair_single(plan, _Side.in_its_caller, False)
    return plan
