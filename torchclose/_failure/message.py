"""The text of a failure: PyTorch's lines, which scripts parse, and ours below them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.testing import _comparison as pytorch

from .._comparison import Comparison, round_up
from .._rule import Rule, both_integer, is_float8, is_integer
from .._subclasses import is_sharded
from .diagnosis import Names, diagnose
from .elements import Notable, find_notable


@dataclass(frozen=True)
class Failure:
    """Two tensors of one shape that are not close."""

    actual: torch.Tensor
    expected: torch.Tensor
    rule: Rule
    found: Comparison
    identifier: str | Callable[[str], str] | None = None
    names: Names = ("actual", "expected")

    def summary(self) -> str:
        found = self.found
        text = f"{found.mismatches} / {found.numel} mismatched"
        if found.nonfinite_mismatches:
            text += f", {found.nonfinite_mismatches} with a NaN or an infinity"
        if found.mismatches > found.nonfinite_mismatches:
            text += f", the worst {_excess(found.tolerance_used)} at {found.worst_index}"
        return text

    def explain(self) -> tuple[str, str]:
        """PyTorch's lines and ours."""
        actual, expected = self.actual.detach(), self.expected.detach()
        if is_sharded(actual):
            from .._sharded.operators import find_notable_across_ranks

            notable, pattern = find_notable_across_ranks(actual, expected, self.rule), []
        else:
            notable = find_notable(actual, expected, self.rule)
            pattern = diagnose(actual, expected, self.rule, self.found, self.names)
        return self._pytorch_lines(notable), "\n".join(self._our_lines(notable) + pattern)

    def _pytorch_lines(self, notable: Notable) -> str:
        rtol, atol = self.rule.rtol, self.rule.atol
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

    def _our_lines(self, notable: Notable) -> list[str]:
        found = self.found
        lines = []
        if notable.by_tolerance_used and self.actual.dim() > 0:
            lines.append("Worst elements:")
            lines += [
                f"  {element.index}: {self.names[0]} {_shown(element.actual, self.actual.dtype)}, "
                f"{self.names[1]} {_shown(element.expected, self.expected.dtype)}, "
                f"{_excess(element.score)}"
                for element in notable.by_tolerance_used
            ]
        if found.nonfinite_mismatches:
            lines.append(f"Mismatches with a NaN or an infinity: {found.nonfinite_mismatches}")
        if found.mismatches > found.nonfinite_mismatches:
            subject = "The finite pairs would" if found.nonfinite_mismatches else "Would"
            atol = round_up(found.required_atol)
            lines.append(f"{subject} pass with atol={atol} at rtol={self.rule.rtol}.")
        return lines


def _excess(used: float) -> str:
    return f"{used:.3g}x the tolerance" if used < math.inf else "beyond all tolerance"


def _shown(value: complex, dtype: torch.dtype) -> str:
    """With enough digits to tell neighbouring values of the dtype apart."""
    if is_integer(dtype) or dtype.to_real().itemsize == 8:
        return str(value)
    return f"{value:.9g}" if dtype.to_real().itemsize == 4 else f"{value:.5g}"
