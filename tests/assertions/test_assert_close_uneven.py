"""`baseline=` and `max_relative_l2=` on results whose values differ widely in size."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from support.outcomes import message

from torchclose.testing import assert_close

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
FUTURE = torch.ones(48, 48, dtype=torch.bool).triu(1)
FILLS = [-1e4, -1e9, torch.finfo(BF16).min, -math.inf, -100, 30, 1e9]


def results(plain, *inputs, kernel=None, dtype=BF16):
    """A kernel's result, the exact one and the plain one. The default kernel works in float32."""
    inputs = [x.to(dtype) for x in inputs]
    actual = kernel(*inputs) if kernel else plain(*(x.float() for x in inputs)).to(dtype)
    return actual, plain(*(x.double() for x in inputs)), plain(*inputs)


def scores(fill=-1e9, dtype=BF16):
    return results(
        lambda q, k: (q @ k.mT).masked_fill(FUTURE, fill), *torch.randn(2, 3, 48, 32), dtype=dtype
    )


def in_halves(a, b):
    return a[:, :32] @ b[:32] + a[:, 32:] @ b[32:]


def uneven_rows(dtype=BF16):
    x = torch.randn(64, 64) * torch.logspace(-2, 2, 64)[:, None]
    return results(lambda x, w: F.silu(x) @ w, x, torch.randn(64, 48), dtype=dtype)


def huge_channel(dtype=BF16):
    w = torch.randn(64, 48)
    w[:, 3] *= 1000
    return results(torch.matmul, torch.randn(100, 64), w, kernel=in_halves, dtype=dtype)


def vector(dtype=BF16):
    x = torch.randn(2000).index_fill(0, torch.tensor(7), 30000)
    return results(lambda x, y: x * y.sigmoid(), x, torch.randn(2000), dtype=dtype)


def probabilities(dtype=BF16):
    inputs = torch.randn(16, 64) / 2, torch.randn(64, 500)
    return results(lambda x, w: (x @ w).softmax(-1), *inputs, dtype=dtype)


def loss_gradient(dtype=BF16):
    target = F.one_hot(torch.arange(8), 4000)
    return results(lambda x: x.softmax(-1) - target, torch.randn(8, 4000), dtype=dtype)


def attention_gradient(dtype=BF16, sharpness=1):
    """Its first row cancels to nothing, and so do those with a sharp softmax."""

    def gradient_of(attend):
        def gradient(q, k, v, upstream):
            q = (q * sharpness).requires_grad_()
            return torch.autograd.grad(attend(q, k, v), q, upstream)[0]

        return gradient

    plain = gradient_of(
        lambda q, k, v: (q @ k.mT / 4).masked_fill(FUTURE, -math.inf).softmax(-1) @ v
    )
    fused = gradient_of(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True))
    return results(plain, *torch.randn(4, 1, 2, 48, 16), kernel=fused, dtype=dtype)


def sharp_attention_gradient(dtype=BF16):
    return attention_gradient(dtype, 32)


def gelu_tails(dtype=BF16):
    """The kernel's formula cancels in the tails, and the baseline's does not."""
    x = torch.randn(32, 64) + torch.randn(64) * 3 - 2
    return results(
        lambda x: (x.double() * (-x.double() * 0.5**0.5).erfc() / 2).to(x.dtype),
        x,
        kernel=lambda x: (x.float() * (1 + (x.float() * 0.5**0.5).erf()) / 2).to(x.dtype),
        dtype=dtype,
    )


def written_out_softmax(x):
    weights = (x - x.amax(-1, True)).exp()
    return weights / weights.sum(-1, True)


def softmax(dtype=BF16):
    return results(
        written_out_softmax, torch.randn(16, 300), kernel=lambda x: x.softmax(-1), dtype=dtype
    )


def sharp_softmax_gradient(dtype=BF16):
    """Most rows are tiny, and the baseline's formula happens to be accurate there."""

    def gradient_of(function):
        def gradient(x, upstream):
            x = x.clone().requires_grad_()
            return torch.autograd.grad(function(x), x, upstream)[0]

        return gradient

    inputs = torch.randn(200, 100) * 30, torch.randn(200, 100)
    fused = gradient_of(lambda x: x.softmax(-1))
    return results(gradient_of(written_out_softmax), *inputs, kernel=fused, dtype=dtype)


RIGHT = [
    *(uneven_rows, huge_channel, vector, probabilities, loss_gradient),
    *(attention_gradient, sharp_attention_gradient, gelu_tails, softmax, sharp_softmax_gradient),
]


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("build", RIGHT)
def test_right_kernels_pass(build, dtype):
    for seed in range(5):
        torch.manual_seed(seed)
        actual, exact, plain = build(dtype)
        assert_close(actual, exact, baseline=plain)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_few_float32_sums_pass_in_another_order(count):
    for seed in range(50):
        torch.manual_seed(seed)
        x = torch.randn(count, 2000)
        assert_close(x.flip(1).sum(1), x.double().sum(1), baseline=x.sum(1))
        assert message(x.sum(1) * 1.001, x.double().sum(1), baseline=x.sum(1))


def changed(tensor, index, factor):
    tensor = tensor.clone()
    tensor[index] *= factor
    return tensor


@pytest.mark.parametrize(
    ("build", "index", "factor", "words"),
    [
        (uneven_rows, 25, -1, "Mean error in the slice [25, :]: "),
        (uneven_rows, 0, 0, "Mean error in the slice [0, :]: "),
        (huge_channel, (slice(None), 9), 0, "Mean error in the slice [:, 9]: "),
        (huge_channel, (slice(None), slice(4, None)), 1.02, "error in the slice [:, "),
        (huge_channel, (60, 9), -3, "Largest error in the slice [:, 9]: "),
        (vector, 1000, 5, "error in the slice [992:1024]: "),
        (loss_gradient, (slice(None), slice(8, None)), 0.9, "Relative L2 error without the 8 "),
    ],
)
def test_a_wrong_part_fails_beside_large_values_and_is_named(build, index, factor, words):
    torch.manual_seed(0)
    actual, exact, plain = build()
    assert words in message(changed(actual, index, factor), exact, baseline=plain)


def test_a_failure_gives_the_error_of_its_slice_and_of_the_baseline(device):
    exact = torch.ones(40, 50, device=device).index_fill(0, torch.tensor(0, device=device), 2**20)
    plain = exact * (1 + 2**-10)
    text = message(changed(plain, 5, 0), exact, baseline=plain, dims=("token", "channel"))
    line = "Mean error in the slice [5, :] (token 5): 1, 1024x the baseline's (0.000977, counted as"
    assert text.splitlines()[2].startswith(line)


def test_small_values_scattered_among_large_ones_are_judged():
    torch.manual_seed(0)
    actual, exact, plain = probabilities()
    text = message(actual.where(exact > 1e-5, 0), exact, baseline=plain)
    assert float(re.search(r"Median error where \|expected\| is \S+ to (\S+): ", text)[1]) < 2e-5


def test_no_tolerance_locates_the_ordinary_errors_of_large_rows():
    exact = changed(torch.ones(40, 50), 0, 2**20)
    plain = exact * 1.001
    assert "Located" not in message(changed(plain, 25, -1), exact, baseline=plain)


@pytest.mark.parametrize("fill", FILLS)
def test_a_fill_hides_nothing(fill):
    torch.manual_seed(0)
    actual, exact, plain = scores(fill)
    l2 = (actual - exact)[:, ~FUTURE].norm().item() / exact[:, ~FUTURE].norm().item()
    assert_close(actual, exact, baseline=plain)
    assert_close(actual, exact, max_relative_l2=l2 * 1.1, check_dtype=False)
    assert message(actual, exact, max_relative_l2=l2 * 0.99, check_dtype=False)
    assert message(actual.where(FUTURE, actual * 1.01), exact, baseline=plain)
    one_wrong = changed(actual, (1, 40, 3), 0)
    assert "at index (1, 40, 3)" in message(one_wrong, exact, baseline=plain)


def test_a_fill_must_be_there_too():
    torch.manual_seed(0)
    actual, exact, plain = scores()
    assert "at index (0, 2, 9)" in message(changed(actual, (0, 2, 9), 0.5), exact, baseline=plain)


@pytest.mark.parametrize("fill", [-100, -1e3, 1e4, -1e6])
def test_a_mask_that_is_added_hides_nothing(fill):
    torch.manual_seed(0)
    scores, mask = torch.randn(3, 48, 48), FUTURE * fill
    assert_close(scores * 1.01 + mask, scores + mask, max_relative_l2=0.02)
    text = message(scores * 1.2 + mask, scores + mask, max_relative_l2=0.02)
    assert f"error without the {3 * FUTURE.sum()} elements of a mask's fill: 0.2 " in text


def right_passes_and_wrong_fails(exact, is_fill, dtype=F32):
    """Wrong is a tenth off, beside fills that are right."""
    right, wrong = exact.to(dtype), exact.where(is_fill, exact * 1.1).to(dtype)
    for criterion in {"baseline": right}, {"max_relative_l2": 0.05, "check_dtype": False}:
        assert_close(right, exact, **criterion)
        text = message(wrong, exact, **criterion)
    assert f"without the {is_fill.expand_as(exact).sum()} elements of a mask's fill: 0.1 " in text


@pytest.mark.parametrize(
    ("fill", "size"), [(1, 1e-4), (-1e-10, 1e-15), (1, 0.2), (-1e9, 2000), (6e4, 1)]
)
@pytest.mark.parametrize("share", [0.0003, 0.05, 0.5, 0.9997])
def test_a_fill_of_any_size_and_share_hides_nothing(fill, size, share):
    torch.manual_seed(0)
    exact, is_fill = torch.randn(300, 400).double() * size, torch.rand(300, 400) < share
    if share * fill**2 > 4 * (1 - share) * size**2:
        right_passes_and_wrong_fails(exact.masked_fill(is_fill, fill), is_fill)
    else:  # it is too little to hide anything
        exact = exact.masked_fill(is_fill, fill)
        assert message(exact.where(is_fill, exact * 1.1), exact, max_relative_l2=0.05)


@pytest.mark.parametrize("fills", [(-1e4, -1e4), (-100, -1e9), (1e9, -1e9), (-15, -1e9)], ids=str)
def test_two_masks_that_are_added_hide_nothing(fills):
    torch.manual_seed(0)
    padding = torch.arange(48) >= 30
    exact = torch.randn(3, 48, 48).double() + FUTURE * fills[0] + padding * fills[1]
    right_passes_and_wrong_fails(exact, exact.abs() > 8)


@pytest.mark.parametrize("fills", [(-1e4, -1.2e4, 9e3), (100, 130, 170, 220, 290)], ids=str)
@pytest.mark.parametrize("share", [0.03, 0.6])
def test_several_fills_of_like_size_hide_nothing(fills, share):
    torch.manual_seed(0)
    values = torch.tensor(fills).double()[torch.randint(len(fills), (100, 100))]
    is_fill = torch.rand(100, 100) < share
    right_passes_and_wrong_fails(values.where(is_fill, torch.randn(100, 100)), is_fill)


@pytest.mark.parametrize("share", [0.0002, 0.002, 0.006, 0.012])
def test_several_fills_that_together_are_rare_hide_nothing(share):
    torch.manual_seed(0)
    values = torch.tensor([-1e4, 1.5e4, -2e4]).double()[torch.randint(3, (200, 200))]
    is_fill = torch.rand(200, 200) < share
    exact = values.where(is_fill, torch.randn(200, 200))
    for criterion in {"baseline": exact.float()}, {"max_relative_l2": 0.05, "check_dtype": False}:
        assert_close(exact.float(), exact, **criterion)
        assert message(exact.where(is_fill, exact * 1.2).float(), exact, **criterion)


@pytest.mark.parametrize("fill", [-15, 20])
def test_a_mild_mask_that_is_added_hides_nothing(fill):
    torch.manual_seed(0)
    right_passes_and_wrong_fails(torch.randn(3, 48, 48).double() + FUTURE * fill, FUTURE)


@pytest.mark.parametrize("count", [1, 5000])
def test_a_fill_hides_no_errors_in_the_only_other_value(count):
    exact = torch.full((200, 200), 0.5)
    exact.view(-1)[-count:] = -1e9
    for criterion in {"baseline": exact}, {"max_relative_l2": 0.05}:
        assert_close(exact * (1 + 1e-7), exact, **criterion)
        assert message(changed(exact, slice(20), 0), exact, **criterion)


def test_the_lowest_float64_hides_nothing():
    torch.manual_seed(0)
    exact = torch.randn(48, 48).double().masked_fill(FUTURE, torch.finfo(torch.float64).min)
    right_passes_and_wrong_fails(exact, FUTURE, torch.float64)


@pytest.mark.parametrize("spread", [0, 20, 1000])
def test_large_values_beside_a_fill_are_judged_by_their_own_size(spread):
    torch.manual_seed(0)
    values = -1000 - spread * torch.rand(48, 48).double()
    exact = values.index_fill(1, torch.tensor(0), 0.5).masked_fill(FUTURE, -1e9)
    actual = exact.where(FUTURE | (exact > 0), exact * 1.001).float()
    assert message(actual, exact, baseline=exact.float())
    assert message(actual, exact, max_relative_l2=1e-5, check_dtype=False)


def test_the_only_value_of_a_tensor_is_no_fill():
    torch.manual_seed(0)
    eye = torch.eye(64)
    assert_close(eye + torch.randn(64, 64) / 1000, eye, max_relative_l2=0.01)
    assert_close(eye + torch.randn(64, 64) / 1e8, eye, baseline=eye)
    assert "fill" not in message(changed(eye, 3, 0), eye, max_relative_l2=0.01)


def test_outliers_that_differ_are_no_fill():
    torch.manual_seed(0)
    x = torch.randn(100, 100)
    x[range(5), range(5)] = torch.tensor([50.0, 80, 130, 210, 340])
    noisy = x + torch.randn(100, 100) / 20
    assert_close(noisy, x, max_relative_l2=1.05 * ((noisy - x).norm() / x.norm()).item())


def test_a_fill_that_is_slightly_off_fails():
    torch.manual_seed(0)
    actual, exact, plain = scores(-1e4, F32)
    assert message(actual.where(~FUTURE, actual * 1.001), exact, baseline=plain)
    assert message(actual.where(~FUTURE, actual * 1.001), exact.float(), max_relative_l2=1e-4)


def test_garbage_fails_in_a_row_that_must_be_zero():
    torch.manual_seed(0)
    exact = changed(F.pad(torch.randn(8, 64), (0, 0, 0, 100)), 0, 1000)
    actual = exact.bfloat16().index_fill(0, torch.tensor(50), 0.5)
    assert "the slice [50, :]" in message(actual, exact, baseline=exact.bfloat16())


def test_large_negative_values_are_no_fill():
    uneven = torch.tensor([-2000, -3000, 0.01])
    assert_close(changed(uneven, 2, 1.1), uneven, max_relative_l2=0.01)
    expected = torch.full((100,), -1e5)
    assert_close(changed(expected, 7, 1.5), expected, max_relative_l2=0.051)


def test_a_coarse_accumulator_fails_by_its_true_ratio_and_no_tolerance_is_blamed():
    torch.manual_seed(0)
    a, b = torch.randn(2, 64, 1024).bfloat16()
    total = torch.zeros(64, 64).bfloat16()
    for x, y in zip(a.float().split(64, 1), b.float().split(64, 1), strict=True):
        total = (total + x @ y.T).bfloat16()
    exact, plain = a.double() @ b.double().T, a @ b.T
    text = message(total, exact, baseline=plain)
    ratio = float(re.search(r"Relative L2 error: \S+ (\S+)x", text)[1])
    assert ratio == pytest.approx(float((total - exact).norm() / (plain - exact).norm()), rel=1e-3)
    assert "too tight" not in text


def quantized(x, dim=None):
    scale = x.abs().amax(dim, keepdim=True) / 127
    return (x / scale).round() * scale


@pytest.mark.parametrize("dim", [None, 0, 1])
@pytest.mark.parametrize(
    "scales",
    [
        torch.ones(128, 1).index_fill(0, torch.tensor(5), 1e-4),
        torch.logspace(-2, 0, 128)[:, None],
        torch.ones(128).index_fill(0, torch.tensor(5), 20),
    ],
    ids=["one small row", "uneven rows", "a large channel"],
)
def test_a_quantizer_passes_just_above_its_relative_l2_error(scales, dim):
    torch.manual_seed(0)
    x = torch.randn(128, 128) * scales
    restored = quantized(x, dim)
    assert_close(restored, x, max_relative_l2=1.05 * ((restored - x).norm() / x.norm()).item())


@pytest.mark.parametrize("index", [5, slice(1, None)])
def test_a_huge_row_hides_no_wrong_rows_from_max_relative_l2(index):
    torch.manual_seed(0)
    x = changed(torch.randn(64, 128), 0, 1e4)
    assert_close(quantized(x, 1), x, max_relative_l2=0.01)
    text = message(changed(quantized(x, 1), index, 0), x, max_relative_l2=0.01)
    assert re.search(r"Relative error in the slice \[\d+, :\]: (1|0\.9\d+) ", text)


def test_a_huge_row_hides_no_moderate_error_in_all_others():
    torch.manual_seed(0)
    x = changed(torch.randn(64, 128), 0, 1e4)
    wrong = changed(quantized(x, 1), slice(1, None), 1.3)
    assert "with each slice given the same weight: 0.2" in message(wrong, x, max_relative_l2=0.05)


def test_int4_in_groups_passes_though_it_wipes_out_the_neighbours_of_large_channels():
    torch.manual_seed(0)
    groups = changed(torch.randn(64, 256), (slice(None), slice(None, None, 64)), 20).view(-1, 32)
    scale = groups.abs().amax(1, keepdim=True) / 7
    x, restored = groups.view(64, 256), ((groups / scale).round() * scale).view(64, 256)
    assert_close(restored, x, max_relative_l2=1.05 * ((restored - x).norm() / x.norm()).item())


def test_values_worse_than_zeros_fail_max_relative_l2_with_a_large_one_in_every_slice():
    torch.manual_seed(0)
    large, small = torch.linspace(1000, 4000, 64).diag(), torch.randn(64, 64)
    assert "Median relative error where" in message(
        large - small, large + small, max_relative_l2=0.02
    )
