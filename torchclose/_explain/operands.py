"""The two tensors of a failure, as the diagnosis reads them: by profiles and by single values."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._core.devices import HOST
from .._core.fold import Held, Part, fold_over, parts, reading_device
from .._core.readings import on_host
from .._core.tolerance import Tolerance
from .._torch.gather import take
from . import thresholds
from .boxes import Box, volume, whole
from .profile import COUNTS, Outputs, Profile, Request, binning, run_profile


class Pairs(NamedTuple):
    """Some elements, in their own dtypes."""

    actual: torch.Tensor
    expected: torch.Tensor
    mask: torch.Tensor | None = None


class Operands:
    """Plain tensors. They, the mask and the atol are brought to one shape, and to `device`.

    For a device with no kernel that is the host, and large tensors go there a piece at a time.
    """

    is_whole = True  # whether any element can be read from here

    def __init__(self, actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> None:
        given = [actual, expected, tolerance.mask, tolerance.atol_tensor]
        tensors = [x.detach() if x.requires_grad else x for x in given if x is not None]
        device = reading_device(*tensors)
        self.device, self._goes_in_pieces = device or HOST, device is None
        tensors = tensors if device is None else [x.to(device) for x in tensors]
        if any(x.shape != actual.shape for x in tensors):
            tensors = list(torch.broadcast_tensors(*tensors))
        self.actual, self.expected, *rest = tensors
        mask, atol = (None if x is None else rest.pop(0) for x in given[2:])
        self.tolerance = tolerance._replace(mask=mask, atol_tensor=atol)
        self.shape: Sequence[int] = self.actual.shape
        self.box = whole(self.shape)
        self.given = self.actual, self.expected, mask  # whole, even if those above are shards

    def under(self, rtol: float, atol: float, equal_nan: bool = True) -> "Operands":
        """With another tolerance. Two NaNs do not refute a claim."""
        other = copy.copy(self)
        other.tolerance = Tolerance(rtol, atol, equal_nan, False, self.tolerance.mask)
        return other

    @property
    def can_mask_diagonals(self) -> bool:
        """The mask is one matrix, unless it must be joined with the caller's."""
        shape = self.shape[-2:] if self.tolerance.mask is None else self.shape
        return self.is_whole and math.prod(shape) <= thresholds.MASK_BYTES

    def on_diagonals(self, diagonals: range) -> "Operands":
        """Where column - row is one of `diagonals`."""
        given, other = self.tolerance.mask, copy.copy(self)
        device = self.device if given is None else given.device
        mask = torch.ones(self.shape[-2:], dtype=torch.bool, device=device)
        mask = mask.triu_(diagonals[0]).tril_(diagonals[-1]).expand(self.shape)
        other.tolerance = self.tolerance._replace(mask=mask if given is None else mask & given)
        return other

    def zeroed(self, side: str) -> "Operands":
        """With zeros in place of "actual" or "expected"."""
        other, zero = copy.copy(self), torch.zeros((), dtype=torch.float32, device=self.device)
        setattr(other, side, zero.expand(self.actual.shape))
        return other

    def coefficient(self, value: float) -> torch.Tensor:
        return torch.full((), value, dtype=torch.float64, device=self.device)

    def profiles(self, boxes: Sequence[Box], request: Request, *coefficients: Any) -> list[Profile]:
        """`coefficients`, a factor and an offset that broadcast to each box, transform expected."""
        found = [Profile(box, request, self.fold(box, request, coefficients)) for box in boxes]
        Profile.fetch(found)
        return found

    def profile(self, box: Box, request: Request = COUNTS, *coefficients: Any) -> Profile:
        return self.profiles([box], request, *coefficients)[0]

    def mismatches(self, boxes: Sequence[Box], *coefficients: torch.Tensor) -> int:
        return sum(profile.mismatches for profile in self.profiles(boxes, COUNTS, *coefficients))

    def fold(self, box: Box, request: Request, coefficients: Sequence[Any] = ()) -> Outputs:
        """Does not wait for the device. Short rows are read as one, and their bins split again."""
        dims = self._short_dims(box, request, coefficients)
        if len(dims) < 2:
            return self._fold(box, request, coefficients)

        def joined(x: Any) -> Any:
            return x.flatten(dims[0], dims[-1]) if isinstance(x, torch.Tensor) and x.dim() else x

        actual, expected, *rest = map(joined, (self.actual, self.expected, *self.tolerance))
        before, sizes = box[: dims.start], self.shape[dims.start : dims.stop]
        part = (*before, range(math.prod(sizes)), *box[dims.stop :])
        flat = Operands(actual, expected, Tolerance(*rest))
        found = flat._fold(part, request, list(map(joined, coefficients)))
        if not request.along_dims:
            return found
        first = 1 + sum(bins for _, bins in binning(before, request))
        earlier, cells, later = found.cells.tensor_split([first, first + math.prod(sizes)], 1)
        cells = cells.unflatten(1, sizes)
        own = [cells.movedim(d + 1, 1).flatten(2).sum(2) for d, n in enumerate(sizes) if n > 1]
        return found._replace(cells=torch.cat([earlier, *own, later], 1))

    def _short_dims(self, box: Box, request: Request, coefficients: Sequence[Any]) -> range:
        """The last few that a large box spans, as far as they can be viewed as one."""
        if volume(box[:-1]) < thresholds.MANY_ROWS or request.grid:
            return range(0)
        inputs = [x for x in (self.actual, self.expected, *self.tolerance) if torch.is_tensor(x)]
        dims = range(len(box) - (box[-1] != self.box[-1]))[-1:]
        while dims.start and volume(box[dims.start : dims.stop]) < thresholds.SHORT_RUN:
            at, more = dims.start, slice(dims.start - 1, dims.stop)
            is_dense = all(x.stride(at - 1) == x.stride(at) * x.shape[at] for x in inputs)
            is_few = volume(box[more]) <= request.max_bins or not request.along_dims
            varies = any(x.shape[more].numel() > 1 for x in coefficients)
            if box[more] != self.box[more] or not is_dense or not is_few or varies:
                break
            dims = range(at - 1, dims.stop)
        return dims

    def _fold(
        self, box: Box, request: Request, coefficients: Sequence[Any], held: Held | None = None
    ) -> Outputs:
        """Folds the box, or as much of it as the tensors hold if they are a shard."""
        arguments = self.actual, self.expected, *self.tolerance
        if held is None and not self._goes_in_pieces:
            return run_profile(arguments, box, [0] * len(box), box, request, coefficients)

        def run(part: Part) -> Outputs:
            window = whole(part.arguments[0].shape)
            return run_profile(part.arguments, window, part.origin, box, request, coefficients)

        positions = (lambda found: found.notable[:, 1]) if request.notable else None
        of_box = parts(arguments, self.shape, held, within=box)
        return fold_over(of_box, run, Outputs.merged, positions)

    def take(self, tensor: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return take(tensor, positions).to(self.device)

    def at(self, positions: torch.Tensor) -> Pairs:
        """The elements at row-major positions, left on the device."""
        tensors = self.actual, self.expected, self.tolerance.mask
        return Pairs(*(self.take(x, positions) for x in tensors if x is not None))

    def read(self, positions: torch.Tensor) -> Pairs:
        """The same on the host."""
        return Pairs(*on_host([x for x in self.at(positions) if x is not None]))
