"""What real ports do otherwise than their references, and are not blamed for."""

import pytest
import torch
from support.models import Apply, blamed, chain, mlp, scaled, twin
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize

from torchclose import compare_modules, record

X = torch.randn(3, 9, 32, generator=torch.Generator().manual_seed(1))


def attend(m, x):
    parts = m.qkv(x).chunk(3, -1) if hasattr(m, "qkv") else (m.q(x), m.k(x), m.v(x))
    q, k, v = (y.unflatten(-1, (2, 16)).transpose(1, 2) for y in parts)
    angles = torch.arange(x.shape[1])[:, None] * m.theta ** -(torch.arange(8) / 8)

    def rotated(y):
        a, b = (y[..., ::2], y[..., 1::2]) if m.interleaves else y.chunk(2, -1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(y.dtype)

    mixed = functional.scaled_dot_product_attention(rotated(m.q_norm(q)), rotated(k), v)
    return m.o(mixed.transpose(1, 2).flatten(2))


def interleaved(rows):
    return rows.unflatten(0, (-1, 2, 8)).transpose(1, 2).flatten(0, 2)


def rope_model(permuted="", is_fused=False):
    def linear(weight):
        layer = nn.Linear(32, len(weight), bias=False)
        layer.weight.data = weight
        return layer

    torch.manual_seed(0)
    weights = {x: torch.randn(32, 32) / 5 for x in "qkvo"}
    weights |= {x: interleaved(weights[x]) for x in permuted}
    if is_fused:
        weights["qkv"] = torch.cat([weights.pop(x) for x in "qkv"])
    q_norm, gains = nn.RMSNorm(16, 1e-6), torch.rand(16) + 0.5
    q_norm.weight.data = interleaved(gains) if permuted else gains
    layers = {name: linear(x) for name, x in weights.items()}
    attention = Apply(attend, **layers, q_norm=q_norm, interleaves=bool(permuted), theta=100.0)
    return chain(norm=nn.RMSNorm(32, 1e-6), attn=attention)


@pytest.mark.parametrize(
    ("fused", "dtype", "is_recorded"),
    [
        ((False, False), torch.bfloat16, False),
        ((False, False), torch.float32, True),
        ((True, False), torch.float32, False),
        ((False, True), torch.float32, False),
        ((True, True), torch.float32, False),
    ],
)
def test_queries_and_keys_for_the_other_rope(fused, dtype, is_recorded, tmp_path):
    port, model = rope_model("qk", fused[0]).to(dtype), rope_model("", fused[1])
    if is_recorded:
        record(model, model := tmp_path / "run", X)
    result = compare_modules(port, model, X)
    assert result, result
    assert "permuted for RoPE" in str(result)
    assert blamed(compare_modules(twin(port, norm__eps=0.1, attn__theta=90.0), model, X)) == [
        "norm",
        "attn.o",
    ]


def test_queries_that_are_permuted_alone_are_a_bug():
    port = twin(rope_model("q"), attn__interleaves=False, attn__q_norm=rope_model().attn.q_norm)
    assert blamed(compare_modules(port, rope_model(), X)) == ["attn.q"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_merged_adapter(dtype):
    plain = chain(fc=nn.Linear(32, 32), act=nn.Tanh(), out=nn.Linear(32, 8))
    down, up = nn.Linear(32, 4, bias=False), scaled(nn.Linear(4, 32, bias=False), "", by=0.2)
    adapter = Apply(lambda m, x: m.base(x) + m.up(m.down(x)), base=twin(plain.fc), down=down, up=up)
    model, merged = chain(model=twin(plain, fc=adapter)), twin(plain)
    merged.fc.weight.data += up.weight.data @ down.weight.data
    assert compare_modules(merged.to(dtype), model, X)
    assert compare_modules(model, merged, X)
    result = compare_modules(plain.to(dtype), model, X)
    assert [(x.name, x.counterparts) for x in result.wrong] == [("fc", ("model.fc",))]


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("weight_norm", [parametrizations.weight_norm, nn.utils.weight_norm])
def test_folded_weight_norm(weight_norm):
    model = chain(conv=weight_norm(nn.Conv1d(9, 8, 3)), act=nn.Tanh())
    for weight in model.parameters():
        weight.data *= torch.rand_like(weight) + 0.5
    port = chain(first=nn.Conv1d(9, 8, 3), last=nn.Tanh())
    model(X)
    port.first.load_state_dict({"weight": model.conv.weight, "bias": model.conv.bias})
    assert compare_modules(port, model, X)
    assert compare_modules(twin(port, torch.bfloat16), model, X)
    assert blamed(compare_modules(scaled(port, "first"), model, X)) == ["first"]
    assert parametrize.is_parametrized(model.conv) == (weight_norm is parametrizations.weight_norm)


@pytest.mark.parametrize("backward", [False, True])
def test_top_k_in_another_order(backward):
    def route(m, x):
        weights, experts = m.gate(x).softmax(-1).topk(3)
        return m.order(weights, experts)

    def mix(m, x):
        weights, experts = m.router(x)
        return (weights[..., None] * m.table[experts]).sum(-2)

    router = Apply(route, gate=nn.Linear(32, 8), order=lambda *both: both)
    model = Apply(mix, router=router, table=nn.Parameter(torch.randn(8, 16)))
    port = twin(model, router__order=lambda weights, experts: (weights.flip(-1), experts.flip(-1)))
    assert compare_modules(port, model, X, backward=backward)
    port = twin(model, router__order=lambda weights, experts: (weights, experts.flip(-1)))
    assert blamed(compare_modules(port, model, X, backward=backward)) == ["router"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("runnable", [lambda program: program.module(), torch.export.unflatten])
def test_exported_model(runnable):
    model, x = chain(a=mlp(), b=mlp()), X[..., :16].clone()
    assert compare_modules(runnable(torch.export.export(model, (x,))), model, x)
    port = runnable(torch.export.export(scaled(model, "b.up"), (x,)))
    result = compare_modules(port, model, x)
    assert not result
    assert "b.up.weight differs" in str(result)


def test_backward_under_autocast():
    def forward(m, x):
        return m.last(x + m.body(m.norm(x)))

    model = Apply(forward, norm=nn.RMSNorm(16), body=mlp(), last=nn.RMSNorm(16))
    port = twin(model, function=torch.autocast("cpu")(forward))
    result = compare_modules(port, model, X[..., :16], backward=True)
    assert result, result
