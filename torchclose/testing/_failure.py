"""The text of a failure: PyTorch's lines, which scripts parse, and ours below them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.testing import _comparison as pytorch

from .._core.comparison import Comparison
from .._core.dtypes import both_integer, is_float8
from .._core.tolerance import Tolerance
from .._explain.diagnosis import Names, diagnose, excess
from .._explain.elements import Notable


@dataclass(frozen=True)
class Failure:
    """Two tensors of one shape that are not close."""

    actual: torch.Tensor
    expected: torch.Tensor
    tolerance: Tolerance
    found: Comparison
    identifier: str | Callable[[str], str] | None = None
    names: Names = ("actual", "expected")
    dims: Sequence[str] | None = None

    def summary(self) -> str:
        found = self.found
        text = f"{found.mismatches} / {found.numel} mismatched"
        if found.nonfinite_mismatches:
            text += f", {found.nonfinite_mismatches} with a NaN or an infinity"
        if found.mismatches > found.nonfinite_mismatches:
            text += f", the worst {excess(found.tolerance_used)} at {found.worst_index}"
        return text

    def explain(self) -> tuple[str, str]:
        """PyTorch's lines and ours."""
        diagnosis = diagnose(
            self.actual, self.expected, self.tolerance, self.found, self.names, self.dims
        )
        return self._pytorch_lines(diagnosis.notable), "\n".join(diagnosis.lines)

    def _pytorch_lines(self, notable: Notable) -> str:
        rtol, atol = self.tolerance.rtol, self.tolerance.atol
        (first,), (absolute,), (relative,) = notable.first, notable.by_absolute, notable.by_relative
        if self.actual.dim() == 0:
            return pytorch.make_scalar_mismatch_msg(
                first.actual, first.expected, rtol=rtol, atol=atol, identifier=self.identifier
            )
        mismatches, numel = self.found.mismatches, self.found.numel
        count = f"Mismatched elements: {mismatches} / {numel} ({mismatches / numel:.1%})"
        if is_float8(self.actual.dtype) and rtol == atol == 0:
            return str(
                pytorch._make_bitwise_mismatch_msg(
                    default_identifier="Tensor-likes",
                    identifier=self.identifier,
                    extra=count,
                    first_mismatch_idx=first.index,  # type: ignore[arg-type]
                )
            )
        integers = both_integer(self.actual, self.expected)
        return pytorch._make_mismatch_msg(
            default_identifier="Tensor-likes",
            identifier=self.identifier,
            extra=count,
            abs_diff=abs(absolute.actual - absolute.expected) if integers else absolute.score,
            abs_diff_idx=absolute.index,
            atol=atol,
            rel_diff=relative.score,
            rel_diff_idx=relative.index,
            rtol=rtol,
        )
