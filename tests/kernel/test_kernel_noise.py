"""check_kernel judges each element by its own measured noise."""

import re

import pytest
import torch
import torch.nn.functional as F
from support.kernels import failed_checks

from torchclose.testing import check_kernel

QUICK = ("layouts", "range", "memory", "repeat", "overlap")
DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def failure(kernel, reference, args, **options):
    return "\n".join(failed_checks(kernel, reference, args, **{"skip": QUICK} | options).values())


def layer(x, w):
    return F.silu(x) @ w


def rounded_once(function):
    """The best that a kernel can be, whichever of PyTorch's kernels run."""
    return lambda *args: function(*(x.double() for x in args)).to(args[0].dtype)


def with_rows(function, rows, change):
    def kernel(*args):
        out = function(*args).clone()
        out[rows] = change(out[rows])
        return out

    return kernel


def beside_a_fill(fill):
    hidden = torch.ones(40, 48, dtype=torch.bool).triu(6)
    return lambda function: lambda x, w: function(x, w).masked_fill(hidden, fill)


def times(factor):
    return lambda function: lambda x, w: function(x, w) * factor


def with_a_huge_row(function):
    return with_rows(function, 30, lambda row: row * 2.0**9)


CHANGES = {
    "as it is": times(1),
    "negated": times(-1),
    "scaled up": times(2.0**8),
    "scaled down": times(2.0**-6),
    "a fill of -1e4": beside_a_fill(-1e4),
    "a fill of 6e4": beside_a_fill(6e4),
    "a fill of -inf": beside_a_fill(-torch.inf),
    "a huge row": with_a_huge_row,
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("change", CHANGES)
def test_a_verdict_does_not_depend_on_sign_scale_fills_or_outliers(change, dtype):
    args, changed = (torch.randn(40, 24).to(dtype), torch.randn(24, 48).to(dtype)), CHANGES[change]
    right = rounded_once(layer)
    wrong = with_rows(right, 20, lambda row: row * (1 + 100 * torch.finfo(dtype).eps))
    assert not failure(changed(right), changed(layer), args)
    assert "output 0 is wrong" in failure(changed(wrong), changed(layer), args)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.bfloat16, 1e-3), (torch.float32, 1e-12), (torch.float64, 1e-200)],
    ids=str,
)
def test_a_small_row_counts(dtype, size):
    x, w = torch.randn(40, 24, dtype=torch.float64), torch.randn(24, 48).to(dtype)
    x[7] *= size
    args = x.to(dtype), w
    assert not failure(rounded_once(layer), layer, args)
    assert "actual is zero" in failure(with_rows(layer, 7, torch.zeros_like), layer, args)


def test_a_single_number_has_a_tighter_limit_than_the_worst_of_many():
    def loss(count):
        return lambda x: (x.float().square().sum() / count).bfloat16()

    x = torch.randn(32, 8).bfloat16()
    assert not failure(rounded_once(lambda x: x.square().mean()), loss(256), x)
    assert "is wrong" in failure(loss(248), loss(256), x)


def test_a_nan_that_is_swallowed():
    x = torch.tensor([1.0, torch.nan, -1.0])
    text = failure(lambda x: x.where(x > 0, 0), torch.relu, x)
    assert "a NaN or an infinity does not match" in text.lower().replace("nan", "NaN")
    assert "baseline_factor" not in text


def test_the_same_call_gives_the_same_words():
    args = torch.randn(2, 32, 32).bfloat16().unbind()
    first, second = (failure(times(1.02)(layer), layer, args) for _ in range(2))
    assert first == second != ""


def test_a_sum_in_16_bits_is_imprecise_and_the_offered_factor_accepts_it():
    def kernel(a, b):
        total = a.new_zeros(len(a), b.shape[1])
        for k in range(len(b)):
            total += a[:, k, None] * b[k]
        return total

    args = torch.randn(16, 128).half(), torch.randn(128, 16).half()
    text = failure(kernel, torch.matmul, args, skip=("layouts", "memory"))
    assert "is right but imprecise: far noisier than its dtype requires" in text
    factor = float(re.search(r"baseline_factor=(\d+)", text)[1])
    check_kernel(kernel, torch.matmul, args, skip=("layouts", "memory"), baseline_factor=factor)


def test_no_factor_is_offered_for_a_gross_error():
    args = torch.randn(2, 32, 32).unbind()
    for kernel in times(1.05)(layer), lambda x, w: torch.randn_like(x):
        text = failure(kernel, layer, args)
        assert "is wrong" in text and "baseline_factor" not in text


def test_a_less_stable_formula_passes():
    def kernel(x, gate):
        total = gate.cumsum(0)
        future = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
        return (total[:, None] - total).masked_fill(future, -torch.inf).exp() @ x

    def recurrence(x, gate):
        rows = [x[0]]
        for row, g in zip(x[1:], gate[1:], strict=True):
            rows.append(rows[-1] * g.exp() + row)
        return torch.stack(rows)

    assert not failure(kernel, recurrence, (torch.randn(32, 32), F.logsigmoid(torch.randn(32))))


def test_a_bug_that_needs_just_these_values_gets_no_second_chance():
    x = torch.randn(32, 32)
    kernel = lambda y: y.exp().where(y != x[3, 4], 5.0)  # noqa: E731
    assert "output 0 is wrong" in failure(kernel, torch.exp, x)


def test_a_float32_result_of_a_16_bit_kernel():
    def state(k, v, dtype):
        return (k.float() * 0.97).to(dtype).float().T @ v.float()

    def reference(k, v):
        return state(k, v, torch.float32)

    args = torch.randn(2, 70, 32).half().unbind()
    assert not failure(lambda k, v: state(k, v, torch.float16), reference, args)
    assert failure(lambda k, v: 1.005 * reference(k, v), reference, args)


def test_what_the_reference_keeps_in_float32_stays_strict():
    def rotated(dtype):
        return lambda x, positions: (x * (positions * 0.37).to(dtype).cos()[:, None]).to(x.dtype)

    args = torch.randn(64, 32).bfloat16(), torch.arange(64.0) + 500
    assert "is wrong" in failure(rotated(torch.bfloat16), rotated(torch.float32), args)


def test_tf32_is_allowed_where_the_reference_allows_it():
    def kernel(a, b):
        return a.half().float() @ b.half().float()

    def reference(a, b):
        torch.backends.mkldnn.matmul.fp32_precision = "tf32"
        return a @ b

    args = torch.randn(2, 32, 32).unbind()
    assert "imprecise" in failure(kernel, torch.matmul, args)
    assert not failure(kernel, reference, args)


def quantizer(dtype, top, scaled, rounded=torch.round):
    def quantize(x):
        values = scaled(x.float(), x.float().abs().amax(-1, keepdim=True), top)
        return (values if dtype.is_floating_point else rounded(values)).to(dtype)

    return quantize


def dividing(x, amax, top):
    return x / (amax / top)


def multiplying(x, amax, top):
    return x * (top / amax)


def test_a_quantizer_may_take_either_side_of_a_tie():
    x = torch.randn(128, 256).bfloat16()
    kernel, reference = (quantizer(torch.int8, 127, way) for way in (multiplying, dividing))
    assert not torch.equal(kernel(x), reference(x))
    assert not failure(kernel, reference, x)
    assert "is wrong" in failure(quantizer(torch.int8, 127, dividing, torch.trunc), reference, x)
    off = quantizer(torch.int8, 127, lambda x, amax, top: x * (126 / amax))
    assert "is wrong" in failure(off, reference, x[:16])
    as_floats = [lambda x, f=f: f(x).float() / 127 for f in (kernel, reference)]
    assert not failure(*as_floats, x)


def test_float8_codes():
    def truncating(x):
        return (x.float().view(torch.int32) & -(1 << 20)).view(torch.float32).to(dtype)

    x, dtype = torch.randn(64, 256).bfloat16(), torch.float8_e4m3fn
    assert not failure(quantizer(dtype, 440, multiplying), quantizer(dtype, 440, dividing), x)
    assert failure(truncating, lambda x: x.to(dtype), x)


@pytest.mark.parametrize("scores", [torch.clone, lambda x: x.float().softmax(-1)])
def test_a_top_k_may_choose_among_equal_scores(scores):
    def last_of_equals(x):
        order = x.flip(-1).sort(descending=True, stable=True).indices
        return (x.shape[-1] - 1 - order).int()

    def reference(x):
        return scores(x).sort(descending=True, stable=True).indices[:, :4].int()

    x = (torch.randn(32, 64) * 2).round().bfloat16()
    assert not torch.equal(last_of_equals(x)[:, :4], reference(x))
    assert not failure(lambda x: last_of_equals(x)[:, :4], reference, x)
    assert "is wrong" in failure(lambda x: last_of_equals(x)[:, 1:5], reference, x)
    assert "is wrong" in failure(lambda x: last_of_equals(x)[:, :4] + 64, reference, x)
    x = torch.ones(8, 64).bfloat16()
    assert "An index is repeated" in failure(lambda x: reference(x)[:, [0, 1, 2, 2]], reference, x)


def test_a_whole_stable_sort_has_one_answer():
    def reversing(x):
        return 31 - x.flip(-1).argsort(dim=-1, stable=True)

    x = torch.randn(4, 32).round()
    assert failure(reversing, lambda x: x.argsort(dim=-1, stable=True), x)
    assert not failure(reversing, lambda x: x.argsort(dim=-1), x)


def test_a_choice_between_raw_scores_is_exact():
    x = torch.zeros(4, 8).bfloat16()
    x[:, 2], x[:, 5] = 1, 1 + 2**-7
    assert "is wrong" in failure(lambda x: torch.full((4,), 2), lambda x: x.argmax(1), x)


def test_no_pass_where_doing_nothing_would_pass():
    def step(p, grad):
        p.add_(grad, alpha=-1e-6)

    args = (torch.rand(256) + 1).bfloat16(), torch.randn(256).bfloat16()
    assert "its old contents would pass" in failure(step, step, args, mutates=(0,))

    def variance(x):
        return (x * x).mean(1) - x.mean(1) ** 2

    x = (100 + torch.randn(64, 256) / 2).bfloat16()
    assert "zeros would pass" in failure(lambda x: 0 * x[:, 0], variance, x)
    assert not failure(rounded_once(variance), variance, x)


def test_a_result_that_is_zero_in_truth_needs_no_power():
    def centred(x):
        return (x - x.mean(1, True)).sum(1)

    assert not failure(lambda x: 0 * x[:, 0], centred, torch.randn(16, 48))


def test_a_fill_from_finfo():
    def masked(fill):
        return lambda x: (x * 3).masked_fill(x < 0, fill or torch.finfo(x.dtype).min)

    x = torch.randn(32, 32)
    assert not failure(masked(torch.finfo(torch.float32).min), masked(None), x)
    assert "is wrong" in failure(masked(-1.0), masked(None), x)


def test_complex_values_and_random_draws():
    def reference(x):
        return x * x * torch.rand(x.shape)

    x = torch.randn(16, 40, dtype=torch.complex64, requires_grad=True)
    check_kernel(lambda x: torch.rand(x.shape) * x * x, reference, x, skip="layouts")
    assert "is wrong" in failure(lambda x: reference(x) * (1 + 1e-4j), reference, x)


def test_the_noise_passes_through_a_sparse_tensor():
    def reference(x, w):
        return torch.sparse.mm(x.relu().to_sparse(), w) + layer(x, w)

    args = torch.randn(2, 32, 32).unbind()
    assert not failure(rounded_once(lambda x, w: x.relu() @ w + layer(x, w)), reference, args)


def test_an_optimizer_that_works_in_place(device):
    def adam(correction):
        def step(p, grad, m, v):
            m.lerp_(grad, 0.1)
            v.mul_(0.99).addcmul_(grad, grad, value=0.01)
            p.addcdiv_(m, v.sqrt() + 1e-8, value=-0.1 * correction)

        return step

    def fused(p, grad, m, v):
        m.copy_(0.9 * m + 0.1 * grad)
        v.copy_(0.99 * v + 0.01 * grad * grad)
        p.copy_(p - m / (v.sqrt() + 1e-8) / 10)

    args = [x.to(device) for x in (*torch.randn(3, 500), torch.rand(500))]
    assert not failure(fused, adam(1), args, mutates=("p", "m", "v"))
    assert "'p', after the call, is wrong" in failure(adam(1.01), adam(1), args, mutates=(0, 2, 3))


def test_memory_does_not_grow_with_the_noisy_runs(monkeypatch):
    import gc

    from torchclose._core.judge import noise

    def most_alive(runs):
        counts = []

        def reference(x):
            live = (y for y in gc.get_objects() if type(y) is torch.Tensor)
            counts.append(sum(y.shape == (7, 41) for y in live))
            return x.exp()

        monkeypatch.setattr(noise, "RUNS", runs)
        check_kernel(torch.exp, reference, torch.randn(7, 41), skip=QUICK)
        return max(counts)

    assert most_alive(8) <= most_alive(3)
