"""Pairs the port's calls with the reference's: by name, by weights, and then by order."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Container, Iterator
from dataclasses import replace

from ..._weights.matching import match_weights
from ..names import Rename
from ..trace.run import ROOT, CallRecord, Run
from .by_order import pair_layers_by_order, pair_rest_by_order, source_of
from .plan import Link, Links, Plan, can_be_joined, linked
from .samples import weights_differ, with_rotary_spans

NamePairs = list[tuple[str, str]]


def _namesakes(plan: Plan, rename: Rename) -> tuple[NamePairs, set[str]]:
    """Returns the pairs of modules that have one name after `rename`, and those that it changed."""
    mine, theirs = plan.port.children, plan.reference.children

    def has_shifted(name: str) -> bool:
        """Tells whether the name has a number in a list whose length differs between the models."""
        parts = name.split(".")
        lists = (".".join(parts[:at]) for at, part in enumerate(parts) if part.isdecimal())
        return any(len(mine[x]) != len(theirs.get(x, ())) for x in lists)

    pairs, renamed = [], set()
    for name, module in plan.port.modules.items():
        other = rename(name) if name else ""
        if other and other in plan.reference.modules and (other != name or not has_shifted(name)):
            pairs.append((module.name, plan.reference.modules[other].name))
            if other != name:
                renamed.add(module.name)
    return pairs, renamed


def _weighted(run: Run) -> dict[str, CallRecord]:
    """Gives the first call of each module with a weight, but for the model itself."""
    return {name: x[0] for name, x in run.calls.items() if name and x[0].module.main_weight}


def _fits(mine: list[CallRecord], theirs: list[CallRecord]) -> bool:
    """Tells whether these calls return alike.

    Modules that share a weight may use it differently, as an embedding and a head do.
    """
    if len(mine) == len(theirs) == 1:
        sizes = [[x.numel for x in side[0].outputs[:1]] for side in (mine, theirs)]
        return mine[0].width == theirs[0].width or sizes[0] == sizes[1]
    whole, pieces = (mine, theirs) if len(mine) == 1 else (theirs, mine)
    return can_be_joined(whole[0], pieces)


def _by_weights(
    plan: Plan, pairs: NamePairs, renamed: set[str], distrusted: Collection[str]
) -> tuple[Links, NamePairs]:
    """Returns the links of modules that hold the same weights, and the name pairs that still stand.

    Weights overrule a name only in favour of a module that has no namesake. So weights that were
    loaded into the wrong place are found as a bug, and not taken for another naming.
    """
    mine, theirs = _weighted(plan.port), _weighted(plan.reference)
    owners = {b: a for a, b in pairs if a in renamed or (a in mine and b in theirs)}
    left_out = renamed | plan.declined | set(distrusted)
    mine = {name: x for name, x in mine.items() if name not in left_out}
    if not mine or theirs.keys() <= owners.keys():
        return {}, pairs
    weights = (
        {name: weight.sampled_lines for name, x in side.items() if (weight := x.module.main_weight)}
        for side in (mine, theirs)
    )
    matches = [(x.a, x.b) for x in match_weights(*weights)]
    agreed = {a[0] for a, b in matches if len(a) == len(b) == 1 and owners.get(b[0]) == a[0]}
    matches = [
        (a, b)
        for a, b in matches
        if agreed.isdisjoint(a) and _fits([mine[x] for x in a], [theirs[x] for x in b])
    ]
    # The order of calls decides among tied weights.
    matches.sort(key=lambda match: (mine[match[0][0]].index, theirs[match[1][0]].index))
    links, moved, taken, count = Links(), set[str](), set[str](), -1
    while count < len(moved):
        count = len(moved)
        for a, b in matches:
            is_free = all(x not in owners or owners[x] in moved or owners[x] in a for x in b)
            if is_free and moved.isdisjoint(a) and taken.isdisjoint(b):
                moved.update(a)
                taken.update(b)
                sides = [plan.port.calls[x] for x in a] + [plan.reference.calls[x] for x in b]
                for calls in zip(*sides, strict=False):
                    ours, others = list(calls[: len(a)]), list(calls[len(a) :])
                    if _fits(ours, others):
                        links |= linked(ours, others, "weights")
    return links, [(a, b) for a, b in pairs if a not in moved and b not in taken]


def _by_name(plan: Plan, pairs: NamePairs) -> Links:
    """Links the calls of each pair of modules, in the order in which the calls start.

    One model may share a module between places where the other has several. All of those modules
    form one group, whose calls are counted together.
    """
    leaders: dict[tuple[int, str], tuple[int, str]] = {}

    def leader(node: tuple[int, str]) -> tuple[int, str]:
        while leaders.setdefault(node, node) != node:
            node = leaders[node]
        return node

    for mine, theirs in pairs:
        leaders[leader((0, mine))] = leader((1, theirs))
    groups = defaultdict[object, tuple[list[str], list[str]]](lambda: ([], []))
    for side, name in list(leaders):
        groups[leader((side, name))][side].append(name)

    def calls(run: Run, names: list[str]) -> list[CallRecord]:
        return sorted((x for name in names for x in run.calls.get(name, ())), key=lambda x: x.index)

    links: Links = {}
    for names, others in groups.values():
        records = calls(plan.reference, others)
        # Once a router's output is replaced, the port may call experts that it did not call before.
        keys = [(names[0], number) for number in range(len(records))]
        if len(names) > 1:
            keys = [x.key for x in calls(plan.port, names)]
        links.update((key, Link((x,), "name")) for key, x in zip(keys, records, strict=False))
    return links


def _inside(record: CallRecord) -> Iterator[CallRecord]:
    for child in record.children:
        yield from (child, *_inside(child))


def _adapter_around(layer: CallRecord, paired: Container[CallRecord]) -> CallRecord | None:
    """Returns the layer's caller, if it adds a branch that the other model lacks, as LoRA does."""
    outer, source = layer.parent, source_of(layer)
    if not outer or outer in paired or source != source_of(outer):
        return None
    if not (outer.outputs and layer.outputs):
        return None
    others = [x for x in _inside(outer) if x is not layer]
    has_branch = any(x.module.main_weight and source_of(x) == source for x in others)
    is_alike = outer.outputs[0].shape == layer.outputs[0].shape
    return outer if has_branch and is_alike and not any(x in paired for x in others) else None


def _merge_adapters(plan: Plan) -> Plan:
    """Links a plain layer with the other model's whole adapter, whether or not it was merged."""
    links = dict(plan.links)
    paired = {*plan.taken, *(x for x in plan.port.records if x.key in plan.links)}
    for record in plan.port.records:
        if (link := plan.links.get(record.key)) and record.module.main_weight:
            outer = _adapter_around(record, paired)
            theirs = tuple(_adapter_around(x, paired) or x for x in link.records)
            if outer and theirs == link.records:
                links[outer.key] = links.pop(record.key)
            elif not outer:
                links[record.key] = link._replace(records=theirs)
    return replace(plan, links=links)


def _fold_batch_norms(plan: Plan) -> Plan:
    """Adds a batch norm that the port lacks to the link of the layer before, if that differs."""
    links, taken = dict(plan.links), plan.taken
    for record in plan.port.records:
        link, weight = links.get(record.key), record.module.main_weight
        if not (link and link.is_plain and weight and weight.is_matrix):
            continue
        layer = link.records[0]
        norm = next(iter(plan.reference.records[layer.index + 1 : layer.index + 2]), None)
        if not (norm and "running_mean" in norm.module.weights and layer.outputs and norm.inputs):
            continue
        is_missing = norm not in taken or plan.port.modules[taken[norm][0]].is_idle
        if is_missing and norm.inputs[0].tensor == layer.outputs[0].tensor:
            has_more = len(record.module.weights) > len(layer.module.weights)
            if layer.module.main_weight and (has_more or weights_differ(record, link)):
                links[record.key] = link._replace(folded=norm)
                if norm in taken:
                    del links[taken[norm]]
    return replace(plan, links=links)


def pair(port: Run, reference: Run, rename: Rename, distrusted: Collection[str] = ()) -> Plan:
    """Returns the plan that links the port's calls to the reference's that they stand for.

    The two models themselves are always linked, and other calls may stay unlinked. The weights of
    the port's `distrusted` modules play no part. It runs no model.
    """
    declined = frozenset(
        x.name for name, x in port.modules.items() if name and rename(name) is None
    )
    plan = Plan(port, reference, {ROOT: Link((reference.records[0],), "name")}, {}, declined)
    links, pairs = _by_weights(plan, *_namesakes(plan, rename), distrusted)
    plan = replace(plan, namesakes=dict(pairs)).adding(links | _by_name(plan, pairs))
    plan = _fold_batch_norms(_merge_adapters(pair_layers_by_order(plan, distrusted)))
    plan = pair_rest_by_order(plan)
    return plan.adding(with_rotary_spans(plan))


def out_of_order(plan: Plan) -> list[CallRecord]:
    """Lists the port's layers, not paired by name, whose counterparts run in another order."""
    calls = [
        (record, (other.index, link.piece or (0, 0)))
        for record in plan.port.records
        if (link := plan.links.get(record.key)) and link.how != "name" and record.module.weights
        for other in link.records
    ]
    places = [place for _, place in calls]
    latest = itertools.accumulate(places, max)
    earliest = reversed(list(itertools.accumulate(reversed(places), min)))
    return [x for (x, at), a, b in zip(calls, latest, earliest, strict=True) if a > at or b < at]
