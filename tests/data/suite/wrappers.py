"""What suites put between their tests and a comparison."""

import pytest
import torch
from torch.testing import assert_close


def check(actual, expected, **options):
    assert_close(actual, expected, **options)


def check_twice_wrapped(actual, expected, **options):
    check(actual, expected, **options)


def close(a, b):
    return torch.allclose(a, b)


def differ(a, b):
    return not torch.allclose(a, b)


def same_or_raise(a, b):
    if torch.equal(a, b):
        return
    raise ValueError("not the same")


def all_close(pairs):
    for a, b in pairs:  # noqa: SIM110
        if not torch.allclose(a, b):
            return False
    return True


def reworded(a, b):
    try:
        assert_close(a, b)
    except AssertionError:
        pytest.fail("reworded")


def distance(a, b):
    """Code under test, with a check of its arguments and a shortcut."""
    if not torch.equal(a, a):
        raise ValueError("NaN")
    if torch.equal(a, b):
        return 0.0
    return float((a - b).norm())


def undecorated(test):
    def run():
        test()

    return run


class Inherited:
    def test_inherited(self):
        check(torch.ones(2), torch.ones(2))  # site: inherited
