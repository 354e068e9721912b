"""Every test passes. A comment names each warning that the audit is to give."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torchclose

ramp = torch.linspace(0, 1, 64)
small, narrow = ramp / 1e5, 0.75 + ramp / 100
LOOSE = {"rtol": 0.01, "atol": 0.01}


def check(actual, expected):
    assert_close(actual, expected, **LOOSE)


def check_vanishes(x):
    assert_close(x, torch.zeros_like(x), **LOOSE)


def test_a_result_of_zeros():
    out = torch.zeros(64)
    assert torch.allclose(out, small, **LOOSE)  # warning: zeros_would_pass
    assert torch.allclose(small, out, **LOOSE)  # warning: zeros_would_pass
    assert small.allclose(out, **LOOSE)  # warning: zeros_would_pass
    check(small, out)  # warning: zeros_would_pass
    check({"y": small}, {"y": out})  # warning: zeros_would_pass
    np.testing.assert_allclose(small, out, **LOOSE)  # warning: zeros_would_pass


def test_zeros_are_the_reference():
    expected = torch.zeros(64)
    check(small, expected)
    check_vanishes(small)
    assert torch.allclose(small, torch.zeros(64), **LOOSE)
    np.testing.assert_allclose(small, 0, **LOOSE)
    check(small * 0, small * 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_a_constant_would_pass(dtype):
    ref, out = narrow.to(dtype), torch.full((64,), 0.755, dtype=dtype)
    check(ref * 1, ref)  # warning: constant_would_pass
    check(-ref, -ref)  # warning: constant_would_pass
    check(ref, out)  # warning: constant_would_pass


def test_a_constant_under_other_criteria():
    ours, padded = torchclose.testing.assert_close, narrow.where(ramp < 0.5, 99)
    assert_close(ramp + 1, ramp + 1, rtol=0.34, atol=0)  # warning: constant_would_pass
    ours(padded * 1, padded, mask=ramp < 0.5, **LOOSE)  # warning: constant_would_pass
    ours(narrow * 1, narrow, max_relative_l2=0.1)  # warning: constant_would_pass
    codes = torch.arange(100, 104)
    assert_close(codes * 1, codes, rtol=0, atol=2)  # warning: constant_would_pass


def test_no_constant_would_pass_or_one_is_meant():
    assert_close(ramp + 1, ramp + 1, rtol=0.33, atol=0)
    assert_close(narrow * 1, narrow)
    check(narrow, torch.full((64,), 0.755))
    check(torch.ones(64), 1 + ramp / 1e7)


def same(a, b):
    if not torch.allclose(a, a):
        raise AssertionError("it has a NaN")
    assert torch.equal(b, b), "it has a NaN"
    if not torch.equal(a, b):
        raise AssertionError("they differ")


def slip(a, b):
    assert torch.allclose(a, a)


def test_for_nan():
    same(ramp * 1, ramp)
    same(ramp, ramp)  # warning: compared_with_itself
    slip(ramp * 1, ramp)  # warning: compared_with_itself
    assert torch.equal(ramp, ramp)  # warning: compared_with_itself
    assert torch.equal(ramp, ramp), "it has a NaN"


def test_nan_is_the_reference():
    out = (ramp - 2).log()
    assert_close(out, torch.full_like(out, torch.nan), equal_nan=True)
    np.testing.assert_allclose(out, np.nan)
    expected = torch.tensor([float("nan")] * 64)
    assert_close(out, expected, equal_nan=True)
    expected = (ramp - 2).log()
    assert_close(out, expected, equal_nan=True)  # warning: all_nan
