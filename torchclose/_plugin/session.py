"""The plugin's hooks: setting up, collecting from pytest-xdist's workers, and reporting."""

from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import pytest

from .._core.comparison import round_up
from .._core.text import counted, printable, strict_json, table
from .audit import Audit, Site
from .intercept import Interceptor

_FORMAT_VERSION = 1


def _span(site: Site, name: str) -> str:
    values = sorted(pair[name] for pair in site.tolerances)
    return f"{values[0]:g}" if values[0] == values[-1] else f"{values[0]:g}..{values[-1]:g}"


def _audit_lines(sites: list[Site]) -> list[str]:
    if not sites:
        return ["No comparison was measured."]
    rows = [("call site", "calls", "rtol", "atol", "used", "required atol")]
    notes = [""]
    for site in sites:
        place, used = printable(f"{site.file}:{site.line}"), f"{100 * site.tolerance_used:.3g}%"
        tolerances = _span(site, "rtol"), _span(site, "atol")
        rows.append((place, str(site.calls), *tolerances, used, round_up(site.required_atol)))
        notes.append(
            "  WARNING: all zeros would pass" * site.zeros_would_pass
            + "  mismatched NaN or infinity" * (site.nonfinite_mismatches > 0)
        )
    return [line + note for line, note in zip(table(rows), notes, strict=True)]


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
        self._interceptor = Interceptor(take_over, self._audit)
        undo = ExitStack()
        config.add_cleanup(undo.close)
        self._interceptor.install(undo)

    def pytest_sessionfinish(self) -> None:
        sites = [asdict(site) for site in self._audit.sites()] if self._audit else []
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput["torchclose"] = self._interceptor.taken_over, sites
        elif self._json_path:
            self._json_path.parent.mkdir(parents=True, exist_ok=True)
            report = {"format_version": _FORMAT_VERSION, "sites": sites}
            self._json_path.write_text(strict_json(report) + "\n")

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        # A worker that crashed has no output.
        taken_over, sites = getattr(node, "workeroutput", {}).pop("torchclose", (0, []))
        self._interceptor.taken_over += taken_over
        if self._audit:
            for site in sites:
                self._audit.add(Site(**site))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._audit:
            terminalreporter.section("torchclose audit")
            for line in _audit_lines(self._audit.sites()):
                terminalreporter.write_line(line)
        if self._take_over:
            count = counted(self._interceptor.taken_over, "comparison")
            terminalreporter.write_line(f"torchclose took over {count}")
