"""Replays the port until no blame is left that could be our own doing.

A right port mostly needs one replay. Where a layer seems wrong, the cause may be amplified
rounding, or a wrong pairing, whose substitution then spoils the layers that follow.
"""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace

from .._core.dtypes import is_integer
from .links import Plan
from .names import Rename, family
from .pairing import out_of_order, pair
from .replay import Replay
from .rules import Rules
from .runner import Runner
from .runs import ROOT, Key, ReferenceRun

OTHER_COUNT = "called more or less often than in the reference"
_OTHER_WAY = "since the port may divide the work between modules otherwise"
_MAX_ROUNDS = 3


def miscounted(replay: Replay) -> set[str]:
    """The port's modules that have more or fewer calls than their counterparts."""
    plan = replay.rules.plan
    called = {key: link for key, link in plan.links.items() if key[1] < replay.numbers[key[0]]}
    taken = {x for link in called.values() for x in link.all_records}
    linked = Counter(name for name, _ in called)
    return {
        name
        for (name, number), link in called.items()
        if number == 0
        and (
            linked[name] < replay.numbers[name]
            or not all(taken.issuperset(plan.reference.calls[x]) for x in link.names)
        )
    }


def _mispaired(replaced: Replay, kept: Replay, is_weak: Callable[[Key], bool]) -> set[Key]:
    """Compares a replay that replaced the wrong outputs with one that kept them.

    Keeping a real error spoils a later call. If it mends one instead, the output was as the port
    needs it. If it changes nothing, only a sure pairing is grounds for blame.
    """
    limit, ancestors = kept.rules.limit, _ancestors(kept.rules.plan)
    pending: list[Key] = []
    found: set[Key] = set()
    for key, outcome in kept.outcomes.items():
        before = replaced.outcomes.get(key)
        if key in kept.withheld and key != ROOT:
            pending.append(key)
        elif outcome.roundings > limit:
            pending.clear()
        elif before and before.roundings > limit:
            found.update(pending)
            pending.clear()
        elif pending:
            inside = {x for x in pending if key in ancestors(x)}
            found.update(filter(is_weak, inside))
            pending = [x for x in pending if x not in inside]
    # A convention holds in every layer, also where a bug nearby hides the evidence.
    families = {family(name) for name, _ in found}
    return found | {x for x in _in_most_layers(kept.withheld, kept) if family(x[0]) in families}


def _in_most_layers(keys: Collection[Key], replay: Replay, least: int = 1) -> set[Key]:
    """Those of the keys that are the majority of their family's calls."""
    members = Counter(family(name) for name, _ in replay.outcomes)
    counts = Counter(family(name) for name, _ in keys)
    common = {x for x, count in counts.items() if count >= least and 2 * count > members[x]}
    return {key for key in keys if family(key[0]) in common}


def _ancestors(plan: Plan) -> Callable[[Key], set[Key]]:
    parents = {x.key: x.parent.key for x in plan.port.records if x.parent}

    def ancestors(key: Key) -> set[Key]:
        found = {ROOT}
        while key in parents:
            found.add(key := parents[key])
        return found

    return ancestors


class Investigation:
    def __init__(self, port: Runner, reference: ReferenceRun, rename: Rename) -> None:
        self._port, self._reference, self._rename = port, reference, rename

    def _run(self, rules: Rules) -> Replay:
        replay = Replay(self._port.model, rules, diagnoses=not rules.withheld)
        self._port.trace(replay, "checking the port", len(rules.plan.port.records))
        return replay

    def _replay(self, rules: Rules) -> Replay:
        """Again, if what the first replay asks for or shows changes the rules."""
        replay = self._run(rules)
        if not replay.wrong:
            return replay
        for dtype in {x.precision for x in replay.excesses if not is_integer(x.precision)}:
            rules.noise[dtype] = self._reference.noise(dtype)
        # If a module is called more often in one model, its error may be that of a wrong pairing.
        names = miscounted(replay) & {name for name, _ in replay.suspects}
        unpaired = {x: OTHER_COUNT for x in rules.plan.links if x[0] in names and rules.link(x)}
        rules.unpaired.update(unpaired)
        was_misread = replay.reader.settle()
        if unpaired or was_misread or any(x.is_allowed(rules) for x in replay.excesses):
            return self._run(rules)
        return replay

    def _reordered(self, replay: Replay) -> Replay:
        """Weights that were loaded into the wrong place pair the wrong modules. Order may not."""

        def indirect(replay: Replay) -> int:
            return sum(x.is_indirect for x in replay.outcomes.values())

        plan = replay.rules.plan
        records = out_of_order(plan) if indirect(replay) else []
        names = {x.module.name for x in records if x.parent and x.parent.key in replay.suspects}
        if not names:
            return replay
        plan = pair(plan.port, plan.reference, self._rename, names)
        other = self._replay(replace(replay.rules, plan=plan, unpaired={}))
        was_placed = len(other.outcomes) >= len(replay.outcomes)
        return other if was_placed and indirect(other) < indirect(replay) else replay

    def _doubts(self, replay: Replay) -> set[Key]:
        rules = replay.rules

        def is_weak(key: Key) -> bool:
            """Whether it may have been given its values in another form, or be another module."""
            outcome = replay.outcomes.get(key)
            if outcome and (outcome.comparison is None or outcome.is_indirect):
                return True
            is_guess = rules.plan.links[key].how == "order"
            return is_guess and not rules.plan.port.modules[key[0]].main_weight

        wrong = frozenset(key for key, x in replay.outcomes.items() if x.roundings > rules.limit)
        if len(wrong) < 2 and not any(map(is_weak, wrong - {ROOT})):
            return set()
        # A real error that is kept hides the evidence after it, so whole families get a second try.
        repeated = _in_most_layers(wrong, replay, least=2)
        for withheld in dict.fromkeys([wrong, frozenset(repeated)]):
            kept = self._run(replace(rules, withheld=withheld)) if withheld else None
            if kept and (found := _mispaired(replay, kept, is_weak)):
                return found
        return set()

    def replay(self, rules: Rules) -> Replay:
        replay = self._reordered(self._replay(rules))
        for _ in range(_MAX_ROUNDS):
            if not (keys := self._doubts(replay)):
                break
            replay.rules.unpaired.update(dict.fromkeys(keys, _OTHER_WAY))
            replay = self._replay(replay.rules)
        return replay
