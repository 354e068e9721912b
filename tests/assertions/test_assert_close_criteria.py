"""assert_close with a baseline, a bound on the L2 error, a mask, or an atol for each element."""

import dataclasses
import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.outcomes import message, outcome

from torchclose.testing import assert_close

T = torch.tensor
ONES = torch.ones(3, 4)


def matmul(size, dtype):
    a, b = torch.randn(size, 96).to(dtype), torch.randn(96, size).to(dtype)
    steps = zip(a.float().split(32, 1), b.float().split(32), strict=True)
    return sum(x @ y for x, y in steps).to(dtype), a.double() @ b.double(), a @ b


def attention(size, dtype):
    q, k, v = torch.randn(3, size, min(size, 32)).to(dtype)

    def plain(q, k, v):
        return (q @ k.T / math.sqrt(q.shape[1])).softmax(1) @ v

    scores = q.float() @ k.float().T / math.sqrt(q.shape[1])
    weights = (scores - scores.amax(1, keepdim=True)).exp()
    fused = weights.to(dtype).float() @ v.float() / weights.sum(1, keepdim=True)
    return fused.to(dtype), plain(q.double(), k.double(), v.double()), plain(q, k, v)


def gated(size, dtype):
    x, y = torch.randn(2, size, size).to(dtype)
    return (F.silu(x.float()) * y).to(dtype), F.silu(x.double()) * y, F.silu(x) * y


KERNELS = [matmul, attention, gated]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kernel", KERNELS)
def test_right_kernels_pass_against_their_baseline(kernel, dtype):
    for seed in range(100):
        torch.manual_seed(seed)
        for size in (1, 2, 5, 48):
            actual, exact, plain = kernel(size, dtype)
            assert_close(actual, exact, baseline=plain)


BUGS = {
    "rows 3% too large": lambda x: torch.cat([x[:24] * 1.03, x[24:]]),
    "one element unwritten": lambda x: x.flatten().index_fill(0, x.abs().argmax(), 0).view_as(x),
    "last column stale": lambda x: torch.cat([x[:, :-1], x[:, :1]], 1),
    "coarser accumulator": lambda x: x.to(torch.float8_e4m3fn).to(x.dtype),
    "one NaN": lambda x: x.flatten().index_fill(0, T(7), math.nan).view_as(x),
}


@pytest.mark.parametrize("bug", BUGS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_bugs_fail_and_are_located_under_the_stated_tolerance(kernel, bug):
    actual, exact, plain = kernel(48, torch.bfloat16)
    actual = BUGS[bug](actual)
    text = message(actual, exact, baseline=plain)
    rtol, atol = map(float, re.search(r"Located with rtol=(\S+), atol=(\S+),", text).groups())
    count = int((~torch.isclose(actual.double(), exact, rtol, atol)).sum())
    assert count > 0 and f"Mismatched elements: {count} / {exact.numel()}" in text


def test_a_baseline_failure_gives_both_ratios(device):
    exact = torch.full((4,), 8.0, dtype=torch.float64, device=device)
    plain, actual = (exact.float() + T(x, device=device) for x in ([1, 0, 0, 0], [3, 4, 0, 0]))
    assert message(actual, exact, baseline=plain).splitlines()[:4] == [
        "Tensor-likes are not close!",
        "",
        "Largest error: 4, 4x the baseline's (1; up to 2x allowed)",
        "Relative L2 error: 0.312, 5x the baseline's (0.0625; up to 2x allowed)",
    ]
    assert outcome(assert_close, actual, exact, baseline=plain, baseline_factor=4.9)[0]
    assert_close(actual, exact, baseline=plain, baseline_factor=5.1)


def test_an_atol_is_suggested_only_where_it_would_help():
    exact = torch.randn(40, 50)
    actual = exact + torch.randn(40, 50) / 100
    assert "Would pass with atol" in message(actual, exact, rtol=0, atol=1e-3)
    assert "Would pass" not in message(actual, exact, rtol=0, atol=1e-3, max_relative_l2=1e-3)
    assert "Would pass" not in message(actual, exact, baseline=exact)


def test_the_largest_error_alone_can_fail():
    exact, actual = torch.full((2, 100), 8.0)
    plain = exact + 0.25
    actual = actual.index_fill(0, T(9), 8.75)
    assert "at index (9,)" in message(actual, exact, baseline=plain)


@pytest.mark.parametrize("value", [1.0, 1e-6])
def test_an_exact_baseline_counts_as_half_a_step(value):
    exact = T([value]).half()
    one_up, three_up = ((exact.view(torch.int16) + n).view(torch.float16) for n in (1, 3))
    assert_close(one_up, exact.double(), baseline=exact)
    assert "(0, counted as " in message(three_up, exact.double(), baseline=exact)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int16, torch.uint8], ids=str)
def test_integers_are_no_sizes(device, dtype):
    exact = torch.arange(200, 240).to(device, dtype)
    tie = exact.index_fill(0, T(3, device=device), 100)
    for actual in exact, tie:
        assert_close(actual, exact, baseline=tie)
    assert_close(exact, exact, max_relative_l2=0.01)
    text = message(tie.index_fill(0, T(5, device=device), 206), exact, baseline=tie)
    assert "1 / 40" in text and "at index (5,)" in text and "or of `baseline`" in text
    text = message(exact + 1, exact, max_relative_l2=0.01)
    assert "40 / 40" in text and "must be equal" in text and "Would pass" not in text
    assert_close(exact + 1, exact, max_relative_l2=0.01, rtol=0, atol=1)
    assert_close(tie, exact, max_relative_l2=0.01, mask=tie > 100)


def test_bools_and_python_integers_are_no_sizes():
    flags = torch.ones(10_000, dtype=torch.bool)
    first, second = (flags.index_fill(0, T(at), False) for at in range(2))
    assert message(first, flags, max_relative_l2=0.1)
    assert message(first, flags, baseline=second)
    assert message(30_001, 30_000, max_relative_l2=0.1)
    assert message(30_001, 30_000, baseline=29_000)
    assert_close(29_000, 30_000, baseline=29_000)


def test_zeros_do_not_pass_for_values_that_underflow(device):
    exact, zeros = torch.full((99,), 1e-60, dtype=torch.float64), torch.zeros(99, device=device)
    text = message(zeros, exact.to(device), max_relative_l2=0.5, check_dtype=False)
    assert "Relative L2 error: 1 " in text
    with pytest.raises(ValueError, match="zeros would fail"):
        assert_close(zeros, exact.to(device), baseline=zeros)


def test_zeros_get_no_slack_from_an_exact_baseline():
    assert_close(ONES * 0, ONES * 0, baseline=ONES * 0)
    text = message(ONES * 1e-9, ONES * 0, baseline=ONES * 0)
    assert "Largest error: 1e-09, " in text and "Relative L2" not in text


@pytest.mark.parametrize("options", [{"baseline": ONES}, {"max_relative_l2": 0.5}], ids=list)
def test_nan_and_infinity_are_never_excused(options):
    for value in (math.nan, math.inf):
        text = message(ONES.index_fill(1, T(0), value), ONES, **options)
        assert "a NaN or an infinity: 3 (none allowed" in text
    same = ONES.index_fill(1, T(0), math.nan)
    options = {name: same if name == "baseline" else x for name, x in options.items()}
    assert_close(same, same, equal_nan=True, **options)
    assert message(same, same, **options)


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    loss: float


def test_a_baseline_takes_trees():
    def tree(error, loss_error=0.0):
        output = Output(ONES[0, :1] + error, 2.0 + loss_error)
        sparse = (ONES + error).to_sparse()
        return {"out": output, "more": [np.ones(3) + error, sparse, None, True, T([3])]}

    assert_close(tree(0.015, 0.015), tree(0), baseline=tree(0.01, 0.01))
    assert "3 items failed" in message(tree(0.03), tree(0), baseline=tree(0.01))
    assert "['out']['loss']" in message(tree(0, 0.03), tree(0), baseline=tree(0.01, 0.01))


def test_max_relative_l2(device):
    expected = torch.ones(100, device=device)
    actual = expected.clone()
    actual[7] = 1.5  # a relative L2 error of 0.05
    assert_close(actual, expected, max_relative_l2=0.051)
    text = message(actual, expected, max_relative_l2=0.049)
    assert "Relative L2 error: 0.05 (up to 0.049 allowed)" in text and "index (7,)" in text
    assert_close(actual, expected, max_relative_l2=0.051, rtol=0, atol=0.5)
    assert "L2 error: 0.05 (" in message(actual, expected, max_relative_l2=0.049, rtol=0, atol=0.5)
    assert "up to 0.4 allowed" in message(actual, expected, max_relative_l2=0.051, rtol=0, atol=0.4)
    assert "100 / 100" in message(expected * 1.01, expected, max_relative_l2=0.0099)
    assert message(expected, expected * 0, max_relative_l2=0.5)
    assert_close({"a": actual, "b": 1.04}, {"a": expected, "b": 1.0}, max_relative_l2=0.051)


@pytest.mark.parametrize(
    "options",
    [{}, {"max_relative_l2": 0.01}, {"baseline": None}, {"max_mismatch_fraction": 0.1}],
    ids=lambda options: next(iter(options), "elements"),
)
def test_masked_elements_may_hold_anything(device, options):
    expected = torch.ones(2, 3, 4, device=device)
    mask = T([[1, 1, 0], [1, 0, 0]], dtype=torch.bool, device=device)[..., None]
    actual = expected.where(mask, math.nan)
    options = {name: actual.clone() if x is None else x for name, x in options.items()}
    assert_close(actual, expected, mask=mask, **options)
    actual[1, 0, 2:] = 3
    text = message(actual, expected, mask=mask, **options)
    assert "2 / 12 (16.7%)" in text and "difference: 2.0 at index (1, 0, 2)" in text
    assert "Worst elements:\n  (1, 0, 2): actual 3," in text
    with pytest.raises(ValueError, match="`mask` to select an element"):
        assert_close(actual, expected, mask=mask & False, **options)


def test_a_tensor_atol(device):
    expected = ONES.to(device)
    actual = expected + T([[0.5], [0.25], [0]], device=device)
    atol = T([[0.5], [0.25], [0]], device=device)
    assert_close(actual, expected, rtol=0, atol=atol)
    text = message(actual, expected, rtol=0, atol=atol.flip(0))
    assert "not close" in text and "4 / 12" in text and "(0, 0) (up to 0 allowed)" in text
    for entry in (-1.0, math.nan):
        atol[2] = entry
        assert message(expected, expected, rtol=1, atol=atol)
        assert message(expected, expected, rtol=1, atol=atol, max_mismatch_fraction=0.5)


def test_masks_and_atols_in_trees():
    off = ONES.index_fill(1, T(3), 2)
    keep, atol = off[0] == 1, off[0] - 1
    actual, expected = {"a": [off, off], "b": off, "n": 1}, {"a": [ONES, ONES], "b": ONES, "n": 1}
    assert_close(actual, expected, mask=keep)
    assert_close(actual, expected, mask={"a": keep.numpy(), "b": keep, "n": None})
    assert "item ['b']" in message(actual, expected, mask={"a": keep, "b": None, "n": None})
    assert_close([off, off], [ONES, ONES], rtol=0, atol=atol)
    assert_close(actual, expected, rtol=0, atol={"a": [atol, 1], "b": 1.0, "n": 0})
    assert "['a'][1]" in message(actual, expected, rtol=0, atol={"a": [1, 0.5], "b": 1, "n": 0})


def test_a_mask_is_batched_with_its_tensor():
    def check(x, mask):
        assert_close(x, ONES[0], mask=mask)
        return x

    batch = ONES + torch.eye(3, 4)
    torch.vmap(check)(batch, batch == 1)
    assert outcome(torch.vmap(check), batch, (batch == 1).flip(0))[0] is AssertionError


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"baseline": ONES, "rtol": 0, "atol": 1}, ValueError, "no `rtol` or `atol` with `base"),
        ({"baseline": ONES, "atol": ONES}, ValueError, "no `atol` with `baseline`"),
        ({"baseline": ONES, "symmetric": True}, ValueError, "no `symmetric`"),
        ({"baseline": ONES, "max_mismatch_fraction": 0.1}, ValueError, "no `max_mismatch_f"),
        ({"baseline": ONES * 0.5}, ValueError, "zeros would fail"),
        ({"baseline": ONES * 0.9, "baseline_factor": 11}, ValueError, "zeros would fail"),
        ({"baseline": ONES * math.nan}, ValueError, "12 of its elements"),
        ({"baseline": ONES[0]}, ValueError, "`baseline` to have the shape (3, 4), but got (4,)"),
        ({"baseline": ONES.half()}, ValueError, "`baseline` to have the dtype torch.float32"),
        ({"baseline": ONES.to("meta")}, ValueError, "`baseline` on cpu"),
        ({"baseline": [ONES]}, TypeError, "`baseline` to be a tensor or an array, but got list"),
        ({"baseline": ONES, "baseline_factor": 0}, ValueError, "`baseline_factor`"),
        ({"baseline": ONES, "baseline_factor": math.inf}, ValueError, "`baseline_factor`"),
        ({"baseline": ONES, "baseline_factor": "2"}, TypeError, "`baseline_factor` to be a num"),
        ({"baseline_factor": 3}, ValueError, "a `baseline` with `baseline_factor`"),
        ({"max_relative_l2": -1}, ValueError, "`max_relative_l2`"),
        ({"max_relative_l2": math.nan}, ValueError, "`max_relative_l2`"),
        ({"max_relative_l2": 0.1, "symmetric": True}, ValueError, "no `symmetric`"),
        ({"max_relative_l2": 0.1, "rtol": 0.1}, ValueError, "but got no atol"),
        ({"mask": ONES}, TypeError, "`mask` to have the dtype bool, but got torch.float32"),
        ({"mask": ONES.T > 0}, ValueError, "`mask` to broadcast to (3, 4), but got (4, 3)"),
        ({"mask": ONES[None] > 0}, ValueError, "`mask` to broadcast"),
        ({"mask": ONES.to("meta") > 0}, ValueError, "`mask` on cpu"),
        ({"mask": "all"}, TypeError, "`mask` to be a tensor"),
        ({"atol": ONES}, ValueError, "but got no rtol"),
        ({"rtol": 0, "atol": ONES.long()}, TypeError, "`atol` to have a floating-point dtype"),
        ({"rtol": 0, "atol": ONES.T}, ValueError, "`atol` to broadcast"),
        ({"rtol": ONES, "atol": 0}, TypeError, "`rtol` to be a number"),
        ({"dims": "ab"}, TypeError, "`dims` to be a sequence of strings"),
        ({"dims": (0, 1)}, TypeError, "`dims` to be a sequence of strings"),
        ({"dims": ("a", "a")}, ValueError, "distinct"),
        ({"dims": ("a",)}, ValueError, "got 1 for tensors with 2 dimensions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_keywords_are_named(options, kind, words):
    found, text = outcome(assert_close, ONES, ONES, **options)
    assert found is kind and words in text, text


@pytest.mark.parametrize(
    ("baseline", "words"),
    [
        (ONES, "`baseline` to be nested like `actual`, but got Tensor"),
        ({"b": [ONES]}, "`baseline` to have the item ['a']"),
        ({"a": [ONES, ONES]}, "`baseline`['a'] to have 1 items, but got 2"),
        ({"a": [ONES * 0]}, "for item ['a'][0]"),
    ],
)
def test_a_bad_baseline_in_a_tree_is_named(baseline, words):
    kind, text = outcome(assert_close, {"a": [ONES]}, {"a": [ONES]}, baseline=baseline)
    assert kind is ValueError and words in text, text


def test_only_a_baseline_lets_expected_be_wider():
    assert "'dtype'" in message(ONES, ONES.half(), baseline=ONES)
    assert "'dtype'" in message(ONES, ONES.double(), max_relative_l2=0.1)
