"""Whatever the reference returned, wrote to or differentiated is compared, and all comes back."""

import copy
import multiprocessing
import threading
from types import SimpleNamespace

import numpy
import pytest
import torch
import torch.nn.functional as F
from support.gradients import altered, scaled
from support.kernels import failed_checks
from torch import nn

from torchclose.testing import check_kernel

QUICK = ("layouts", "range")
WEIGHT = torch.linspace(0.5, 2, 24).view(4, 6)


def failure(kernel, reference, args, **options):
    return "\n".join(failed_checks(kernel, reference, args, skip=QUICK, **options).values())


class Gain(nn.Module):
    def __init__(self, name="weight", stored=torch.clone, loaded=torch.clone, slope=1):
        super().__init__()
        self.name, self.loaded, self.slope = name, loaded, slope
        setattr(self, name, nn.Parameter(stored(WEIGHT).contiguous()))

    def forward(self, x):
        return x * scaled(self.loaded(getattr(self, self.name)), self.slope)


@pytest.mark.parametrize(
    "options",
    [
        {"name": "gamma"},
        {"stored": torch.flatten, "loaded": lambda x: x.view(4, 6)},
        {"stored": torch.t, "loaded": torch.t},
        {"stored": lambda x: x - 1, "loaded": lambda x: x + 1},
    ],
    ids=["another name", "another shape", "transposed", "other values"],
)
def test_parameters_pair_by_name_or_by_their_values(options):
    x = torch.randn(4, 6)
    assert not failure(Gain(**options).forward, Gain(), x)
    assert "is wrong" in failure(Gain(**options, slope=2).forward, Gain(), x)


def test_a_gradient_with_no_counterpart_is_named():
    x = torch.randn(4, 6)
    text = failure(Gain().requires_grad_(False), Gain(), x)
    assert "the reference gives a gradient to parameter 'weight'" in text
    assert "the kernel gives a gradient" in failure(Gain(), lambda x: x * WEIGHT, x)
    assert not failed_checks(Gain(), lambda x: x * WEIGHT, x, skip=("gradients", *QUICK))


def test_a_tensor_of_a_closure_that_has_a_history():
    base = WEIGHT.clone().requires_grad_()
    weight, x = base.exp(), torch.randn(4, 6, requires_grad=True)
    assert not failure(lambda x: weight * x, lambda x: x * weight, x)
    assert "is wrong" in failure(lambda x: x * scaled(weight, 2), lambda x: x * weight, x)
    assert "gives a gradient" in failure(lambda x: x * weight.detach(), lambda x: x * weight, x)
    weight.sum().backward()
    assert torch.equal(base.grad, weight)


def test_running_statistics_are_compared_and_come_back():
    norms = {"fused": nn.BatchNorm1d(6), "plain": nn.BatchNorm1d(6)}

    def found(key):  # by no name that the code of the function has
        return lambda x: eval("norms[key](x)", {"norms": norms, "key": key, "x": x})

    x = torch.randn(16, 6)
    check_kernel(found("fused"), found("plain"), x, skip="layouts")
    norms["fused"].momentum = 0.2
    assert "running_mean', after the call, is wrong" in failure(found("fused"), found("plain"), x)
    without = lambda x: F.batch_norm(x, None, None, training=True)  # noqa: E731
    text = failure(without, nn.BatchNorm1d(6, affine=False), x)
    assert "the reference writes to tensor 'running_mean'" in text
    assert all(torch.equal(x.running_var, torch.ones(6)) for x in norms.values())


def test_a_write_that_no_operator_makes():
    ours, theirs = SimpleNamespace(total=torch.zeros(6)), SimpleNamespace(total=torch.zeros(6))

    def kernel(x, factor):
        ours.total.numpy()[:] += factor * x.sum(0).numpy()

    def reference(x, factor):
        theirs.total += x.sum(0)

    assert not failure(kernel, reference, (torch.randn(4, 6), 1))
    assert "'ours.total', after the call, is wrong" in failure(kernel, reference, (WEIGHT, 2))
    assert not ours.total.any() and not theirs.total.any()


def test_the_state_of_an_optimizer():
    def stepping(beta):
        weight = nn.Parameter(WEIGHT.clone())
        optimizer = torch.optim.Adam([weight], betas=(0.9, beta))

        def step(gradient):
            weight.grad = gradient
            optimizer.step()

        return step, optimizer

    (right, _), (wrong, _), (reference, optimizer) = map(stepping, (0.999, 0.99, 0.999))
    assert not failure(right, reference, WEIGHT + 1)
    assert "exp_avg_sq" in failure(wrong, reference, WEIGHT + 1)
    assert not optimizer.state


def test_a_loss_that_a_module_keeps_has_a_gradient():
    class Router(nn.Module):
        def __init__(self, slope):
            super().__init__()
            self.slope = slope

        def forward(self, x):
            self.loss = scaled(x, self.slope).square().mean()
            return x.softmax(-1)

    x = torch.randn(4, 6, requires_grad=True)
    assert not failure(Router(1), Router(1), x)
    assert "the gradient of argument 'x' is wrong" in failure(Router(0), Router(1), x)


def test_a_cache_that_keeps_the_argument_itself():
    def keeping(copied):
        return lambda x, cache: cache.update(last=copied(x))

    text = failure(keeping(lambda x: x), keeping(torch.clone), (WEIGHT, {}))
    assert "shares memory with argument 'x'" in text


def test_a_cache_that_is_replaced_where_the_reference_writes_to_it():
    def kernel(x, cache):
        cache["sum"] = cache["sum"] + x

    def reference(x, cache):
        cache["sum"].add_(x)

    text = failure(kernel, reference, (WEIGHT, {"sum": WEIGHT + 1}), mutates=(1,))
    assert "the kernel replaces argument 'cache'['sum']" in text


def test_an_argument_keeps_its_grad():
    def stepping(rate, kept=0):
        @torch.no_grad()
        def step(weight):
            weight.sub_(weight.grad, alpha=rate).grad.mul_(kept)

        return step

    weight, options = nn.Parameter(WEIGHT.clone()), {"mutates": (0,)}
    weight.grad = WEIGHT + 1
    checks = [
        failed_checks(stepping(*x), stepping(0.1), weight, skip=("gradients", *QUICK), **options)
        for x in ((0.1,), (0.2,), (0.1, 1))
    ]
    assert not checks[0] and "'weight', after the call, is wrong" in checks[1]["accuracy"]
    assert "'weight'.grad, after the call, is wrong" in checks[2]["accuracy"]
    assert torch.equal(weight.grad, WEIGHT + 1)


def test_a_generator_in_a_closure():
    generator = numpy.random.default_rng(0)
    noisy = lambda x: x + generator.random()  # noqa: E731
    assert not failure(noisy, noisy, WEIGHT)
    assert generator.random() == numpy.random.default_rng(0).random()


def test_the_layers_beside_a_lazy_one_come_back():
    kernel, reference = (nn.Sequential(nn.LazyLinear(6), nn.BatchNorm1d(6)) for _ in range(2))
    assert not failed_checks(kernel, reference, WEIGHT, skip=("gradients", *QUICK))
    assert not kernel[1].num_batches_tracked and not reference[1].running_mean.any()


def test_a_table_that_the_reference_keeps_is_no_result():
    tables = {}

    def reference(x):
        return x * tables.setdefault(len(x), torch.arange(6.0).cos())

    assert not failure(lambda x: x * torch.arange(6.0).cos(), reference, torch.randn(4, 6))


def test_the_kernel_may_not_change_what_the_reference_only_reads():
    weight = WEIGHT.clone()
    text = failure(lambda x: (x * weight, weight.zero_())[0], lambda x: x * weight, WEIGHT + 1)
    assert "the kernel changed tensor 'weight', which the reference only reads" in text
    assert "shares memory with tensor 'weight'" in failure(lambda: weight, weight.clone, ())


def test_what_is_put_into_an_argument():
    def appending(order, step=1):
        def function(x, cache):
            cache.keys, cache.length = torch.cat([cache.keys, x][::order]), cache.length + step

        return function

    args = torch.randn(2, 6), SimpleNamespace(keys=WEIGHT, length=4)
    assert not failure(appending(1), appending(1), args)
    assert "'cache'.keys, after the call, is wrong" in failure(appending(-1), appending(1), args)
    assert "'cache'.length, after the call" in failure(appending(1, 2), appending(1), args)
    assert "is missing" in failure(
        lambda x, log: x + 1, lambda x, log: log.append(x) or x + 1, (WEIGHT, [])
    )
    assert args[1].keys is WEIGHT and args[1].length == 4


def test_what_the_backward_writes_to_an_argument():
    def accumulating(factor):
        return lambda x, total: altered(x, lambda g: (total.add_(factor * g), g)[1])

    args = torch.randn(4, 6, requires_grad=True), torch.zeros(4, 6)
    assert not failure(accumulating(1), accumulating(1), args, mutates=(1,))
    assert "'total', after the call" in failure(
        accumulating(2), accumulating(1), args, mutates=(1,)
    )


def test_a_count_of_calls_that_only_the_reference_keeps():
    class Warmup(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    assert not failure(Warmup(), Warmup(), WEIGHT)
    assert "after an earlier call" in failure(torch.clone, Warmup(), WEIGHT)


def test_arguments_that_overlap_still_do():
    def copying(rows):
        def kernel(source, target):
            for row in rows:
                target[row] = source[row]

        return kernel

    def reference(source, target):
        target.copy_(source.clone())

    cache = torch.randn(5, 6)
    args = cache[:-1], cache[1:]
    check_kernel(copying([3, 2, 1, 0]), reference, args, mutates=(0, 1))
    assert "is wrong" in failure(copying([0, 1, 2, 3]), reference, args, mutates=(0, 1))
    with pytest.raises(ValueError, match="that overlap to be plain views"):
        check_kernel(torch.add, torch.add, (cache, cache.view(torch.int32)))
    with pytest.raises(ValueError, match="not to overlap tensor 'cache'"):
        check_kernel(lambda x: cache.mul_(2) + x, lambda x: cache.mul_(2) + x, cache[1])


def test_a_function_that_works_in_place_returns_the_argument():
    text = failure(lambda x: x.mul_(2).clone(), lambda x: x.mul_(2), WEIGHT, mutates=(0,))
    assert "output 0 is a copy, and the reference returns argument 'x' itself" in text
    assert not failure(lambda x: x.T.contiguous(), lambda x: x.T, WEIGHT)


def tf32_flags():
    backends = torch.backends
    old = backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32
    owners = backends, backends.cuda.matmul, backends.cudnn.rnn, backends.mkldnn.matmul
    return old, torch.get_float32_matmul_precision(), [x.fp32_precision for x in owners]


@pytest.mark.parametrize(
    "change",
    [
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.backends.cudnn.allow_tf32 = False",
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.cudnn.rnn.fp32_precision = 'ieee'",
    ],
)
def test_both_families_of_tf32_flags_come_back(change):
    before = tf32_flags()
    check_kernel(torch.sin, lambda x: exec(change) or x.sin(), WEIGHT, skip=QUICK)
    assert tf32_flags() == before


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_during_a_check():
    started, forked = threading.Event(), threading.Event()

    def waiting(x):
        started.set()
        forked.wait()
        return -x

    def check(kernel):
        torch.set_num_threads(1) if kernel is torch.neg else None
        check_kernel(kernel, torch.neg, WEIGHT, skip=("memory", *QUICK))

    thread = threading.Thread(target=check, args=(waiting,))
    thread.start()
    started.wait()
    child = multiprocessing.get_context("fork").Process(target=check, args=(torch.neg,))
    child.start()
    forked.set()
    thread.join()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.slow
def test_compiled_code_never_falls_back_to_eager():
    def backend(graph, _):
        return lambda *args: [2 * y if y.dtype == torch.bfloat16 else y for y in graph(*args)]

    def plain(x):
        return x * 3

    compiled = torch.compile(copy.copy(plain), backend=backend, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        check_kernel(compiled, plain, WEIGHT, skip="range")
        assert torch.equal(compiled(WEIGHT.bfloat16()), 2 * plain(WEIGHT.bfloat16()))
        assert "is wrong" in failure(compiled, plain, WEIGHT.bfloat16())
        assert torch._dynamo.config.recompile_limit == 2
