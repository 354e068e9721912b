"""The plugin inside a process that runs tests."""

import uuid
from contextlib import ExitStack
from typing import Any

import pytest

from .._core.text import printable
from .audit import Audit
from .findings import Findings
from .intercept import Interceptor
from .sites import CallOutcome
from .tracker import ComparisonTracker

_FAILURES_SHOWN = 3


class Session:
    """Intercepts comparisons until pytest's `config` is cleaned up.

    For each test, the entry point calls `begin`, then `reported` for each report, and then `end`.
    """

    def __init__(self, config: pytest.Config, take_over: bool, audit: bool) -> None:
        self._root, self._findings = config.rootpath, Findings()
        self._audit = Audit(config.rootpath, self._findings) if audit else None
        self._tracker = ComparisonTracker(take_over, self._audit)
        self._has_failed = False
        undo = ExitStack()
        config.add_cleanup(undo.close)
        Interceptor(take_over, self._tracker, self._findings, undo)

    def begin(self, node: pytest.Item | pytest.Collector) -> None:
        if self._audit:
            self._audit.begin(node)

    def reported(self, report: Any, call: pytest.CallInfo[Any] | None) -> None:
        """Appends to the report of a failure an explanation of the comparisons that caused it."""
        self._has_failed |= report.failed
        if call is None or call.excinfo is None:
            return
        if not report.failed:
            if hasattr(report, "wasxfail"):
                self._tracker.blame(call.excinfo.value, CallOutcome.MEANT)
            return
        with self._tracker.busy:
            for failure in self._tracker.blame(call.excinfo.value)[:_FAILURES_SHOWN]:
                if (text := failure.explanation()) and hasattr(report.longrepr, "addsection"):
                    place = failure.stack[0]
                    file = printable(place.file.removeprefix(f"{self._root}/"))
                    title = f"torchclose: {failure.function} at {file}:{place.line}"
                    report.longrepr.addsection(title, text)

    def drop_tensors(self) -> None:
        self._tracker.drop_tensors()

    def end(self) -> None:
        self._tracker.close(self._has_failed)
        self._has_failed = False

    def take_findings(self) -> dict[str, str]:
        """Returns what was found since the last call under a unique id, or an empty dict."""
        batch = self._findings.take()
        return {uuid.uuid4().hex: batch} if batch else {}
