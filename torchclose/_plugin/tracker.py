"""Follows each comparison of the running test, until it is known whether the test failed on it."""

import contextlib
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import FrameType

from .._core.text import printable
from .._torch.context import isolated
from .._torch.host import without_warning
from .._torch.listening import Snapshot, is_profiled, unseen
from .audit import Audit
from .flow import (
    Flow,
    TracebackLines,
    flow_of,
    is_meant_to_raise,
    is_reported_late,
    is_swallowed,
    may_call_equal,
)
from .operands import LazyOperands, message_for
from .sites import CallOutcome, Site
from .stack import Stack, function_of, suite_stack

# An assertion's wrapper keeps its Miss in a variable of this name, so that the tensors live exactly
# as long as the exception does.
_VARIABLE = "torchclose_failure"


@dataclass(frozen=True)
class FailedComparison:
    """A call that returned False or raised, with what is needed to explain it later."""

    function: str
    stack: Stack
    snapshot: Snapshot | str | None  # if it is ours to explain; or why there is none
    flow: Flow | None = None  # if it returned False

    def explanation(self) -> str | None:
        """Returns the text for the test's report, or None if there is nothing to add."""
        if not isinstance(self.snapshot, Snapshot):
            return self.snapshot
        if self.snapshot.is_stale():
            return "A tensor was changed in place afterwards, so the figures are lost."
        try:
            with isolated(), without_warning():
                message = message_for(self.snapshot.tree)
        except Exception as trouble:
            return _why_unexplained(trouble)
        if message is None:
            return "By the rule of torchclose, the values are close."
        return message.details if self.snapshot.tree[0].has_own_message else message.text


def _why_unexplained(trouble: Exception) -> str:
    return printable(f"It cannot be explained: {trouble!r:.200}")


def _snapshot(compared: LazyOperands) -> Snapshot | str | None:
    """Keeps the operands. It returns None if there are none, and the reason if it cannot."""
    try:
        return Snapshot(operands) if (operands := compared()) else None
    except Exception as trouble:
        return _why_unexplained(trouble)


def _chain(error: BaseException) -> list[BaseException]:
    """Lists the error with all its causes and contexts, and the members of exception groups."""
    chain = [error]
    for each in chain:
        members = getattr(each, "exceptions", ())  # of an ExceptionGroup
        members = members if type(members) is tuple else ()
        for link in (each.__cause__, each.__context__, *members):
            if isinstance(link, BaseException) and all(link is not seen for seen in chain):
                chain.append(link)
    return chain


class _Busy(threading.local):
    """Inside it, comparisons are part of another one or of our own work, and not the suite's."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


class ComparisonTracker:
    """Holds the failed comparisons of the running test, until their outcome is known.

    Each comparison arrives through `returned` or `asserted`. If the test raises, `blame` finds the
    comparisons that it ended on, and `close` gives all others their outcome. With `explains`, their
    tensors are kept for a message. With an `audit`, every check is measured and added to its
    findings. Nothing that goes wrong in here may reach the test.
    """

    def __init__(self, explains: bool, audit: Audit | None) -> None:
        self.busy = _Busy()
        self._explains = explains
        self._audit = audit
        # Each False that the test may yet fail on.
        self._pending: dict[Stack, FailedComparison] = {}
        # Calls that failed: the latest from each place, and the ones before those.
        self._unresolved: dict[Stack, tuple[Site, Flow | None]] = {}
        self._superseded: dict[Stack, tuple[Site, Flow | None]] = {}

    def returned(
        self, function: str, verdict: bool | Callable[[], bool], compared: LazyOperands
    ) -> None:
        """Notes a call that returned its verdict, and leaves it to the caller to fail.

        A verdict that may have to wait for a GPU is given as a function.
        """
        is_idle = verdict is True and not (self._audit or self._pending)
        if is_idle or self.busy.depth:
            return
        if is_profiled():
            return self.unmeasured(sys._getframe())
        with self.busy, contextlib.suppress(Exception), unseen():
            stack = suite_stack(sys._getframe())
            if not stack or (function == "torch.equal" and not may_call_equal(stack[0])):
                return
            passed = verdict() if callable(verdict) else verdict
            awaits_report = stack in self._pending and is_reported_late(stack)
            if stack in self._pending and not (awaits_report or flow_of(stack).is_collected):
                del self._pending[stack]
                self._supersede(stack)
            if not passed and not awaits_report and (flow := flow_of(stack)).sinks:
                snapshot = _snapshot(compared) if self._explains else None
                self._pending[stack] = FailedComparison(function, stack, snapshot, flow)
            if self._audit and self._audit.is_a_check(stack, passed):
                self._measure(self._audit, stack, function, compared, passed, flow_of(stack))

    def asserted(
        self, function: str, passed: bool, compared: LazyOperands | None, explains_itself: bool
    ) -> FailedComparison | None:
        """Notes a call that raises if it fails, and returns the record of a failure.

        The caller must hold that record in the variable that `_VARIABLE` names, where `blame` finds
        it.
        """
        if self.busy.depth or (passed and not self._audit):
            return None
        if is_profiled():
            self.unmeasured(sys._getframe())
            return None
        failure = None
        with self.busy, contextlib.suppress(Exception), unseen():
            if not (stack := suite_stack(sys._getframe())):
                return None
            if not passed:
                self._supersede(stack)
                is_ours = self._explains and not explains_itself
                snapshot = _snapshot(compared) if is_ours and compared else None
                failure = FailedComparison(function, stack, snapshot)
            if self._audit:
                self._measure(self._audit, stack, function, compared, passed, None)
        return failure

    def unmeasured(self, caller: FrameType) -> None:
        """Counts a check that the audit cannot measure, lest it say that all is well."""
        if self._audit and not self.busy.depth:
            with contextlib.suppress(Exception):
                if (stack := suite_stack(caller)) and self._audit.is_a_check(stack, False):
                    self._audit.findings.not_measured += 1

    def _measure(
        self,
        audit: Audit,
        stack: Stack,
        function: str,
        compared: LazyOperands | None,
        passed: bool,
        flow: Flow | None,
    ) -> None:
        """Adds a call that passed to the findings, and holds back one that failed."""
        try:
            operands = compared() if compared else None
            if operands == []:  # assertEqual, on what has no tolerance
                return
            site = audit.site_of_call(stack, function, operands, passed)
        except Exception:
            audit.findings.not_measured += 1
            return
        if passed:
            is_dropped = _cannot_fail(stack, flow)
            audit.findings.add(site.with_outcome(CallOutcome.DROPPED) if is_dropped else site)
        else:
            _gather(self._unresolved, stack, site, flow)

    def _supersede(self, stack: Stack) -> None:
        """Sets aside the failures from this place, since the test has gone on past them."""
        if stack in self._unresolved:
            _gather(self._superseded, stack, *self._unresolved.pop(stack))

    def blame(
        self, error: BaseException, outcome: CallOutcome = CallOutcome.FAILED
    ) -> list[FailedComparison]:
        """Returns the comparisons that the test ended on with `error`, and gives them `outcome`."""
        traceback_lines: TracebackLines = defaultdict(set)
        raised = []
        for each in _chain(error):
            for frame, line in traceback.walk_tb(each.__traceback__):
                traceback_lines[frame.f_code.co_filename, function_of(frame)].add(line)
                if _VARIABLE in frame.f_code.co_varnames:
                    raised.append(frame.f_locals.get(_VARIABLE))
        pending = list(self._pending.values())
        failures = [x for x in pending if x.flow and x.flow.ends_in(traceback_lines)]
        failures += dict.fromkeys(filter(None, raised))
        for failure in failures:
            self._pending.pop(failure.stack, None)
            if self._audit and failure.stack in self._unresolved:
                site, _ = self._unresolved.pop(failure.stack)
                self._audit.findings.add(site.with_outcome(outcome))
        return failures

    def drop_tensors(self) -> None:
        """Frees the operands of the calls that returned False."""
        self._pending = {key: replace(x, snapshot=None) for key, x in self._pending.items()}

    def close(self, test_failed: bool) -> None:
        """Ends a test: each failed call that no exception was traced to gets its outcome."""
        self._pending.clear()
        for calls in (self._unresolved, self._superseded):
            while self._audit and calls:
                stack, (site, flow) = calls.popitem()
                self._audit.findings.add(site.with_outcome(_outcome_of(stack, flow, test_failed)))


def _cannot_fail(stack: Stack, flow: Flow | None) -> bool:
    """Tells whether the source shows that a failure of this call would go unnoticed."""
    if flow and (flow.is_dropped or flow.is_collected or flow.is_lost):
        return flow.is_dropped
    return is_swallowed(stack)


def _gather(
    calls: dict[Stack, tuple[Site, Flow | None]], stack: Stack, site: Site, flow: Flow | None
) -> None:
    """Merges the site into the one that `calls` has for this stack."""
    if (known := calls.setdefault(stack, (site, flow))[0]) is not site:
        known.merge(site)


def _outcome_of(stack: Stack, flow: Flow | None, test_failed: bool) -> CallOutcome:
    """Classifies a failed call that the test did not end on. `flow` is None for one that raised.

    It was meant to fail only if the source says so: an exception is expected, or a True would fail.
    """
    if flow and flow.is_dropped:
        return CallOutcome.DROPPED
    can_fail = flow is None or bool(flow.sinks)
    if can_fail and is_meant_to_raise(stack):
        return CallOutcome.MEANT
    wants_false = flow is not None and bool(flow_of(stack, True).sinks)
    is_meant = wants_false and not (can_fail and test_failed)
    return CallOutcome.MEANT if is_meant else CallOutcome.UNCLEAR
