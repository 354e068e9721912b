"""What assert_close costs and says on trees with many leaves."""

import math
import random
from unittest import mock

import numpy as np
import pytest
import torch
from support.outcomes import assert_same_as_pytorch, message, outcome

from torchclose.testing import _message, _numbers, _pipeline, assert_close


def test_ten_thousand_failures_fit_on_a_screen():
    one, two = torch.ones(3), torch.full((3,), 2.0)
    keys = [f"{i:05}" + "x" * 500 * (i == 1) for i in range(10_000)]
    with mock.patch.object(_message, "diagnose", wraps=_message.diagnose) as diagnose:
        text = message(dict.fromkeys(keys, one), dict.fromkeys(keys, two))
    assert diagnose.call_count == 1
    assert "10000 items failed:\n  ['00000']: 3 / 3" in text and "\n  and 9993 more\n" in text
    assert len(text.splitlines()) < 40 and len(text) < 2500


NUMBERS = [
    *(0, 3, 4, 2**62, 2**62 + 1, 2**70, True, np.True_, np.int8(3), np.uint64(2**63)),
    *(3.0, 3 + 1e-9, 3.1, math.nan, math.inf, np.float32(3.1), np.float64(3 + 1e-9)),
    *(3 + 0j, 3 + 1e-9j, 3 + 0.1j, np.complex64(3)),
]


@pytest.mark.parametrize(
    "options",
    [{}, {"check_dtype": False}, {"check_dtype": False, "rtol": 0.1, "atol": 0, "equal_nan": True}],
)
def test_numbers_get_pytorchs_verdicts_alone_and_together(options):
    pairs = [(a, b) for a in NUMBERS for b in NUMBERS if type(a) is type(b) or options]
    pairs = [pair for pair in pairs if sum(isinstance(x, bool | np.bool_) for x in pair) != 1]
    random.Random(0).shuffle(pairs)
    right, wrong = [], []
    for pair in pairs:
        (wrong if outcome(torch.testing.assert_close, *pair, **options)[0] else right).append(pair)
        assert_same_as_pytorch(*pair, **options)
    assert_close(*zip(*right, strict=True), **options)
    assert f"\n{len(wrong)} items failed:" in message(*zip(*pairs, strict=True), **options)
    assert_same_as_pytorch(*zip(*right, wrong[0], strict=True), **options)


@pytest.mark.parametrize("kind", [int, float, complex, np.float32])
def test_numbers_share_one_call_of_the_operator(kind):
    expected = {f"loss {i}": kind(i) for i in range(100)}
    actual = {name: kind(value + 1) for name, value in expected.items()}
    with (
        mock.patch.object(_numbers, "isclose", wraps=_numbers.isclose) as together,
        mock.patch.object(_pipeline, "measure", wraps=_pipeline.measure) as alone,
    ):
        assert "100 items failed" in message(actual, expected)
    assert (together.call_count, alone.call_count) == (1, 0)


def test_dims_name_the_leaves_of_that_rank():
    expected = {"matrix": torch.ones(8, 64), "vector": torch.ones(64), "n": 1}

    def where(item):
        wrong = expected[item].clone()
        wrong[..., 16:48] = 0
        text = message({**expected, item: wrong}, expected, dims=["batch", "channel\x1b"])
        return text.partition("Where: ")[2]

    assert "channel\\x1b" in where("matrix")
    assert "16:48" in where("vector") and "channel" not in where("vector")


def nested(leaf, depth):
    for level in range(depth):
        leaf = {"rest": leaf} if level % 2 else [leaf]
    return leaf


def test_a_tree_is_compared_up_to_the_stated_depth():
    assert_close(nested(torch.ones(2), 500), nested(torch.ones(2), 500))
    assert "2 / 2" in message(nested(torch.ones(2), 500), nested(torch.zeros(2), 500))


@pytest.mark.parametrize("depth", [501, 1500, None])
def test_a_deeper_tree_is_refused(depth):
    tree = nested(torch.ones(2), depth or 1)
    if depth is None:
        tree.append(tree)
    with pytest.raises(ValueError, match="nested at most 500 deep"):
        assert_close(tree, tree)
