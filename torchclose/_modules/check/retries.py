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
    miscounted,
    own_findings,
    usual_mappings,
    wrongly_blamed,
)
from .measured import CheckContext
from .replay import Replay

OTHER_COUNT = "called more or less often than in the reference"
_OTHER_WAY = "since the port may divide the work between modules otherwise"
# A norm's weight may move into the layers of its neighbour, which is two levels away.
_MOST_ROUNDS = 3


class ReplayResult(NamedTuple):
    """What one replay measured, and the finding of each call before any blame is moved."""

    context: CheckContext
    calls: Calls
    own: ByCall
    held: list[TensorLeaf]  # by the arguments and the state, at its end

    def suspects(self) -> set[Key]:
        """Returns the wrong calls, and the calls around them."""
        wrong = [key for key, finding in self.own.items() if finding.is_wrong]
        return {x for key in wrong for x in (key, *callers_of(key, self.calls))}

    def wrong_inputs(self) -> int:
        """Counts the wrong calls that were given a wrong input."""
        return sum(bool(x.arose_in) for x in self.own.values())


def replayed(port: Runner, context: CheckContext, scopes: Collection[Key] = ()) -> ReplayResult:
    """Replays the port once. Inside the calls in `scopes`, wrong outputs are not replaced."""
    replay = Replay(port.model, context, scopes)
    held = port.trace(replay, "checking the port", len(context.plan.port.records))
    return ReplayResult(context, replay.calls, own_findings(replay.calls, context), held)


def _replayed_consistently(port: Runner, context: CheckContext) -> ReplayResult:
    """Replays the port, and once more if the first replay may have paired tensors wrongly.

    The second leaves out the suspect modules that are called more or less often than their
    counterparts, and maps the outputs of all calls of one kind alike.
    """
    first, plan = replayed(port, context), context.plan
    names = miscounted(first.calls, plan) & {name for name, _ in first.suspects()}
    odd = [key for key in plan.links if key[0] in names and plan.link(key)]
    usual = {**context.mappings, **usual_mappings(first.calls)}
    choices = (x.choice for x in first.calls.values() if x.choice)
    has_unusual = any(usual.get(x.kind, x.mapping) != x.mapping for x in choices)
    if odd or (has_unusual and first.suspects()):
        return replayed(
            port, replace(context, plan=plan.omitting(odd, OTHER_COUNT), mappings=usual)
        )
    return first


def _paired_again_by_order(port: Runner, first: ReplayResult, rename: Rename) -> ReplayResult:
    """Pairs suspect modules without their weights, and keeps that if fewer inputs are wrong.

    Weights that were loaded into the wrong place pair the wrong modules. Their order does not.
    """
    plan, suspects = first.context.plan, first.suspects()
    records = out_of_order(plan) if first.wrong_inputs() else []
    if not (names := {x.module.name for x in records if x.parent and x.parent.key in suspects}):
        return first
    other = _replayed_consistently(
        port, replace(first.context, plan=pair(plan.port, plan.reference, rename, names))
    )
    is_better = len(other.own) >= len(first.own) and other.wrong_inputs() < first.wrong_inputs()
    return other if is_better else first


def replay_with_retries(port: Runner, context: CheckContext, rename: Rename) -> ReplayResult:
    """Returns the replay of the port that leaves no blame which a wrong pairing explains.

    The plan in the result's context may pair calls otherwise than the given one, or omit some.
    """
    best = _paired_again_by_order(port, _replayed_consistently(port, context), rename)
    tried = set[Key]()
    for _ in range(_MOST_ROUNDS):
        context, calls, own, _ = best
        if not (scopes := doubtful_scopes(calls, own, context.plan, tried)):
            break
        tried |= scopes
        kept = replayed(port, context, scopes).own
        if keys := wrongly_blamed(calls, own, kept, scopes, context.plan):
            mended = {
                key
                for key, x in kept.items()
                if key in own and own[key].is_wrong and not x.is_wrong
            }
            plan = replace(
                context.plan, restated=context.plan.restated | {name for name, _ in keys | mended}
            )
            best = replayed(port, replace(context, plan=plan.omitting(keys, _OTHER_WAY)))
    return best
