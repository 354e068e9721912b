"""Measures, for each call site, how much of its tolerance a suite really uses."""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from .._core.comparison import compare_under
from .._core.operators import allclose
from .._core.sharding import is_sharded
from .._core.tolerance import Tolerance
from ..testing._pairs import NumberPair, TensorPair, leaves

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


def _measure(
    site: Site, actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance
) -> None:
    found = compare_under(actual, expected, tolerance)
    zero = torch.zeros((), dtype=expected.dtype, device="cpu")
    site.merge(
        Site(
            site.file,
            site.line,
            tolerances=[{"rtol": float(tolerance.rtol), "atol": float(tolerance.atol)}],
            tolerance_used=found.tolerance_used,
            required_atol=found.required_atol,
            nonfinite_mismatches=found.nonfinite_mismatches,
            zeros_would_pass=bool(allclose(zero, expected, *tolerance))
            and not allclose(zero, expected, 0, 0),
        )
    )


class _MeasuredPair(TensorPair):
    def __init__(self, *pair: Any, site: Site, **options: Any) -> None:
        super().__init__(*pair, **options)
        self._site = site

    def _compare_regular_values_equal(self, *_: Any, **__: Any) -> None:
        """Sparse indices have no tolerance to audit."""

    def check(
        self, actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance, *_: Any
    ) -> None:  # type: ignore[override]
        # A collective that the suite does not expect could hang it.
        if not is_sharded(actual):
            _measure(self._site, actual, expected, tolerance)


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
        if caller is None or caller.f_code.co_filename.startswith(_TORCH_FOLDER):
            return None
        path = Path(caller.f_code.co_filename)
        shown = path.relative_to(self._root) if path.is_relative_to(self._root) else path
        return Site(str(shown), caller.f_lineno, calls=1)

    # Whatever cannot be measured is left out, since an audit must change no outcome.
    def note_tensors(
        self, caller: FrameType | None, a: torch.Tensor, b: torch.Tensor, tolerance: Tolerance
    ) -> None:
        if site := self._site_of(caller):
            with contextlib.suppress(Exception):
                _measure(site, a, b, tolerance)
                self.add(site)

    def note_assert_close(
        self, caller: FrameType | None, args: Any, options: dict[str, Any]
    ) -> None:
        if site := self._site_of(caller):
            options = {"symmetric": False, "check_dtype": True, **options}
            options |= {"max_mismatch_fraction": 0, "tensor_pair": _MeasuredPair, "site": site}
            with contextlib.suppress(Exception):
                for pair in leaves(*args, **options):
                    if isinstance(pair, NumberPair):
                        _measure(site, *pair.tensors(), pair.tolerance)  # type: ignore[arg-type,call-arg]
                    elif isinstance(pair, _MeasuredPair):
                        pair.compare()
            if site.tolerances:
                self.add(site)
