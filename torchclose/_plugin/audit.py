"""Gathers a suite's comparisons by the line of the test that led to them."""

import functools
import inspect
import math
import os
import re
from pathlib import Path

import pytest

from .findings import Findings
from .flow import flow_of
from .intent import expects_nan, reference_in, tests_for_nan
from .measure import measure
from .operands import AssertCall
from .sites import Site
from .stack import CallPlace, Stack, is_installed

_HELPER_NAMES = re.compile("test|assert|verify|compare|close|same|match", re.IGNORECASE)


@functools.cache
def _real_path(file: str) -> str:
    return os.path.realpath(file)


class Audit:
    """Decides which comparisons are a test's checks, and measures each as a `Site`.

    It knows the test that is running, from `begin`. The caller adds each site to `findings`.
    """

    def __init__(self, root: Path, findings: Findings) -> None:
        self.findings = findings
        self._root = os.path.join(root, "")
        self._test = self._file = ""
        self._names: set[str] = set()
        self._places: dict[Stack, CallPlace] = {}

    def begin(self, node: pytest.Item | pytest.Collector) -> None:
        """Notes the test, or the file that is being collected, to which the next calls belong."""
        self._test, self._file = node.nodeid, str(node.path)
        self._names, self._places = {node.name}, {}
        if isinstance(node, pytest.Function):
            function = inspect.unwrap(node.function)
            self._names |= {node.originalname, getattr(function, "__name__", "")}

    def is_a_check(self, stack: Stack, passed: bool) -> bool:
        """Tells whether a comparison that returns its verdict is one of the test's checks.

        The code under test compares too, to take a shortcut or to check its arguments.
        """
        place, flow = stack[0], flow_of(stack)
        if flow.ends_a_loop and not flow.is_asserted:  # it passes narrowly by design
            return False
        if passed and tests_for_nan(place, is_in_helper=place.function not in self._names):
            return False
        path = place.file.removeprefix(self._root).split(os.sep)[-3:]
        return (
            self._is_test_file(place.file)
            or any("test" in part for part in path)
            or _HELPER_NAMES.search(place.function) is not None
            or flow.is_asserted
        )

    def _is_test_file(self, file: str) -> bool:
        return _real_path(file) == _real_path(self._file)

    def _place_of(self, stack: Stack) -> CallPlace:
        """Chooses the line to report: the test's own, or else that of the fixture or the thread."""
        own = [place for place in stack if self._is_test_file(place.file)]
        local = [x for x in stack if x.file.startswith(self._root) and not is_installed(x.file)]
        named = [place for place in (*own, *stack) if place.function in self._names]
        return (named or own[::-1] or local[::-1] or stack)[0]

    def site_of_call(
        self, stack: Stack, function: str, compared: list[AssertCall] | None, passed: bool
    ) -> Site:
        """Measures one call, as a new site whose outcome is still open.

        `compared` is None for a check without operands. It raises if the call cannot be measured.
        """
        place = self._places.get(stack) or self._places.setdefault(stack, self._place_of(stack))
        site = Site(place.file.removeprefix(self._root), place.line, calls=1, functions={function})
        measure(site, compared, passed, self._test, reference_in(stack))
        if "all_nan" in site.warnings and expects_nan(stack):
            del site.warnings["all_nan"]
        used = site.tolerance_used
        if not passed and (site.nonfinite_mismatches or not used):
            used = math.inf
        compared_at = f"{stack[0].file.removeprefix(self._root)}:{stack[0].line}"
        site.closest = -used, self._test, compared_at
        return site
