"""The plugin's hooks: following tests, collecting from pytest-xdist's workers, and reporting."""

from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import pytest

from .._core.text import counted, printable, strict_json
from .audit import Audit
from .intercept import Interceptor
from .ledger import Ledger
from .sites import Site
from .summary import audit_lines

_FORMAT_VERSION = 1
_MISSES_SHOWN = 3


class Session:
    def __init__(
        self, config: pytest.Config, take_over: bool, audit: bool, json_path: str | None
    ) -> None:
        self._config = config
        self._take_over = take_over
        self._audit = Audit(config.rootpath) if audit else None
        self._json_path = None if json_path is None else config.invocation_params.dir / json_path
        if self._json_path and self._json_path.is_dir():
            raise pytest.UsageError(
                f"expected --torchclose-audit-json to name a file, but got the folder {json_path!r}"
            )
        self._ledger = Ledger(take_over, self._audit)
        undo = ExitStack()
        config.add_cleanup(undo.close)
        self._interceptor = Interceptor(take_over, self._ledger, undo)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        if self._audit:
            self._audit.begin(collector)
        report = yield
        self._explain(report, getattr(report, "call", None))
        self._ledger.release()
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        if self._audit:
            self._audit.begin(item)
        try:
            return (yield)
        finally:
            self._ledger.release()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        self._ledger.release()  # before any fixture looks for leaks

    # Outermost, so that xfail has had its say.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        self._explain(report, call)
        return report

    def _explain(self, report: Any, call: pytest.CallInfo[Any] | None) -> None:
        if not report.failed or call is None or call.excinfo is None:
            return
        with self._ledger.busy:
            for miss in self._ledger.blame(call.excinfo.value)[:_MISSES_SHOWN]:
                text = miss.explanation(call.excinfo.value)
                if text and hasattr(report.longrepr, "addsection"):
                    place = miss.stack[0]
                    file = printable(place.file.removeprefix(f"{self._config.rootpath}/"))
                    title = f"torchclose: {miss.function} at {file}:{place.line}"
                    report.longrepr.addsection(title, text)

    def pytest_sessionfinish(self) -> None:
        sites = self._audit.sites() if self._audit else []
        not_measured = self._audit.not_measured if self._audit else 0
        if hasattr(self._config, "workeroutput"):
            output = self._interceptor.taken_over, not_measured, [asdict(site) for site in sites]
            self._config.workeroutput["torchclose"] = output
        elif self._json_path:
            self._json_path.parent.mkdir(parents=True, exist_ok=True)
            report = {
                "format_version": _FORMAT_VERSION,
                "not_measured": not_measured,
                "sites": [site.as_json() for site in sites],
            }
            self._json_path.write_text(strict_json(report) + "\n")

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        # A worker that crashed has no output.
        output = getattr(node, "workeroutput", {}).pop("torchclose", (0, 0, []))
        taken_over, not_measured, sites = output
        self._interceptor.taken_over += taken_over
        if self._audit:
            self._audit.not_measured += not_measured
            for site in sites:
                self._audit.add(Site(**site))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._audit:
            terminalreporter.section("torchclose audit")
            for line in audit_lines(self._audit.sites(), self._audit.not_measured):
                terminalreporter.write_line(line)
        if self._take_over:
            count = counted(self._interceptor.taken_over, "comparison")
            terminalreporter.write_line(f"torchclose took over {count}")
