"""The screens at their edges, against the CPU.

One doubtful pair sends its whole pack to the rule, and so hides what a screen makes of the others.
Here every pair therefore fills a pack.
"""

import math
import random

import pytest
import torch
from hypothesis import given
from support import generate, reference
from support.agreement import CPU, assert_same_figures, noisy_pair
from support.cuda_host import CudaOnHost, Gpu

from torchclose._core.tolerance import Tolerance

EXACT = Tolerance(0, 0)
REAL_STEP = 256 * 4 * 8  # the most pairs that a block takes at once
ONE_THREAD = Gpu(1, 1, 2**31 - 1)


def filling_packs(tensor, copies):
    return generate.take(tensor, torch.arange(len(tensor)).repeat_interleave(copies))


def pairs_that_settle(blocks):
    """A block's first step meets no ceilings yet. This gives each block of real size three."""
    return 3 * blocks * REAL_STEP


def after_settling(kernels, tensor, count):
    """On a GPU, whose grid cannot be made small, the first `count` elements come many times."""
    if isinstance(kernels, CudaOnHost):
        return tensor
    # As many as compare launches: see csrc/cuda/tuning.h.
    blocks = 2 * torch.cuda.get_device_properties(0).multi_processor_count
    return lengthened(tensor, count, pairs_that_settle(blocks))


def lengthened(tensor, count, length):
    raw = generate.raw(tensor)
    return torch.cat([raw[:count].repeat(length // count), raw[count:]]).view(tensor.dtype)


def dense_or_strided(rng, tolerance):
    return tolerance._replace(mask=torch.tensor(True)) if rng.random() < 0.5 else tolerance


@pytest.mark.parametrize("dtype", [x for x in reference.DTYPES if x.itemsize == 1], ids=str)
def test_every_byte_equals_its_value_alone(cuda_kernels, dtype):
    cuda_kernels.gpu = ONE_THREAD
    codes = torch.arange(256, dtype=torch.uint8).repeat_interleave(16)
    a = codes.view(dtype)
    values = (codes != 0 if dtype == torch.bool else a).to(torch.float32)
    wide = values if dtype.is_floating_point else values.int()
    others = [(wide, values), (values.sign() * math.inf,) * 2, (torch.zeros_like(wide),) * 2]
    others += [
        ((codes ^ bit).view(dtype), values.view(256, 16)[codes[::16].int() ^ bit].flatten())
        for bit in (0, 1, 0x80)
    ]
    for b, b_values in others:
        assert torch.equal(cuda_kernels.isclose(a, b, EXACT), values == b_values)


@given(seed=generate.seeds)
def test_verdicts_at_the_boundary(cuda_kernels, seed):
    cuda_kernels.gpu = ONE_THREAD
    rng = random.Random(seed)
    dtypes = [rng.choice(reference.DTYPES + [torch.complex64, torch.int32] * 3)] * 2
    dtypes[0] = rng.choice([dtypes[0], dtypes[0], rng.choice(reference.DTYPES)])
    wild = rng.random() < 0.5
    tolerance = generate.random_tolerance(rng, extreme=wild and rng.random() < 0.5)
    pair = generate.boundary_pair(rng, *dtypes, 40, tolerance, wild)
    a, b = (filling_packs(x, 16) for x in pair)
    tolerance = dense_or_strided(rng, tolerance)
    close = CPU.isclose(a, b, tolerance)
    assert torch.equal(cuda_kernels.isclose(a, b, tolerance), close)
    # Each of these is a miss, so that none may hide behind another.
    for start in (~close[::16]).nonzero().flatten()[:8] * 16:
        assert not cuda_kernels.allclose(a[start : start + 16], b[start : start + 16], tolerance)


@given(seed=generate.seeds)
def test_maxima_that_rise_by_the_least_step(cuda_kernels, seed):
    """The ceilings settle on a few pairs, and then meet a neighbour of each in turn.

    The pairs share the maxima among them, so that one can rise alone.
    """
    cuda_kernels.gpu = ONE_THREAD
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtypes = [rng.choice(reference.DTYPES[1:] + [torch.float32, torch.bfloat16] * 3)] * 2
    dtypes[rng.randrange(2)] = rng.choice([dtypes[0], dtypes[0], torch.float32])
    tolerance = generate.random_tolerance(rng, extreme=False)
    if rng.random() < 0.4:
        pairs = generate.boundary_pair(rng, *dtypes, 4, tolerance, rng.random() < 0.5)
    else:
        pairs = noisy_pair(4, *dtypes, noise=8)
    for last in range(4) if isinstance(cuda_kernels, CudaOnHost) else [rng.randrange(4)]:
        positions = torch.tensor([0, 1, 2, 3, 0, 1, 2, 3, last, last]).repeat_interleave(8)
        a, b = (generate.take(x, positions) for x in pairs)
        for tensor in (a, b):
            bits = tensor.view(generate.BITS[tensor.dtype.to_real().itemsize]).view(80, -1)
            bits[-16:] += torch.tensor([rng.randint(-1, 1) for _ in bits[0]], dtype=bits.dtype)
        a, b = (after_settling(cuda_kernels, x, 64) for x in (a, b))
        assert_same_figures(cuda_kernels, a, b, dense_or_strided(rng, tolerance))


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "complex64", "int32"])
def test_each_maximum_rises_alone(cuda_kernels, dtype):
    cuda_kernels.gpu = ONE_THREAD
    leaders = {
        "max_abs_error": (110_000, 100_000),
        "max_rel_error": (10, 1),
        "tolerance_used": (1200, 400),
        "required_atol": (7000, 4000),
        "max_ulp": (5, -5),
    }
    pairs = torch.tensor([*leaders.values()]).T.to(getattr(torch, dtype))
    tolerance = Tolerance(0.25, 100)
    for last, name in enumerate([*leaders][: 4 if dtype == "int32" else 5]):
        positions = torch.tensor([*range(5), 0, 0, 0, last, last, last, last]).repeat_interleave(8)
        a, b = (generate.take(x, positions) for x in pairs)
        before = CPU.compare(a, b, tolerance)
        a.view(generate.BITS[a.dtype.to_real().itemsize]).view(96, -1)[-8:, 0] += 1
        assert getattr(CPU.compare(a, b, tolerance), name) > getattr(before, name)
        a, b = (after_settling(cuda_kernels, x, 64) for x in (a, b))
        assert_same_figures(cuda_kernels, a, b, tolerance)
        assert_same_figures(cuda_kernels, a, b, tolerance._replace(mask=torch.tensor(True)))


@pytest.mark.parametrize(
    "cuda_kernels", [pytest.param("host-asan", marks=pytest.mark.slow)], indirect=True
)
@pytest.mark.parametrize("mask", [None, torch.tensor(True)], ids=["dense", "strided"])
def test_a_grid_of_real_blocks_does_settle(cuda_kernels, mask):
    """Or on a GPU, the two tests above would send every pair to the rule and miss the screen."""
    cuda_kernels.gpu = Gpu(2, 256, 2**31 - 1)
    pairs = [filling_packs(x, 8) for x in noisy_pair(10, torch.bfloat16, torch.bfloat16)]
    tolerance = Tolerance(0.25, 1, mask=mask)
    cuda_kernels.compare(*(lengthened(x, 64, pairs_that_settle(2)) for x in pairs), tolerance)
    assert cuda_kernels.declined_pairs <= 2 * REAL_STEP + 16
