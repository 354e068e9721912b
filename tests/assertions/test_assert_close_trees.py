"""What assert_close costs and says on trees with many leaves."""

from unittest import mock

import pytest
import torch
from support.outcomes import message

from torchclose.testing import _message, assert_close


def test_ten_thousand_failures_fit_on_a_screen():
    one, two = torch.ones(3), torch.full((3,), 2.0)
    keys = [f"{i:05}" + "x" * 500 * (i == 1) for i in range(10_000)]
    with mock.patch.object(_message, "diagnose", wraps=_message.diagnose) as diagnose:
        text = message(dict.fromkeys(keys, one), dict.fromkeys(keys, two))
    assert diagnose.call_count == 1
    assert "10000 items failed:\n  ['00000']: 3 / 3" in text and "\n  and 9993 more\n" in text
    assert len(text.splitlines()) < 40 and len(text) < 2500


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
