"""From the measurements of a replay to the calls that answer for each error. It runs no model."""

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import replace

from ..._core.judge.layers import CLEARLY_NEARER, GROSS_ERROR, is_16_bit
from ..pairing.plan import Plan
from ..trace.run import Key
from .measured import CallFinding, Measured, Origin, Terms, judged
from .readings import Reading

Calls = Mapping[Key, Measured]  # in the order in which they returned
ByCall = dict[Key, CallFinding]


def callers_of(key: Key, calls: Calls) -> Iterator[Key]:
    """The innermost first. A call that raised is not among `calls`."""
    while key in calls and (caller := calls[key].caller):
        yield (key := caller)


def own_findings(calls: Calls, terms: Terms) -> ByCall:
    """Each compared call by its worst output, whatever it was given."""
    findings, around_wrong = ByCall(), set[Key]()
    for key, call in calls.items():
        found = [
            judged(key, x, terms, [functools.partial(terms.allowance, key, x.path, x.precision)])
            for x in call.gaps
            if not (x.is_extra and key in around_wrong)
        ]
        if worst := max(found, key=lambda x: x.grade.roundings, default=None):
            findings[key] = replace(worst, origin=call.origin) if worst.is_wrong else worst
            around_wrong.update(callers_of(key, calls) if worst.is_wrong else ())
    return findings


def _heir(origin: Origin, calls: Calls, plan: Plan) -> Key | None:
    """Who answers for a wrong input, if calls that were not compared may have made it."""
    if not (origin.caller and origin.receiver):
        return None
    is_known = plan.link(origin.caller) is not None
    for call in calls.values():
        if call.key == origin.receiver:
            break
        if call.caller == origin.caller:
            is_known &= call.is_compared or plan.port.modules[call.key[0]].is_idle
    if (link := plan.link(origin.receiver)) and (parent := link.records[0].parent):
        for record in parent.children:
            if record.index < link.records[0].index and record not in link.all_records:
                call = calls.get(plan.taken.get(record))  # type: ignore[arg-type, assignment]
                is_known &= record.module.is_idle or bool(call and call.is_compared)
    if is_known:
        return None
    if origin.maker and origin.maker[0] not in plan.declined:
        return origin.maker
    return next(
        (x for x in (origin.caller, *callers_of(origin.caller, calls)) if plan.link(x)), None
    )


def blame(calls: Calls, own: ByCall, plan: Plan) -> ByCall:
    """`own`, with each error that an unpaired call may have made moved to it or its caller."""
    findings, handed_on = dict(own), ByCall()
    for key, finding in own.items():
        if finding.origin and (heir := _heir(finding.origin, calls, plan)):
            line = f"It shows first at {finding.name}, after modules with no counterpart."
            if heir == finding.origin.maker:
                line = f"It took right inputs, and its output is the wrong input of {finding.name}."
            handed_on.setdefault(
                heir, replace(findings.pop(key), key=heir, origin=None, lines=(line,))
            )
    return findings | {
        key: x for key, x in handed_on.items() if not (key in findings and findings[key].is_wrong)
    }


def miscounted(calls: Calls, plan: Plan) -> set[str]:
    """The port's modules that have more or fewer calls than their counterparts."""
    links = {key: plan.links[key] for key in calls if key in plan.links}
    taken = {x for link in links.values() for x in link.all_records}
    return {name for name, _ in calls.keys() - links.keys() if (name, 0) in links} | {
        name
        for (name, number), link in links.items()
        if number == 0 and not all(taken.issuperset(plan.reference.calls[x]) for x in link.names)
    }


def usual_readings(calls: Calls) -> dict[Hashable, Reading]:
    """The right calls of each kind show how to read all."""
    votes = defaultdict[Hashable, Counter[Reading]](Counter)
    for choice in (x.choice for x in calls.values() if x.choice and x.choice.is_right):
        votes[choice.kind][choice.reading] += 1
    return {kind: counts.most_common(1)[0][0] for kind, counts in votes.items()}


def _is_weak(finding: CallFinding, plan: Plan) -> bool:
    """Whether the call may have been given its values in another form, or be another module."""
    is_guess = (
        plan.links[finding.key].how == "order" and not plan.port.modules[finding.name].main_weight
    )
    is_other = finding.gap.comparison is None or bool(finding.arose_in) or is_guess
    return is_other and finding.gap.error.whole > GROSS_ERROR


def doubtful_scopes(calls: Calls, own: ByCall, plan: Plan, tried: Collection[Key]) -> set[Key]:
    """The innermost calls in which wrong outputs may be as the port needs them.

    Those hold two wrong calls, of which one may undo the other, or one whose pairing is weak.
    """
    branches, scopes = defaultdict[Key, set[Key]](set), set[Key]()
    for finding in (x for x in own.values() if x.is_wrong):
        chain = [finding.key, *(x for x in callers_of(finding.key, calls) if x in own)]
        for scope, branch in zip(chain, [finding.key, *chain], strict=False):
            branches[scope].add(branch)
        scopes.update(chain[1:2] if _is_weak(finding, plan) else ())
    scopes = (scopes | {scope for scope, x in branches.items() if len(x) > 1}) - set(tried)
    return scopes - {x for scope in scopes for x in callers_of(scope, calls)}


def excused(
    calls: Calls, replaced: ByCall, kept: ByCall, scopes: Collection[Key], plan: Plan
) -> set[Key]:
    """Compares a replay that replaced the wrong outputs in `scopes` with one that kept them.

    Keeping a real error spoils a later call. If it mends one instead, the output was as the port
    needs it. If it changes nothing at all, only a sure pairing is grounds for blame.
    """
    found, pending = set[Key](), defaultdict[Key | None, list[CallFinding]](list)
    for key, now in kept.items():
        scope = next((x for x in (key, *callers_of(key, calls)) if x in scopes), None)
        if scope is None or (before := replaced.get(key)) is None:
            continue
        if now.is_wrong:
            pending[scope].append(now)
        elif before.is_wrong and now.gap.error.whole < CLEARLY_NEARER * before.gap.error.whole:
            found.update(x.key for x in pending.pop(scope, ()))
        # In 16 bits, a residual sum could hide a real error of the branch.
        elif key == scope and not (is_16_bit(now.gap.dtype) and now.gap.roundings > 1):
            found.update(x.key for x in pending[scope] if _is_weak(x, plan))
    return found
