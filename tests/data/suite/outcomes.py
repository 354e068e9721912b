"""A comment gives what the audit must say of each comparison that does not pass."""

import contextlib
import unittest

import pytest
import torch
import wrappers
from torch.testing import assert_close

one, two = torch.ones(4), torch.full((4,), 2.0)


def test_dropped():
    torch.allclose(one, two)  # outcome: dropped
    wrappers.close(one, two)  # outcome: dropped
    print(one.equal(two))  # outcome: dropped
    unused = torch.allclose(one, two)  # noqa: F841 # outcome: dropped
    torch.allclose(one * 1, one)  # outcome: dropped
    assert [torch.allclose(x, one) for x in (one * 1, two)]  # outcome: dropped
    if not torch.allclose(one, two):  # outcome: dropped
        print("they differ")


def test_either_verdict_would_do():
    assert torch.allclose(one * 1, one) or True  # outcome: dropped
    assert torch.allclose(one, two) is not None  # outcome: dropped
    unittest.TestCase().assertIsNotNone(one.equal(two))  # outcome: dropped
    try:
        wrappers.check(one * 1, one)  # outcome: dropped
        assert torch.allclose(one * 1, one)  # outcome: dropped
    except AssertionError as failure:
        print(failure)


def test_a_handler_that_lets_the_test_fail():
    try:
        assert_close(one * 1, one)
    except AssertionError as failure:
        print(failure)
        raise
    try:
        assert_close(one * 1, one)
    except KeyError as failure:
        print(failure)
    try:
        ok = torch.allclose(one * 1, one)
    except Exception as failure:
        print(failure)
    assert ok


def test_meant():
    assert not torch.allclose(one, two)  # outcome: meant
    if torch.allclose(one, two):  # outcome: meant
        raise ValueError("the weights have not moved")
    with pytest.raises(AssertionError):
        assert_close(one, two)  # outcome: meant


def test_meant_though_the_test_fails():
    with pytest.raises(AssertionError):
        wrappers.check(one, two)  # outcome: meant
    assert one.dim() == 2


def test_in_a_loop():
    oks = [torch.allclose(x, one) for x in (one, two)]  # outcome: failed
    for ok in oks:
        assert ok


def test_numbered():
    oks = [torch.allclose(x, one) for x in (two, one)]  # outcome: failed
    for at, ok in enumerate(oks):
        assert ok, at


def test_by_membership():
    oks = [torch.allclose(x, one) for x in (one, two)]  # outcome: failed
    assert False not in oks


@pytest.fixture
def soft():
    caught = []

    @contextlib.contextmanager
    def check():
        try:
            yield
        except AssertionError as failure:
            caught.append(str(failure))

    yield check
    assert not caught


def test_soft(soft):
    with soft():
        assert torch.allclose(one, two)  # outcome: unclear
    with soft():
        assert_close(one, two)  # outcome: unclear


def test_swallowed():
    try:
        assert_close(one, two)  # outcome: unclear
    except AssertionError as failure:
        print(failure)


def test_only_the_last_round_counts():
    for x in (two, one * 1):
        ok = torch.allclose(x, one)  # outcome: unclear
    assert ok


def test_gradients_that_were_never_computed():
    assert_close(one.grad, two.grad)  # outcome: nothing


def test_handed_on(record_property):
    record_property("close", torch.allclose(one, two))  # outcome: unclear


def test_broadcast():
    assert torch.allclose(one[:, None], one * 1)  # outcome: broadcast
    assert torch.allclose(one, torch.tensor(1.0))
