"""The yardstick on a GPU: a kernel that does next to nothing but read."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

_WORDS_PER_BLOCK = 8192


@triton.jit
def _add_up(words, count, sums, BLOCK: tl.constexpr):  # noqa: ANN001, ANN202
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(words + at, mask=at < count, other=0)))


def reader(*tensors: torch.Tensor) -> Callable[[], object]:
    """Reads the whole storage of each tensor."""
    words = [
        tensor.new_empty(0, dtype=torch.int32).set_(tensor.untyped_storage()) for tensor in tensors
    ]
    sums = [each.new_empty(triton.cdiv(len(each), _WORDS_PER_BLOCK)) for each in words]

    def read() -> None:
        for each, out in zip(words, sums, strict=True):
            _add_up[(len(out),)](each, len(each), out, _WORDS_PER_BLOCK, num_warps=8)

    read()
    for each, out in zip(words, sums, strict=True):  # or it would be quick for the wrong reason
        assert out.sum(dtype=torch.int32) == each.sum(dtype=torch.int32)
    return read
