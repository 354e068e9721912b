"""The text of a failure: PyTorch's lines, and ours below them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .._core.comparison import Comparison
from .._core.sharding import is_sharded
from .._core.text import printable
from .._core.tolerance import Tolerance
from .._explain.diagnosis import Names, diagnose, excess
from .._torch import host
from .._torch.adapter import Identifier
from .._torch.context import isolated
from ._first_lines import Leaders, Mismatch, count_line, find_leaders, first_lines


@dataclass(frozen=True)
class Failure:
    """Two tensors of one shape that are not close."""

    actual: torch.Tensor
    expected: torch.Tensor
    tolerance: Tolerance
    found: Comparison
    identifier: Identifier = None
    names: Names = ("actual", "expected")
    dims: Sequence[str] | None = None
    dtype: torch.dtype | None = None  # that of actual as it was given, if it was converted
    diagnosed: bool = True
    objections: Sequence[str] = ()  # to the tensor as a whole
    only_locates: bool = False  # the tolerance was chosen after the verdict

    def summary(self) -> str:
        found = self.found
        if self.only_locates and not found.nonfinite_mismatches:
            return "; ".join(line.partition(" the baseline's")[0] for line in self.objections)
        if self.actual.dim() == 0 and not self.diagnosed:
            return "\n".join(self.explain())
        text = f"{found.mismatches} / {found.numel} mismatched"
        if found.nonfinite_mismatches:
            text += f", {found.nonfinite_mismatches} with a NaN or an infinity"
        if found.mismatches > found.nonfinite_mismatches:
            text += f", the worst {excess(found.tolerance_used)} at {found.worst_index}"
        return text

    def explain(self) -> tuple[str, str]:
        """PyTorch's lines and ours. It raises nothing, and on DTensors makes collectives."""
        with isolated():
            leaders, ours = self._diagnosis()
            first = self._first_lines(leaders)
        if self.objections:  # no atol answers those
            ours = [line for line in ours if not line.startswith("Would pass")]
        if not self.only_locates:
            return first, "\n".join([*self.objections, *ours])
        rtol, atol = self.tolerance.rtol, self.tolerance.atol
        located = f"Located with rtol={rtol:g}, atol={atol:g}, which play no part in the verdict:"
        paragraphs = [
            f"{self._subject()} are not close!",
            "\n".join(self.objections),
            "\n".join([located, first.partition("\n\n")[2]]),
        ]
        return "\n\n".join(filter(None, paragraphs)), "\n".join(ours)

    def _subject(self) -> str:
        default = "Tensor-likes" if self.actual.dim() else "Scalars"
        return self.identifier(default) if callable(self.identifier) else self.identifier or default

    def _diagnosis(self) -> tuple[Leaders | None, list[str]]:
        if not self.diagnosed:
            return None, []
        if self.actual.numel() > host.PIECE_ELEMENTS and not host.has_kernel(self.actual.device):
            return None, ["To see where and why, compare copies on the CPU."]
        try:
            diagnosis = diagnose(
                self.actual, self.expected, self.tolerance, self.found, self.names, self.dims
            )
            notable = diagnosis.notable
            first, absolute, relative = (
                Mismatch(x.index, x.score, x.actual, x.expected)
                for x in (notable.first[0], notable.by_absolute[0], notable.by_relative[0])
            )
            return (first, absolute, relative), list(diagnosis.lines)
        except Exception as error:  # the mismatch is what the caller must hear of
            return None, [printable(f"The diagnosis failed: {error!r:.200}")]

    def _first_lines(self, leaders: Leaders | None) -> str:
        try:
            if leaders is None and not is_sharded(self.actual):
                leaders = find_leaders(self.actual, self.expected, self.tolerance)
            if leaders is not None:
                shape, dtype = self.actual.shape, self.dtype or self.actual.dtype
                return first_lines(
                    leaders, shape, dtype, self.tolerance, self.found, self.identifier
                )
        except Exception:  # likewise; the memory may have run out
            pass
        count = count_line(self.found.mismatches, self.found.numel)
        return f"{self._subject()} are not close!\n\n{count}"
