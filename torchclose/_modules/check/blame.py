"""From the measurements of a replay to the calls that answer for each error. It runs no model."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from ..._core.judge.layers import CLEARLY_NEARER, GROSS_ERROR, is_16_bit
from ..pairing.plan import Plan
from ..trace.run import Key
from .matches import OutputMapping
from .measured import CallFinding, CheckContext, MeasuredCall, Origin, judged

Calls = Mapping[Key, MeasuredCall]  # in the order in which they returned
ByCall = dict[Key, CallFinding]


def callers_of(key: Key, calls: Calls) -> Iterator[Key]:
    """Yields the calls around this one, the innermost first.

    It ends at a call that raised, since that one is not among `calls`.
    """
    while key in calls and (caller := calls[key].caller):
        yield (key := caller)


def own_findings(calls: Calls, context: CheckContext) -> ByCall:
    """Judges each compared call by its worst output, whether or not its inputs were right.

    A cache among the outputs does not count against a call that has a wrong call inside it.
    """
    findings, around_wrong = ByCall(), set[Key]()
    for key, call in calls.items():
        found = [
            judged(key, x, context, [partial(context.allowance, key, x.path, x.precision)])
            for x in call.gaps
            if not (x.is_extra and key in around_wrong)
        ]
        if worst := max(found, key=lambda x: x.grade.roundings, default=None):
            findings[key] = replace(worst, origin=call.origin) if worst.is_wrong else worst
            around_wrong.update(callers_of(key, calls) if worst.is_wrong else ())
    return findings


def _blamed_instead(origin: Origin, calls: Calls, plan: Plan) -> Key | None:
    """Returns the call that answers for a wrong input, or None to leave the blame where it is.

    The blame moves only if a call that was not compared may have made the input: to that call if it
    is known, or else to the innermost paired call around it.
    """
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
    """Moves each error in `own` that an unpaired call may have made to it, or to its caller."""
    findings, handed_on = dict(own), ByCall()
    for key, finding in own.items():
        if finding.origin and (culprit := _blamed_instead(finding.origin, calls, plan)):
            line = f"It shows first at {finding.name}, after modules with no counterpart."
            if culprit == finding.origin.maker:
                line = f"It took right inputs, and its output is the wrong input of {finding.name}."
            handed_on.setdefault(
                culprit, replace(findings.pop(key), key=culprit, origin=None, lines=(line,))
            )
    return findings | {
        key: x for key, x in handed_on.items() if not (key in findings and findings[key].is_wrong)
    }


def miscounted(calls: Calls, plan: Plan) -> set[str]:
    """Names the port's modules that have more or fewer calls than their counterparts."""
    links = {key: plan.links[key] for key in calls if key in plan.links}
    taken = {x for link in links.values() for x in link.all_records}
    return {name for name, _ in calls.keys() - links.keys() if (name, 0) in links} | {
        name
        for (name, number), link in links.items()
        if number == 0 and not all(taken.issuperset(plan.reference.calls[x]) for x in link.names)
    }


def usual_mappings(calls: Calls) -> dict[Hashable, OutputMapping]:
    """Gives each kind of call the mapping of outputs that most of its right calls have."""
    votes = defaultdict[Hashable, Counter[OutputMapping]](Counter)
    for choice in (x.choice for x in calls.values() if x.choice and x.choice.is_right):
        votes[choice.kind][choice.mapping] += 1
    return {kind: counts.most_common(1)[0][0] for kind, counts in votes.items()}


def _is_weak(finding: CallFinding, plan: Plan) -> bool:
    """Tells whether a gross error may come from a wrong pairing, or from inputs in another form."""
    is_guess = (
        plan.links[finding.key].how == "order" and not plan.port.modules[finding.name].main_weight
    )
    is_other = finding.gap.comparison is None or bool(finding.arose_in) or is_guess
    return is_other and finding.gap.error.whole > GROSS_ERROR


def doubtful_scopes(calls: Calls, own: ByCall, plan: Plan, tried: Collection[Key]) -> set[Key]:
    """Returns the innermost calls inside which a wrong output may be as the port needs it.

    Such a call holds two wrong calls, of which one may undo the other, or one whose pairing is
    weak. The scopes in `tried` are left out.
    """
    branches, scopes = defaultdict[Key, set[Key]](set), set[Key]()
    for finding in (x for x in own.values() if x.is_wrong):
        chain = [finding.key, *(x for x in callers_of(finding.key, calls) if x in own)]
        for scope, branch in zip(chain, [finding.key, *chain], strict=False):
            branches[scope].add(branch)
        scopes.update(chain[1:2] if _is_weak(finding, plan) else ())
    scopes = (scopes | {scope for scope, x in branches.items() if len(x) > 1}) - set(tried)
    return scopes - {x for scope in scopes for x in callers_of(scope, calls)}


def wrongly_blamed(
    calls: Calls, replaced: ByCall, kept: ByCall, scopes: Collection[Key], plan: Plan
) -> set[Key]:
    """Returns the calls that seemed wrong, but whose outputs are as the port needs them.

    `replaced` has the findings of a replay that replaced the wrong outputs in `scopes`, and `kept`
    those of one that kept them. Keeping a real error spoils a later call. If it mends one instead,
    the output was right for this port. If it changes nothing, only a sure pairing is grounds for
    blame.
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
