"""The yardstick on a GPU: a kernel that does next to nothing but read."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

# Each thread of 8 warps then has 2, 4 or 8 loads of 16 bytes in flight.
WORDS_PER_BLOCK = (2048, 4096, 8192)
WARPS = 8


@triton.jit
def add_up(words, sums, BLOCK: tl.constexpr):  # noqa: ANN001, ANN201
    # Whole blocks only: a mask can make Triton load one word at a time.
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(words + at)))


def reader(block: int, *tensors: torch.Tensor) -> Callable[[], object]:
    """Reads the whole storage of each tensor, which `block` words must divide."""
    words = [
        tensor.new_empty(0, dtype=torch.int32).set_(tensor.untyped_storage()) for tensor in tensors
    ]
    sums = [each.new_empty(len(each) // block) for each in words]

    def read() -> None:
        for each, out in zip(words, sums, strict=True):
            add_up[(len(out),)](each, out, block, num_warps=WARPS)

    read()
    for each, out in zip(words, sums, strict=True):  # or it would be quick for the wrong reason
        assert out.sum(dtype=torch.int32) == each.sum(dtype=torch.int32)
    return read


def readers(*tensors: torch.Tensor) -> dict[str, Callable[[], object]]:
    """The limit is the quickest of them."""
    return {f"reading {block}": reader(block, *tensors) for block in WORDS_PER_BLOCK}
