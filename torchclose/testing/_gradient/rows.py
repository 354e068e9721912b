"""The sums of outputs whose gradients are compared: one backward pass each."""

import math
from typing import NamedTuple

import torch

from .differences import Slopes, random_shares
from .function import Function

__tracebackhide__ = True

_BANDS = 5
GAIN = -4  # a power of two, which rounds nothing
_OUTPUTS_APART = 8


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
        ratio: int = 256,
    ) -> None:
        self._function, device = function, function.device
        # An infinite output, such as a masked logit, has no slope.
        self._outputs = (function.centre.isfinite() & among).nonzero()[:, 0]
        shares = random_shares(len(function.centre), 0, device)
        self._weights = function.representable(shares)[self._outputs]
        ends = torch.tensor(function.sizes, device=device).cumsum(0)
        owners, count = torch.searchsorted(ends, self._outputs, right=True), len(self._outputs)
        self._groups = torch.arange(count, device=device)
        if count > limit:
            sizes = responses[self._outputs].abs().nan_to_num(0, 0, 0)
            # The last band takes all that is left.
            bands = ((sizes.max() / sizes).log() / math.log(ratio)).nan_to_num(0, _BANDS)
            keys = (
                sizes.argsort().argsort() * limit // count * _BANDS
                + bands.clamp(max=_BANDS - 1).long()
            )
            self._groups = (keys * _OUTPUTS_APART + owners % _OUTPUTS_APART).unique(
                return_inverse=True
            )[1]
        self.count = int(self._groups.max()) + 2
        self._owners = owners.new_zeros(self.count - 1).scatter_reduce_(
            0, self._groups, owners, "amax"
        )

    def peaks(self, by_row: torch.Tensor) -> torch.Tensor:
        """For each row, the largest of these values among the rows of the same output tensor."""
        by_output = by_row.new_zeros(len(self._function.sizes))
        by_output.scatter_reduce_(0, self._owners, by_row[1:], "amax")
        return torch.cat([by_row.max()[None], by_output[self._owners]])[:, None]

    def _terms(self, row: int) -> torch.Tensor:
        return self._weights if row == 0 else self._weights * (self._groups == row - 1)

    def gain(self, row: int) -> int:
        return GAIN if row else 1

    def weights(self, row: int) -> torch.Tensor:
        weights = torch.zeros_like(self._function.centre)
        return weights.index_put_((self._outputs,), self.gain(row) * self._terms(row))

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
        """One column."""
        terms = torch.stack(slopes)[:, self._outputs] * self._weights
        terms[1:].abs_()
        # Squares of the largest and the smallest numbers must stay in range.
        scale = terms.nan_to_num(0, 0, 0).abs().max().clamp(min=1e-300)
        terms = torch.cat([terms, (terms / scale).square()])
        sums = terms.new_zeros(len(terms), self.count)
        sums[:, 1:].index_add_(1, self._groups, terms)
        sums[:, 0] = terms.sum(1)
        totals, norms = sums[:4], sums[4:].sqrt() * scale
        # Errors have random signs here, so many of them add up as their squares do.
        errors = totals[1:].minimum(2 * norms[1:])
        return Numeric(totals[0], totals[0].abs().maximum(norms[0]), *errors)
