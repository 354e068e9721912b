"""The memory of `check_kernel` beside the test that one would write by hand."""

import ctypes
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from timing import MIB, extra_memory, print_header, print_row, times

from torchclose.testing import check_kernel

Function = Callable[..., torch.Tensor]
_M_MMAP_THRESHOLD = -3


def _rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def cases() -> Iterator[tuple[str, Function, Function, list[tuple[int, ...]]]]:
    """A name, a kernel, its reference, and the shapes of the arguments."""
    rows = (1024, 1024)
    yield "SwiGLU", lambda a, b: F.silu(a) * b, lambda a, b: a * a.sigmoid() * b, [rows, rows]
    yield "RMS norm", lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), _rms_norm, [rows, rows[1:]]
    yield (
        "softmax",
        lambda x: F.softmax(x, 1, dtype=torch.float32).to(x.dtype),
        lambda x: x.softmax(1),
        [rows],
    )
    yield "attention", F.scaled_dot_product_attention, _attention, [(2, 4, 512, 64)] * 3


def _results(function: Function, args: list[torch.Tensor]) -> list[torch.Tensor]:
    output = function(*args)
    generator = torch.Generator().manual_seed(0)
    incoming = torch.randn(output.shape, generator=generator).to(output.dtype)
    return [output.detach(), *torch.autograd.grad(output, args, incoming)]


def plain_test(kernel: Function, reference: Function, args: list[torch.Tensor]) -> None:
    """The output and the gradients, against the reference's in float64."""
    actual = _results(kernel, args)
    expected = _results(reference, [x.detach().double().requires_grad_() for x in args])
    torch.testing.assert_close(actual, expected, rtol=0.1, atol=10, check_dtype=False)


def kernel() -> None:
    columns = "kernel", "dtype", "extra memory", "of a plain test's"
    print_header("check_kernel, with gradients", *columns)
    # malloc returns a tensor of over 32 MiB when it is freed. This does that for small ones too.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, MIB)
    torch.manual_seed(0)
    for name, fused, reference, shapes in cases():
        for dtype in torch.bfloat16, torch.float32:
            args = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
            runs = [partial(x, fused, reference, args) for x in (check_kernel, plain_test)]
            runs[1]()  # what a first call allocates for good counts for neither
            ours, plain = map(extra_memory, runs)
            dtype_name = str(dtype).removeprefix("torch.")
            print_row([name, dtype_name, f"{ours / MIB:.0f} MiB", times(ours / plain)])
