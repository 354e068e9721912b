"""What assert_close costs and says on trees with many leaves."""

from unittest import mock

import pytest
import torch
from support.outcomes import message

from torchclose.testing import _message, assert_close


def host_reads(call):
    """How often a value comes back from a tensor's device; on a GPU each is a sync."""
    lists, tolist = [], torch.Tensor.tolist
    with (
        mock.patch.object(torch.Tensor, "tolist", lambda x: lists.append(x) or tolist(x)),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        call()
    scalars = [event for event in profile.events() if event.name == "aten::_local_scalar_dense"]
    return len(lists) + len(scalars)


@pytest.mark.parametrize(
    "name", ["", "mask", "baseline", "max_relative_l2", "max_mismatch_fraction"]
)
def test_a_passing_tree_is_read_back_once(name):
    tree = {f"layer{i}": [torch.rand(i + 1, 3), i] for i in range(40)}
    values = {"mask": torch.ones(3, dtype=torch.bool), "baseline": tree}
    options = {name: values.get(name, 0.01)} if name else {}
    assert host_reads(lambda: assert_close(tree, tree, **options)) == 1
    assert host_reads(lambda: [assert_close(x, x) for x, _ in tree.values()]) == 40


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
