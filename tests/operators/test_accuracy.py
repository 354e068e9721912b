"""The fold that measures accuracy, on every backend, against the same measure in plain PyTorch."""

import math
import random

import pytest
import torch
from support import accuracy_reference, generate
from support.accuracy_cells import cells
from support.cuda_host import CudaOnHost, Gpu

from torchclose._core import accuracy
from torchclose._core.accuracy import Compared, Fold, Pending, accuracy_of, merged
from torchclose._core.indexing import blocks
from torchclose._core.precision import precision_of

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
# Actual, expected and the baseline.
DTYPES = [
    *((a, e, a) for a in (BF16, F16, F32) for e in (a, F32, F64)),
    (F64, F64, F64),
    (BF16, F64, F32),
    (F16, F32, F32),
    (torch.float8_e4m3fn, F32, torch.float8_e4m3fn),
    (torch.int16, torch.int32, torch.int16),
    (torch.int64, torch.int64, torch.int64),
    (torch.complex64, torch.complex128, torch.complex64),
]
SHAPES = [(), (1, 1), (5,), (16,), (700,), (9, 13), (40, 1, 37), (3, 530), (2, 3, 5, 18), (150, 3)]
SPECIAL = [math.inf, -math.inf, math.nan, 0.0, -1e4, -1e9, -3e38, 2e38, 1e-30]


def random_inputs(seed, shape=None):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtypes, shape = DTYPES[seed % len(DTYPES)], shape or rng.choice(SHAPES)
    wide = torch.complex128 if dtypes[0].is_complex else F64
    exact = torch.randn(shape, dtype=wide) * (torch.randn(shape[-1:]) * 2).exp()
    if dtypes[0] == F64:
        exact *= rng.choice([1, 1e-200, 1e200])
    elif not dtypes[0].is_floating_point:
        exact = (exact * 20).real.clamp(-3e4, 3e4) if wide == F64 else exact
    noisy = [exact * (1 + torch.randn(shape) * rng.choice([0, 0.003, 0.1])) for _ in range(2)]
    tensors = [noisy[0], exact, noisy[1]]
    if dtypes[0].is_floating_point and dtypes[0].itemsize > 1:
        for value in rng.sample(SPECIAL, rng.randrange(4)):
            places, share = torch.rand(shape), rng.choice([0.01, 0.4])
            # Mostly in all three, as a fill is.
            tensors = [
                x.masked_fill(places < share * rng.choice([1, 1, 0.9]), value) for x in tensors
            ]
    tensors = [x.to(dtype) for x, dtype in zip(tensors, dtypes, strict=True)]
    mask = None
    if rng.random() < 0.4:
        mask = torch.rand([rng.choice([1, n]) for n in shape]) < 0.8
    if rng.random() < 0.5:
        tensors = [generate.relaid(rng, x) for x in tensors]
    actual, expected, baseline = tensors
    return actual, expected, baseline if rng.random() < 0.7 else None, mask, rng.random() < 0.5


def measured(backend, actual, expected, baseline, mask, equal_nan, piece=None):
    precision, shape = precision_of(actual.dtype), expected.shape
    inputs = Compared(actual, expected, actual if baseline is None else baseline, mask)
    fold = Fold(equal_nan, precision.eps, shape)
    total = merged(
        cells(backend, inputs.part(shape, block), fold, [part.start for part in block])
        for block in blocks(shape, piece or shape.numel())
    )
    return Pending(total, shape, precision, baseline is not None).judged(total)


def assert_agrees(found, *inputs):
    wanted = accuracy_reference.accuracy_of(*inputs, precision_of(inputs[0].dtype))

    def figures(x):
        return [*x[:7], x.l2.error, x.l2.baseline, *(finding.ratio for finding in x.findings)]

    assert found[:3] == wanted[:3]
    assert figures(found) == pytest.approx(figures(wanted), rel=1e-3, abs=0)


@pytest.mark.slow
def test_any_dtypes_layouts_masks_and_special_values(backend):
    for seed in range(48 if isinstance(backend, CudaOnHost) else 160):
        inputs = random_inputs(seed)
        assert_agrees(measured(backend, *inputs), *inputs)


def test_the_cells_of_parts_add_up(backend):
    for seed, (shape, piece) in enumerate([((1500,), 410), ((7, 90), 50), ((5, 6, 11), 140)]):
        inputs = random_inputs(seed, shape)
        assert_agrees(measured(backend, *inputs, piece), *inputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape", [(300_000,), (150, 2100), (5000, 20), (40, 40_000), (2, 70_000)], ids=str
)
def test_many_tasks_and_wide_slices(cpu_kernels, shape):
    inputs = random_inputs(1, shape)
    assert_agrees(measured(cpu_kernels, *inputs), *inputs)


def test_a_block_with_more_threads_than_lines(cuda_kernels):
    cuda_kernels.gpu = Gpu(2, 32, 2**31 - 1)
    for seed, shape in enumerate([(1500,), (21, 45)]):
        inputs = random_inputs(seed, shape)
        assert_agrees(measured(cuda_kernels, *inputs), *inputs)


@pytest.mark.parametrize("fill", [-1e9, -math.inf])
def test_stretches_of_a_fill_end_where_any_input_changes(cpu_kernels, fill):
    torch.manual_seed(0)
    future = torch.ones(30, 200, dtype=torch.bool).triu(1)
    expected = torch.randn(30, 200).masked_fill(future, fill)
    actual, baseline, mask = expected.bfloat16(), expected.bfloat16(), torch.rand(30, 200) > 0.01
    actual[3, 150], baseline[4, 170], expected[5, 100] = -5e8, -6e8, -7e8
    for inputs in ((actual, expected, baseline, x, False) for x in (None, mask)):
        assert_agrees(measured(cpu_kernels, *inputs), *inputs)


@pytest.mark.parametrize("dim", range(3))
def test_the_worst_slice_is_found_with_both_of_its_errors(dim):
    expected = torch.full((40, 50, 60), 2.0)
    actual, baseline = expected + 0.25, expected + 0.125
    actual.select(dim, 33).add_(0.75)
    found = accuracy_of(actual, expected, baseline).slice
    assert (found.error, found.baseline, found.dim, found.start, found.stop) == (
        1,
        0.125,
        dim,
        33,
        34,
    )


def test_lazy_views_are_read_as_they_show():
    z = torch.randn(20, 30, dtype=torch.complex64)
    assert accuracy_of(z.conj(), z.conj().resolve_conj()).ratio == 0
    assert accuracy_of(z.conj().imag, -z.imag).ratio == 0
    assert accuracy_of(z.conj().imag, z.imag).l2.error == pytest.approx(2)


def test_large_integers_keep_their_last_digit():
    expected = torch.full((5,), 2**62)
    assert accuracy_of(expected + 1, expected).largest.error == 1


def test_an_infinity_never_matches_a_float64_beyond_its_range():
    actual = torch.full((40,), math.inf)
    assert accuracy_of(actual, torch.full((40,), 1e300, dtype=F64)).nonfinite == 40


def test_an_empty_tensor_has_no_error():
    found = accuracy_of(*torch.ones(3, 4, 0))
    assert (found.selected, found.ratio) == (0, 0)


def test_every_device_gives_the_same_figures(device, monkeypatch):
    monkeypatch.setattr(accuracy, "PIECE_ELEMENTS", 100)
    cases = [random_inputs(seed, (12, 70))[:3] for seed in (0, 1, 4)]
    there = [[x if x is None else x.to(device) for x in case] for case in cases]
    for found, case in zip(
        accuracy.read([accuracy.measure(*x) for x in there]), cases, strict=True
    ):
        assert_agrees(found, *case, None, True)
