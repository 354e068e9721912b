"""Chooses how to read the outputs of calls that return more than their counterparts, or less."""

from collections.abc import Hashable

import torch

from .error import coarsest, unit_of
from .leaves import TensorLeaf
from .links import Link
from .readings import Matched, Reading, Votes, match_of, output_matches, possible_readings, stream
from .rules import Rules
from .runs import ROOT, Key
from .tracer import Call


class OutputReader:
    def __init__(self, rules: Rules) -> None:
        self._rules, self._votes = rules, Votes()
        self.chosen: dict[Key, Reading] = {}
        self._kinds: dict[Key, Hashable] = {}

    def _roundings(self, match: Matched, precision: torch.dtype) -> float:
        if not match.fits:
            return float("inf")
        unit = unit_of(coarsest(precision, match.dtype))
        return match.operands(self._rules.positions).error().roundings(unit)

    def _carried(self, call: Call, leaves: list[TensorLeaf]) -> TensorLeaf | None:
        """An output that is the sum of the call's own inputs."""
        for leaf in leaves:
            if (
                leaf.kind == "item"
                and leaf.is_readable
                and (parts := stream(call.originals, leaf.tensor))
            ):
                match = match_of([leaf], parts, None)
                if self._roundings(match, call.precision) <= 2:
                    return leaf
        return None

    def _choose(
        self, call: Call, kind: Hashable, sizes: dict[Reading, float], leaves: list[TensorLeaf]
    ) -> Reading:
        if call.key != ROOT and (carried := self._carried(call, leaves)):
            sizes = {
                x if carried.path in x.mine else x._replace(carried=carried.path): size
                for x, size in sizes.items()
            }
        right = [x for x in sizes if sizes[x] <= self._rules.limit]
        for reading in right:
            self._votes.add(kind, reading, sizes[reading])
        if not right and (winner := self._votes.winner(kind)):
            return winner
        # A wrong norm may be farther from the right one than its own input is.
        norms = [x for x in sizes if x.carried and not any(call.module.children())]
        return min(right or norms or sizes, key=sizes.__getitem__)

    def matches(
        self, call: Call, link: Link, mine: list[TensorLeaf], theirs: list[TensorLeaf]
    ) -> list[Matched]:
        rules = self._rules
        positions = None if call.key == ROOT else rules.positions
        if not (readings := possible_readings(mine, theirs, call.key == ROOT)):
            return output_matches(mine, theirs, None, positions)
        kind = self._kinds[call.key] = type(call.module), link.records[0].module.kind, *readings
        if not (reading := rules.readings.get(kind)):
            precision = coarsest(call.precision, link.records[0].precision)
            firsts = {x: output_matches(mine, theirs, x, positions)[0] for x in readings}
            sizes = {x: self._roundings(match, precision) for x, match in firsts.items()}
            reading = self._choose(call, kind, sizes, mine)
        self.chosen[call.key] = reading
        matches = output_matches(mine, theirs, reading, positions)
        for leaf in mine:
            if leaf.path == reading.carried and all(leaf.path != x.leaf.path for x in matches):
                parts = stream(link.inputs(rules.plan.reference), leaf.tensor)
                if parts and (match := match_of([leaf], parts, positions)).fits:
                    matches.append(match._replace(is_carried=True))
        return matches

    def settle(self) -> bool:
        """Makes the majority's reading the rule. Returns whether any call was read otherwise."""
        readings = self._rules.readings
        for kind in set(self._kinds.values()) - readings.keys():
            if winner := self._votes.winner(kind):
                readings[kind] = winner
        return any(readings.get(self._kinds[key], x) != x for key, x in self.chosen.items())
