"""Ordinary values in every layout, on which the CUDA kernels must agree with the CPU's.

Unlike the values of generate.py, most of these end at the screens.
"""

import dataclasses
import math

import pytest
import torch

from torchclose._core.tolerance import Tolerance

from . import generate, reference
from .backends import Operators

CPU = Operators("cpu")


def assert_same_as_cpu(kernels, a, b, tolerance):
    close = CPU.isclose(a, b, tolerance)
    assert torch.equal(kernels.isclose(a, b, tolerance), close)
    assert kernels.allclose(a, b, tolerance) == bool(close.all())
    assert_same_figures(kernels, a, b, tolerance)


def assert_same_figures(kernels, a, b, tolerance):
    found, expected = (dataclasses.asdict(x.compare(a, b, tolerance)) for x in (kernels, CPU))
    assert found.pop("relative_l2") == pytest.approx(expected.pop("relative_l2"), rel=2e-6, abs=0)
    assert found.pop("cosine") == pytest.approx(expected.pop("cosine"), abs=2e-6)
    assert found == expected


def noisy_pair(shape, a_dtype, b_dtype, noise=1.0):
    """Most errors are within rtol=0.1 and atol=2, and many tie."""
    kind = torch.complex64 if b_dtype.is_complex else None
    exact = torch.randn(shape, dtype=kind) * 12
    if not all(x.is_signed and x != torch.float8_e8m0fnu for x in (a_dtype, b_dtype)):
        exact = exact.abs() + 8
    noisy = exact + torch.randn(shape, dtype=exact.dtype) * noise
    return (noisy if a_dtype.is_complex else noisy.real).to(a_dtype), exact.to(b_dtype)


def permuted(tensor, order):
    layout = torch.empty_permuted(tensor.shape, tuple(order), dtype=generate.raw(tensor).dtype)
    return layout.copy_(generate.raw(tensor)).view(tensor.dtype)


# For operands of three dimensions.
LAYOUTS = {
    "dense": lambda rng, a, b: (a, b),
    "permuted": lambda rng, a, b: [permuted(x, rng.sample(range(3), 3)) for x in (a, b)],
    "padded rows": lambda rng, a, b: (a[..., 1:], b[..., 1:]),
    "shifted rows": lambda rng, a, b: (a[..., 1:], b[..., :-1]),
    "both across": lambda rng, a, b: [permuted(x, (2, 1, 0))[:, :, ::2] for x in (a, b)],
    "column": lambda rng, a, b: (a, b[..., :1]),
    "row": lambda rng, a, b: (a[:1, :1], b),
    "host scalar": lambda rng, a, b: (a, b[0, 0, 0]),
}


def broadcastable(rng, tensor):
    """With some dimensions of size 1, in any order in memory."""
    for dim in range(3):
        tensor = tensor.narrow(dim, 0, 1) if rng.random() < 0.5 else tensor
    tensor = permuted(tensor, rng.choice([range(3), rng.sample(range(3), 3)]))
    return tensor.view(()) if tensor.numel() == 1 else tensor


def ordinary_problem(rng, shape):
    torch.manual_seed(rng.getrandbits(32))
    b_dtype = rng.choice(reference.DTYPES + [torch.float32, torch.bfloat16, torch.float16] * 2)
    a_dtype = rng.choice([b_dtype, b_dtype, b_dtype, torch.float32, rng.choice(reference.DTYPES)])
    pair = noisy_pair(shape, a_dtype, b_dtype, rng.choice([1, 1, 0.01]))
    a, b = rng.choice([*LAYOUTS.values(), *[LAYOUTS["dense"]] * 2])(rng, *pair)
    shape = torch.broadcast_shapes(a.shape, b.shape)
    mask = atol = None
    if rng.random() < 0.35:
        mask = broadcastable(rng, torch.rand(shape) < 0.8)
    if rng.random() < 0.3:
        atol = torch.rand(shape) * 5
        atol[torch.rand(shape) < rng.choice([0, 0.05])] = rng.choice([-1, math.nan, 0])
        atol = broadcastable(rng, atol.to(rng.choice([*reference.FORMATS][-5:])))
    rtol, common_atol = rng.choice([0, 0.1, 0.25]), rng.choice([0, 1, 3, 300])
    return a, b, Tolerance(rtol, common_atol, False, rng.random() < 0.3, mask, atol)
