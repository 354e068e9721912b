"""The two tensors of a failure, as the diagnosis reads them: by profiles and by single values."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._core.tolerance import Tolerance
from .boxes import Box, whole
from .profile import Outputs, Profile, Request, bin_widths

_MAX_MASK_BYTES = 1 << 24
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_TAKEN_AS_THEY_ARE = {
    *(torch.bool, *_BITS.values(), torch.complex64, torch.complex128),
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64),
}


class Window(NamedTuple):
    """Positions of a local tensor along one dimension, and the first one's place in a box."""

    positions: range
    origin: int


class Pair(NamedTuple):
    actual: Any
    expected: Any
    selected: bool = True


def take(tensor: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """As torch.take, but for every dtype, and with no copy of a lazy view."""
    if tensor.is_conj():
        return take(tensor.conj(), indices).conj().resolve_conj()
    if tensor.is_neg():
        return -take(torch._neg_view(tensor), indices)
    if tensor.dtype in _TAKEN_AS_THEY_ARE:
        return tensor.take(indices)
    return tensor.view(_BITS[tensor.itemsize]).take(indices).view(tensor.dtype)


class Operands:
    """Plain tensors. They, the mask and the atol are brought to one shape and device."""

    is_whole = True  # whether any element can be read from here

    def __init__(self, actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> None:
        given = [actual, expected, tolerance.mask, tolerance.atol_tensor]
        tensors = [x.detach() if x.requires_grad else x for x in given if x is not None]
        self.device = next((x.device for x in tensors if not x.is_cpu), actual.device)
        tensors = [x.to(self.device) for x in tensors]
        if any(x.shape != actual.shape for x in tensors):
            tensors = list(torch.broadcast_tensors(*tensors))
        self.actual, self.expected, *rest = tensors
        mask, atol = (None if x is None else rest.pop(0) for x in given[2:])
        self.tolerance = tolerance._replace(mask=mask, atol_tensor=atol)
        self.shape: Sequence[int] = self.actual.shape
        self.box = whole(self.shape)

    def under(self, rtol: float, atol: float) -> "Operands":
        """For checking a claim, which two NaNs do not refute."""
        other = copy.copy(self)
        other.tolerance = Tolerance(rtol, atol, True, False, self.tolerance.mask)
        return other

    @property
    def can_mask_diagonals(self) -> bool:
        """The mask is one matrix, unless it must be joined with the caller's."""
        shape = self.shape[-2:] if self.tolerance.mask is None else self.shape
        return self.is_whole and math.prod(shape) <= _MAX_MASK_BYTES

    def on_diagonals(self, diagonals: range) -> "Operands":
        """Where column - row is one of `diagonals`."""
        mask = torch.ones(self.shape[-2:], dtype=torch.bool, device=self.device)
        mask = mask.triu_(diagonals[0]).tril_(diagonals[-1]).expand(self.shape)
        given, other = self.tolerance.mask, copy.copy(self)
        other.tolerance = self.tolerance._replace(mask=mask if given is None else mask & given)
        return other

    def against_zero(self) -> "Operands":
        other = copy.copy(self)
        other.expected = self._zeros()
        return other

    def with_actual_zero(self) -> "Operands":
        other = copy.copy(self)
        other.actual = self._zeros()
        return other

    def _zeros(self) -> torch.Tensor:
        zero = torch.zeros((), dtype=torch.float32, device=self.device)
        return zero.expand(self.actual.shape)

    def coefficient(self, value: float) -> torch.Tensor:
        return torch.full((), value, dtype=torch.float64, device=self.device)

    def profile(
        self,
        box: Box,
        request: Request = Request(),  # noqa: B008
        factor: torch.Tensor | None = None,
        offset: torch.Tensor | None = None,
    ) -> Profile:
        """Given `factor` and `offset`, which broadcast to the box, they transform expected."""
        return Profile(box, request, self._fold_box(box, request, (factor, offset)))

    def _fold_box(self, box: Box, request: Request, coefficients: Sequence[Any]) -> Outputs:
        return self._fold(box, [Window(run, 0) for run in box], request, coefficients)

    def _fold(
        self, box: Box, windows: Sequence[Window], request: Request, coefficients: Sequence[Any]
    ) -> Outputs:
        numbers: list[int] = []
        for run, (part, origin), width in zip(box, windows, bin_widths(box, request), strict=True):
            numbers += (
                part.start,
                len(part),
                part.step,
                origin,
                width,
                width and -(-len(run) // width),
            )
        grid = [n for axis in request.grid or () for n in (*axis[:3], *axis.weights)]
        detail = request.sums, request.notable, request.picture
        return Outputs(
            *torch.ops.torchclose._profile.default(
                self.actual,
                self.expected,
                *self.tolerance,
                *coefficients,
                numbers,
                grid,
                request.levels,
                *detail,
            )
        )

    def pairs_at(self, positions: Sequence[int]) -> list[Pair]:
        """The exact values at row-major positions."""
        indices = torch.tensor(positions, dtype=torch.int64, device=self.device)
        tensors = self.actual, self.expected, self.tolerance.mask
        return list(map(Pair, *(take(x, indices).tolist() for x in tensors if x is not None)))
