"""What check_numeric_gradient leaves behind, and what it needs of PyTorch."""

import functools
import random
import sys
import weakref

import pytest
import torch
from support.gradients import altered, outcome, scaled

from torchclose._torch import private
from torchclose.testing import check_numeric_gradient


@pytest.mark.parametrize(
    "wrap",
    [
        *(lambda m: m, lambda m: m.forward, lambda m: lambda x: m(x), functools.partial),
        lambda m: lambda x, get=weakref.ref(m): get()(x),  # noqa: B008
    ],
)
def test_the_buffers_of_a_module_come_back(wrap):
    norm = torch.nn.BatchNorm1d(1)
    check_numeric_gradient(wrap(norm), torch.randn(3, 1))
    assert (norm.running_mean, norm.running_var, norm.num_batches_tracked) == (0, 1, 0)


@pytest.mark.parametrize("fast_mode", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_an_accumulator_that_the_backward_never_clears(dtype, fast_mode):
    x, owner = torch.linspace(1, 2, 8, dtype=dtype), torch.nn.Module()
    owner.total = torch.zeros_like(x)

    def rebind(gradient):
        owner.total = owner.total + gradient
        return owner.total

    backwards = {
        lambda gradient: owner.total.zero_().add_(gradient).clone(): "passed",
        lambda gradient: owner.total.add_(gradient).clone(): "blamed",
        rebind: "blamed",
    }
    for alter, verdict in backwards.items():
        assert outcome(lambda x, f=alter: altered(x, f).sin(), x, fast_mode=fast_mode) == verdict
        assert not owner.total.any()


def test_a_cache_that_fn_writes_to_comes_back_without_a_history():
    cache = torch.ones(2, 2)

    def fn(x):
        cache[1] = x
        return cache.square().sum(0)

    check_numeric_gradient(fn, torch.randn(2))
    assert (cache == 1).all() and not cache.requires_grad


@pytest.mark.parametrize(("factor", "expected"), [(1, "passed"), (2, "blamed")])
def test_the_layers_beside_a_lazy_one_come_back(factor, expected):
    model = torch.nn.Sequential(torch.nn.LazyLinear(2), torch.nn.Linear(2, 1))
    model[1].register_forward_pre_hook(lambda _, inputs: scaled(*inputs, factor))
    weight = model[1].weight.clone()
    assert outcome(model, torch.ones(2)) == expected
    assert torch.equal(model[1].weight, weight) and model[0].weight.isfinite().all()


def compiled(forward_factor, backward_factor, runs):
    """A sine, whose compiled passes scale their results."""
    from torch._dynamo.backends.common import aot_autograd

    def compiler(factor):
        def compile_graph(graph, _):
            def run(inputs):
                runs.append(None)
                first, *rest = graph(*inputs)
                return [first * factor, *rest]

            run._boxed_call = True
            return run

        return compile_graph

    passes = {"fw_compiler": compiler(forward_factor), "bw_compiler": compiler(backward_factor)}
    return torch.compile(lambda x: x.sin(), backend=aot_autograd(**passes), dynamic=False)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("factors", "expected"),
    [((1, 1), "passed"), ((2, 2), "passed"), ((1, 2), "blamed"), ((2, 1), "blamed")],
    ids=str,
)
def test_the_compiled_passes_are_judged(dtype, factors, expected):
    assert outcome(compiled(*factors, []), torch.linspace(0, 1, 3, dtype=dtype)) == expected


@pytest.mark.slow
def test_checks_use_up_no_recompilations():
    runs = []
    fn = compiled(1, 2, runs)
    with torch._dynamo.config.patch(recompile_limit=1):
        for dtype in (torch.float32, torch.float64):
            assert outcome(fn, torch.ones(2, dtype=dtype)) == "blamed"
        runs.clear()
        fn(torch.ones(2, dtype=torch.float16))
    assert runs


def test_each_call_draws_the_same_numbers(device):
    def fn(x, generator):
        factor = random.random() + torch.rand((), generator=generator).item()
        return x * factor * torch.rand_like(x)

    generator, x = torch.Generator().manual_seed(1), torch.ones(2, device=device)
    torch.manual_seed(2)
    random.seed(3)
    expected = fn(x, torch.Generator().manual_seed(1))
    torch.manual_seed(2)
    random.seed(3)
    check_numeric_gradient(fn, [x, generator])
    assert torch.equal(fn(x, generator), expected)


def interrupted_at(call, work):
    """Whether `work` got as far as that Python call."""
    left = [call]

    def count(frame, event, _):
        if event == "call" and "torchclose" in frame.f_code.co_filename:
            left[0] -= 1
            if left[0] == 0:
                raise KeyboardInterrupt

    sys.setprofile(count)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return left[0] <= 0  # Python drops an interrupt that comes while it closes a generator


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_any_point_leaves_no_trace():
    x, state = torch.tensor([1.5]), torch.get_rng_state()
    fn, call = lambda x: x.mul_(2) * torch.rand(1), 1
    with torch.no_grad():
        while interrupted_at(call, lambda: check_numeric_gradient(fn, x)):
            assert x == 1.5 and not x.requires_grad and not torch.is_grad_enabled()
            assert (x + 1).dtype == torch.float32 and torch.equal(torch.get_rng_state(), state)
            call += 19
    assert call > 500


def test_a_missing_private_name_costs_only_the_wider_run(monkeypatch):
    found = private.optional
    monkeypatch.setattr(private, "optional", lambda x: None if "dispatch" in x else found(x))
    x = torch.randn(3)
    assert outcome(torch.sin, x) == "passed"
    with pytest.raises(AssertionError, match=r"needs torch\._C\._len_torch_dispatch_stack"):
        check_numeric_gradient(lambda x: scaled(x, 2), x)


def test_tf32_in_convolutions_counts_only_where_one_is_run(request):
    setting = torch.backends.mkldnn.conv
    request.addfinalizer(functools.partial(setattr, setting, "fp32_precision", "none"))
    setting.fp32_precision = "tf32"
    inputs = list(torch.randn(2, 1, 1, 3))
    for fn, is_named in ((torch.conv1d, True), (torch.mul, False)):
        with pytest.raises(AssertionError) as failure:
            check_numeric_gradient(lambda x, w, fn=fn: fn(scaled(x, 2), w), inputs)
        assert ("TF32" in str(failure.value)) == is_named
