"""assert_close on every dtype and subclass, in every context, and when something breaks."""

import contextlib
import math
import random
from unittest import mock

import pytest
import torch
from hypothesis import given
from support import generate
from support.outcomes import assert_same_as_pytorch, message, outcome
from support.process import run_python
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._trace import trace
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

from torchclose.testing import _message, assert_almost_equal, assert_close

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(experimental|deprecated|prototype)", "ignore::torch.jit.TracerWarning"
)

EYE = torch.eye(4)
DTYPES = sorted({x for x in vars(torch).values() if isinstance(x, torch.dtype)}, key=str)


def of_dtype(dtype, wrong):
    if str(dtype).startswith(("torch.qint", "torch.quint")):
        return torch.quantize_per_tensor(torch.tensor([0.0, 2 * wrong, 1, 1]), 1.0, 0, dtype)
    data = torch.zeros(4, dtype.itemsize, dtype=torch.uint8)
    data[1] = 0x44 * wrong
    return data.view(dtype).flatten()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_works_at_least_as_well_as_in_pytorch(dtype):
    right, wrong = of_dtype(dtype, False), of_dtype(dtype, True)
    refusal = outcome(torch.testing.assert_close, right, of_dtype(dtype, False))[0]
    if refusal and outcome(assert_close, right, of_dtype(dtype, False))[0] is refusal:
        assert refusal is not AssertionError and outcome(assert_close, wrong, right)[0] is refusal
        return
    assert_close(right, of_dtype(dtype, False))
    assert_close([right], [of_dtype(dtype, False)])
    assert "Mismatched elements: 1 / 4" in message(wrong, right)
    # For complex32 PyTorch rounds the difference to 16 bits.
    is_worded = outcome(torch.testing.assert_close, wrong, right)[0] is AssertionError
    if is_worded and dtype != torch.complex32:
        assert_same_as_pytorch(wrong, right)


class Celsius(torch.Tensor):
    """Holds degrees Celsius, and compares as kelvin."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.isclose:
            args = [x.as_subclass(torch.Tensor) + 273 for x in args[:2]] + list(args[2:])
        return super().__torch_function__(func, types, args, kwargs)


class Tagged(torch.Tensor):
    pass


def test_subclasses_that_override_a_hook_get_pytorchs_verdict():
    one, two, hot = (torch.full((3,), x).as_subclass(Celsius) for x in (1.0, 2.0, 90.0))
    for wrap in (lambda x: x, lambda x: {"t": [x]}):
        assert_close(wrap(one), wrap(two), rtol=0.01, atol=0)
        assert_same_as_pytorch(wrap(hot), wrap(two), rtol=0.01, atol=0)
        assert_same_as_pytorch(wrap(TwoTensor(EYE, EYE)), wrap(TwoTensor(EYE, EYE)))
        assert_same_as_pytorch(wrap(TwoTensor(EYE, EYE)), wrap(TwoTensor(-EYE, -EYE)))
    for extra in ({"symmetric": True}, {"max_mismatch_fraction": 0.5}):
        assert_close(one, two, rtol=0.01, atol=0, **extra)
        assert "3 / 3" in message(hot, two, rtol=0.01, atol=0, **extra)
    assert_almost_equal(one, two, rtol=0.01, atol=0)
    assert outcome(assert_almost_equal, hot, two, rtol=0.01, atol=0)[0] is AssertionError
    with pytest.raises(TypeError, match="but got a Celsius"):
        assert_close(one, two, max_relative_l2=0.1)


@pytest.mark.parametrize("check", [assert_close, assert_almost_equal])
def test_a_subclass_gets_one_verdict_from_each_entry_point(check):
    close, far = (TwoTensor(EYE * factor, EYE * factor) for factor in (1.005, 1.5))
    check(close, TwoTensor(EYE, EYE), rtol=0.01, atol=0)
    kind, text = outcome(check, far, TwoTensor(EYE, EYE), rtol=0.01, atol=0)
    assert kind is AssertionError and "Greatest absolute difference: 0.5" in text
    jagged = torch.nested.nested_tensor([EYE[0], EYE[1, :2]], layout=torch.jagged)
    check(jagged * 1, jagged)
    assert "2 / 6" in outcome(check, jagged * 2, jagged)[1]


def test_other_subclasses_get_the_whole_message():
    assert message(EYE.as_subclass(Tagged), -EYE) == message(EYE, -EYE)


class OnlyAten(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace != "aten":
            raise KeyError(func)
        return func(*args, **(kwargs or {}))


class NoIndexing(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.__getitem__:
            raise KeyError(func)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def under(context):
    def call(f, x):
        with context():
            return f(x)

    return lambda f: lambda x: call(f, x)


def dual(f):
    def call(x):
        with forward_ad.dual_level():
            return f(forward_ad.make_dual(x, x))

    return call


SURROUNDINGS = {
    "grad": lambda f: torch.func.grad(lambda x: f(x).sum()),
    "jvp": lambda f: lambda x: torch.func.jvp(f, (x,), (x,)),
    "hessian": lambda f: torch.func.hessian(lambda x: f(x).sum()),
    "functionalize": torch.func.functionalize,
    "forward AD": dual,
    "compile": lambda f: torch.compile(f, backend="aot_eager"),
    "make_fx": make_fx,
    "trace": lambda f: lambda x: trace(f, x),
    "inference": under(torch.inference_mode),
    "autocast": under(lambda: torch.autocast("cpu")),
    "dispatch mode": under(OnlyAten),
    "function mode": under(NoIndexing),
    "fake mode": under(lambda: FakeTensorMode(allow_non_fake_inputs=True)),
    "default device": under(lambda: torch.device("meta")),
    "default bfloat16": under(lambda: default_dtype(torch.bfloat16)),
    "default float64": under(lambda: default_dtype(torch.float64)),
}


def assert_trees_close(actual, expected):
    assert_close([expected, actual], [expected, expected])


@pytest.mark.parametrize("check", [assert_close, assert_trees_close, assert_almost_equal])
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x == "compile")) for x in SURROUNDINGS]
)
def test_verdict_and_message_do_not_depend_on_the_surroundings(name, check):
    x = torch.rand(6, 8) + 1
    right, wrong = x.clone(), x.clone()
    wrong[2:4] *= 2

    def checked_against(expected):
        def function(x):
            check(x, expected)
            return x.sin()

        return SURROUNDINGS[name](function)

    checked_against(right)(x)
    kind, text = outcome(checked_against(wrong), x)
    assert kind is AssertionError, text
    assert text == outcome(check, x, wrong)[1]


def test_writes_through_views_count_under_functionalize():
    def function(x):
        y = x.clone()
        y[0].add_(1)
        assert_close([y], [x])

    assert "4 / 16" in outcome(torch.func.functionalize(function), EYE)[1]


def test_under_vmap_each_sample_is_checked():
    expected = torch.rand(5) + 1
    batch = expected.expand(3, 2, 5).transpose(1, 2).clone()

    def run(**options):
        def function(x):
            assert_close(x, expected, **options)
            return x

        return outcome(torch.vmap(torch.vmap(function, in_dims=1)), batch)

    assert run() == (None, "")
    batch[2, 4, 1] = 0
    kind, text = run()
    assert kind is AssertionError and "sample 2, 1 are not close" in text and "index (4,)" in text
    assert run(max_mismatch_fraction=0.2)[0] is None
    assert run(max_mismatch_fraction=0.1)[0] is AssertionError


@given(seed=generate.seeds)
def test_a_crash_in_the_diagnosis_leaves_pytorchs_lines(seed):
    rng = random.Random(seed)
    dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32, torch.int32, torch.cfloat])
    values = [3, 7, 23, 100, 0, -100, *[math.inf, math.nan] * dtype.is_floating_point]
    values = values[: rng.randint(2, len(values))]
    a, b = (torch.tensor(rng.choices(values, k=30), dtype=dtype).view(5, 6) for _ in range(2))
    with mock.patch.object(_message, "diagnose", side_effect=MemoryError("no room")):
        assert_same_as_pytorch(a, b)
        assert outcome(assert_close, a, b)[1].endswith("failed: MemoryError('no room')")


def test_a_mismatch_is_reported_when_nothing_more_can_be_worked_out():
    with (
        mock.patch.object(_message, "diagnose", side_effect=MemoryError),
        mock.patch.object(_message, "find_notable", side_effect=MemoryError),
    ):
        kind, text = outcome(assert_close, EYE, -EYE)
    assert kind is AssertionError and "Mismatched elements: 4 / 16" in text


@pytest.mark.slow
def test_when_pytorchs_private_names_move():
    code = """
        import importlib, sys
        import pytest, torch
        from torch.testing import _comparison

        Pair, one = _comparison.TensorLikePair, torch.ones(3)
        hook = "_compare_regular_values_equal"
        callers = ("_compare_sparse_coo_values", "_compare_sparse_compressed_values")

        def rename(patch):
            patch.delattr(Pair, hook)

        def stop_calling(patch):
            for caller in callers:
                patch.setattr(Pair, caller, lambda *_, **__: None)

        def remove_module(patch):
            patch.setitem(sys.modules, "torch.testing._comparison", None)

        for move in (rename, stop_calling, remove_module):
            with pytest.MonkeyPatch.context() as patch:
                move(patch)
                for name in list(sys.modules):
                    if name == "torchclose" or name.startswith("torchclose.testing"):
                        del sys.modules[name]
                    elif name == "torchclose._torch.adapter":
                        importlib.reload(sys.modules[name])
                import torchclose
                from torchclose.testing import assert_almost_equal, assert_close

                assert torchclose.allclose(one, one) and not torchclose.compare(one, -one)
                with pytest.warns(UserWarning, match="falls back on PyTorch's"):
                    assert_close([one], [one])
                for check in (assert_close, assert_almost_equal):
                    with pytest.raises(AssertionError, match="3 / 3"):
                        check(one, -one)
                with pytest.raises(RuntimeError, match="no longer has or uses torch.testing"):
                    assert_close(one, one, mask=one < 0)
            print(move.__name__)
    """
    assert run_python(code).split() == ["rename", "stop_calling", "remove_module"]
