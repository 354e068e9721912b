"""The public way to the diagnosis."""

from collections.abc import Sequence

import torch

from .._core.comparison import compare_under
from .._core.tolerance import tolerance_for
from .._torch.context import isolated, uncompiled
from .diagnosis import diagnose
from .explanation import Explanation
from .wording import check_rank, dimension_names


@uncompiled
def explain(
    actual: torch.Tensor,
    expected: torch.Tensor,
    *,
    rtol: float | None = None,
    atol: float | torch.Tensor | None = None,
    equal_nan: bool = False,
    symmetric: bool = False,
    mask: torch.Tensor | None = None,
    dims: Sequence[str] | None = None,
) -> Explanation:
    """Says where and why `actual` differs from `expected`.

    `dims` names the dimensions; the other arguments are those of `compare`.
    """
    tolerance = tolerance_for(actual, expected, rtol, atol, equal_nan, symmetric, mask)
    if dims is not None:
        dims = dimension_names(dims)
        check_rank(dims, max(actual.dim(), expected.dim()))
    with isolated():
        found = compare_under(actual, expected, tolerance)
        if found.close:
            return Explanation(found, (), (), ())
        names = "actual", "expected"
        return diagnose(actual, expected, tolerance, found, names, dims).explanation
