"""check_numeric_gradient leaves out nothing that it was given, and blames only what is wrong."""

import collections
import dataclasses
import logging
import types

import pytest
import torch
from support.gradients import altered, outcome, scaled

from torchclose.testing import check_numeric_gradient

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


@dataclasses.dataclass(frozen=True)
class Batch:
    w: torch.Tensor


class Config(dict):
    pass


CONTAINERS = {
    "dataclass": (Batch, lambda held: held.w, ".w"),
    "dict subclass": (lambda w: Config(w=w), lambda held: held["w"], "['w']"),
    "UserDict": (lambda w: collections.UserDict(w=w), lambda held: held["w"], "['w']"),
    "deque": (lambda w: collections.deque([w]), lambda held: held[0], "[0]"),
    "ParameterList": (lambda w: torch.nn.ParameterList([w]), lambda held: held[0], "[0]"),
    "object": (lambda w: types.SimpleNamespace(a=[w]), lambda held: held.a[0], ".a[0]"),
}


def parameter():
    return torch.nn.Parameter(torch.rand(2, dtype=torch.float64) + 1)


@pytest.mark.parametrize("name", CONTAINERS)
def test_an_input_in_any_container(name):
    wrap, unwrap, path = CONTAINERS[name]
    inputs = [parameter(), wrap(parameter())]
    check_numeric_gradient(lambda x, held: x * unwrap(held), inputs)
    with pytest.raises(AssertionError) as failure:
        check_numeric_gradient(lambda x, held: x * unwrap(held).detach(), inputs)
    assert str(failure.value).startswith(f"The gradient of input 1 is wrong in item {path}:")


@pytest.mark.parametrize("name", [name for name in CONTAINERS if name != "ParameterList"])
def test_an_output_in_any_container(name):
    wrap, x = CONTAINERS[name][0], parameter()
    check_numeric_gradient(lambda x: (x.sin(), wrap(x.cos())), x)
    assert outcome(lambda x: (x.sin(), wrap(scaled(x, 2))), x) == "blamed"


def test_what_cannot_be_entered_is_refused_by_name():
    x, w = parameter(), parameter()
    with pytest.raises(TypeError, match=r"`inputs`.*\[1\]\['k'\] \(a set"):
        check_numeric_gradient(lambda x, _: x.sin(), [x, {"k": {w}}])
    with pytest.raises(TypeError, match=r"outputs of `fn`.*\[1\] \(a generator"):
        check_numeric_gradient(lambda x: (x.sin(), (2 * y for y in [x])), x)
    with pytest.raises(TypeError, match="the key of a dict"):
        check_numeric_gradient(lambda x: (x.sin(), {x.cos(): 1}), x)
    w.scale = parameter()
    with pytest.raises(TypeError, match=r"an attribute of a tensor: \[0\]\.scale"):
        check_numeric_gradient(torch.sin, w)
    log = logging.Logger("alone")
    log.addHandler(logging.StreamHandler())
    check_numeric_gradient(lambda x, *_: x.sin(), [x, log, slice(2), {"a"}])


def test_a_module_among_the_inputs_does_not_displace_the_others():
    inputs = [torch.randn(2), torch.nn.Linear(2, 1)]
    check_numeric_gradient(lambda x, layer: layer(x), inputs)
    assert outcome(lambda x, layer: layer(scaled(x, 2)), inputs) == "blamed"
    assert outcome(lambda x, layer: layer(x) + layer.bias.detach(), inputs) == "blamed"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("mistake", [torch.ones_like, torch.abs, torch.sign, torch.nn.Hardtanh()])
def test_a_backward_that_misuses_the_incoming_gradient(mistake, dtype):
    x = torch.linspace(1, 2, 20, dtype=dtype)
    assert outcome(lambda x: altered(x.square().sum(), mistake), x[:2]) == "blamed"
    both = lambda x: (x.sum(), altered(x.square().sum(), mistake))  # noqa: E731
    assert outcome(both, x, fast_mode=True) == "blamed"


@pytest.mark.parametrize(
    ("dtype", "fast_mode"), [*((x, False) for x in DTYPES), (torch.bfloat16, True)], ids=str
)
@pytest.mark.parametrize("small", [1e-2, 1e-4])
@pytest.mark.parametrize("join", [tuple, torch.cat], ids=["apart", "joined"])
def test_a_small_output_beside_a_large_one(join, small, fast_mode, dtype):
    x = torch.linspace(1, 2, 17 if fast_mode else 2, dtype=dtype)
    for factor, expected in ((1, "passed"), (2, "blamed")):
        fn = lambda x, k=factor: join([x.square(), small * scaled(x, k).log()])  # noqa: E731
        assert outcome(fn, x, fast_mode=fast_mode) == expected


def test_an_output_of_any_smallness_has_its_own_scale():
    assert outcome(lambda x: (1e6 * x, 1e-12 * scaled(x, 2)), parameter()) == "blamed"


class ExpInFloat32(torch.autograd.Function):
    """It takes any dtype, and computes out of PyTorch's sight."""

    @staticmethod
    def forward(ctx, x, w):
        power = torch.e ** x.detach().numpy().astype("f4")
        ctx.power, ctx.w = torch.from_numpy(power), w.detach().clone()
        return torch.from_numpy(power * w.detach().numpy().astype("f4")).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.power * ctx.w, (gradient * ctx.power).sum(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("scale", [1, 1e-5, 0])
def test_a_kernel_that_computes_in_float32(scale, dtype):
    x, w = torch.randn(2, 3, dtype=dtype), torch.randn(3, dtype=dtype)
    x[0] *= scale
    check_numeric_gradient(ExpInFloat32.apply, [x, w])
    assert outcome(lambda x, w: ExpInFloat32.apply(scaled(x, 2), w), [x, w]) == "blamed"


@pytest.mark.parametrize("derive", [lambda x: 2 * x, lambda x: x.exp().sin(), lambda x: x[:]])
def test_an_input_that_was_computed_from_another(derive):
    x = parameter()
    y = derive(x)
    for inputs in ([x, y], [y, x], [y, derive(y), x]):
        check_numeric_gradient(lambda a, b, *_: a * b, inputs)
        assert outcome(lambda a, b, *_: a * b.detach(), inputs) == "blamed"
    assert outcome(lambda a, _: a * y, [x, y]) == "refused"


def test_a_tensor_that_was_computed_beforehand_is_named():
    x = parameter()
    y = 2 * x
    with pytest.raises(AssertionError, match="computed from this input beforehand"):
        check_numeric_gradient(lambda x: x * y, x)
