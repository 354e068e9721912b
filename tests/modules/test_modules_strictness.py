"""Errors that 16 bits, the input or a mask would hide."""

import copy

import pytest
import torch
from support.models import Apply, blamed, chain, mlp, pure, scaled, twin
from torch import nn
from torch.nn import functional

from torchclose import compare_modules, record

X = torch.randn(3, 40, 16, generator=torch.Generator().manual_seed(1))


@pytest.fixture(params=["live", "recorded"])
def compare(request, tmp_path):
    def run(port, reference, args, **options):
        if request.param == "recorded":
            record(reference, reference := tmp_path / "run", args)
        return compare_modules(port, reference, args, **options)

    return run


def windowed(m, x):
    back = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
    q, k, v = m.qkv(x).chunk(3, -1)
    return m.out(functional.scaled_dot_product_attention(q, k, v, (back >= 0) & (back < m.window)))


def block():
    attention = Apply(windowed, qkv=nn.Linear(16, 48), out=nn.Linear(16, 16), window=38)
    norm = nn.LayerNorm(16, eps=1e-6)
    norm.weight.data.uniform_(0.5, 2)
    return chain(norm=norm, attn=attention, act=nn.GELU())


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({}, None),
        ({"norm__eps": 1e-4}, "norm"),
        ({"attn__window": 39}, "attn.out"),
        ({"act": nn.GELU("tanh")}, "act"),
    ],
)
def test_16_bit_port_is_judged_in_float32(change, name, compare):
    model = block()
    result = compare(twin(model, torch.bfloat16, **change), model, X)
    assert blamed(result) == [name] * bool(name)
    assert "Also judged in float32" in str(result)


def test_both_models_in_16_bits_and_autocast():
    model = block().bfloat16()
    assert compare_modules(twin(model, torch.float32), model, X)
    assert blamed(compare_modules(twin(model, act=nn.GELU("tanh")), model, X)) == ["act"]
    model = Apply(lambda m, x: m.body(x), body=block())
    port = twin(model, function=torch.autocast("cpu")(model.function))
    assert compare_modules(port, model, X)
    assert blamed(compare_modules(twin(port, body__act=nn.GELU("tanh")), model, X)) == ["body.act"]


def test_raised_limit_accepts_more_than_float32_would():
    model = block()
    port = scaled(twin(model, torch.bfloat16, act=nn.GELU("tanh")), "attn.out", by=1.03)
    assert blamed(compare_modules(port, model, X)) == ["attn.out", "act"]
    assert compare_modules(port, model, X, max_roundings=12)


def test_port_that_refuses_float32_is_judged_by_its_noise(compare):
    def kernel(gain):
        def forward(x):
            assert x.dtype == torch.bfloat16
            return (gain * x.float().tanh()).bfloat16()

        return pure(forward)

    model = chain(fc=nn.Linear(16, 16), act=nn.Tanh())
    result = compare(twin(model, torch.bfloat16, act=kernel(1)), model, X)
    assert result, result
    assert "for want of a run in float32: AssertionError" in str(result)
    assert blamed(compare(twin(model, torch.bfloat16, act=kernel(1.03)), model, X)) == ["act"]


def test_table_that_only_the_port_keeps_in_16_bits_is_no_bug():
    angles = torch.arange(40.0)[:, None] * torch.linspace(0.1, 1, 16)
    model = Apply(lambda m, x: m.fc(x * angles.cos()), fc=nn.Linear(16, 16))
    port = twin(model, function=lambda m, x: m.fc(x * m.table))
    port.register_buffer("table", angles.cos())
    assert compare_modules(port.bfloat16(), model, X)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_output(dtype):
    def model(gain):
        return chain(f=pure(lambda x: (gain * x).to(dtype)))

    for reference in model(1), chain(f=pure(torch.clone)):
        assert compare_modules(model(1), reference, X)
        assert blamed(compare_modules(model(1.2), reference, X)) == ["f"]


def test_single_value_gets_several_noisy_runs():
    """One run may by luck leave a value where it was, and a right port would then be blamed."""
    runs = []

    def forward(m, x):
        runs.append(m is model)
        return m.body(x).sum()

    model = Apply(forward, body=nn.Sequential(*(pure(torch.clone) for _ in range(8))))
    port = twin(model, body=nn.Sequential(*(pure(lambda x: x * (1 + 2**-21)) for _ in range(8))))
    compare_modules(port, model, X.abs())
    assert sum(runs) >= 2 + 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_that_the_input_does_not_reach(dtype, compare):
    def build(name):
        torch.manual_seed(0)
        experts = nn.ModuleList(chain(**{name: nn.Linear(16, 16)}) for _ in range(4))
        return Apply(
            lambda m, x: m.experts[0](m.words(x)), words=nn.Embedding(9, 16), experts=experts
        )

    model, port, tokens = build("up"), build("w1").to(dtype), torch.arange(4)
    result = compare(port, model, tokens)
    assert result, result
    assert "Never ran in the port: 3 modules" in str(result)
    assert "(33% of the parameters) of the port" in str(result)  # (144 + 272) / (144 + 4 * 272)
    port.words.weight.data[8, 3] += 0.1
    port.experts[2].w1.weight.data = port.experts[2].w1.weight.T.contiguous()
    port.experts[3].w1.bias.data.zero_()
    port.words.weight.data[7] = 0
    assert blamed(compare(port, model, tokens)) == ["words", "experts.2.w1", "experts.3.w1"]


def test_table_that_is_off_by_less_than_a_rounding():
    first = nn.Linear(16, 16)

    def build(base):
        rope = Apply(lambda m, x: x * m.frequencies.cos())
        rope.register_buffer("frequencies", base ** -(torch.arange(16) / 16))
        return chain(fc=twin(first), rope=rope)

    assert compare_modules(build(1e4).bfloat16(), build(1e4), X)
    assert blamed(compare_modules(build(1.005e4).bfloat16(), build(1e4), X)) == ["rope"]


def test_weight_in_another_form_is_no_bug_unless_a_part_is_wrong():
    model = chain(words=Apply(lambda m, x: 4 * m.weight[x], weight=nn.Parameter(X[0].clone())))
    port = chain(words=nn.Embedding.from_pretrained(4 * X[0], freeze=False))
    result = compare_modules(port, model, torch.arange(4))
    assert result, result
    assert "weights in another form: words.weight" in str(result)
    port.words.weight.data[30] = 1
    assert blamed(compare_modules(port, model, torch.arange(4))) == ["words"]


@pytest.mark.parametrize(
    ("mine", "theirs", "passes"),
    [
        (lambda h: {"h": h, "loss": None}, lambda h: {"h": h, "loss": h.sum()}, False),
        (lambda h: (h,), lambda h: (h, h.sum()), False),
        (lambda h: {"h": h}, lambda h: {"h": h, "past_key_values": [h, -h]}, True),
        (lambda h: (h,), lambda h: (h, ((h, -h), (h, -h))), True),
        (lambda h: h, lambda h: {"h": h, "loss": h.sum()}, True),
    ],
)
def test_output_that_only_the_reference_has(mine, theirs, passes):
    port, model = (Apply(lambda m, x, f=f: f(m.act(x)), act=nn.Tanh()) for f in (mine, theirs))
    assert bool(compare_modules(port, model, X)) == passes


@pytest.mark.parametrize("order", [1, -1])
def test_mask_hides_only_its_own_sequence(order):
    keep = torch.arange(7) < torch.tensor([[4], [3], [5]])

    def forward(m, source, keep, target):
        context = m.encoder(m.words(source)).masked_fill(~keep[..., None], 0).sum(1, keepdim=True)
        return m.decoder(m.words(target) + context)

    def spoiled(x):
        return x.tanh().masked_fill(~keep[..., None], 9)

    model = Apply(forward, words=nn.Embedding(50, 16), encoder=nn.Tanh(), decoder=nn.Tanh())
    inputs = {
        "source": torch.randint(50, (3, 7)),
        "keep": keep,
        "target": torch.randint(50, (3, 7)),
    }
    options = {"kwargs": dict(list(inputs.items())[::order]), "mask": keep}
    assert compare_modules(twin(model, encoder=pure(spoiled)), model, **options)
    result = compare_modules(twin(model, decoder=pure(spoiled)), model, **options)
    assert blamed(result) == ["decoder"]
    assert "The mask leaves out 9 of 21 positions" in str(result)


def test_repeated_finding_is_printed_once_with_its_setting(compare):
    model = nn.Sequential(*(chain(norm=nn.LayerNorm(16), body=mlp()) for _ in range(3)))
    port = copy.deepcopy(model)
    for layer in port:
        layer.norm.eps, layer.body.act.inplace = 0.1, True
    result = compare(port, model, X)
    assert blamed(result) == ["0.norm", "1.norm", "2.norm"]
    assert str(result).count("eps is 0.1, and 1e-05 in the reference") == 1
    assert "In *.body.act (3), inplace is True, and False in the reference." in str(result)


def test_right_float32_port_costs_few_forward_passes():
    runs = []
    model = Apply(
        lambda m, x: runs.append(1) or m.norm(m.body(x) + 60), body=mlp(), norm=nn.LayerNorm(16)
    )
    assert compare_modules(twin(model), model, X)
    assert len(runs) == 5
    runs.clear()
    norm = pure(lambda x: functional.layer_norm(x / 3, (16,), eps=1e-5 / 9))
    assert compare_modules(twin(model, norm=norm), model, X)
    assert 5 < len(runs) <= 10


def test_rnn_is_judged_in_float32():
    model = chain(act=nn.GELU(), rnn=nn.GRU(16, 16))
    assert compare_modules(twin(model, torch.bfloat16), model, X[:2, :3])
    port = twin(model, torch.bfloat16, act=nn.GELU("tanh"))
    assert blamed(compare_modules(port, model, X[:2, :3])) == ["act"]


@pytest.mark.parametrize("factor", [1.0, 1.04])
def test_write_of_a_port_that_refuses_float32_is_held_to_its_noise(factor):
    def forward(m, x):
        m.cache.copy_((y := m.fc(x)) * m.factor)
        return y.view(torch.uint8).view(y.dtype)

    model = Apply(forward, fc=nn.Linear(16, 16), factor=1.0)
    model.register_buffer("cache", torch.zeros_like(X))
    result = compare_modules(twin(model, torch.bfloat16, factor=factor), model, X)
    assert blamed(result) == [""] * (factor != 1)
    assert "for want of a run in float32" in str(result)


def test_layer_that_only_float32_blames_is_not_listed_as_left_out():
    def forward(m, x):
        return x + m.out(m.fc(x) * m.factor) / 8

    model = chain(block=Apply(forward, fc=nn.Linear(16, 16), out=nn.Linear(16, 16), factor=1.0))
    result = compare_modules(twin(model, torch.bfloat16, block__factor=1.2), model, X)
    assert "block.out" in blamed(result)
    assert "Not compared" not in str(result)


@pytest.mark.parametrize("place", ["buffer", "attribute", "argument"])
@pytest.mark.parametrize("factor", [1.0, 1.01])
def test_what_a_16_bit_port_writes_is_judged_in_float32(place, factor, compare):
    def forward(m, x, cache):
        y = m.body(x)
        (cache if place == "argument" else m.cache).copy_(y * m.factor)
        return y

    model = Apply(forward, body=mlp(), factor=1.0)
    port = twin(model, torch.bfloat16, factor=factor)
    for x, dtype in (model, torch.float32), (port, torch.bfloat16):
        keep = x.register_buffer if place == "buffer" else x.__setattr__
        keep("cache", torch.zeros_like(X, dtype=dtype))
    result = compare(port, model, (X, torch.zeros_like(X)))
    assert blamed(result) == [""] * (factor != 1)
    assert ("what it writes to" in str(result)) == (factor != 1)
