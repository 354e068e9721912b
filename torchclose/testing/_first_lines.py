"""PyTorch's lines of a failure, which scripts parse."""

import torch

from .._core.comparison import Comparison
from .._core.dtypes import is_float8
from .._core.indexing import Index
from .._core.sharding import is_sharded
from .._core.tolerance import Tolerance
from .._explain.notable import Notable
from .._torch import adapter
from ._check import Check


def count_line(mismatches: int, numel: int) -> str:
    return f"Mismatched elements: {mismatches} / {numel} ({mismatches / numel:.1%})"


def _atol_at(index: Index, shape: torch.Size, tolerance: Tolerance) -> object:
    if tolerance.atol_tensor is None:
        return tolerance.atol
    if is_sharded(tolerance.atol_tensor):
        return "its own atol"
    # As text, since PyTorch takes the number 0 to mean that all elements must be equal.
    return f"{tolerance.atol_tensor.expand(shape)[index].item():.6g}"


def first_lines(notable: Notable, check: Check, found: Comparison) -> str:
    """Returns the lines with which PyTorch's assert_close would report this failed check."""
    shape, dtype, tolerance = check.shape, check.dtype, check.tolerance
    first, absolute, relative = notable.first[0], notable.by_absolute[0], notable.by_relative[0]
    rtol, atol = tolerance.rtol, _atol_at(absolute.index, shape, tolerance)
    if not shape:
        return adapter.scalar_lines(first.actual, first.expected, rtol, atol, check.identifier)
    count = count_line(found.mismatches, found.numel)
    if is_float8(dtype) and rtol == atol == 0:
        return adapter.bitwise_lines(count, first.index, check.identifier)
    integers = isinstance(absolute.actual, int) and isinstance(absolute.expected, int)
    difference = abs(absolute.actual - absolute.expected) if integers else absolute.score
    return adapter.tensor_lines(
        count,
        (difference, absolute.index),
        (relative.score, relative.index),
        rtol,
        atol,
        check.identifier,
    )
