"""A comment names each site that the audit is to find."""

import math
import threading

import numpy as np
import pytest
import torch
import wrappers
from torch.testing import assert_close
from torch.testing._internal import common_utils

import torchclose

one = torch.ones(4)
nan = torch.full((4,), math.nan)
UNIT = {"rtol": 0, "atol": 1}

assert_close(4 * one + 0.125, 4 * one, **UNIT)  # site: module


@pytest.fixture
def checked():
    wrappers.check(4 * one + 0.125, 4 * one, **UNIT)  # site: fixture


def local_wrapper(a, b):
    wrappers.check(a, b, **UNIT)


@pytest.mark.parametrize("error", [0.125, 0.5, 0.25])
def test_wrapped(error):
    wrappers.check_twice_wrapped(4 * one + error, 4 * one, **UNIT)  # site: wrapped
    local_wrapper(4 * one + error, 4 * one)  # site: locally_wrapped


@wrappers.undecorated
def test_decorated():
    local_wrapper(4 * one + 0.125, 4 * one)  # site: decorated


class TestChild(wrappers.Inherited):
    pass


def test_compiled(checked):
    @torch.compile(backend="aot_eager")
    def gate(a):
        assert_close(a + 1, a * 2)
        assert torch.allclose(a + 1, a * 2) and torch.equal(a + 1, a * 2)
        return torchclose.allclose(a + 1, a * 2)

    assert gate(one)  # site: compiled


def test_thread():
    def work():
        local_wrapper(4 * one + 0.125, 4 * one)  # site: thread

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def test_functions():
    a, b = 4 * one + 0.125, 4 * one
    assert torch.allclose(a, b, 0, 1)  # site: torch.allclose
    np.testing.assert_allclose(a.numpy(), 4, **UNIT)  # site: numpy.testing.assert_allclose
    assert torchclose.allclose(a, b, 0, 1)  # site: torchclose.allclose
    assert torchclose.isclose(a, b, 0, 1).all()  # site: torchclose.isclose
    assert torchclose.compare(a, b, **UNIT)  # site: torchclose.compare
    torchclose.testing.assert_close([a], [b], **UNIT)  # site: torchclose.testing.assert_close
    almost = torchclose.testing.assert_almost_equal
    almost(a, 4.0, 0, 1)  # site: torchclose.testing.assert_almost_equal
    assert a.equal(a * 1)  # site: equal


class TestPyTorchs(common_utils.TestCase):
    precision = 1

    def test_it(self):
        self.assertEqual(len(one), 4)
        self.assertEqual([4 * one + 0.125], [4 * one], rtol=0, atol=0)  # site: TestCase.assertEqual


def test_not_the_suites():
    assert wrappers.distance(one, one) == 0
    assert len(torch.unique(torch.ones(3, 2), dim=0)) == 1
    assert torch.autograd.gradcheck(torch.sin, one.double().requires_grad_())
    nested = torch.nested.nested_tensor([one, one[:2]])
    assert nested.add(nested).is_nested


def test_iterating_is_no_check():
    x, y = 9 * one, 9 * one
    while not torch.allclose(x, one, 0, 1):
        x = x - 1
    for _ in range(9):
        if torch.allclose(y := y - 1, one, 0, 1):
            break


def test_meant_to_fail():
    assert not torch.allclose(one, 2 * one)  # site: negated
    with pytest.raises(AssertionError):
        wrappers.check(one, one[:2])  # site: raises
    for x, matches in ((9 * one, False), (4.25 * one, True)):
        assert torch.allclose(x, 4 * one, 0, 1) == matches  # site: mixed


@pytest.mark.xfail
def test_known_bug():
    assert torch.equal(one, 2 * one)  # site: xfail


def test_fails():
    assert not torch.equal(one, 2 * one)  # site: before_failure
    assert torch.allclose(4 * one + 3, 4 * one, 0, 1)  # site: failure


def test_vacuous():
    assert_close(one * 1e-7, one * 1e-7)  # site: zeros_would_pass
    assert_close(one.detach().view(2, 2), one.view(2, 2))  # site: compared_with_itself
    assert torch.equal(one[:0], one[4:])  # site: nothing_compared
    assert_close({}, {})  # site: empty_tree
    assert_close(one.to("meta"), one.to("meta"))  # site: meta
    assert torchclose.allclose(one, 2 * one, mask=one < 0)  # site: empty_mask
    np.testing.assert_allclose(nan * 1, nan * 1)  # site: all_nan


def test_sound():
    square, some_nan = torch.ones(2, 2), torch.tensor([math.nan, math.inf])
    assert_close(square, square.T)  # site: transposed
    assert_close([one[:0], one * 1], [one[:0], one])  # site: partly_empty
    assert_close(some_nan * 1, some_nan, equal_nan=True)  # site: partly_nan
    assert_close(one * 0, one * 0)  # site: zero_reference


def test_flaky():
    assert_close(4 * one + 0.875, 4 * one, **UNIT)  # site: flaky
    assert_close(4 * one + 0.75, 4 * one, **UNIT)  # site: steady


@pytest.mark.parametrize("error", [2**-14, 2**-16])
def test_loose(error):
    assert_close(one + error, one, rtol=0.25, atol=0.25)  # site: loose


def test_pytorchs_rule_stands():
    a, b = torch.tensor([256.0]).bfloat16(), torch.tensor([-0.75]).bfloat16()
    assert torch.allclose(a, b, 0, 256.5)  # site: other_rule
    assert_close(a, b, rtol=0, atol=256.5)  # site: other_rule_again


def test_our_keywords():
    ours, off = torchclose.testing.assert_close, torch.tensor([1.25, 1, 1, 9])
    some, atol = off < 2, torch.tensor([0.5, 0.125, 0.25, 99])
    ours(off, one, rtol=0, atol=0.5, mask=some)  # site: mask
    ours(off, one, rtol=0, atol=atol, mask=some)  # site: atol_tensor
    ours(one * 1, one, rtol=0, atol=2, max_relative_l2=0.1)  # site: bounded_l2
    ours(off, one, rtol=0, atol=0.5, max_mismatch_fraction=1)  # site: fraction


def test_bounds_on_the_whole():
    ours = torchclose.testing.assert_close
    ours(one + 2**-10, one, max_relative_l2=0.5)  # site: l2
    ours(one + 0.4375, one, rtol=0.875, atol=0, max_relative_l2=0.5)  # site: l2_first
    ours(one + 0.21875, one, baseline=one + 0.125)  # site: baseline


def test_gradient():
    torchclose.testing.check_numeric_gradient(torch.sin, one.double())  # site: gradient
    with pytest.raises(AssertionError):
        torchclose.testing.check_numeric_gradient(wrong_square, one.double())  # site: gradient_bad


def wrong_square(x):
    return x * x.detach()


def test_vmap():
    batch = torch.ones(2, 3, 2**15)  # large enough for a kernel call for each sample
    assert torch.vmap(torchclose.allclose)(batch, batch).all()
    assert torch.vmap(torch.vmap(lambda x: torchclose.isclose(x, x)))(batch).all()
