"""Tensors whose values only PyTorch can read: subclasses with operators, and packed dtypes."""

from typing import Any

import torch

from .._core.sharding import is_sharded
from .._torch import adapter
from ._check import Criteria
from ._first_lines import count_line
from ._request import Keywords

__tracebackhide__ = True


def _close(a: torch.Tensor, b: torch.Tensor, pair: Any, symmetric: bool) -> torch.Tensor:
    if not symmetric:
        return torch.isclose(a, b, pair.rtol, pair.atol, pair.equal_nan)
    # Within the greatest of three bounds is within one of them.
    close = torch.isclose(a, b, 0, pair.atol, pair.equal_nan)
    return close | torch.isclose(a, b, pair.rtol, 0) | torch.isclose(b, a, pair.rtol, 0)


def _shards(pair: Any, request: Keywords) -> Any:
    """Returns the pair of this rank's shards, since on DTensors PyTorch would make collectives."""
    actual, expected = pair.actual, pair.expected
    if actual.placements != expected.placements:
        raise TypeError(
            f"torchclose: expected DTensors of {actual.dtype} to have the same placements, "
            f"but got {actual.placements} and {expected.placements}"
        )
    options = request.pytorch_options()
    return adapter.TensorPair(actual.to_local(), expected.to_local(), id=pair.id, **options)


def judge_with_pytorch(pair: Any, request: Keywords, has_options: bool, what: str) -> None:
    """Judges a pair with PyTorch's own operators, and raises Rejection for a mismatch.

    It raises TypeError for a keyword that needs our kernels. `what` names the trait that keeps
    those kernels out, for that error.
    """
    pair = _shards(pair, request) if is_sharded(pair.actual) else pair
    fraction = request.criteria.max_mismatch_fraction
    if has_options or request.criteria != Criteria(max_mismatch_fraction=fraction):
        text = (
            "torchclose: expected plain tensors for `mask`, `baseline`, `max_relative_l2` or a "
            f"tensor `atol`, but got {what}, which only PyTorch can compare"
        )
        raise TypeError(adapter.with_item(text, pair.id))
    if not fraction and not request.symmetric:
        adapter.verdict_of_pytorch(pair)
        return
    dtype = torch.promote_types(pair.actual.dtype, pair.expected.dtype)
    actual, expected = pair.actual.to(dtype), pair.expected.to(pair.actual.device, dtype)
    wrong = ~_close(actual, expected, pair, request.symmetric)
    count, numel = int(wrong.sum()), wrong.numel()
    if count and (
        count / numel > fraction or (wrong & ~(actual.isfinite() & expected.isfinite())).any()
    ):
        text = f"Tensor-likes are not close!\n\n{count_line(count, numel)}"
        raise adapter.Rejection(AssertionError, text, id=pair.id)
