"""The sums of outputs whose gradients are compared: one backward pass each."""

import math
import sys
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch

from ..._core.judge import gradient as limits
from .differences import BATCH, Seed, Slopes, random_shares
from .function import Function

__tracebackhide__ = True

# Neighbours that add to one sum wait for each other, so they take turns among this many sums.
_LANES = 4


class Numeric(NamedTuple):
    """`Slopes`, summed into rows. The first dimension is of rows, and the second of elements.

    A field that is zero throughout may have one row that stands for all.
    """

    value: torch.Tensor
    size: torch.Tensor  # of the value, or of its terms where they cancel
    noise: torch.Tensor
    spread: torch.Tensor
    rough: torch.Tensor


def _summed(totals: torch.Tensor, norms: torch.Tensor) -> list[torch.Tensor]:
    """Returns the fields of `Numeric`, from the sums and norms of those of `Slopes`."""
    errors = totals[1:].minimum(limits.OF_RANDOM_SUM * norms[1:])
    return [totals[0], totals[0].abs().maximum(norms[0]), *errors.unbind()]


class Rows:
    """Row 0 sums all outputs with random weights. The others split its terms among them.

    Their backward passes get those weights times `GAIN`, so each output has an incoming gradient
    of both signs, below 1 and above it.

    Up to `limit` elements each get a row, which is the whole Jacobian. Beyond that, elements share
    a row only if their `responses` to a step are within a `ratio`, lest a large one hide a small.
    """

    def __init__(
        self,
        function: Function,
        responses: torch.Tensor,
        limit: int,
        among: torch.Tensor | None = None,
        ratio: int = limits.BAND_RATIO,
    ) -> None:
        self._function, device = function, function.device
        # An infinite output, such as a masked logit, has no slope.
        is_used = function.centre.abs() < math.inf
        is_used = is_used if among is None else is_used & among
        self._outputs = is_used.nonzero()[:, 0]
        count, self._width = len(self._outputs), len(is_used)
        shares = random_shares(self._width, Seed.WEIGHTS, device)
        self._weights = self._of_used(function.representable(shares))
        numbered = enumerate(function.sizes)
        owners = self._of_used(torch.cat([self._outputs.new_full((n,), i) for i, n in numbered]))
        self._is_grouped = count > limit
        if self._is_grouped:
            self._groups = self._grouped(self._of_used(responses), owners, limit, ratio)
            self.count = int(self._groups.max()) + 2
            self._owners = owners.new_zeros(self.count - 1)
            if len(function.sizes) > 1:
                self._owners.scatter_reduce_(0, self._groups, owners, "amax")
        else:
            self._groups = torch.arange(count, device=device)
            self.count, self._owners = count + 1, owners

    def _of_used(self, values: torch.Tensor) -> torch.Tensor:
        """Keeps the outputs that take part, of all those along the last dimension."""
        return values if len(self._outputs) == self._width else values[..., self._outputs]

    def _grouped(
        self, responses: torch.Tensor, owners: torch.Tensor, limit: int, ratio: int
    ) -> torch.Tensor:
        """The number of each output's group, by the size of its response and by its tensor."""
        sizes = responses.abs().nan_to_num_(0, 0, 0)
        bands = (sizes.max() / sizes).log_().div_(math.log(ratio)).nan_to_num_(0, limits.BANDS)
        keys = bands.clamp_(max=limits.BANDS - 1).long()
        if limit > 1:
            keys += sizes.argsort().argsort() * limit // len(sizes) * limits.BANDS
        keys *= limits.OUTPUTS_APART
        keys += owners % limits.OUTPUTS_APART if len(self._function.sizes) > 1 else 0
        is_taken = keys.new_zeros(limit * limits.BANDS * limits.OUTPUTS_APART)
        return (is_taken.index_fill_(0, keys, 1).cumsum(0) - 1).gather(0, keys)

    def peaks(self, by_row: torch.Tensor) -> torch.Tensor:
        """Returns a column with, for each row, the largest value among its output tensor's rows."""
        by_output = by_row.new_zeros(len(self._function.sizes))
        by_output.scatter_reduce_(0, self._owners, by_row[1:], "amax")
        return torch.cat([by_row.max()[None], by_output[self._owners]])[:, None]

    def least_weights(self) -> torch.Tensor:
        """Returns a column with the size of the smallest weight in each row."""
        sizes = self._weights.abs()
        least = sizes.new_ones(self.count).scatter_reduce_(0, self._groups + 1, sizes, "amin")
        return least[:, None]

    def _terms(self, row: int) -> torch.Tensor:
        return self._weights if row == 0 else self._weights * (self._groups == row - 1)

    def gain(self, row: int) -> int:
        """Returns the factor on the weights in this row's backward pass."""
        return limits.GAIN if row else 1

    def weights(self, *rows: int) -> Iterator[torch.Tensor]:
        """Yields the incoming gradient of every output, for some of these rows at a time."""
        step = max(1, BATCH // self._width)
        for some in (rows[i : i + step] for i in range(0, len(rows), step)):
            # The factor of each group in each row. Row 0 has them all, and any other row its own.
            wanted = self._groups.new_tensor(some)[:, None]
            gains = self._weights.new_zeros(len(some), self.count).scatter_(1, wanted, limits.GAIN)
            gains = gains[:, 1:].add_(gains[:, :1] / limits.GAIN)
            if self._is_grouped:
                gains = gains.gather(1, self._groups.expand(len(some), -1))
            terms = gains.mul_(self._weights)
            if len(self._outputs) < self._width:
                terms = terms.new_zeros(len(some), self._width).index_copy_(1, self._outputs, terms)
            yield terms

    def sloped(self, jacobian: torch.Tensor) -> torch.Tensor:
        """Marks the outputs whose row is not all zero."""
        marks = torch.zeros_like(self._function.centre, dtype=torch.bool)
        return marks.index_put_((self._outputs,), jacobian[1:].any(1)[self._groups])

    def describe(self, row: int) -> tuple[str, float]:
        """Returns what the row is the gradient of, and its weight if that is one number."""
        (terms,) = self._terms(row).nonzero(as_tuple=True)
        if len(terms) > 1:
            return f"a randomly weighted sum of {len(terms)} elements of the output", 1.0
        return self._function.name_output(int(self._outputs[terms])), float(self._terms(row)[terms])

    def project(self, slopes: Slopes) -> Numeric:
        """Sums slopes into rows. The result has a column for each direction of `slopes`."""
        parts = slopes if slopes.spread.any() else (slopes.value, slopes.noise)
        terms = self._of_used(torch.stack(parts).view(len(parts), -1, self._width))
        terms *= self._weights
        terms[1:].abs_()
        # Squares of the largest and the smallest numbers must stay in range.
        sizes = terms.abs().nan_to_num_(0, 0, 0)
        scale = sizes.amax((0, 2), keepdim=True).clamp_(min=sys.float_info.min)
        squares = torch.div(terms, scale, out=sizes).square_()
        if self._is_grouped:
            totals, squares = self._by_group(terms), self._by_group(squares)
            later = _summed(totals, squares.sqrt() * scale)
        else:
            totals = terms
            later = [terms[0], terms[0].abs(), *terms[1:].unbind()]
        first = _summed(totals.sum(2, True), squares.sum(2, True).sqrt_() * scale)
        columns = [torch.cat(x, 1).T for x in zip(first, later, strict=True)]
        return Numeric(*columns, *[terms.new_zeros(1, 1)] * (len(slopes) - len(parts)))

    @cached_property
    def _lanes(self) -> torch.Tensor:
        """For each output, the number of its running sum, of which every group has `_LANES`."""
        lanes = torch.arange(len(self._groups), device=self._groups.device)
        return lanes.bitwise_and_(_LANES - 1).add_(self._groups, alpha=_LANES)

    def _by_group(self, terms: torch.Tensor) -> torch.Tensor:
        """Sums the last dimension, which is of outputs, into one of groups."""
        sums = terms.new_zeros(*terms.shape[:-1], self.count - 1, _LANES)
        sums.flatten(-2).scatter_add_(-1, self._lanes.expand_as(terms), terms)
        return sums.sum(-1)
