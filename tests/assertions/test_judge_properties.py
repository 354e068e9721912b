"""What must hold of the judge behind `baseline=` and `max_relative_l2=`, whatever its numbers."""

import random

import pytest
import torch
from support.outcomes import message

from torchclose._core import accuracy
from torchclose._core.accuracy import accuracy_of
from torchclose._core.accuracy_cells import sample_in
from torchclose._core.accuracy_fold import Compared, Fold, sample_cells
from torchclose._core.judge import fills
from torchclose.testing import assert_close

SHAPES = [(3000,), (40, 70), (4, 33, 48), (200, 32)]
FUTURE = torch.ones(64, 64, dtype=torch.bool).triu(1)


def case(seed):
    """An exact result whose slices differ up to a hundredfold in size, and a dtype."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = rng.choice(SHAPES)
    exact = torch.randn(shape, dtype=torch.float64)
    if len(shape) > 1:
        exact *= 10 ** (rng.choice([0, 2]) * torch.rand(shape[0], *[1] * (len(shape) - 1)))
    return exact, rng.choice([torch.bfloat16, torch.float16, torch.float32])


def rounded(exact, dtype, roundings):
    return (exact * (1 + torch.randn_like(exact) * roundings * torch.finfo(dtype).eps)).to(dtype)


@pytest.fixture(params=range(12))
def seed(request):
    return request.param


def test_a_result_as_accurate_as_the_baseline_or_more_passes(seed):
    exact, dtype = case(seed)
    baseline = rounded(exact, dtype, 2)
    for actual in baseline, rounded(exact, dtype, 2), exact.to(dtype):
        assert_close(actual, exact, baseline=baseline)


def test_ten_times_the_error_of_the_baseline_fails(seed):
    exact, dtype = case(seed)
    assert message(rounded(exact, dtype, 20), exact, baseline=rounded(exact, dtype, 2))


def test_any_slice_that_is_zero_fails(seed):
    exact, dtype = case(seed)
    baseline = rounded(exact, dtype, 0.5)
    smallest = exact.reshape(len(exact), -1).norm(dim=1).argmin() if exact.dim() > 1 else slice(64)
    actual = baseline.clone()
    actual[smallest] = 0
    assert message(actual, exact, baseline=baseline)


def test_more_error_is_never_better_and_a_worse_baseline_never_stricter(seed):
    exact, _ = case(seed)
    noise, other = exact * torch.randn(2, *exact.shape)
    errors = [accuracy_of(exact + noise * x, exact, exact + other / 1000) for x in (1e-4, 0.01, 1)]
    others = [
        accuracy_of(exact + noise / 1000, exact, exact + other * x) for x in (0.1, 1e-3, 1e-5)
    ]
    for found in errors, others:
        assert found[0].ratio < found[1].ratio < found[2].ratio


@pytest.mark.parametrize("has_baseline", [False, True])
def test_sign_scale_and_layout_change_no_ratio(seed, has_baseline):
    exact, _ = case(seed)
    tensors = [rounded(exact, torch.float32, 100), exact, rounded(exact, torch.float32, 10)]

    def ratios(change):
        return [x.ratio for x in accuracy_of(*map(change, tensors[: 2 + has_baseline])).findings]

    def transposed(x):
        return x.transpose(0, -1).contiguous().transpose(0, -1)

    for change in torch.neg, lambda x: x * 2.0**40, lambda x: x / 2.0**40, transposed:
        assert ratios(change) == pytest.approx(ratios(torch.clone), rel=1e-3)


def test_a_fill_changes_no_figure_of_the_other_values(seed):
    torch.manual_seed(seed)
    exact = torch.randn(64, 64, dtype=torch.float64)
    tensors = rounded(exact, torch.float32, 1e6), exact, rounded(exact, torch.float32, 1e5)
    fill = (-1) ** seed * 4.0 ** (seed + 2)
    filled = accuracy_of(*(x.masked_fill(FUTURE, fill) for x in tensors))
    masked = accuracy_of(*tensors, mask=~FUTURE)
    assert filled.fills == FUTURE.sum()
    for own, other in zip(filled.findings, masked.findings, strict=True):
        assert own == pytest.approx(other, rel=1e-4)


def test_the_host_finds_the_fills_that_other_devices_find():
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(300):
        numel = rng.choice([4, 20, 300, 3000])
        exact = torch.randn(numel).to(rng.choice([torch.bfloat16, torch.float64])).double()
        for fill in rng.sample([0, 2, -5, -15, 40, -1e4, 1.2e4, -2e4, 1e300], rng.randrange(4)):
            is_fill = torch.rand(numel) < rng.choice([0.003, 0.05, 0.5, 1])
            exact = (exact * rng.choice([0, 1]) + fill).where(is_fill, exact)
        actual = exact * (1 + torch.randn(numel) * rng.choice([0, 0.01, 1]))
        cells = sample_cells(Compared(actual, exact, None, None))
        rank = 1 if numel < 3000 else fills.LEAST_REPEATS
        elsewhere = fills.sizes_by_operators(sample_in(cells), 0.01, rank)
        assert fills.sizes_of_fill(cells, 0.01, numel).tolist() == pytest.approx(elsewhere.tolist())


@pytest.mark.parametrize("has_baseline", [False, True])
def test_no_figure_hangs_on_the_last_bits_of_a_sum(monkeypatch, has_baseline):
    """The errors are the same share of every value, so all slices tie, as do both wholes."""
    torch.manual_seed(0)
    exact = torch.randn(64, 64, dtype=torch.float64)
    tensors = [x.masked_fill(FUTURE, -1e4) for x in (exact * 1.5, exact, exact * 1.25)]
    steady, cells = accuracy.accuracy_of(*tensors[: 2 + has_baseline]), Fold.cells

    def in_another_order(*arguments):
        found = cells(*arguments)
        found[:4, 1:4] *= 1 + torch.randn_like(found[:4, 1:4]) * 2**-50
        found[-128:, 1:4] *= 1 + torch.randn_like(found[-128:, 1:4]) * 2**-50
        return found

    monkeypatch.setattr(Fold, "cells", in_another_order)
    for _ in range(10):
        assert accuracy.accuracy_of(*tensors[: 2 + has_baseline]) == steady
    assert steady.fills == FUTURE.sum()
