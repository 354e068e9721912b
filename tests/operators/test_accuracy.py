"""The fold that measures accuracy, on every backend, against the same sums in plain PyTorch."""

import math
import random

import pytest
import torch
from support import accuracy_reference, generate
from support.accuracy_cells import cells, sample_of, slices_of
from support.cuda_host import CudaOnHost, Gpu

from torchclose._core.accuracy import accuracy_of, in_units
from torchclose._core.accuracy_cells import Cells
from torchclose._core.accuracy_fold import Compared, Fold, merged
from torchclose._core.indexing import blocks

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
SPECIAL = [math.inf, -math.inf, math.nan, 0.0, -1e4, -1e9, -3e38, 2e38, 1e-30, 64.0]
FILL = torch.tensor([64, 64, 5000], dtype=F64)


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


def folded(backend, inputs, fold, piece=None):
    def part(block):
        return Compared(*(x if x is None else x.expand(fold.shape)[block] for x in inputs))

    total = merged(
        cells(backend, part(block), fold, [side.start for side in block])
        for block in blocks(fold.shape, piece or fold.shape.numel())
    )
    return Cells(total, fold.shape)


def assert_agrees(backend, actual, expected, baseline, mask, equal_nan, piece=None):
    # No error of these inputs is exactly that share of its value.
    fold = Fold(FILL, "errors", equal_nan, 0.0123, expected.shape)
    inputs = Compared(actual, expected, actual if baseline is None else baseline, mask)
    found, wanted = folded(backend, inputs, fold, piece), accuracy_reference.folded(*inputs, fold)

    def assert_near(x, y):
        torch.testing.assert_close(
            *(torch.as_tensor(z, dtype=F64) for z in (x, y)), rtol=1e-3, atol=0
        )

    assert (found.selected, found.nonfinite, found.baseline_nonfinite) == wanted.tallies
    for own, other in (found.fills, wanted.fills), (found.rest, wanted.rest):
        assert own.elements == other[0]
        assert_near([*own.rms, *own.largest], other[1:])
    assert_near(sample_of(found), wanted.sample)
    for own, other in zip(slices_of(found), wanted.slices, strict=True):
        assert torch.equal(own[:, :3], other[:, :3])
        assert_near(own[:, 3:], other[:, 3:])


@pytest.mark.slow
def test_any_dtypes_layouts_masks_and_special_values(backend):
    for seed in range(48 if isinstance(backend, CudaOnHost) else 160):
        inputs = random_inputs(seed)
        assert_agrees(backend, *inputs)


def test_the_cells_of_parts_add_up(backend):
    for seed, (shape, piece) in enumerate([((1500,), 410), ((7, 90), 50), ((5, 6, 11), 140)]):
        inputs = random_inputs(seed, shape)
        assert_agrees(backend, *inputs, piece)


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape", [(300_000,), (150, 2100), (5000, 20), (40, 40_000), (2, 70_000)], ids=str
)
def test_many_tasks_and_wide_slices(cpu_kernels, shape):
    inputs = random_inputs(1, shape)
    assert_agrees(cpu_kernels, *inputs)


def test_a_block_with_more_threads_than_lines(cuda_kernels):
    cuda_kernels.gpu = Gpu(2, 32, 2**31 - 1)
    for seed, shape in enumerate([(1500,), (21, 45)]):
        inputs = random_inputs(seed, shape)
        assert_agrees(cuda_kernels, *inputs)


@pytest.mark.parametrize("fill", [-1e9, -math.inf])
def test_stretches_of_a_fill_end_where_any_input_changes(cpu_kernels, fill):
    torch.manual_seed(0)
    future = torch.ones(30, 200, dtype=torch.bool).triu(1)
    expected = torch.randn(30, 200).masked_fill(future, fill)
    actual, baseline, mask = expected.bfloat16(), expected.bfloat16(), torch.rand(30, 200) > 0.01
    actual[3, 150], baseline[4, 170], expected[5, 100] = -5e8, -6e8, -7e8
    for inputs in ((actual, expected, baseline, x, False) for x in (None, mask)):
        assert_agrees(cpu_kernels, *inputs)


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


def test_a_tensor_of_one_value_has_the_errors_of_its_parts():
    expected = torch.full((40, 50), 3.0)
    found = accuracy_of(expected * 1.001, expected)
    assert [x.ratio for x in found.findings] == pytest.approx([0.001] * 6, rel=1e-3)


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


def figures(found):
    return [*found[:7], found.l2.error, found.l2.baseline, *(x.ratio for x in found.findings)]


@pytest.mark.parametrize("piece", [100, 2000])
def test_every_device_gives_the_same_figures(device, monkeypatch, piece):
    monkeypatch.setattr("torchclose._core.fold.PIECE_ELEMENTS", piece)
    cases = [random_inputs(seed, (22, 70))[:3] for seed in (0, 1, 4)]
    future = torch.ones(22, 70, dtype=torch.bool).triu(1)
    cases.append(
        [torch.randn(22, 70).masked_fill(future, 50), torch.randn(22, 70).masked_fill(future, 50)]
    )
    there = [[x if x is None else x.to(device) for x in case] for case in cases]
    results = [accuracy_of(*x) for x in there]
    for found, case in zip(results, cases, strict=True):
        assert figures(found) == pytest.approx(figures(accuracy_of(*case)), rel=1e-3, abs=0)
    assert results[-1].fills == future.sum()


@pytest.mark.parametrize("selects", [False, True])
def test_any_operand_may_be_a_number_on_the_host(device, selects):
    x, two, mask = torch.full((40,), 3.0, device=device), torch.tensor(2.0), torch.tensor(selects)
    for actual, expected, relative in (x, two, 1 / 2), (two, x, 1 / 3):
        found = accuracy_of(actual, expected, torch.tensor(2.5), mask=mask)
        assert found.selected == 40 * selects
        assert found.l2[:2] == pytest.approx((relative * selects, relative / 2 * selects), rel=1e-5)


@pytest.mark.parametrize("size", [1e-42, 1e-60, 1e-300])
def test_float64_values_below_the_range_of_float32_keep_their_size(device, size):
    expected = torch.linspace(1, 2, 100, dtype=F64) * size
    found = accuracy_of(torch.zeros(100, device=device), expected.to(device))
    assert (found.l2.error, found.largest_size) == (1, 2 * size)


def inputs_in_units(seed):
    actual, exact, _, mask, _ = random_inputs(seed)
    unit = torch.rand(exact.shape, dtype=(F32, F64)[seed % 2]) + 0.01
    if exact.dtype == F64:
        unit = unit.double() * exact.nan_to_num(0, 0, 0).abs().median().clamp(min=1e-200)
    return Compared(actual, exact, unit.masked_fill(torch.rand(exact.shape) < 0.1, math.inf), mask)


@pytest.mark.slow
def test_errors_in_units_of_any_dtypes_and_layouts(backend):
    for seed in range(32):
        actual, exact, unit, mask = inputs = inputs_in_units(seed)
        found = folded(backend, inputs, Fold(None, "units", True, 0.0, exact.shape))
        a, e = (x.to(torch.complex128 if x.is_complex() else F64) for x in (actual, exact))
        selected = (torch.tensor(True) if mask is None else mask).expand(e.shape)
        finite, same = a.isfinite() & e.isfinite(), (a == e) | (a.isnan() & e.isnan())
        ratios = ((a - e).abs() / unit)[selected & finite & unit.isfinite()]
        assert found.nonfinite == (selected & ~finite & ~same).sum()
        assert found.rest.elements == len(ratios)
        if len(ratios):
            wanted = ratios.max().item(), ratios.square().mean().sqrt().item()
            assert (found.rest.largest[1], found.rest.rms[1]) == pytest.approx(wanted, rel=1e-5)


def test_the_worst_slices_in_units(device):
    exact, unit = torch.zeros(40, 50), torch.full((40, 50), 0.5)
    actual = exact + 0.5
    actual[7, :25], unit[:, 49] = 3.5, math.inf
    ratios = (actual / unit)[:, :49]
    there = [x.to(device) for x in (actual, exact, unit)]
    found = in_units(*there)

    def rms(x):
        return pytest.approx(x.square().mean().sqrt().item(), rel=1e-5)

    assert found[:3] == (7, 0, (rms(ratios), -1, 0, 0, 40 * 49))
    assert found.slices == ((rms(ratios[7]), 0, 7, 8, 49), (rms(ratios[:, 0]), 1, 0, 1, 40))
    thick = in_units(*there, least_in_slice=90)
    assert thick.slices == ((rms(ratios[6:8]), 0, 6, 8, 98), (rms(ratios[:, :3]), 1, 0, 3, 120))
    assert in_units(*there, least_in_slice=2000).slices == ()


@pytest.mark.parametrize("unit", [0, math.nan])
def test_without_a_unit_only_equal_values_have_no_error(device, unit):
    x = torch.ones(40, device=device)
    assert in_units(x, x, x * unit).largest == 0
    found = in_units(x + 1, x, x * unit)
    assert found.largest == found.whole.rms == found.slices[0].rms == math.inf
