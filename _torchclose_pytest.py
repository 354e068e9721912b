"""The pytest entry point. It lies outside the package, whose import would import torch.

A conftest.py may set variables that torch reads on import. So even with a flag, the plugin proper
starts only once the suite itself has imported torch.
"""

import sys
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from _torchclose_imports import after_import

if TYPE_CHECKING:
    from torchclose._plugin.findings import Findings
    from torchclose._plugin.session import Session

_NAME = "torchclose-session"
# Under this name, findings are an attribute of a test's report and an item of a worker's output.
_FINDINGS = "torchclose_findings"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("torchclose")
    group.addoption(
        "--torchclose",
        action="store_true",
        help="run torch.testing.assert_close and torch.allclose on torchclose's operators",
    )
    group.addoption(
        "--torchclose-audit",
        action="store_true",
        help="report how much of its tolerance each comparison uses; changes no outcome",
    )
    group.addoption(
        "--torchclose-audit-json",
        metavar="FILE",
        help="write that report to FILE; implies --torchclose-audit",
    )


class _Hooks:
    """Findings travel with the reports, which outlive a forked test or a worker that crashes."""

    def __init__(self, config: pytest.Config, take_over: bool, audit: bool, path: Any) -> None:
        self._config, self._take_over, self._audit = config, take_over, audit
        self._json_path = None if path is None else config.invocation_params.dir / path
        if self._json_path and self._json_path.is_dir():
            raise pytest.UsageError(
                f"expected --torchclose-audit-json to name a file, but got the folder {path!r}"
            )
        self._session: Session | None = None
        self._findings: Findings | None = None
        self._may_start = True
        self._node: pytest.Item | pytest.Collector | None = None
        # By their ids, since one batch of findings may arrive with several reports.
        self._unsent: dict[str, str] = {}
        self._received: dict[str, str] = {}
        self._crashed: list[str] = []
        config.add_cleanup(lambda: setattr(self, "_may_start", False))
        after_import("torchclose", self._start)
        after_import("torch", self._on_torch)

    def _on_torch(self, _: object) -> None:
        if "torchclose" not in sys.modules:  # else that is importing torch, and only half there
            self._start()

    def _start(self, *_: object) -> None:
        if self._may_start:
            self._may_start = False
            from torchclose._plugin.session import Session

            self._session = Session(self._config, self._take_over, self._audit)
            if self._node:
                self._session.begin(self._node)

    def _begin(self, node: pytest.Item | pytest.Collector) -> None:
        self._node = node
        if self._session:
            self._session.begin(node)

    def _batches(self) -> dict[str, str]:
        if self._session:
            self._unsent |= self._session.take_findings()
        return dict(self._unsent)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        self._begin(collector)
        report = yield
        if self._session:
            self._session.reported(report, getattr(report, "call", None))
            self._session.end()
        return report

    def pytest_collection_finish(self) -> None:
        after_import("numpy.testing", self._start)  # for a suite that has no use for torch
        self._batches()  # so that forked tests do not each find them anew

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        self._begin(item)
        try:
            return (yield)
        finally:
            if self._session:
                self._session.end()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        if self._session:
            self._session.drop_tensors()  # before any fixture looks for leaks

    # Outermost, so that xfail and soft assertions have had their say.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if self._session:
            self._session.reported(report, call)
            if call.when == "teardown":
                self._session.end()
        setattr(report, _FINDINGS, self._batches())
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if str(report.when) not in ("setup", "call", "teardown"):  # xdist and forked say "???"
            self._crashed.append(report.nodeid)
        for key, batch in getattr(report, _FINDINGS, {}).items():
            self._received[key] = batch
            self._unsent.pop(key, None)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._received |= getattr(node, "workeroutput", {}).get(_FINDINGS, {})

    def pytest_sessionfinish(self) -> None:
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_FINDINGS] = self._batches()
            return
        self._received |= self._batches()
        self._may_start = False
        from torchclose._plugin.findings import Findings

        self._findings = Findings.total(self._received.values(), self._crashed)
        if self._json_path:
            self._findings.write(self._json_path)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._findings:
            from torchclose._plugin.summary import show

            show(self._findings, terminalreporter, self._take_over, self._audit)


def _register(config: pytest.Config, options: object) -> None:
    flags = vars(options)
    take_over, json_path = flags["torchclose"], flags["torchclose_audit_json"]
    audit = flags["torchclose_audit"] or json_path is not None
    if (take_over or audit) and not config.pluginmanager.has_plugin(_NAME):
        config.pluginmanager.register(_Hooks(config, take_over, audit, json_path), _NAME)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # Before any conftest.py can import assert_close by name.
    _register(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    # For those who load the plugin from a conftest.py, which is too late for the hook above.
    _register(config, config.option)
