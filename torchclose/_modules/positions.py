"""Lays `mask=` over tensors, and the reference's tensors out like the port's."""

from collections.abc import Sequence

import torch

from .error import Comparands, operands


class Positions:
    """The positions that count: those where the mask is True, or all if there is no mask."""

    def __init__(self, mask: torch.Tensor | None = None) -> None:
        self._mask = mask
        self._count = -1 if mask is None else int(mask.sum())

    def _along(self, shape: Sequence[int], dims: Sequence[int]) -> torch.Tensor | None:
        """The mask with its dimensions at `dims` of that shape, if they fit there."""
        mask = self._mask
        if mask is None or not all(0 <= dim < len(shape) for dim in dims):
            return None
        if tuple(shape[dim] for dim in dims) != mask.shape:
            return None
        padded = mask.reshape(*mask.shape, *[1] * (len(shape) - mask.dim()))
        return padded.movedim(tuple(range(mask.dim())), tuple(dims))

    def mask_for(self, shape: Sequence[int]) -> torch.Tensor | None:
        """One that broadcasts to the shape, or None if the shape has no positions."""
        if (mask := self._mask) is None or not shape:
            return None
        leading, around_heads = range(mask.dim()), [0, *range(2, mask.dim() + 1)]
        first, second = self._along(shape, leading), self._along(shape, around_heads)
        if first is not None and second is not None and len(shape) == mask.dim() + 2:
            return first & second  # as many heads as tokens: the shape does not tell
        merged = None
        if shape[0] == mask.numel() and len(shape) > 1:
            merged = mask.reshape(-1, *[1] * (len(shape) - 1))
        tokens_first = self._along(shape, [1, 0] if mask.dim() > 1 else [len(shape) - 2])
        return next((x for x in (first, second, merged, tokens_first) if x is not None), None)

    def operands(self, actual: torch.Tensor, expected: torch.Tensor) -> Comparands:
        mask = self.mask_for(actual.shape)
        return operands(actual, expected, None if mask is None else mask.to(actual.device))

    def aligned(self, expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
        """In actual's shape, if that only regroups leading dimensions, or drops the padding."""
        mask, is_packed = self._mask, actual.shape[:-1] == (self._count,)
        if mask is not None and is_packed and expected.shape == (*mask.shape, actual.shape[1]):
            return expected[mask.to(expected.device)]
        mine, theirs = ([n for n in x.shape if n != 1] for x in (actual, expected))
        is_regrouped = mine[-1:] == theirs[-1:] and len(mine) != len(theirs)
        if actual.numel() == expected.numel() and (mine == theirs or is_regrouped):
            return expected.reshape(actual.shape)
        return expected
