"""Pieces of a pair of tensors, small enough to compute on with PyTorch's operators."""

from collections.abc import Iterator

import torch

from .._core.dtypes import both_integer, wide_dtype
from .._core.indexing import Block, blocks

# A dozen temporaries, with the gaps that they leave in the heap, stay well below 32 MiB.
_TEMPORARY_BYTES = 1 << 20


def working_blocks(actual: torch.Tensor, expected: torch.Tensor) -> Iterator[Block]:
    """For tensors of one shape."""
    width = wide_dtype(actual.dtype, expected.dtype).itemsize
    if both_integer(actual, expected):
        width *= 2  # they are subtracted as two halves
    return blocks(actual.shape, _TEMPORARY_BYTES // width)
