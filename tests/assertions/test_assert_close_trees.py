"""What assert_close costs and says on trees with many leaves."""

from unittest import mock

import torch
from support.outcomes import message

from torchclose.testing import _message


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
