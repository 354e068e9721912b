"""Error over tolerance, reduced to what a picture can show."""

import math
from dataclasses import dataclass

import torch

from .._core.dtypes import wide_dtype
from .._core.indexing import ravel
from .._core.operators import isclose
from .._core.tolerance import Tolerance
from .blocks import working_blocks
from .elements import absolute_difference
from .pattern import finite_pairs

# The scale runs this many powers of ten to each side of 1; its ends take what lies beyond.
DECADES = 3
_BINS = 60
# Fewer than the picture has pixels, so that drawing drops no cell.
_MAX_ROWS, _MAX_COLUMNS = 192, 256


@dataclass(frozen=True)
class ErrorMap:
    cells: torch.Tensor  # the maximum in each; infinite for a mismatch with a NaN or an infinity
    cell_rows: int
    cell_columns: int
    histogram: torch.Tensor  # the lower half counts close pairs, the upper half finite mismatches


def _tolerance_used(a: torch.Tensor, b: torch.Tensor, tolerance: Tolerance) -> torch.Tensor:
    """An estimate for colouring, which the operator's verdict puts on the right side of 1."""
    wide = wide_dtype(a.dtype, b.dtype)
    if tolerance.symmetric:
        bound = (tolerance.rtol * torch.maximum(a.to(wide).abs(), b.to(wide).abs())).clamp_(
            min=tolerance.atol
        )
    else:
        bound = tolerance.atol + tolerance.rtol * b.to(wide).abs()
    used = (absolute_difference(a, b) / bound).float().nan_to_num_(0)
    failing = used.clamp(min=1.001).where(finite_pairs(a, b), math.inf)
    return used.clamp_(max=1).where(isclose(a, b, *tolerance), failing)


def _pool(values: torch.Tensor, start: int, size: int) -> torch.Tensor:
    """Maxima along the last dimension, over cells of `size` that begin `start` before it."""
    if values.shape[-1] + start <= size:
        return values.amax(-1, keepdim=True)
    head, rest = values[..., : size - start], values[..., size - start :]
    whole = rest.shape[-1] // size * size
    parts = [
        head.amax(-1, keepdim=True),
        rest[..., :whole].unflatten(-1, (whole // size, size)).amax(-1),
    ]
    if whole < rest.shape[-1]:
        parts.append(rest[..., whole:].amax(-1, keepdim=True))
    return torch.cat(parts, -1)


def pool_errors(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> ErrorMap:
    """For tensors of one shape. The last dimension gives the columns, and all others the rows."""
    actual, expected = torch.atleast_1d(actual, expected)
    columns = actual.shape[-1]
    rows = actual.numel() // columns
    cell_rows, cell_columns = math.ceil(rows / _MAX_ROWS), math.ceil(columns / _MAX_COLUMNS)
    cells = torch.zeros(math.ceil(rows / cell_rows), math.ceil(columns / cell_columns))
    histogram = torch.zeros(_BINS + 1, dtype=torch.int64)
    for block in working_blocks(actual, expected):
        used = _tolerance_used(actual[block], expected[block], tolerance)
        bins = (
            (used.log10() * (_BINS / 2 / DECADES)).ceil_().add_(_BINS // 2 - 1).clamp_(0, _BINS - 1)
        )
        bins = bins.masked_fill_(used == math.inf, _BINS).to(torch.uint8)
        histogram += torch.bincount(bins.reshape(-1), minlength=_BINS + 1).cpu()

        row, column = divmod(ravel([part.start for part in block], actual.shape), columns)
        pooled = _pool(used.reshape(-1, used.shape[-1]), column % cell_columns, cell_columns)
        pooled = _pool(pooled.T, row % cell_rows, cell_rows).T.cpu()
        target = cells[row // cell_rows :, column // cell_columns :][
            : len(pooled), : pooled.shape[1]
        ]
        target.copy_(torch.maximum(target, pooled))
    return ErrorMap(cells, cell_rows, cell_columns, histogram[:_BINS])
