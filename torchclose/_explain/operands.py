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
    """Some elements of actual, of expected and of the mask, in their own dtypes."""

    actual: torch.Tensor
    expected: torch.Tensor
    mask: torch.Tensor | None = None


class Operands:
    """The two tensors of a failure and their tolerance, which the diagnosis reads only from here.

    The tensors, the mask and the atol are brought to one shape, and to `device`. For a device with
    no kernel that is the host, and large tensors go there a piece at a time. `box` is the whole
    shape. No method changes the tensors.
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
        """Returns these operands with another tolerance. By default, two NaNs refute no claim."""
        other = copy.copy(self)
        other.tolerance = Tolerance(rtol, atol, equal_nan, False, self.tolerance.mask)
        return other

    @property
    def can_mask_diagonals(self) -> bool:
        """Whether `on_diagonals` may be used. Its mask is one matrix, or has the caller's shape."""
        shape = self.shape[-2:] if self.tolerance.mask is None else self.shape
        return self.is_whole and math.prod(shape) <= thresholds.MASK_BYTES

    def on_diagonals(self, diagonals: range) -> "Operands":
        """Returns these operands, masked to the elements whose column - row is in `diagonals`."""
        given, other = self.tolerance.mask, copy.copy(self)
        device = self.device if given is None else given.device
        mask = torch.ones(self.shape[-2:], dtype=torch.bool, device=device)
        mask = mask.triu_(diagonals[0]).tril_(diagonals[-1]).expand(self.shape)
        other.tolerance = self.tolerance._replace(mask=mask if given is None else mask & given)
        return other

    def zeroed(self, side: str) -> "Operands":
        """Returns these operands with zeros in place of the side "actual" or "expected"."""
        other, zero = copy.copy(self), torch.zeros((), dtype=torch.float32, device=self.device)
        setattr(other, side, zero.expand(self.actual.shape))
        return other

    def coefficient(self, value: float) -> torch.Tensor:
        """Returns a number as a tensor that can serve as a factor or an offset of a fold."""
        return torch.full((), value, dtype=torch.float64, device=self.device)

    def profiles(self, boxes: Sequence[Box], request: Request, *coefficients: Any) -> list[Profile]:
        """Returns a profile of each box, after one wait for the device.

        `coefficients`, if given, are a factor and an offset for expected that broadcast to each
        box.
        """
        found = [Profile(box, request, self.fold(box, request, coefficients)) for box in boxes]
        Profile.fetch(found)
        return found

    def profile(self, box: Box, request: Request = COUNTS, *coefficients: Any) -> Profile:
        return self.profiles([box], request, *coefficients)[0]

    def mismatches(self, boxes: Sequence[Box], *coefficients: torch.Tensor) -> int:
        return sum(profile.mismatches for profile in self.profiles(boxes, COUNTS, *coefficients))

    def fold(self, box: Box, request: Request, coefficients: Sequence[Any] = ()) -> Outputs:
        """Returns the profile operator's outputs for a box, which stay on `device`.

        It does not wait for a device with the kernels. Short rows are read as one, and their bins
        are split again.
        """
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
        """Returns the last few dimensions that a large box spans, if they can be viewed as one."""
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
        """Returns the elements at row-major positions, which stay on `device`."""
        tensors = self.actual, self.expected, self.tolerance.mask
        return Pairs(*(self.take(x, positions) for x in tensors if x is not None))

    def read(self, positions: torch.Tensor) -> Pairs:
        """Returns the elements at row-major positions on the host, after one wait."""
        return Pairs(*on_host([x for x in self.at(positions) if x is not None]))
