"""Every test fails. A `shown` one fails on `bad`, and a `silent` one on something else."""

import asyncio
import functools
import types
import unittest

import numpy as np
import pytest
import torch
import wrappers
from hypothesis import given, settings
from hypothesis.strategies import integers
from numpy.testing import assert_allclose
from torch import equal as same
from torch.testing._internal import common_utils

import torchclose

good = torch.arange(1.0, 36).view(5, 7)
bad = good.clone()
bad[3, 4] = 1234
other = good + 1


def test_shown_allclose():
    assert torch.allclose(bad, good)


def test_shown_method():
    assert bad.allclose(good, atol=0.5), "a message"


def test_shown_equal():
    assert torch.equal(bad, good)


def test_shown_alias():
    assert same(bad, good)


def test_shown_partial():
    loosely = functools.partial(torch.allclose, atol=0.5)
    assert loosely(bad, good)


def test_shown_on_several_lines():
    assert (
        good.shape == bad.shape
        and not torch.allclose(other, good)
        and torch.allclose(bad, good, rtol=1e-3, atol=1e-3)
    )


def test_shown_broadcast():
    assert torch.allclose(bad - good + 26, torch.tensor(26.0))


def test_shown_in_inference_mode():
    with torch.inference_mode():
        assert torch.allclose(bad * 1, good * 1)


def test_shown_with_gradients():
    assert torch.allclose(torch.nn.Parameter(bad) * 1, torch.nn.Parameter(good))


def test_shown_variable():
    ok = torch.allclose(other, good)
    assert not ok
    ok = torch.allclose(bad, good)
    assert not torch.equal(other, good)
    assert ok


def test_shown_as_it_was():
    changing = bad.clone()
    ok = torch.allclose(changing, good)
    changing.zero_()
    assert ok


def test_shown_generator():
    assert all(torch.allclose(x, good) for x in (good, bad, good))


def test_shown_collected():
    verdicts = []
    for x in (good, bad, good):
        verdicts.append(torch.equal(x, good))
    assert all(verdicts)


def test_shown_names_of_the_wrong():
    wrong = [name for name, x in {"a": bad, "b": good}.items() if not x.allclose(good)]
    assert not wrong


def test_shown_length():
    wrong = {}
    for name, x in enumerate((good, bad, good)):
        if not torch.allclose(x, good):
            wrong[name] = x
    assert len(wrong) == 0


def test_shown_counted():
    wrong = 0
    for x in (bad, good):
        if not torch.allclose(x, good):
            wrong += 1
    if wrong > 0:
        pytest.fail("differs")


def test_shown_field():
    results = [types.SimpleNamespace(passed=torch.allclose(x, good)) for x in (bad, good)]
    assert all(result.passed for result in results)


def test_shown_unpacked():
    result = {"verdicts": (True, torch.allclose(bad, good))}
    result = [result]
    _, close = result[0]["verdicts"]
    assert close


def test_shown_yielded():
    def verdicts():
        for x in (bad, good):
            yield torch.equal(x, good)

    assert list(verdicts()) == [True, True]


def test_shown_message():
    def complaint():
        if not torch.allclose(bad, good):
            return "differs"

    assert complaint() is None


def test_shown_nested_failure():
    if torch.equal(bad, good):
        return
    if bad.shape == good.shape:
        pytest.fail("the values differ")


def test_shown_against_a_flag():
    for x, matches in ((other, False), (bad, True)):
        assert torch.allclose(x, good) == matches


def test_shown_if():
    if not torch.allclose(bad, good):
        pytest.fail("differs")


def test_shown_returned():
    assert wrappers.close(bad, good)


def test_shown_returned_constant():
    assert wrappers.all_close([(good, good), (bad, good)])


def test_shown_raised():
    with pytest.raises(ValueError):
        wrappers.same_or_raise(other, good)
    wrappers.same_or_raise(bad, good)


def test_shown_async():
    async def check():
        assert torch.allclose(bad, good)

    asyncio.run(check())


@settings(database=None, derandomize=True, deadline=None, phases=["generate", "shrink"])
@given(integers(1000, 2**20))
def test_shown_hypothesis(value):
    assert value < 1234 or torch.allclose(bad.masked_fill(bad > 1000, value), good)


def test_shown_compiled():
    assert torch.compile(wrappers.close, backend="eager")(bad, good)


def test_shown_our_allclose():
    assert torchclose.allclose(bad, good)


def test_shown_our_operator():
    assert torch.ops.torchclose.isclose(bad, good).all()


def test_shown_our_compare():
    result = torchclose.compare(bad, good, mask=good > 1)
    assert result.close


def test_shown_assert_close():
    torch.testing.assert_close({"x": bad}, {"x": good})


def test_shown_reworded():
    wrappers.reworded(bad, good)


def test_shown_numpy():
    assert_allclose(bad.numpy(), good.tolist(), rtol=1e-3)


def test_shown_masked_array():
    hidden = bad.clone()
    hidden[0] = 0
    assert_allclose(np.ma.masked_equal(hidden.numpy(), 0), good.numpy())


class TestUnittest(unittest.TestCase):
    def test_shown_assert_true(self):
        self.assertFalse(torch.allclose(other, good))
        self.assertTrue(torch.allclose(bad, good))

    def test_shown_subtest(self):
        for x in (good, bad, good):
            with self.subTest():
                self.assertTrue(torch.equal(x, good))

    def test_shown_no_names(self):
        self.assertEqual([x.shape for x in (good, bad) if not torch.equal(x, good)], [])

    def test_shown_returned_assertion(self):
        return self.assertTrue(torch.allclose(bad, good))

    def test_silent_among_others(self):
        self.assertEqual((torch.allclose(bad, good), good.dim()), (False, 3))

    def test_silent_assert_false(self):
        self.assertFalse(torch.allclose(bad, good))
        self.assertTrue(good.dim() == 3)


class TestPyTorchs(common_utils.TestCase):
    def test_shown_assert_equal(self):
        self.assertEqual(["name", bad], ["name", good])

    def test_silent_assert_not_equal(self):
        self.assertNotEqual(bad, good)
        self.assertEqual(1, 2)


def test_silent_negated():
    assert not torch.allclose(bad, good) and good.dim() == 3


def test_silent_is_false():
    assert torch.equal(bad, good) is False and good.dim() == 3


def test_silent_helper():
    assert wrappers.differ(bad, good) and good.dim() == 3


def test_silent_other_item():
    close, is_3d = torch.allclose(bad, good), good.dim() == 3
    result = {"equal": torch.equal(bad, good), "is_3d": is_3d}
    assert not close and not result["equal"]
    assert is_3d or result["is_3d"]


def test_silent_expected_changes():
    changed = [name for name, x in enumerate((bad, good)) if not torch.equal(x, good)]
    assert changed == [0, 1]


def test_silent_raises():
    with pytest.raises(AssertionError):
        assert torch.allclose(bad, good)
    with pytest.raises(AssertionError):
        np.testing.assert_allclose(bad, good)
    assert good.dim() == 3


def test_silent_same_helper():
    def check(x, dim):
        assert torch.allclose(x, good) and x.dim() == dim

    with pytest.raises(AssertionError):
        check(bad, 2)
    check(good, 3)


def test_silent_earlier_round():
    for x, fallback, dim in ((bad, True, 2), (good, False, 3)):
        assert (torch.allclose(x, good) or fallback) and x.dim() == dim


def test_silent_logic_under_test():
    assert wrappers.distance(bad, good) == 0


def test_large_and_changed():
    large = torch.zeros(5_000_000)
    ok = torch.equal(large, torch.ones(1).expand(5_000_000))
    large[0] = 1
    assert ok


def test_shapes():
    assert torch.equal(good, good[0])


def test_unreadable():
    assert_allclose(np.ones(2, np.longdouble), 2)
