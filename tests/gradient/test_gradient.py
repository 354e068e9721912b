"""check_numeric_gradient: how `fn` reaches its inputs, what it returns, and what is left behind."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.gradients import altered, outcome, scaled

from torchclose.testing import check_numeric_gradient

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def leaf(*shape, dtype=torch.float64):
    return torch.randn(*shape, dtype=dtype, requires_grad=True)


FUNCTIONS = {
    "matmul": lambda x, y: x @ y.T,
    "softmax": lambda x, y: (x * y).softmax(-1),
    "layer norm": lambda x, y: F.layer_norm(x, (3,), y[0], y[1]),
    "several outputs": lambda x, y: {"sum": (x + y).tanh().sum(), "rest": [x.sin(), y.argmax()]},
    "mean": lambda x, y: F.mse_loss(x, y),
    "dropout": lambda x, y: F.dropout(x, 0.5) * y,
    "fused dropout": lambda x, y: (torch.native_dropout(x, 0.5, True)[0] * y).sum(),
    "sampling": lambda x, y: (x + y.exp() * torch.randn_like(x)).square().mean(),
    "in place": lambda x, y: x.mul_(2) + y,
    "masked": lambda x, y: x.masked_fill(y > 0.125, -torch.inf) + 100,
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_common_functions(name, dtype):
    fn, inputs = FUNCTIONS[name], list(torch.randn(2, 2, 3, dtype=dtype))
    check_numeric_gradient(fn, inputs)
    assert outcome(lambda x, y: fn(scaled(x, 2), y), inputs) == "blamed"


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("matmul", torch.bfloat16), ("dropout", torch.float16), ("sampling", torch.float32)],
    ids=str,
)
def test_on_a_device(device, name, dtype):
    fn, inputs = FUNCTIONS[name], list(torch.randn(2, 1, 3, dtype=dtype, device=device))
    check_numeric_gradient(fn, inputs)
    assert outcome(lambda x, y: fn(scaled(x, 2), y), inputs) == "blamed"


@pytest.mark.parametrize("dtype", [*DTYPES, torch.complex64], ids=str)
@pytest.mark.parametrize("scale", [1, 1e-3])
def test_the_wrong_input_is_named(dtype, scale):
    with pytest.raises(AssertionError, match=r"^The gradient of input 1 is wrong"):
        check_numeric_gradient(
            lambda x, y: x * scaled(y, 1.25) * scale, list(torch.randn(2, 2, 3, dtype=dtype))
        )


def test_tensors_inside_lists_and_dicts_are_checked_and_named():
    def fn(scale, parts, factor):
        return (parts["a"] + parts["b"][0] * scaled(parts["b"][1], factor)) * scale

    inputs = [leaf(1), {"a": leaf(2), "b": (leaf(2), leaf(2))}]
    check_numeric_gradient(fn, [*inputs, 1])
    with pytest.raises(
        AssertionError, match=r"^The gradient of input 1 is wrong in item \['b'\]\[1"
    ):
        check_numeric_gradient(fn, [*inputs, 2])


def by_closure(k, dtype):
    x = leaf(3, dtype=dtype)
    return lambda _: k(x).sin(), [x]


def by_closure_and_argument(k, dtype):
    x = leaf(3, dtype=dtype)
    return lambda y: k(x) * y, [x]


def by_an_earlier_view(k, dtype):
    x = leaf(2, 3, dtype=dtype)
    view = x.T[1:]
    return lambda _: k(view).sin(), [x]


def by_module(k, dtype):
    layer, x = torch.nn.Linear(3, 2, dtype=dtype), torch.randn(2, 3, dtype=dtype)
    return lambda *_: k(layer(x)).tanh(), list(layer.parameters())


def twice(k, dtype):
    x = leaf(3, dtype=dtype)
    return lambda a, b: k(a) * b if a is b else a, [x, x]


def with_a_history(k, dtype):
    return lambda x: k(x).sin(), [leaf(3, dtype=dtype).exp()]


def with_gaps(k, dtype):
    x = torch.randn(4, 6, dtype=dtype)[::2, 1::2].requires_grad_()
    return lambda x: x.sin() if x.is_contiguous() else k(x).sin(), [x]


def through_numpy(k, dtype):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            return torch.tensor(np.multiply(weight.tolist(), 3), dtype=weight.dtype)

        @staticmethod
        def backward(ctx, gradient):
            return 3 * gradient

    weight = leaf(3, dtype=dtype)
    return lambda _: k(Scale.apply(weight)) + weight, [weight]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "make",
    [
        by_closure,
        by_closure_and_argument,
        by_an_earlier_view,
        by_module,
        twice,
        with_a_history,
        with_gaps,
        through_numpy,
    ],
)
def test_ways_to_reach_an_input(make, dtype):
    for factor, expected in ((1, "passed"), (2, "blamed")):
        fn, inputs = make(lambda x, factor=factor: scaled(x, factor), dtype)
        assert outcome(fn, inputs) == expected
        if dtype == torch.float64:
            assert torch.autograd.gradcheck(fn, inputs, raise_exception=False) == (factor == 1)


class WithStatistic(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        peak = x.max()
        ctx.mark_non_differentiable(peak)
        return x.clone(), peak

    @staticmethod
    def backward(ctx, gradient, _):
        return gradient


AGAINST_GRADCHECK = {
    "a statistic": WithStatistic.apply,
    "a detached output": lambda x: (x.sin(), x.detach(), x.argmax()),
    "all detached": lambda x: x.detach().sin(),
    "constant": lambda x: torch.ones(2, dtype=x.dtype),
    "zero": lambda x: x * 0,
    "zero by cancellation": lambda x: x.softmax(0).sum(),
    "a trace of rounding": lambda x: scaled(x, 1 + 1e-13) - x,
    "steps": lambda x: x.floor(),
    "steps with a slope": lambda x: x + (x.floor() - x).detach(),
    "within rtol": lambda x: scaled(x, 1.0005).sin(),
    "beyond rtol": lambda x: scaled(x, 1.002) * 3,
    "small inputs' share": lambda x: 1e6 * x[:2].sum() + scaled(x[2:], 2).sum(),
    "small outputs' share": lambda x: torch.cat([1e6 * x, scaled(x, 2)]),
    "one of many outputs": lambda x: torch.cat([1e6 * x.repeat(300), scaled(x[:1], 2)]),
    "errors that cancel": lambda x: torch.stack([scaled(x, 1.5), scaled(x, 0.5)]),
    "permuted": lambda x: altered(x, lambda g: g.flip(0)),
    "cotangent ignored": lambda x: altered(x, torch.ones_like),
    "NaN from a branch not taken": lambda x: x.where(x < 9, (x - 9).sqrt()),
    "steep": lambda x: (1000 * x).sin(),
    "offset": lambda x: x + 1e4,
    "complex outputs": lambda x: torch.fft.fft(x),
    "conjugate missing": lambda x: altered(torch.fft.fft(x), torch.conj_physical),
    "autograd inside": lambda x: torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0],
}


@pytest.mark.parametrize("name", AGAINST_GRADCHECK)
def test_the_verdict_is_gradchecks(name):
    fn, x = AGAINST_GRADCHECK[name], leaf(4)
    right = torch.autograd.gradcheck(fn, [x], raise_exception=False, check_undefined_grad=False)
    assert outcome(fn, [x]) == ("passed" if right else "blamed")


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
@pytest.mark.parametrize("fn", [torch.exp, torch.abs, lambda z: z * z.conj() + z.imag])
def test_complex_inputs(fn, dtype):
    for z in (leaf(3, dtype=dtype), torch.randn(3, dtype=dtype).conj().requires_grad_()):
        check_numeric_gradient(fn, z)
        assert outcome(lambda z: fn(altered(z, torch.conj_physical)), z) == "blamed"


SPARSE = {
    "coo": lambda x: x.to_sparse(),
    "hybrid": lambda x: x.to_sparse(1),
    "uncoalesced": lambda x: torch.sparse_coo_tensor(
        [[3, 0, 3], [1, 2, 1]], x[0, 1:] + 1, x.shape, check_invariants=True
    ),
    "csr": lambda x: x.to_sparse_csr(),
    "csc": lambda x: x.to_sparse_csc(),
    "bsr": lambda x: x.to_sparse_bsr((2, 2)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("layout", SPARSE)
def test_sparse_inputs(layout, dtype):
    x = SPARSE[layout](torch.randn(4, 4, dtype=dtype).triu(2)).requires_grad_()
    for fn in (lambda x: x.to_dense().sin(), lambda _: x.to_dense().sin()):
        check_numeric_gradient(fn, [x])
        assert outcome(lambda x, fn=fn: scaled(fn(x), 2), [x]) == "blamed"


def test_a_sparse_gradient_of_a_dense_input():
    check_numeric_gradient(
        lambda w: F.embedding(torch.tensor([2, 0, 2]), w, sparse=True), leaf(3, 2)
    )


@pytest.mark.parametrize("overlap", [lambda x: x.expand(2, 4), lambda x: x.unfold(0, 3, 1)])
def test_an_input_that_overlaps_itself(overlap):
    x = overlap(leaf(4))
    check_numeric_gradient(torch.sin, x)
    assert outcome(lambda x: scaled(x, 2).sin(), x) == "blamed"
    for factor, expected in ((1, "passed"), (2, "blamed")):
        assert outcome(lambda y, k=factor: scaled(x, k) * y, x) == expected
        assert outcome(lambda _, k=factor: scaled(x, k), x) == expected


def test_inputs_that_share_memory():
    x = torch.randn(3, 3, dtype=torch.float64)
    check_numeric_gradient(torch.mul, [x, x.T])
    inputs = [x.requires_grad_(), x.detach()]
    assert not torch.autograd.gradcheck(torch.mul, inputs, raise_exception=False)
    with pytest.raises(AssertionError, match="same memory as input 1"):
        check_numeric_gradient(torch.mul, inputs)


def test_inference_mode():
    outside = torch.randn(3)
    with torch.inference_mode():
        inputs = [outside, torch.randn(3)]
        check_numeric_gradient(torch.mul, inputs)
        assert outcome(lambda x, y: x * scaled(y, 2), inputs) == "blamed"
        assert outcome(lambda x, _: x + scaled(inputs[1], 2), inputs) == "refused"
    with pytest.raises(AssertionError, match="inference mode"):
        check_numeric_gradient(torch.inference_mode()(torch.sin), outside)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("fails_at", [None, 1, 4, 20])
def test_a_check_leaves_no_trace(dtype, fails_at):
    layer, calls = torch.nn.Linear(3, 2, dtype=dtype), []
    x = torch.randn(3, 5, dtype=dtype).T.requires_grad_()
    y, counter = leaf(2, dtype=dtype) * 2, torch.zeros(1)
    y.retain_grad()
    x.grad = torch.ones_like(x)
    before, state = [x.detach().clone(), y.detach().clone()], torch.get_rng_state()

    def fn(x, y, counter, p):
        result = F.dropout(layer(x.mul_(2)), p) * y * counter.add_(1)
        calls.append(None)
        if fails_at and len(calls) >= fails_at:
            raise KeyError("from fn")
        return result

    with torch.no_grad():
        if fails_at:
            with pytest.raises(KeyError, match="from fn"):
                check_numeric_gradient(fn, [x, y, counter, 0.5])
        else:
            check_numeric_gradient(fn, [x, y, counter, 0.5])
    assert torch.equal(x, before[0]) and torch.equal(y, before[1]) and counter == 0
    assert x._version == y._version == counter._version == 0
    assert (x.grad == 1).all() and y.grad is None and layer.weight.grad is None
    assert torch.equal(torch.get_rng_state(), state)


def test_inputs_that_did_not_require_grad_still_do_not():
    x = torch.randn(3)
    assert outcome(lambda _: scaled(x, 2), [x]) == "blamed"
    assert not x.requires_grad


def test_explicit_arguments():
    seen, x = set(), torch.ones(1, dtype=torch.float64)
    check_numeric_gradient(lambda x: seen.add(x.item()) or x, x, numeric_eps=0.25)
    assert seen == {0.75, 1, 1.25}
    with pytest.raises(AssertionError, match=r"numeric_eps=0\.5"):
        check_numeric_gradient(lambda x: x**3, x, numeric_eps=0.5)
    for dtype in DTYPES:
        fn, y = lambda x: scaled(x, 1.5), x.to(dtype)
        assert outcome(fn, y, rtol=0.6) == outcome(fn, y, rtol=0, atol=0.6) == "passed"
        assert outcome(fn, y, rtol=0.4) == outcome(fn, y, rtol=0, atol=0.2) == "blamed"
    assert outcome(lambda x: scaled(x, 1 + 1e-5), x, rtol=1e-6) == "blamed"


@pytest.mark.parametrize(
    ("fn", "inputs", "options", "error", "text"),
    [
        (torch.neg, torch.arange(3), {}, ValueError, "floating-point tensor among `inputs`"),
        (torch.argmax, torch.ones(3), {}, ValueError, "`fn` to return a floating-point tensor"),
        (torch.neg, torch.ones(3), {"numeric_eps": 0}, ValueError, "`numeric_eps` to be above 0"),
        (torch.neg, torch.ones(3), {"atol": -1}, ValueError, "`atol` to be 0 or more"),
        (torch.neg, torch.ones(3).to(torch.float8_e5m2), {}, TypeError, "16 bits or more"),
        (torch.neg, [[torch.ones(3, device="meta")]], {}, TypeError, r"`inputs\[0\]\[0\]`.*meta"),
        (torch.log, -torch.ones(3), {}, RuntimeError, r"element \(0,\) of output 0 is not finite"),
    ],
)
def test_a_check_that_could_check_nothing_is_refused(fn, inputs, options, error, text):
    with pytest.raises(error, match=text):
        check_numeric_gradient(fn, inputs, **options)
