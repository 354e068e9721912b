"""Follows each comparison of the running test, until it is known whether the test failed on it."""

import contextlib
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import FrameType

from .._core.text import printable
from .._torch.context import isolated
from .._torch.host import without_warning
from .._torch.listening import Snapshot, is_profiled, unseen
from .audit import Audit
from .flow import (
    Flow,
    Trail,
    flow_of,
    is_meant_to_raise,
    is_reported_late,
    is_swallowed,
    may_call_equal,
)
from .operands import Compared, message_for
from .sites import Fate, Site
from .stack import Stack, function_of, suite_stack

# An assertion's wrapper keeps its Miss in a variable of this name, so that the tensors live exactly
# as long as the exception does.
_VARIABLE = "torchclose_miss"


@dataclass(frozen=True)
class Miss:
    """A comparison that failed."""

    function: str
    stack: Stack
    snapshot: Snapshot | str | None  # if it is ours to explain; or why there is none
    flow: Flow | None = None  # if it returned False

    def explanation(self) -> str | None:
        if not isinstance(self.snapshot, Snapshot):
            return self.snapshot
        if self.snapshot.is_stale():
            return "A tensor was changed in place afterwards, so the figures are lost."
        try:
            with isolated(), without_warning():
                message = message_for(self.snapshot.tree)
        except Exception as trouble:
            return _excuse(trouble)
        if message is None:
            return "By the rule of torchclose, the values are close."
        return message.details if self.snapshot.tree[0].has_own_message else message.text


def _excuse(trouble: Exception) -> str:
    return printable(f"It cannot be explained: {trouble!r:.200}")


def _snapshot(compared: Compared) -> Snapshot | str | None:
    try:
        return Snapshot(operands) if (operands := compared()) else None
    except Exception as trouble:
        return _excuse(trouble)


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    for each in chain:
        members = getattr(each, "exceptions", ())  # of an ExceptionGroup
        for link in (
            each.__cause__,
            each.__context__,
            *(members if type(members) is tuple else ()),
        ):
            if isinstance(link, BaseException) and all(link is not seen for seen in chain):
                chain.append(link)
    return chain


def _frames(error: BaseException) -> Iterator[tuple[FrameType, int]]:
    for each in _chain(error):
        entry = each.__traceback__
        while entry is not None:
            yield entry.tb_frame, entry.tb_lineno
            entry = entry.tb_next


class _Busy(threading.local):
    """Inside it, comparisons are part of another one or of our own work, and not the suite's."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


class Ledger:
    """Nothing that goes wrong in here may reach the test."""

    def __init__(self, explains: bool, audit: Audit | None) -> None:
        self.busy = _Busy()
        self._explains = explains
        self._audit = audit
        self._suspects: dict[Stack, Miss] = {}  # each False that the test may yet fail on
        # Calls that failed: the latest from each place, and the ones before those.
        self._unsettled: dict[Stack, tuple[Site, Flow | None]] = {}
        self._passed_over: dict[Stack, tuple[Site, Flow | None]] = {}

    def returned(
        self, function: str, verdict: bool | Callable[[], bool], compared: Compared
    ) -> None:
        """Notes a call that leaves it to the caller to fail. `verdict()` may wait for a GPU."""
        is_idle = verdict is True and not (self._audit or self._suspects)
        if is_idle or self.busy.depth:
            return
        if is_profiled():
            return self.unmeasured(sys._getframe())
        with self.busy, contextlib.suppress(Exception), unseen():
            stack = suite_stack(sys._getframe())
            if not stack or (function == "torch.equal" and not may_call_equal(stack[0])):
                return
            passed = verdict() if callable(verdict) else verdict
            awaits_report = stack in self._suspects and is_reported_late(stack)
            if stack in self._suspects and not (awaits_report or flow_of(stack).is_collected):
                del self._suspects[stack]
                self._pass_over(stack)
            if not passed and not awaits_report and (flow := flow_of(stack)).sinks:
                snapshot = _snapshot(compared) if self._explains else None
                self._suspects[stack] = Miss(function, stack, snapshot, flow)
            if self._audit and self._audit.is_a_check(stack, passed):
                self._measure(self._audit, stack, function, compared, passed, flow_of(stack))

    def asserted(
        self, function: str, passed: bool, compared: Compared | None, explains_itself: bool
    ) -> Miss | None:
        """Notes a call that raises if it fails."""
        if self.busy.depth or (passed and not self._audit):
            return None
        if is_profiled():
            self.unmeasured(sys._getframe())
            return None
        miss = None
        with self.busy, contextlib.suppress(Exception), unseen():
            if not (stack := suite_stack(sys._getframe())):
                return None
            if not passed:
                self._pass_over(stack)
                is_ours = self._explains and not explains_itself
                miss = Miss(function, stack, _snapshot(compared) if is_ours and compared else None)
            if self._audit:
                self._measure(self._audit, stack, function, compared, passed, None)
        return miss

    def unmeasured(self, caller: FrameType) -> None:
        """Notes a call that the audit must leave alone, lest it say that all is well."""
        if self._audit and not self.busy.depth:
            with contextlib.suppress(Exception):
                if (stack := suite_stack(caller)) and self._audit.is_a_check(stack, False):
                    self._audit.findings.not_measured += 1

    def _measure(
        self,
        audit: Audit,
        stack: Stack,
        function: str,
        compared: Compared | None,
        passed: bool,
        flow: Flow | None,
    ) -> None:
        try:
            operands = compared() if compared else None
            if operands == []:  # assertEqual, on what has no tolerance
                return
            site = audit.site_of_call(stack, function, operands, passed)
        except Exception:
            audit.findings.not_measured += 1
            return
        if passed:
            audit.findings.add(site.settled(Fate.DROPPED) if _cannot_fail(stack, flow) else site)
        else:
            _gather(self._unsettled, stack, site, flow)

    def _pass_over(self, stack: Stack) -> None:
        if stack in self._unsettled:
            _gather(self._passed_over, stack, *self._unsettled.pop(stack))

    def blame(self, error: BaseException, fate: Fate = Fate.FAILED) -> list[Miss]:
        """The comparisons that a test ended on with this exception."""
        trail: Trail = defaultdict(set)
        raised = []
        for frame, line in _frames(error):
            trail[frame.f_code.co_filename, function_of(frame)].add(line)
            if _VARIABLE in frame.f_code.co_varnames:
                raised.append(frame.f_locals.get(_VARIABLE))
        suspects = list(self._suspects.values())
        misses = [x for x in suspects if x.flow and x.flow.ends_in(trail)]
        misses += dict.fromkeys(filter(None, raised))
        for miss in misses:
            self._suspects.pop(miss.stack, None)
            if self._audit and miss.stack in self._unsettled:
                self._audit.findings.add(self._unsettled.pop(miss.stack)[0].settled(fate))
        return misses

    def drop_tensors(self) -> None:
        self._suspects = {key: replace(x, snapshot=None) for key, x in self._suspects.items()}

    def close(self, test_failed: bool) -> None:
        """Settles the calls that failed, but that no exception of the test was traced to."""
        self._suspects.clear()
        for calls in (self._unsettled, self._passed_over):
            while self._audit and calls:
                stack, (site, flow) = calls.popitem()
                self._audit.findings.add(site.settled(_fate(stack, flow, test_failed)))


def _cannot_fail(stack: Stack, flow: Flow | None) -> bool:
    if flow and (flow.is_dropped or flow.is_collected or flow.is_lost):
        return flow.is_dropped
    return is_swallowed(stack)


def _gather(
    calls: dict[Stack, tuple[Site, Flow | None]], stack: Stack, site: Site, flow: Flow | None
) -> None:
    if (known := calls.setdefault(stack, (site, flow))[0]) is not site:
        known.merge(site)


def _fate(stack: Stack, flow: Flow | None, test_failed: bool) -> Fate:
    """Of a comparison that returned False, or without a flow, one that raised.

    It was meant to only if the source says so: an exception is expected, or a True would fail.
    """
    if flow and flow.is_dropped:
        return Fate.DROPPED
    can_fail = flow is None or bool(flow.sinks)
    if can_fail and is_meant_to_raise(stack):
        return Fate.MEANT
    wants_false = flow is not None and bool(flow_of(stack, True).sinks)
    return Fate.MEANT if wants_false and not (can_fail and test_failed) else Fate.UNCLEAR
