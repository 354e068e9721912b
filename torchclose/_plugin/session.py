"""The plugin inside a process that runs tests."""

import uuid
from contextlib import ExitStack
from typing import Any

import pytest

from .._core.text import printable
from .audit import Audit
from .findings import Findings
from .intercept import Interceptor
from .ledger import Ledger
from .sites import Fate

_MISSES_SHOWN = 3


class Session:
    def __init__(self, config: pytest.Config, take_over: bool, audit: bool) -> None:
        self._root, self._findings = config.rootpath, Findings()
        self._audit = Audit(config.rootpath, self._findings) if audit else None
        self._ledger = Ledger(take_over, self._audit)
        self._has_failed = False
        undo = ExitStack()
        config.add_cleanup(undo.close)
        Interceptor(take_over, self._ledger, self._findings, undo)

    def begin(self, node: pytest.Item | pytest.Collector) -> None:
        if self._audit:
            self._audit.begin(node)

    def reported(self, report: Any, call: pytest.CallInfo[Any] | None) -> None:
        """Adds to the report of a failure what there is to say of its comparisons."""
        self._has_failed |= report.failed
        if call is None or call.excinfo is None:
            return
        if not report.failed:
            if hasattr(report, "wasxfail"):
                self._ledger.blame(call.excinfo.value, Fate.MEANT)
            return
        with self._ledger.busy:
            for miss in self._ledger.blame(call.excinfo.value)[:_MISSES_SHOWN]:
                if (text := miss.explanation()) and hasattr(report.longrepr, "addsection"):
                    place = miss.stack[0]
                    file = printable(place.file.removeprefix(f"{self._root}/"))
                    title = f"torchclose: {miss.function} at {file}:{place.line}"
                    report.longrepr.addsection(title, text)

    def drop_tensors(self) -> None:
        self._ledger.drop_tensors()

    def end(self) -> None:
        self._ledger.close(self._has_failed)
        self._has_failed = False

    def take_findings(self) -> dict[str, str]:
        batch = self._findings.take()
        return {uuid.uuid4().hex: batch} if batch else {}
