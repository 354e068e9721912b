"""The ways in which a conversion moves a weight's elements: transposing, and permuting for RoPE.

Samples choose a layout. Only a comparison of all elements can confirm it.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .._core.memory import BITS
from .sketches import (
    LARGEST_HEAD,
    SAMPLES,
    Shape,
    TensorSample,
    dimension_orders,
    picked,
    places,
)

_HEAD_SIZES = range(4, LARGEST_HEAD + 1, 2)
_ROTATED_SHARES = (1, 2, 4)  # RoPE turns all of a head, its first half or its first quarter
_CLEARLY_NEARER = 0.5  # of the distance that the samples have as they are


class Rotary(NamedTuple):
    """A permutation of rows, from one convention of RoPE to the other.

    The two features that RoPE rotates together are either neighbours or half a head apart.
    """

    head: int  # rows
    span: int  # the first rows of each head, which are the ones that move
    interleaves: bool  # 0 1 2 3 4 5 becomes 0 3 1 4 2 5; otherwise the reverse

    @property
    def inverse(self) -> "Rotary":
        return self._replace(interleaves=not self.interleaves)

    def sources(self, rows: torch.Tensor) -> torch.Tensor:
        """Gives, for each of these rows of the result, the row of the input that it comes from."""
        within, width = rows % self.head, 2 if self.interleaves else self.span // 2
        moved = within % width * (self.span // width) + within // width
        return rows.where(within >= self.span, rows - within + moved)

    def apply(self, tensor: torch.Tensor, dim: int = 0) -> torch.Tensor:
        """Returns a copy of the tensor that is permuted along `dim`."""
        rows = self.sources(torch.arange(tensor.shape[dim], device=tensor.device))
        if tensor.is_floating_point():  # not every dtype can be indexed
            bits = tensor.detach().resolve_neg().view(BITS[tensor.element_size()])
            return bits.index_select(dim, rows).view(tensor.dtype)
        return tensor.index_select(dim, rows)

    def __str__(self) -> str:
        part = "" if self.span == self.head else f"the first {self.span} in "
        how = "interleaved" if self.interleaves else "de-interleaved"
        return f"its rows permuted for RoPE ({part}each head of {self.head} {how})"


class WeightLayout(NamedTuple):
    """How one tensor is made from another: by `rotary` along `dim`, and then `permute(order)`.

    It is falsy if it moves nothing.
    """

    order: tuple[int, ...] = ()  # empty unless it is transposed
    rotary: Rotary | None = None
    dim: int = 0

    def __bool__(self) -> bool:
        return bool(self.order or self.rotary)

    def apply(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = self.rotary.apply(tensor, self.dim) if self.rotary else tensor
        return tensor.permute(self.order) if self.order else tensor

    def undo(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.permute(_inverse(self.order)) if self.order else tensor
        return self.rotary.inverse.apply(tensor, self.dim) if self.rotary else tensor

    def __str__(self) -> str:
        """Words that can follow the other tensor's name."""
        order = f" to the dimensions {self.order}" if len(self.order) > 2 else ""
        words = [f"transposed{order}"] if self.order else []
        return ", ".join([*words, f"with {self.rotary}"] if self.rotary else words)


def _inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))


def _rotaries(size: int) -> Iterator[Rotary]:
    """Yields every permutation for RoPE whose heads divide `size` rows."""
    for share, head in itertools.product(_ROTATED_SHARES, _HEAD_SIZES):
        if size % head == 0 and head % (2 * share) == 0 and head // share in _HEAD_SIZES:
            yield from (Rotary(head, head // share, interleaves) for interleaves in (True, False))


@functools.lru_cache(maxsize=256)
def _moved_places(shape: Shape, dim: int) -> tuple[list[Rotary | None], tuple[torch.Tensor, ...]]:
    """Lists the rotaries of a shape, and an index that takes one sample for each of them.

    The first is None, which leaves the elements in place.
    """
    rotaries, index = list(_rotaries(shape[dim])), list(places(shape, SAMPLES))
    index[dim] = torch.stack([index[dim], *(x.inverse.sources(index[dim]) for x in rotaries)])
    return [None, *rotaries], tuple(index)


def nearest_rotary(
    tensor: torch.Tensor, sample: TensorSample, dim: int = 0
) -> tuple[float, Rotary | None]:
    """Finds the permutation along `dim` that makes `tensor` from the one that was sampled.

    Returns the distance that remains between the samples, and the permutation. That is None unless
    it brings them clearly nearer than they are.
    """
    rotaries, index = _moved_places(tuple(tensor.shape), dim)
    distances = torch.linalg.vector_norm(picked(tensor, index) - sample.values, dim=1)
    least, at = float(distances.min()), int(distances.argmin())
    if least < _CLEARLY_NEARER * distances[0]:
        return least, rotaries[at]
    return float(distances[0]), None


def layout_between(a: torch.Tensor, b: torch.Tensor, may_permute: bool = True) -> WeightLayout:
    """Finds the layout that makes `a` from `b`, as far as their samples tell.

    The result is falsy if they are alike as they are, and also if no layout makes them alike. With
    `may_permute`, RoPE's permutations are tried for a vector or a matrix, along what is the first
    dimension on either side.
    """
    if a.dim() != b.dim() or b.dim() == 0 or b.numel() == 0:
        return WeightLayout()
    orders = [
        x for x in ((), *dimension_orders(b.dim())) if WeightLayout(x).undo(a).shape == b.shape
    ]
    if not (may_permute or any(orders)):  # there is no choice, and each sample costs a wait
        return WeightLayout()
    index = places(tuple(b.shape), SAMPLES)
    sample, distances = TensorSample(tuple(b.shape), picked(b, index)), dict[WeightLayout, float]()
    for order in orders:
        turned = WeightLayout(order).undo(a)
        distances[WeightLayout(order)] = float(picked(turned, index).dist(sample.values))
        for dim in range(len(order) or 1) if may_permute and b.dim() <= 2 else ():
            distance, rotary = nearest_rotary(turned, sample, dim)
            if rotary:
                distances[WeightLayout(order, rotary, dim)] = distance
    best = min(distances, key=distances.__getitem__, default=WeightLayout())
    limit = _CLEARLY_NEARER * distances.get(WeightLayout(), torch.inf)
    is_found = best and distances[best] < limit and distances[best] <= sample.copy_radius()
    return best if is_found else WeightLayout()
