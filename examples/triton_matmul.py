"""Tests a Triton matmul with no tolerance: it must be about as accurate as PyTorch's own.

Without a GPU the kernel runs under Triton's interpreter, which has no bfloat16.
"""

import os

import torch

from torchclose.testing import assert_close

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
DTYPE = torch.bfloat16 if ON_GPU and torch.cuda.is_bf16_supported(False) else torch.float16
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

TILE = 32


@triton.jit
def matmul_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    columns = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, TILE):
        steps = start + tl.arange(0, TILE)
        x = tl.load(a + rows * K + steps[None, :], (rows < M) & (steps[None, :] < K), 0.0)
        y = tl.load(b + steps[:, None] * N + columns, (steps[:, None] < K) & (columns < N), 0.0)
        total += tl.dot(x, y)
    tl.store(out + rows * N + columns, total.to(out.dtype.element_ty), (rows < M) & (columns < N))


def matmul(a: torch.Tensor, b: torch.Tensor, with_bug: bool) -> torch.Tensor:
    (M, K), N = a.shape, b.shape[1]
    out = a.new_zeros(M, N)
    row_tiles = M // TILE if with_bug else triton.cdiv(M, TILE)
    matmul_kernel[row_tiles, triton.cdiv(N, TILE)](a, b, out, M, N, K, TILE)
    return out


def check(M: int, N: int, K: int, with_bug: bool = False) -> None:
    a = torch.randn(M, K, dtype=DTYPE, device=DEVICE)
    b = torch.randn(K, N, dtype=DTYPE, device=DEVICE)
    exact = a.double() @ b.double()
    assert_close(matmul(a, b, with_bug), exact, baseline=a @ b, dims=("row", "column"))


def main() -> None:
    torch.manual_seed(0)
    for sizes in (1, 1, 1), (5, 33, 700), (100, 72, 90):
        check(*sizes)
        print(f"M, N, K = {sizes}: passed")

    print("\nWith a grid that rounds down:\n")
    try:
        check(100, 72, 90, with_bug=True)
    except AssertionError as failure:
        print(failure)


if __name__ == "__main__":
    main()
