"""check_numeric_gradient leaves out nothing that it was given, and blames only what is wrong."""

import collections
import dataclasses
import logging
import types
import weakref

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
    check_numeric_gradient(lambda a, _: a * y, [x, y])
    assert outcome(lambda a, _: a * scaled(y, 2), [x, y]) == "blamed"


def test_a_tensor_that_was_computed_beforehand_is_checked_and_keeps_its_history():
    x = parameter()
    y = x.exp()
    check_numeric_gradient(lambda x: x * y, x)
    with pytest.raises(AssertionError, match=r"^The gradient of `y` is wrong"):
        check_numeric_gradient(lambda x: x * scaled(y, 2), x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], x.exp())


class Layer(torch.nn.Module):
    def __init__(self, damage, size=2):
        super().__init__()
        self.weight, self.damage = torch.nn.Parameter(torch.linspace(1, 2, size)), damage

    def forward(self, x):
        return x[:, None] * self.damage(self.weight).square()


def behind_an_attribute(layer):
    self = types.SimpleNamespace(layer=layer)
    return lambda x: self.layer(x)


def out_of_sight(layer):
    get = weakref.ref(layer)
    return lambda x: get()(x)


WAYS = {
    "module": (lambda layer: layer, "`weight`"),
    "method": (lambda layer: layer.forward, "`weight`"),
    "closure": (lambda layer: lambda x: layer(x), "`layer.weight`"),
    "attribute": (behind_an_attribute, "`self.layer.weight`"),
    "unnamed": (out_of_sight, "a tensor of shape (2,) that `fn` uses"),
}


@pytest.mark.parametrize("name", WAYS)
@pytest.mark.parametrize("damage", [lambda w: scaled(w, 2), torch.detach], ids=["twice", "lost"])
def test_a_parameter_that_is_not_among_the_inputs(name, damage):
    (wrap, words), right, wrong = WAYS[name], Layer(torch.clone), Layer(damage)
    check_numeric_gradient(wrap(right), torch.randn(2))
    with pytest.raises(AssertionError) as failure:
        check_numeric_gradient(wrap(wrong), torch.randn(2))
    assert str(failure.value).startswith(f"The gradient of {words} is wrong")
    for layer in (right, wrong):
        assert layer.weight.tolist() == [1, 2] and layer.weight.grad is None
    check_numeric_gradient(wrap(wrong.requires_grad_(False)), torch.randn(2))


def test_a_module_with_no_floating_point_input():
    embedding, tokens = torch.nn.Embedding(3, 2), torch.tensor([2, 0])
    check_numeric_gradient(embedding, tokens)
    assert outcome(lambda x: scaled(embedding(x), 2), tokens) == "blamed"


def test_a_large_parameter_is_not_stepped_element_by_element():
    calls, mask = [], torch.ones(5000)
    mask[1234] = 0
    layer = Layer(lambda w: calls.append(None) or altered(w, mask.mul), len(mask))
    with pytest.raises(AssertionError, match=r"`weight` is wrong: at index \(1234,\)"):
        check_numeric_gradient(layer, torch.ones(1))
    assert len(calls) < 500


def test_an_input_that_the_same_module_has_computed():
    layer = Layer(torch.clone).double()
    check_numeric_gradient(layer, layer(parameter()).flatten())


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
def test_arguments_that_overlap_do_so_in_every_call(dtype, requires_grad):
    x, distances = torch.randn(4, dtype=dtype, requires_grad=requires_grad), set()

    def fn(a, b, factor):
        distances.add((b.data_ptr() - a.data_ptr()) // a.itemsize)
        return a * scaled(b, factor)

    check_numeric_gradient(fn, [x[:3], x[1:], 1])
    assert distances == {1}
    assert outcome(fn, [x[:3], x[1:], 2]) == "blamed"
    assert outcome(fn, [x[:3], x[:1].expand(3), 1]) == "refused"


@pytest.mark.parametrize(
    "put", [lambda out, x: out["sum"].add_(x), lambda out, x: out.update(new=x)], ids=["add", "new"]
)
def test_what_fn_leaves_in_its_arguments_is_an_output(put):
    def fn(x, out, factor):
        put(out, scaled(x, factor).square())
        return x.sin()

    x, out = parameter(), {"sum": torch.zeros(2, dtype=torch.float64)}
    check_numeric_gradient(fn, [x, out, 1])
    with pytest.raises(AssertionError, match=r"input 1\['\w+'\] after the call"):
        check_numeric_gradient(fn, [x, out, 2])
    assert list(out) == ["sum"] and not out["sum"].any() and not out["sum"].requires_grad


class Router(torch.nn.Module):
    def __init__(self, keep, factor):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(2))
        self.keep, self.factor, self.losses, self.loss = keep, factor, [], None
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.keep(self, (scaled(self.weight, self.factor) * x).square().sum())
        return x * self.weight


@pytest.mark.parametrize("fast_mode", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("wrap", [torch.nn.Sequential, lambda m: lambda x: m(x)])
@pytest.mark.parametrize(
    "keep",
    [
        lambda m, loss: setattr(m, "loss", loss),
        lambda m, loss: m.losses.append(loss),
        lambda m, loss: m.total.add_(loss),
    ],
    ids=["attribute", "list", "buffer"],
)
def test_a_loss_that_a_module_keeps_is_an_output(keep, wrap, dtype, fast_mode):
    x = torch.linspace(1, 2, 2, dtype=dtype)
    right, wrong = (Router(keep, factor).to(dtype) for factor in (1, 2))
    check_numeric_gradient(wrap(right), x, fast_mode=fast_mode)
    with pytest.raises(AssertionError, match=r"(loss|losses\[0\]|total)` after the call"):
        check_numeric_gradient(wrap(wrong), x, fast_mode=fast_mode)
    for module in (right, wrong):
        assert (module.loss, module.losses, module.total) == (None, [], 0)
        assert not module.total.requires_grad


def test_a_loss_of_an_earlier_call_is_replaced_and_comes_back():
    x = torch.ones(2)
    for factor, expected in ((1, "passed"), (2, "blamed")):
        module = Router(lambda m, loss: setattr(m, "loss", loss), factor)
        module(x)
        loss = module.loss
        assert outcome(module, x) == expected
        assert module.loss is loss
        loss.backward()


def test_a_kept_tensor_excuses_no_detached_result():
    kept = {}

    def fn(x, returns):
        kept["sine"] = x.sin()
        return kept["sine"].detach() if returns else None

    assert outcome(fn, [parameter(), True]) == "blamed"
    assert outcome(fn, [parameter(), False]) == "passed"


def test_a_result_that_is_kept_from_an_earlier_call_hides_no_lost_gradient():
    kept = {}

    def fn(x):
        return x.sin() + kept.setdefault("square", x.detach().square())

    assert outcome(fn, parameter()) == "blamed"


class Overwrites(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.exp()
        return x.exp()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.slope.mul_(gradient).clone()


def test_a_backward_that_overwrites_what_was_saved():
    check_numeric_gradient(Overwrites.apply, parameter())
