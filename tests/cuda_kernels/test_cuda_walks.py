"""Each way through the walks, with the dimensions of the library, against the CPU."""

import random

import pytest
import torch
from hypothesis import given
from support import generate
from support.agreement import assert_same_as_cpu, noisy_pair, ordinary_problem, permuted
from support.cuda_host import Gpu, dims_of

from torchclose._core.tolerance import Tolerance


def test_the_dimensions_come_in_the_order_of_memory():
    a, b = torch.empty(5, 3).T, torch.empty(3, 5)
    assert dims_of("compare", a, b, Tolerance(0, 0)) == [[3, 1, 5, 5, 0, 0], [5, 3, 1, 1, 0, 0]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64], ids=str)
def test_tiles_of_the_real_size(cuda_kernels, dtype):
    cuda_kernels.gpu = Gpu(1, 256, 2**31 - 1)
    a, b = noisy_pair((70, 75 if dtype.is_floating_point else 35), dtype, dtype)
    assert_same_as_cpu(cuda_kernels, a, permuted(b, (1, 0)), Tolerance(0.1, 2))


@given(seed=generate.seeds)
def test_long_walks_match_the_cpu(cuda_kernels, seed):
    rng = random.Random(seed)
    piece = rng.choice([2**31 - 1] * 3 + [700])
    cuda_kernels.gpu = Gpu(rng.choice([1, 2]), rng.choice([1, 2, 4]), piece)
    shape = rng.choice([(2, 11, 67), (3, 40, 9), (19, 3, 40), (50, 7, 3)])
    assert_same_as_cpu(cuda_kernels, *ordinary_problem(rng, shape))


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_one_miss_in_any_place_of_a_tile_or_a_ragged_row(cuda_kernels, order):
    cuda_kernels.gpu = Gpu(2, 4, 2**31 - 1)
    a = torch.ones(5, 35, dtype=torch.float16)
    b = permuted(a, order)
    rows = torch.tensor([True, True, False, True, True])[:, None]
    for row in range(5):
        for column in range(35):
            b[row, column] = 2
            assert cuda_kernels.allclose(a, b, Tolerance(0, 0, mask=rows)) == (row == 2)
            b[row, column] = 1
