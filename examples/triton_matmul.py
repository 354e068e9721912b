"""Tests a Triton matmul with one call, which needs no tolerance, and then with two planted bugs.

Without a GPU the kernel runs under Triton's interpreter, which has no bfloat16.
"""

import os
from functools import partial

import torch

from torchclose.testing import check_kernel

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


def matmul(a: torch.Tensor, b: torch.Tensor, bug: str = "") -> torch.Tensor:
    if bug != "assumes contiguous inputs":
        a, b = a.contiguous(), b.contiguous()
    (M, K), N = a.shape, b.shape[1]
    out = a.new_empty(M, N)
    row_tiles = M // TILE if bug == "rounds its grid down" else triton.cdiv(M, TILE)
    matmul_kernel[row_tiles, triton.cdiv(N, TILE)](a, b, out, M, N, K, TILE)
    return out


def check(M: int, N: int, K: int, bug: str = "") -> None:
    a = torch.randn(M, K, dtype=DTYPE, device=DEVICE)
    b = torch.randn(K, N, dtype=DTYPE, device=DEVICE)
    check_kernel(partial(matmul, bug=bug), torch.matmul, (a, b))


def main() -> None:
    torch.manual_seed(0)
    for sizes in (1, 1, 1), (40, 24, 50):
        check(*sizes)
        print(f"M, N, K = {sizes}: passed")

    for bug in "rounds its grid down", "assumes contiguous inputs":
        print(f"\nWith a kernel that {bug}:\n")
        try:
            check(40, 24, 30, bug)
        except AssertionError as failure:
            print(failure)


if __name__ == "__main__":
    main()
