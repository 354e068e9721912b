"""check_numeric_gradient where differences are hard: few bits, kinks, edges and many elements."""

import pytest
import torch
import torch.nn.functional as F
from support.gradients import altered, outcome, scaled

from torchclose.testing import check_numeric_gradient

NARROW = [torch.bfloat16, torch.float16, torch.float32]


def kernel(fn, dtype):
    """`fn` as a kernel that takes one dtype, and whose inside is out of sight."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            if x.dtype != dtype:
                raise TypeError(f"takes {dtype} only")
            ctx.save_for_backward(x)
            return fn(x.view(torch.uint8).view(dtype))

        @staticmethod
        def backward(ctx, gradient):
            return torch.autograd.functional.vjp(fn, *ctx.saved_tensors, gradient)[1]

    return Kernel.apply


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("factor", [0, -1, 2])
@pytest.mark.parametrize("only_in_dtype", [False, True])
def test_a_loss_in_few_bits(dtype, factor, only_in_dtype):
    logits, labels = torch.randn(4, 5).to(dtype), torch.randint(5, (4,))

    def fault(gradient):
        return gradient * factor if gradient.dtype == dtype or not only_in_dtype else gradient

    check_numeric_gradient(lambda x: F.cross_entropy(x, labels), logits)
    assert outcome(lambda x: F.cross_entropy(altered(x, fault), labels), logits) == "blamed"


@pytest.mark.parametrize("dtype", [*NARROW, torch.float64], ids=str)
@pytest.mark.parametrize("inner", [torch.bfloat16, torch.float32], ids=str)
def test_casts_inside(dtype, inner):
    def norm(x):
        return (x.to(inner) * x.to(inner).square().mean().rsqrt()).to(x.dtype)

    x = torch.randn(6).to(dtype)
    check_numeric_gradient(norm, x)
    assert outcome(lambda x: norm(scaled(x, 2)), x) == "blamed"


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("fast_mode", [False, True])
def test_a_backward_that_is_slightly_wrong_in_float64_fails_in_every_dtype(dtype, fast_mode):
    x = torch.randn(2, 9).to(dtype)
    check_numeric_gradient(lambda x: x.var(-1), x, fast_mode=fast_mode)
    with pytest.raises(AssertionError, match="wrong in float64 too"):
        check_numeric_gradient(lambda x: scaled(x, 128 / 127).var(-1), x, fast_mode=fast_mode)


@pytest.mark.parametrize(
    ("dtype", "factor"), [(torch.bfloat16, 1.09), (torch.float16, 1.02), (torch.float32, 1.005)]
)
@pytest.mark.parametrize("fast_mode", [False, True])
def test_a_factor_that_only_the_narrow_backward_has(dtype, factor, fast_mode):
    def fn(x):
        return altered(x, lambda g: g * factor if g.dtype == dtype else g).tanh().softmax(-1)

    assert outcome(fn, torch.randn(2, 9).to(dtype), fast_mode=fast_mode) == "blamed"


def test_a_backward_that_rounds_out_of_sight_is_not_taken_for_a_wrong_one():
    def rounded(gradient):
        values = torch.tensor(gradient.tolist(), dtype=torch.bfloat16).tolist()
        return torch.tensor(values, dtype=gradient.dtype)

    x = torch.randn(8).bfloat16()
    check_numeric_gradient(lambda x: altered(x, rounded).sin(), x)
    assert outcome(lambda x: altered(scaled(x, 1.2), rounded).sin(), x) == "blamed"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("error", "expected"), [(0.0099, "passed"), (0.0101, "blamed")])
def test_a_given_atol_holds_for_each_entry_of_the_jacobian(dtype, error, expected):
    x, options = torch.linspace(1, 2, 3, dtype=dtype), {"rtol": 0, "atol": 0.01}
    for errors in (*torch.eye(3, dtype=dtype) * error, torch.full_like(x, error)):
        fn = lambda x, errors=errors: altered(x, (1 + errors).mul).repeat(30)  # noqa: E731
        assert outcome(fn, x, **options) == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_no_message_offers_an_atol(dtype):
    def drops_repeats(x):
        return torch.cat([x, x[:1].detach()]).sum()

    with pytest.raises(AssertionError) as failure:
        check_numeric_gradient(drops_repeats, torch.randn(40).to(dtype))
    assert "atol" not in str(failure.value)


@pytest.mark.slow
def test_a_model_under_autocast():
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
    x, labels = torch.randn(5, 4), torch.randint(3, (5,))
    with torch.autocast("cpu"):
        for factor, expected in ((1, "passed"), (2, "blamed")):
            fn = lambda _, k=factor: F.cross_entropy(scaled(model(x), k), labels)  # noqa: E731
            assert outcome(fn, model[0].weight) == expected


def tf32(x):
    return (x.contiguous().view(torch.int32) & -(1 << 13)).view(torch.float32)


class Tf32Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return tf32(x) @ tf32(y) if x.dtype == torch.float32 else x @ y

    @staticmethod
    def backward(ctx, gradient):
        x, y = ctx.saved_tensors
        return Tf32Product.apply(gradient, y.T), Tf32Product.apply(x.T, gradient)


def test_tf32():
    inputs = [torch.randn(3, 4), torch.randn(4, 3)]
    check_numeric_gradient(lambda x, y: Tf32Product.apply(x, y).sin(), inputs)
    assert outcome(lambda x, y: Tf32Product.apply(scaled(x, 2), y), inputs) == "blamed"


def test_reduced_matmul_precision_is_named():
    torch.set_float32_matmul_precision("medium")
    try:
        with pytest.raises(AssertionError, match="TF32"):
            check_numeric_gradient(lambda x: scaled(x, 2) @ x, torch.randn(3, 3))
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("fn", [torch.sin, torch.relu, lambda x: x.softmax(0)])
def test_a_kernel_for_one_dtype(fn, dtype):
    x, fn = torch.randn(6).to(dtype), kernel(fn, dtype)
    check_numeric_gradient(fn, x)
    for factor in (0, 2):
        assert outcome(lambda x, factor=factor: fn(scaled(x, factor)), x) == "blamed"


@pytest.mark.parametrize("fn", [lambda x: x.var(), lambda x: (20 * x).sin(), torch.relu])
def test_a_small_factor_in_a_kernel_for_float32_alone(fn):
    x, fn = torch.randn(6), kernel(fn, torch.float32)
    check_numeric_gradient(fn, x)
    with pytest.raises(AssertionError, match=r"about 1\.00[789] times numeric"):
        check_numeric_gradient(lambda x: fn(scaled(x, 128 / 127)), x)


@pytest.mark.parametrize("factor", [0, 1, 2])
@pytest.mark.parametrize(
    "fn", [lambda x: x.mean() + 300, lambda x: torch.cat([x[:2] + 999, x[2:]])]
)
def test_too_few_bits_are_named(fn, factor):
    fn = kernel(fn, torch.bfloat16)
    with pytest.raises(RuntimeError, match=r"(?s)cannot tell.*rounded.*takes torch.bfloat16 only"):
        check_numeric_gradient(
            lambda x: fn(torch.cat([scaled(x[:2], factor), x[2:]])), torch.randn(6).bfloat16()
        )


def test_a_function_that_varies_is_not_blamed():
    noise = iter(torch.randn(10_000, 4).tolist())
    x = torch.randn(4, dtype=torch.float64)
    assert outcome(lambda x: x + torch.tensor(next(noise)), x) == "refused"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("fn", "values"),
    [
        (torch.relu, [1e-9, -1e-9, 3e-7, 1]),
        (torch.log, [1e-12, 1e-3, 1]),
        (torch.reciprocal, [1e-12, -1e-7, 1]),
        (torch.acos, [1 - 2e-7, 0.5]),
        (lambda x: F.binary_cross_entropy(x, torch.zeros_like(x)), [1 - 2e-7, 0.5]),
        (torch.sin, [1e7, 1e-20]),
        (torch.square, [1e15, 3e15]),
        (torch.exp, [1e-30, 2e-30]),
        (lambda x: 1e-20 * x.sin(), [1, 2]),
        (lambda x: x + 1e9, [1, 2]),
    ],
)
def test_steps_suit_the_place(fn, values, dtype):
    x = torch.tensor(values, dtype=dtype)
    check_numeric_gradient(fn, x)
    for factor in (0, 2):
        assert outcome(lambda x, factor=factor: fn(scaled(x, factor)), x) == "blamed"


def test_on_a_kink_or_an_edge():
    x = torch.tensor([1.0, 0.0])
    check_numeric_gradient(torch.relu, x)
    check_numeric_gradient(torch.abs, x.double())
    assert outcome(lambda x: scaled(x, 2).relu(), x) == "blamed"
    for fn, y, cause in (
        (torch.relu, x.double(), "kink"),
        (torch.sign, x, "jump"),
        (torch.sqrt, x, "edge of its domain"),
    ):
        with pytest.raises(RuntimeError, match=rf"cannot tell .* at index \(1,\).*{cause}"):
            check_numeric_gradient(fn, y)


def test_a_gradient_that_rounds_to_zero_is_not_passed_or_blamed():
    assert outcome(torch.sigmoid, torch.tensor([9.0, 10.0], dtype=torch.bfloat16)) == "refused"


def wrong_at(index, only_in=None):
    def fault(gradient):
        gradient = gradient.clone()
        gradient[index] *= 2 if only_in in (None, gradient.dtype) else 1
        return gradient

    return lambda x: altered(x, fault)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "fn",
    [torch.relu, lambda x: x.square().mean(), lambda x: F.layer_norm(x, x.shape[1:])],
    ids=["relu", "mean", "layer norm"],
)
def test_fast_mode_names_one_wrong_element(fn, dtype):
    x = torch.randn(40, 50).to(dtype)
    x[17, 31] = 1.5
    check_numeric_gradient(fn, x, fast_mode=True)
    for fault in (wrong_at((17, 31)), wrong_at((17, 31), only_in=dtype)):
        with pytest.raises(AssertionError, match=r"(?s)^The gradient of input 0 .*\(17, 31\)"):
            check_numeric_gradient(lambda x, fault=fault: fn(fault(x)), x, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("factor", [0, 2, torch.nan])
def test_fast_mode_on_a_gradient_that_is_all_wrong(dtype, factor):
    x = torch.randn(500).to(dtype)
    assert outcome(lambda x: scaled(x, factor).sin().sum(), x, fast_mode=True) == "blamed"


def test_fast_mode_does_not_pass_what_could_hide_a_wrong_element():
    fn, x = kernel(torch.sin, torch.bfloat16), torch.randn(5000).bfloat16()
    assert outcome(lambda x: fn(wrong_at(77)(x)), x, fast_mode=True) != "passed"
    assert outcome(lambda x: fn(scaled(x, 2)), x, fast_mode=True) == "blamed"
    assert outcome(lambda x: fn(wrong_at(77)(x)), x, fast_mode=True, atol=0.2) != "passed"


def test_fast_mode_on_a_million_elements():
    calls = []

    def fn(x):
        calls.append(None)
        return wrong_at(765_432)(x).square().sum()

    x = torch.rand(10**6, dtype=torch.float64) + 1
    with pytest.raises(AssertionError, match=r"at index \(765432,\)"):
        check_numeric_gradient(fn, x, fast_mode=True)
    assert len(calls) < 200


def test_a_failure_counts_no_element_that_a_kink_excuses():
    x = torch.tensor([[1.0, 0.0], [2.0, 3.0]])
    with pytest.raises(
        AssertionError, match=r"(?s)Mismatched elements: 3 / 3 .*at index \(\d, \d\)"
    ):
        check_numeric_gradient(lambda x: (scaled(x, 2) + 3 * x.relu()).sum(), x)
