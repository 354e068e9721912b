"""Replays the port until no blame is left that could be our own doing.

A right port mostly needs one replay. Where a layer seems wrong, the cause may be a wrong pairing,
whose substitution then spoils the layers that follow.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from ..names import Rename
from ..pairing.pair import out_of_order, pair
from ..trace.leaves import TensorLeaf
from ..trace.run import Key
from ..trace.runner import Runner
from .blame import (
    ByCall,
    Calls,
    callers_of,
    doubtful_scopes,
    excused,
    miscounted,
    own_findings,
    usual_readings,
)
from .measured import Terms
from .replay import Replay

OTHER_COUNT = "called more or less often than in the reference"
_OTHER_WAY = "since the port may divide the work between modules otherwise"
# A norm's weight may move into the layers of its neighbour, which is two levels away.
_MOST_ROUNDS = 3


class Replayed(NamedTuple):
    terms: Terms
    calls: Calls
    own: ByCall
    held: list[TensorLeaf]  # by the arguments and the state, at its end

    def suspects(self) -> set[Key]:
        """The wrong calls, and those around them."""
        wrong = [key for key, finding in self.own.items() if finding.is_wrong]
        return {x for key in wrong for x in (key, *callers_of(key, self.calls))}

    def wrong_inputs(self) -> int:
        return sum(bool(x.arose_in) for x in self.own.values())


def replayed(port: Runner, terms: Terms, scopes: Collection[Key] = ()) -> Replayed:
    replay = Replay(port.model, terms, scopes)
    held = port.trace(replay, "checking the port", len(terms.plan.port.records))
    return Replayed(terms, replay.calls, own_findings(replay.calls, terms), held)


def _settled(port: Runner, terms: Terms) -> Replayed:
    """Again, if a call that seems wrong was read unlike its kind, or is one of too many."""
    first, plan = replayed(port, terms), terms.plan
    names = miscounted(first.calls, plan) & {name for name, _ in first.suspects()}
    odd = [key for key in plan.links if key[0] in names and plan.link(key)]
    usual = {**terms.readings, **usual_readings(first.calls)}
    choices = (x.choice for x in first.calls.values() if x.choice)
    if odd or (
        first.suspects() and any(usual.get(x.kind, x.reading) != x.reading for x in choices)
    ):
        return replayed(port, replace(terms, plan=plan.omitting(odd, OTHER_COUNT), readings=usual))
    return first


def _reordered(port: Runner, first: Replayed, rename: Rename) -> Replayed:
    """Weights that were loaded into the wrong place pair the wrong modules. Order may not."""
    plan, suspects = first.terms.plan, first.suspects()
    records = out_of_order(plan) if first.wrong_inputs() else []
    if not (names := {x.module.name for x in records if x.parent and x.parent.key in suspects}):
        return first
    other = _settled(
        port, replace(first.terms, plan=pair(plan.port, plan.reference, rename, names))
    )
    is_better = len(other.own) >= len(first.own) and other.wrong_inputs() < first.wrong_inputs()
    return other if is_better else first


def investigate(port: Runner, terms: Terms, rename: Rename) -> Replayed:
    best, tried = _reordered(port, _settled(port, terms), rename), set[Key]()
    for _ in range(_MOST_ROUNDS):
        terms, calls, own, _ = best
        if not (scopes := doubtful_scopes(calls, own, terms.plan, tried)):
            break
        tried |= scopes
        kept = replayed(port, terms, scopes).own
        if keys := excused(calls, own, kept, scopes, terms.plan):
            mended = {
                key
                for key, x in kept.items()
                if key in own and own[key].is_wrong and not x.is_wrong
            }
            plan = replace(
                terms.plan, restated=terms.plan.restated | {name for name, _ in keys | mended}
            )
            best = replayed(port, replace(terms, plan=plan.omitting(keys, _OTHER_WAY)))
    return best
