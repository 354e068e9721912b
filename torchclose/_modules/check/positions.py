"""Lays `mask=` over tensors, and the reference's tensors out like the port's."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from ..._core.judge.layers import CLEARLY_NEARER, GROSS_ERROR
from ..._weights.layouts import Rotary
from ..._weights.sketches import dimension_orders
from ..tensors import Comparands, has_floats, operands
from ..trace.leaves import Path
from ..trace.run import Key


@dataclass(frozen=True)
class Positions:
    """Which positions of a tensor count, and where the reference has the port's elements.

    The positions that count are those where the mask is True, or all if there is no mask.
    """

    mask: torch.Tensor | None = None
    count: int = -1  # of the mask's True
    rotary: Rotary | None = None  # by which the port permutes its queries and keys
    # The outputs that have the mask's shape, but belong to another sequence.
    foreign: Mapping[Key, set[Path]] = field(default_factory=dict)

    def at(self, key: Key, path: Path | None = None) -> "Positions":
        """Returns those for the output `path` of a call, or without a path for its other tensors.

        They have no mask if that output, or else any output of the call, is of another sequence.
        """
        paths = self.foreign.get(key, set())
        return replace(self, mask=None) if (path in paths if path is not None else paths) else self

    def _along(self, shape: Sequence[int], dims: Sequence[int]) -> torch.Tensor | None:
        """Puts the mask's dimensions at `dims` of that shape, or gives None if they do not fit."""
        mask = self.mask
        if mask is None or not all(0 <= dim < len(shape) for dim in dims):
            return None
        if tuple(shape[dim] for dim in dims) != mask.shape:
            return None
        padded = mask.reshape(*mask.shape, *[1] * (len(shape) - mask.dim()))
        return padded.movedim(tuple(range(mask.dim())), tuple(dims))

    def mask_for(self, shape: Sequence[int]) -> torch.Tensor | None:
        """Gives the mask in a form that broadcasts to the shape, or None if it fits nowhere.

        A mask of (batch, tokens) fits (batch, tokens, ...), (batch, heads, tokens, ...), (batch *
        tokens, ...) and (tokens, batch, ...).
        """
        if (mask := self.mask) is None or not shape:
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
        """Pairs two tensors of one shape, under the mask if that fits them."""
        mask = self.mask_for(actual.shape)
        return operands(actual, expected, None if mask is None else mask.to(actual.device))

    def _layouts(self, expected: torch.Tensor, shape: torch.Size) -> Iterator[torch.Tensor]:
        """Yields `expected` in that shape: unpadded, regrouped, or with its dimensions permuted."""
        mask, is_packed = self.mask, shape[:-1] == (self.count,)
        if mask is not None and is_packed and expected.shape == (*mask.shape, shape[1]):
            yield expected[mask.to(expected.device)]
        can_swap = expected.dim() > 2 and 1 not in expected.shape[:2]
        for tensor in (expected, expected.transpose(0, 1)) if can_swap else (expected,):
            mine, theirs = ([n for n in x if n != 1] for x in (shape, tensor.shape))
            is_regrouped = mine[-1:] == theirs[-1:] and len(mine) != len(theirs)
            if shape.numel() == tensor.numel() and (mine == theirs or is_regrouped):
                yield tensor.reshape(shape)
        if shape != expected.shape and sorted(shape) == sorted(expected.shape):
            yield from (
                x for x in map(expected.permute, dimension_orders(len(shape))) if x.shape == shape
            )

    def _nearest(
        self, actual: torch.Tensor, plain: torch.Tensor, *others: torch.Tensor
    ) -> torch.Tensor:
        """Returns `plain`, unless it is far from `actual` and one of `others` is clearly nearer."""
        if not others or (gap := self.operands(actual, plain).error().whole) <= GROSS_ERROR:
            return plain
        gaps = [CLEARLY_NEARER * gap, *(self.operands(actual, x).error().whole for x in others)]
        return (plain, *others)[gaps.index(min(gaps))]

    def permuted_like(self, expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
        """Permutes the features of `expected` for RoPE if `actual`'s are, as in cached keys."""
        fits = actual.shape == expected.shape and actual.dim() and has_floats(actual)
        if not (self.rotary and fits) or actual.shape[-1] % self.rotary.head:
            return expected
        return self._nearest(actual, expected, self.rotary.apply(expected, -1))

    def aligned(self, expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
        """Returns `expected` in the layout of `actual`, or as it is if no layout fits."""
        layouts = list(self._layouts(expected, actual.shape)) or [expected]
        return self.permuted_like(self._nearest(actual, *layouts), actual)
