"""A few elements of a tensor, from places that depend only on its shape.

Unlike a hash, they survive rounding, quantization and local damage. They only propose a
counterpart: to know that two tensors are close, compare all of their elements.
"""

import functools
import itertools
import math
from typing import NamedTuple

import torch

from .._core.devices import HOST
from .._core.memory import BITS

SAMPLES = 64
_LINES = 8
LARGEST_HEAD = 512  # rows
_MOST_TRANSPOSED = 5  # dimensions, as in a Conv3d

Shape = tuple[int, ...]


class TensorSample(NamedTuple):
    """Some elements of a tensor, as a finite float32 vector on the host."""

    shape: Shape  # only samples of one shape can be compared
    values: torch.Tensor

    @property
    def is_constant(self) -> bool:
        return bool((self.values == self.values[0]).all())

    def copy_radius(self) -> float:
        """The distance up to which another sample may be that of a rounded or quantized copy.

        That is about 0.4 times the spread of the values. An unrelated tensor is 1.4 times it away.
        """
        trust = min(1.0, len(self.values) / 16)
        spread = (self.values - self.values.mean()).norm()
        return float(0.4 * trust * spread + 0.008 * self.values.norm())

    def distance(self, other: "TensorSample") -> float:
        """The Euclidean distance, which is infinite between samples of different shapes."""
        return float(self.values.dist(other.values)) if self.shape == other.shape else math.inf


class Sketch(NamedTuple):
    """The samples that recognize a whole tensor, as it is stored and in other layouts."""

    shape: Shape
    stored: TensorSample
    reordered: TensorSample | None  # with the rows in another order, which a counterpart may have
    rearranged: tuple[
        TensorSample, ...
    ]  # transposed; or for a vector, permuted as one head of RoPE

    def equality_key(self) -> tuple[object, ...]:
        """A hashable value that is the same for equal tensors."""
        return self.shape, *self.stored.values.tolist()


class SampledLines(NamedTuple):
    """A few whole lines along each dimension of a tensor, which recognize any run of its slices.

    `lines[dim]` is a float32 matrix on the host, with one row for each index along `dim` and up to
    8 columns. So it holds all of a vector, and all of a matrix that has a side of 8 or less.
    """

    shape: Shape
    lines: tuple[torch.Tensor, ...]

    def cut(self, dim: int, start: int, length: int) -> TensorSample:
        """Samples what `narrow(dim, start, length)` selects of the tensor."""
        values = sample_of(self.lines[dim][start : start + length]).values
        return TensorSample((length, *across(self.shape, dim)), values)

    def ends(self, dim: int, start: int, length: int) -> TensorSample:
        """Samples the first and the last slice of a cut, which no permutation for RoPE moves."""
        values = self.lines[dim][[start, start + length - 1]].flatten()
        return TensorSample((length, *across(self.shape, dim)), values)


def squeezed(shape: Shape) -> Shape:
    """Drops the dimensions of size 1, but leaves (1,) rather than none."""
    return tuple(size for size in shape if size != 1) or (1,)


def across(shape: Shape, dim: int) -> Shape:
    """Gives the squeezed shape of one slice along `dim`."""
    return squeezed(shape[:dim] + shape[dim + 1 :])


def dimension_orders(count: int) -> list[tuple[int, ...]]:
    """Lists the permutations of `count` dimensions but for the identity, if they are few enough."""
    return list(itertools.permutations(range(count)))[1:] if count <= _MOST_TRANSPOSED else []


@functools.lru_cache(maxsize=256)
def places(shape: Shape, count: int) -> tuple[torch.Tensor, ...]:
    """Gives the index of `count` scattered elements, or of all if the shape has no more.

    Recordings rely on these places, so no library's generator chooses them.
    """
    numel = math.prod(shape)
    flat = list(range(min(numel, count)))
    if numel > count:
        flat = [pow(0x9E3779B97F4A7C15, 2 + at, 2**64 - 59) % numel for at in flat]
    steps = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    return tuple(
        torch.tensor([at // step % size for at in flat], device=HOST)
        for step, size in zip(steps, shape, strict=True)
    )


def picked(tensor: torch.Tensor, index: tuple[torch.Tensor | slice, ...]) -> torch.Tensor:
    """Reads the real parts of `tensor[index]` as float32 on the host. NaN and infinity become 0."""
    real = tensor.detach().real.resolve_neg()
    bits = real.view(BITS[real.element_size()])  # not every dtype can be indexed
    return bits[index].to(HOST).view(real.dtype).float().nan_to_num(0, 0, 0).clamp(-1e18, 1e18)


def sample_of(tensor: torch.Tensor, rows: torch.Tensor | None = None) -> TensorSample:
    """Samples a tensor that is not empty. With `rows`, it samples `tensor.squeeze()[rows]`."""
    shape = squeezed(tuple(tensor.shape))
    first, *others = places(shape, SAMPLES)
    index = first if rows is None else rows[first], *others
    return TensorSample(shape, picked(tensor.view(shape), index))


def sketch_of(tensor: torch.Tensor, rows: torch.Tensor | None = None) -> Sketch:
    """Sketches a tensor that is not empty. `rows` is the order of the rows in `reordered`."""
    plain = tensor.squeeze()
    others = [sample_of(plain.permute(order)) for order in dimension_orders(plain.dim())]
    # The gains of a head's norm are so alike that, as they are, they would pair with any other.
    if plain.dim() == 1 and len(plain) % 2 == 0 and len(plain) <= LARGEST_HEAD:
        numbers = torch.arange(len(plain), device=HOST)
        others += [sample_of(plain, numbers.view(x).T.flatten()) for x in ((2, -1), (-1, 2))]
    reordered = None if rows is None else sample_of(tensor, rows)
    return Sketch(tuple(tensor.shape), sample_of(tensor), reordered, tuple(others))


def sampled_lines_of(tensor: torch.Tensor) -> SampledLines:
    """Samples a dense tensor on any device. One with no elements or no dimensions has no lines."""
    shape, lines = tuple(tensor.shape), []
    for dim in range(tensor.dim() if tensor.numel() else 0):
        slices = tensor.movedim(dim, 0).view(shape[dim], *across(shape, dim))
        index = places(across(shape, dim), _LINES)
        lines.append(picked(slices, (slice(None), *index)).contiguous())
    return SampledLines(shape, tuple(lines))
