"""compare_modules(backward=True)."""

import pytest
import torch
from porting_models import GPT, Llama, ResNet
from support import references
from support.models import Apply, blamed, chain, mlp, pure, scaled, twin
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from torchclose import compare_modules

X = torch.randn(4, 6, 16, generator=torch.Generator().manual_seed(1))
TOKENS = torch.arange(0, 48, 2).view(2, 12)


class Spoil(torch.autograd.Function):
    """The identity, with `change` applied to the gradient."""

    @staticmethod
    def forward(ctx, x, change):
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.change(gradient), None


def halved(x):
    return Spoil.apply(x, lambda gradient: gradient / 2)


def linear(of_input=torch.clone, of_weight=torch.clone):
    return lambda m, x: functional.linear(of_input(x), of_weight(m.weight), m.bias)


def model_of_blocks():
    def block():
        fc = Apply(linear(), **dict(nn.Linear(16, 16).named_parameters()))
        return Apply(lambda m, x: x + m.body(m.fc(x).sin()), fc=fc, body=mlp())

    return chain(a=block(), b=block())


BUGS = {
    "a.fc": {"a__fc__function": linear(of_weight=lambda w: Spoil.apply(w, torch.t))},
    "a.body.act": {"a__body__act": pure(lambda x: functional.silu(x).detach())},
    "b.fc": {"b__fc__function": linear(of_input=halved)},
    "b": {"b__function": lambda m, x: x + m.body(halved(m.fc(x)).sin())},
}


@pytest.mark.parametrize("names", [[], *([name] for name in BUGS), list(BUGS)])
def test_each_wrong_backward_is_named(names):
    model = model_of_blocks()
    changes = {key: value for name in names for key, value in BUGS[name].items()}
    port = twin(model, torch.bfloat16, **changes)
    assert compare_modules(port, model, X)
    result = compare_modules(port, model, X, backward=True)
    assert blamed(result) == names
    assert str(result).count("In its backward") == len(names)


def test_on_a_device(device):
    model = mlp()
    port = twin(model, act=pure(lambda x: halved(functional.silu(x)))).to(device)
    mask = torch.arange(6) < torch.tensor([[6], [3], [4], [5]])
    assert blamed(compare_modules(port, model, X, mask=mask, backward=True)) == ["act"]


def test_wrong_forward_is_blamed_alone():
    model = model_of_blocks()
    assert blamed(compare_modules(scaled(model, "b.fc"), model, X, backward=True)) == ["b.fc"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("build", "port_of", "inputs", "name"),
    [
        (references.llama, lambda x: Llama(x, 1e4), TOKENS, "model.layers.1.input_layernorm"),
        (references.llama, lambda x: Llama(x, 1e4), TOKENS, "model.layers.0.self_attn.qkv_proj"),
        (references.gpt2, GPT, TOKENS, "blocks.1.attention.out"),
        (references.resnet, ResNet, X.view(2, 3, 8, 8), "blocks.0.body.2"),
    ],
)
def test_ports_of_another_structure(build, port_of, inputs, name, dtype):
    model = build()
    port = port_of(model).to(dtype)
    port.get_submodule(name).register_forward_pre_hook(lambda _, args: (halved(args[0]), *args[1:]))
    assert blamed(compare_modules(port, model, inputs, backward=True)) == [name]


@pytest.mark.slow
def test_in_place_modules_and_checkpoints():
    def forward(m, x):
        m.act(x := m.up(x))
        return checkpoint(m.down, x, use_reentrant=False)

    model = twin(mlp(), act=nn.ReLU())
    port = Apply(forward, **twin(model, act=nn.ReLU(inplace=True))._modules)
    assert compare_modules(port, model, X, backward=True)


def test_every_grad_is_left_as_it_was():
    outside, x = torch.ones(16, requires_grad=True), X.clone().requires_grad_()
    model = Apply(lambda m, x: m.body(x * outside), body=mlp())
    port = twin(model, torch.float64, body__act=pure(lambda x: halved(functional.silu(x))))
    gradient = model.body.up.weight.grad = torch.ones(32, 16)
    with torch.no_grad():
        assert blamed(compare_modules(port, model, x, backward=True)) == ["body.act"]
    assert model.body.up.weight.grad is gradient
    assert gradient.unique().tolist() == [1]
    tensors = outside, x, *port.parameters(), *list(model.parameters())[1:]
    assert [tensor.grad for tensor in tensors] == [None] * 9


def test_gradient_of_a_tensor_from_outside():
    gain = torch.ones(16, requires_grad=True)
    model = Apply(lambda m, x: m.body(x * gain), body=mlp())
    for change in halved, torch.detach:
        port = twin(model, function=lambda m, x, change=change: m.body(x * change(gain)))
        result = compare_modules(port, model, X, backward=True)
        assert blamed(result) == [""]
        assert "from outside the model" in str(result)


def test_frozen_parameter_is_listed():
    model = mlp()
    port = twin(model)
    port.up.requires_grad_(False)
    result = compare_modules(port, model, X, backward=True)
    assert result, result
    assert "Not compared, the gradients of: up.weight, up.bias." in str(result)


def test_what_has_no_backward_is_refused():
    model = chain(f=pure(torch.detach))
    with pytest.raises(ValueError, match="to require grad"):
        compare_modules(model, model, X, backward=True)
    with pytest.raises(ValueError, match="holds no gradients"):
        compare_modules(model, "reference.safetensors", X, backward=True)


def nudged(x):
    return Spoil.apply(x, lambda gradient: gradient * 1.01)


SMALL_BUGS = {
    "a.fc": {"a__fc__function": linear(of_weight=nudged)},
    "b.fc": {"b__fc__function": linear(of_input=nudged)},
    "b": {"b__function": lambda m, x: x + m.body(nudged(m.fc(x)).sin())},
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("names", [[], list(SMALL_BUGS)])
def test_16_bit_gradients_are_judged_in_float32(names, dtype):
    model = model_of_blocks().to(dtype)
    changes = {key: value for name in names for key, value in SMALL_BUGS[name].items()}
    port = twin(model, torch.bfloat16, **changes)
    before = [x.clone() for x in (*port.parameters(), *model.parameters())]
    assert blamed(compare_modules(port, model, X, backward=True)) == names
    for now, x in zip((*port.parameters(), *model.parameters()), before, strict=True):
        assert (now.dtype, now.grad, now.tolist()) == (x.dtype, None, x.tolist())


@pytest.mark.parametrize(("factor", "names"), [(1.0, []), (1.05, ["act"])])
def test_backward_that_refuses_float32_is_judged_by_its_noise(factor, names):
    def kernel(gradient):
        if gradient.dtype != torch.bfloat16:
            raise TypeError("only bfloat16")
        return gradient * factor

    model = mlp()
    port = twin(model, torch.bfloat16, act=pure(lambda x: Spoil.apply(functional.silu(x), kernel)))
    result = compare_modules(port, model, X, backward=True)
    assert blamed(result) == names
    assert "for want of a pass in float32: TypeError: only bfloat16" in str(result)
