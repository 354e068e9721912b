"""The public way to the diagnosis."""

from collections.abc import Sequence

import torch

from .._core.comparison import compare_under, unless_nothing_compared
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

    Args:
        actual: The result under test.
        expected: The reference. The two shapes must broadcast.
        rtol: The relative tolerance, as in `compare`.
        atol: The absolute tolerance, a number or a tensor.
        equal_nan: Whether two NaNs are close.
        symmetric: Whether `rtol` applies to the larger of the two sizes.
        mask: Elements where this bool tensor is False are left out.
        dims: A name for each dimension, to use in the text.

    Returns:
        An `Explanation`, which is truthy if the tensors are close, as `compare` decides it.

    Raises:
        TypeError: `dims` is no sequence of strings, or a tensor overrides `__torch_dispatch__`.
        ValueError: `dims` does not give each dimension a name of its own.

    Example:
        >>> import torch, torchclose
        >>> expected = torch.arange(1.0, 65.0).view(8, 8)
        >>> actual = expected.clone()
        >>> actual[2] *= 2
        >>> found = torchclose.explain(actual, expected)
        >>> found.regions, found.causes[0].text
        (((slice(2, 3, None), slice(0, 8, None)),), 'actual is 2 times expected there')
    """
    tolerance = tolerance_for(actual, expected, rtol, atol, equal_nan, symmetric, mask)
    if dims is not None:
        dims = dimension_names(dims)
        check_rank(dims, max(actual.dim(), expected.dim()))
    with isolated():
        found = compare_under(actual, expected, tolerance)
        if found.close:
            return Explanation(unless_nothing_compared(found, actual, expected), (), (), ())
        names = "actual", "expected"
        return diagnose(actual, expected, tolerance, found, names, dims).explanation
