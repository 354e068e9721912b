"""All that the check of one input needs."""

from dataclasses import dataclass
from functools import cached_property

import torch

from .analytic import Analytic
from .differences import Differences, Slopes
from .function import Function
from .inputs import Input
from .reference import Reference
from .rows import Numeric, Rows

__tracebackhide__ = True

# The rtol, and the atol of a gradient that is not small. float64 has those of gradcheck.
_DEFAULTS = {
    torch.float64: (1e-3, 1e-5),
    torch.float32: (1e-2, 1e-5),
    torch.float16: (5e-2, 1e-3),
    torch.bfloat16: (1e-1, 1e-3),
}


@dataclass(frozen=True)
class Settings:
    """The user's. None leaves the choice to the check."""

    numeric_eps: float | None
    rtol: float | None
    atol: float | None


@dataclass
class Subject:
    entry: Input
    settings: Settings
    function: Function
    reference: Reference
    rows: Rows
    analytic: Analytic

    @cached_property
    def differences(self) -> Differences:
        return Differences(self.function, self.reference, self.entry, self.settings.numeric_eps)

    @property
    def dtype(self) -> torch.dtype:
        return self.entry.tensor.dtype.to_real()

    @property
    def given(self) -> torch.Tensor:
        return self.analytic.given[self.entry]

    @property
    def wide(self) -> torch.Tensor | None:
        return self.analytic.wide[self.entry] if self.analytic.wide else None

    @property
    def default_rtol(self) -> float:
        return _DEFAULTS[self.dtype][0]

    @property
    def rtol(self) -> float:
        return self.default_rtol if self.settings.rtol is None else self.settings.rtol

    @property
    def negligible(self) -> float:
        """Noise below which a gradient that does not show counts as zero."""
        return _DEFAULTS[torch.float64][1] if self.reference.dtype == torch.float64 else 0.0

    def floor(self, largest: float) -> float:
        """The default atol, which shrinks with the gradient so that it cannot swallow it.

        Where `fn` is flat there is none to swallow, and a backward may leave a trace of rounding.
        """
        if largest == 0:
            return self.negligible
        return min(_DEFAULTS[self.dtype][1], min(self.rtol, 1e-3) * largest)

    def column(self, element: int, refined: bool) -> Numeric:
        """Every row's slope along one element."""
        measure = self.differences.refined if refined else self.differences.first
        return self.in_rows(element, measure(slice(element, element + 1), 1.0))

    def in_rows(self, element: int, slopes: Slopes) -> Numeric:
        step = float(self.differences.steps[element])
        return Numeric(*(part / step for part in self.rows.project(slopes)))
