"""The pytest entry point. It lies outside the package, whose import would import torch.

A conftest.py may set variables that torch reads on import. So even with a flag, the plugin proper
starts only once the suite itself has imported torch.

Every run of pytest imports this file, so until it sees a flag it uses nothing that an old pytest or
pluggy lacks, such as `wrapper=True`.
"""

from __future__ import annotations

import importlib.util
import json
import runpy
import sys
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import pytest

from _torchclose_imports import after_import

if TYPE_CHECKING:
    from torchclose._core.disk import Destination
    from torchclose._plugin.findings import Findings
    from torchclose._plugin.session import Session

_NAME = "torchclose-session"
# Under this name, findings are an attribute of a test's report and an item of a worker's output.
_FINDINGS = "torchclose_findings"
_OLDEST_PYTEST = 7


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


def _is_audit_report(file: BinaryIO) -> bool:
    try:
        is_object = file.read(1) == b"{"  # so that a file of weights is not read
        return is_object and {"format_version", "sites"} <= json.loads(b"{" + file.read()).keys()
    except (ValueError, RecursionError):
        return False


def _report_destination(path: Path) -> Destination:
    """Checks that the JSON report may be written there.

    It imports neither the package nor torch.
    """
    package: Any = importlib.util.find_spec("torchclose")
    disk = runpy.run_path(str(Path(package.origin).parent / "_core" / "disk.py"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        found: Destination = disk["Destination"](path, "an earlier report", _is_audit_report)
    except OSError as error:
        raise pytest.UsageError(_cannot_write(error)) from None
    return found


def _cannot_write(error: OSError) -> str:
    return f"--torchclose-audit-json=FILE cannot write its report: {error}"


class _Hooks:
    """pytest's hooks, which exist only under one of our flags, and start the `Session` late.

    Findings travel with the tests' reports, which outlive a forked test or a worker that crashes.
    The main process adds them up when the run ends.
    """

    def __init__(self, config: pytest.Config, take_over: bool, audit: bool, path: Any) -> None:
        self._config, self._take_over, self._audit = config, take_over, audit
        self._destination = None
        if path is not None:
            self._destination = _report_destination(config.invocation_params.dir / path)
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
        """Returns, by their ids, the batches of findings that no logged report has carried yet."""
        if self._session:
            self._unsent |= self._session.take_findings()
        return dict(self._unsent)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        self._begin(collector)
        outcome = yield
        if self._session and not outcome.excinfo:
            report = outcome.get_result()
            self._session.reported(report, getattr(report, "call", None))
            self._session.end()

    def pytest_collection_finish(self) -> None:
        after_import("numpy.testing", self._start)  # for a suite that has no use for torch
        self._batches()  # so that forked tests do not each find them anew

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, None]:
        self._begin(item)
        yield
        if self._session:
            self._session.end()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        if self._session:
            self._session.drop_tensors()  # before any fixture looks for leaks

    # Outermost, so that xfail and soft assertions have had their say.
    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        outcome = yield
        if outcome.excinfo:
            return
        report = outcome.get_result()
        if self._session:
            self._session.reported(report, call)
            if call.when == "teardown":
                self._session.end()
        setattr(report, _FINDINGS, self._batches())

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if str(report.when) not in ("setup", "call", "teardown"):  # xdist and forked say "???"
            self._crashed.append(report.nodeid)
        for key, batch in getattr(report, _FINDINGS, {}).items():
            self._received[key] = batch
            self._unsent.pop(key, None)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._received |= getattr(node, "workeroutput", {}).get(_FINDINGS, {})

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_FINDINGS] = self._batches()
            return
        self._received |= self._batches()
        self._may_start = False
        from torchclose._plugin.findings import Findings

        self._findings = Findings.total(self._received.values(), self._crashed)
        if self._destination:
            try:
                self._destination.write(self._findings.write)
            except OSError as error:  # pytest's own report is still to come
                print(f"\nERROR: {_cannot_write(error)}", file=sys.stderr)
                session.exitstatus = session.exitstatus or pytest.ExitCode.INTERNAL_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._findings:
            from torchclose._plugin.summary import show

            show(self._findings, terminalreporter, self._take_over, self._audit)


def _register(config: pytest.Config, options: object) -> None:
    """Registers `_Hooks` once, if the options have one of our flags."""
    flags = vars(options)
    take_over, json_path = flags["torchclose"], flags["torchclose_audit_json"]
    audit = flags["torchclose_audit"] or json_path is not None
    if (take_over or audit) and not config.pluginmanager.has_plugin(_NAME):
        if getattr(pytest, "version_tuple", (0,))[0] < _OLDEST_PYTEST:
            raise pytest.UsageError(
                f"torchclose's flags need pytest {_OLDEST_PYTEST} or newer, but this is "
                f"{pytest.__version__}"
            )
        config.pluginmanager.register(_Hooks(config, take_over, audit, json_path), _NAME)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # Before any conftest.py can import assert_close by name.
    _register(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    # For those who load the plugin from a conftest.py, which is too late for the hook above.
    _register(config, config.option)
