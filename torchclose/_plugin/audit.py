"""Measures, for each call site, how much of its tolerance a suite really uses."""

import contextlib
import inspect
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from .._core.sharding import is_sharded
from .._core.tolerance import Tolerance
from .._torch import adapter, host
from .._torch.context import isolated
from ..testing import assert_close
from ..testing._check import Check, comparison
from ..testing._criteria import Criteria
from ..testing._leaves import leaves
from ..testing._request import Request
from ..testing._tree import hold

_SIGNATURE = inspect.signature(assert_close)
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


@dataclass
class Site:
    """Its fields are those of a site in the JSON report."""

    file: str
    line: int
    calls: int = 0
    tolerances: list[dict[str, float]] = field(default_factory=list)
    tolerance_used: float = 0.0
    required_atol: float = 0.0
    nonfinite_mismatches: int = 0
    zeros_would_pass: bool = False

    def merge(self, other: "Site") -> None:
        self.calls += other.calls
        self.tolerances += [pair for pair in other.tolerances if pair not in self.tolerances]
        self.tolerance_used = max(self.tolerance_used, other.tolerance_used)
        self.required_atol = max(self.required_atol, other.required_atol)
        self.nonfinite_mismatches += other.nonfinite_mismatches
        self.zeros_would_pass |= other.zeros_would_pass


def _atols(tolerance: Tolerance) -> list[float]:
    """Of a tensor, the least and the greatest that apply."""
    if tolerance.atol_tensor is None:
        return [float(tolerance.atol)]
    atols = tolerance.atol_tensor.double()
    if tolerance.mask is not None:
        atols = atols.masked_select(tolerance.mask)
    return sorted({float(atols.min()), float(atols.max())})


def _measure(site: Site, check: Check) -> None:
    tolerance = check.tolerance
    # A collective that the suite does not expect could hang it, and a warning could fail it.
    if is_sharded(check.actual) or not host.has_kernel(check.expected.device):
        return
    found = comparison(check.actual, check.expected, tolerance)
    zeros = replace(check, actual=torch.zeros((), dtype=check.expected.dtype, device="cpu"))
    exactly = replace(zeros, tolerance=Tolerance(0, 0, mask=tolerance.mask), criteria=Criteria())
    site.merge(
        Site(
            site.file,
            site.line,
            tolerances=[{"rtol": float(tolerance.rtol), "atol": x} for x in _atols(tolerance)],
            tolerance_used=found.tolerance_used,
            required_atol=found.required_atol,
            nonfinite_mismatches=found.nonfinite_mismatches,
            zeros_would_pass=hold([[zeros], [exactly]]) == [True, False],
        )
    )


def _is_generated(frame: FrameType) -> bool:
    """Whether the frame runs a graph that torch.compile or torch.fx has written."""
    return frame.f_code.co_filename.startswith("<eval_with_key>") or str(
        frame.f_globals.get("__name__")
    ).startswith("torch._inductor.runtime.compile_tasks")


def _is_pytorchs(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_TORCH_FOLDER)


class Audit:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._sites: dict[tuple[str, int], Site] = {}

    def add(self, site: Site) -> None:
        self._sites.setdefault((site.file, site.line), Site(site.file, site.line)).merge(site)

    def sites(self) -> list[Site]:
        """Those that zeros would pass, then those closest to failing."""
        for site in self._sites.values():
            site.tolerances.sort(key=lambda pair: (pair["rtol"], pair["atol"]))
        return sorted(
            self._sites.values(),
            key=lambda s: (
                not s.zeros_would_pass,
                not s.nonfinite_mismatches,
                -s.tolerance_used,
                s.file,
                s.line,
            ),
        )

    def _site_of(self, caller: FrameType | None) -> Site | None:
        """None for PyTorch's own comparisons, as in gradcheck: they are not the suite's to tune."""
        while caller is not None and caller.f_code.co_name == "__torch_function__":
            caller = caller.f_back
        # In compiled code the site is the line that called it.
        graph = caller
        while graph is not None and _is_pytorchs(graph) and graph.f_code.co_name == "__call__":
            graph = graph.f_back
        if graph is not None and _is_generated(graph):
            while caller is not None and (_is_generated(caller) or _is_pytorchs(caller)):
                caller = caller.f_back
        if caller is None or _is_pytorchs(caller):
            return None
        path = Path(caller.f_code.co_filename)
        shown = path.relative_to(self._root) if path.is_relative_to(self._root) else path
        return Site(str(shown), caller.f_lineno, calls=1)

    # Whatever cannot be measured is left out, since an audit must change no outcome.
    def note_tensors(
        self, caller: FrameType | None, a: torch.Tensor, b: torch.Tensor, tolerance: Tolerance
    ) -> None:
        if site := self._site_of(caller):
            with contextlib.suppress(Exception), isolated():
                _measure(site, Check(a, b, tolerance, Criteria(), a.dtype))
            if site.tolerances:
                self.add(site)

    def note_assert_close(
        self, caller: FrameType | None, args: Any, options: dict[str, Any]
    ) -> None:
        if site := self._site_of(caller):
            with contextlib.suppress(Exception):
                call = _SIGNATURE.bind(*args, **options)
                call.apply_defaults()
                actual, expected, _ = map(call.arguments.pop, ("actual", "expected", "msg"))
                request = Request(**call.arguments)
                # Without a tolerance for single elements there is none to report on.
                for leaf in leaves(actual, expected, request) * request.criteria.elementwise:
                    with contextlib.suppress(adapter.Rejection):
                        checks = [check for check in leaf.checks() if not check.of_indices]
                        with isolated():
                            for check in checks:
                                _measure(site, check)
            if site.tolerances:
                self.add(site)
