"""The sums of outputs whose gradients are compared: one backward pass each."""

from typing import NamedTuple

import torch

from .differences import Slopes
from .function import Function

__tracebackhide__ = True


def random_shares(count: int, seed: int, device: torch.device) -> torch.Tensor:
    """Of either sign, and from 0.5 to 1 in size: a share near zero would hide its element."""
    generator = torch.Generator().manual_seed(seed)
    uniform = torch.rand(count, dtype=torch.float64, device="cpu", generator=generator) - 0.5
    return (uniform + torch.full_like(uniform, 0.5).copysign(uniform)).to(device)


class Numeric(NamedTuple):
    """`Slopes`, summed into rows. The first dimension is of rows, and the second of elements."""

    value: torch.Tensor
    size: torch.Tensor  # of the value, or of its terms where they cancel
    noise: torch.Tensor
    spread: torch.Tensor
    rough: torch.Tensor


class Rows:
    """Row 0 sums all outputs with random weights. The others split its terms among them.

    Up to `limit` outputs each get a row, which is the whole Jacobian. Beyond that, outputs share a
    row only if their `responses` to a step are alike in size, lest a large one hide a small one.
    """

    def __init__(
        self,
        function: Function,
        responses: torch.Tensor,
        limit: int,
        among: torch.Tensor | bool = True,
    ) -> None:
        self._function = function
        # An infinite output, such as a masked logit, has no slope.
        self._outputs = (function.centre.isfinite() & among).nonzero()[:, 0]
        self._weights = function.representable(
            random_shares(len(function.centre), 0, function.device)
        )[self._outputs]
        count = len(self._outputs)
        self._groups = torch.arange(count, device=function.device)
        if count > limit:
            sizes = responses[self._outputs].abs().nan_to_num(0, 0, 0)
            ranks = sizes.argsort().argsort()
            # Bands of 2^8, of which the last takes all that is left.
            bands = ((sizes.max() / sizes).log2() / 8).nan_to_num(0, 4).clamp(max=4).long()
            self._groups = (ranks * limit // count * 5 + bands).unique(return_inverse=True)[1]
        groups = int(self._groups.max()) + 1
        self.count = 1 if groups == 1 else groups + 1

    def _terms(self, row: int) -> torch.Tensor:
        return self._weights if row == 0 else self._weights * (self._groups == row - 1)

    def weights(self, row: int) -> torch.Tensor:
        return torch.zeros_like(self._function.centre).index_put_(
            (self._outputs,), self._terms(row)
        )

    def describe(self, row: int) -> tuple[str, float]:
        """What the row is the gradient of, and a factor that it has beside."""
        (terms,) = self._terms(row).nonzero(as_tuple=True)
        if len(terms) > 1:
            return f"a randomly weighted sum of {len(terms)} elements of the output", 1.0
        return self._function.name_output(int(self._outputs[terms])), float(self._weights[terms])

    def project(self, slopes: Slopes) -> Numeric:
        """One column."""
        terms = torch.stack(slopes)[:, self._outputs] * self._weights
        terms[1:].abs_()
        # Squares of the largest and the smallest numbers must stay in range.
        scale = terms.nan_to_num(0, 0, 0).abs().max().clamp(min=1e-300)
        terms = torch.cat([terms, (terms / scale).square()])
        sums = terms.new_zeros(len(terms), self.count)
        if self.count > 1:
            sums[:, 1:].index_add_(1, self._groups, terms)
        sums[:, 0] = terms.sum(1)
        totals, norms = sums[:4], sums[4:].sqrt() * scale
        # Errors have random signs here, so many of them add up as their squares do.
        errors = totals[1:].minimum(2 * norms[1:])
        return Numeric(totals[0], totals[0].abs().maximum(norms[0]), *errors)
