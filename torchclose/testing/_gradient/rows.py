"""The sums of outputs whose gradients are compared: one backward pass each."""

import math
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..._core.judge import gradient as limits
from .differences import BATCH, Seed, Slopes, random_shares
from .function import Function

__tracebackhide__ = True


class Numeric(NamedTuple):
    """`Slopes`, summed into rows. The first dimension is of rows, and the second of elements."""

    value: torch.Tensor
    size: torch.Tensor  # of the value, or of its terms where they cancel
    noise: torch.Tensor
    spread: torch.Tensor
    rough: torch.Tensor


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
        among: torch.Tensor | bool = True,
        ratio: int = limits.BAND_RATIO,
    ) -> None:
        self._function, device = function, function.device
        # An infinite output, such as a masked logit, has no slope.
        self._outputs = (function.centre.isfinite() & among).nonzero()[:, 0]
        shares = random_shares(len(function.centre), Seed.WEIGHTS, device)
        self._weights = function.representable(shares)[self._outputs]
        ends = torch.tensor(function.sizes, device=device).cumsum(0)
        owners, count = torch.searchsorted(ends, self._outputs, right=True), len(self._outputs)
        self._groups = torch.arange(count, device=device)
        self._is_grouped = count > limit
        if self._is_grouped:
            sizes = responses[self._outputs].abs().nan_to_num(0, 0, 0)
            bands = ((sizes.max() / sizes).log() / math.log(ratio)).nan_to_num(0, limits.BANDS)
            keys = bands.clamp(max=limits.BANDS - 1).long()
            if limit > 1:
                keys += sizes.argsort().argsort() * limit // count * limits.BANDS
            keys = keys * limits.OUTPUTS_APART + owners % limits.OUTPUTS_APART
            is_used = keys.new_zeros(limit * limits.BANDS * limits.OUTPUTS_APART)
            self._groups = (is_used.index_fill_(0, keys, 1).cumsum(0) - 1)[keys]
        self.count = int(self._groups.max()) + 2
        self._owners = owners.new_zeros(self.count - 1).scatter_reduce_(
            0, self._groups, owners, "amax"
        )

    def peaks(self, by_row: torch.Tensor) -> torch.Tensor:
        """For each row, the largest of these values among the rows of the same output tensor."""
        by_output = by_row.new_zeros(len(self._function.sizes))
        by_output.scatter_reduce_(0, self._owners, by_row[1:], "amax")
        return torch.cat([by_row.max()[None], by_output[self._owners]])[:, None]

    def least_weights(self) -> torch.Tensor:
        """A column, with the size of the smallest weight in each row."""
        sizes = self._weights.abs()
        least = sizes.new_ones(self.count).scatter_reduce_(0, self._groups + 1, sizes, "amin")
        return least[:, None]

    def _terms(self, row: int) -> torch.Tensor:
        return self._weights if row == 0 else self._weights * (self._groups == row - 1)

    def gain(self, row: int) -> int:
        return limits.GAIN if row else 1

    def weights(self, *rows: int) -> Iterator[torch.Tensor]:
        """The incoming gradient of every output, for some of these rows at a time."""
        width = len(self._function.centre)
        wanted = torch.tensor(rows, device=self._groups.device)[:, None]
        for some in wanted.split(max(1, BATCH // width)):
            terms = self._weights * (self._groups == some - 1).mul(limits.GAIN).add_(some == 0)
            if len(self._outputs) < width:
                terms = terms.new_zeros(len(some), width).index_copy_(1, self._outputs, terms)
            yield terms

    def sloped(self, jacobian: torch.Tensor) -> torch.Tensor:
        """Marks the outputs whose row is not all zero."""
        marks = torch.zeros_like(self._function.centre, dtype=torch.bool)
        return marks.index_put_((self._outputs,), jacobian[1:].any(1)[self._groups])

    def describe(self, row: int) -> tuple[str, float]:
        """What the row is the gradient of, and its weight if that is one number."""
        (terms,) = self._terms(row).nonzero(as_tuple=True)
        if len(terms) > 1:
            return f"a randomly weighted sum of {len(terms)} elements of the output", 1.0
        return self._function.name_output(int(self._outputs[terms])), float(self._terms(row)[terms])

    def project(self, slopes: Slopes) -> Numeric:
        """A column for each direction, of which `slopes` have one or a row each."""
        parts = slopes if slopes.spread.any() else (slopes.value, slopes.noise)
        terms = torch.stack(parts).view(len(parts), -1, len(self._function.centre)).mT
        if len(self._outputs) < terms.shape[1]:
            terms = terms[:, self._outputs]
        terms *= self._weights[:, None]
        terms[1:].abs_()
        # Squares of the largest and the smallest numbers must stay in range.
        scale = terms.nan_to_num(0, 0, 0).abs_().amax((0, 1)).clamp(min=sys.float_info.min)
        totals, norms = self._sums(terms), self._sums((terms / scale).square_()).sqrt_() * scale
        errors = [*totals[1:].minimum(limits.OF_RANDOM_SUM * norms[1:])]
        errors += [torch.zeros_like(totals[0])] * (len(slopes) - len(parts))
        return Numeric(totals[0], totals[0].abs().maximum(norms[0]), *errors)

    def _sums(self, terms: torch.Tensor) -> torch.Tensor:
        """Over the second dimension, which is of outputs and becomes one of rows."""
        sums = terms
        if self._is_grouped:
            sums = terms.new_zeros(len(terms), terms.shape[2], self.count - 1)
            sums = sums.scatter_add_(2, self._groups.expand_as(terms.mT), terms.mT).mT
        return torch.cat([sums.sum(1, keepdim=True), sums], 1)
