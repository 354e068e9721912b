"""Which layers compare_modules blames, and what it says of them."""

import copy
import math
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from support.models import Apply, Decoder, blamed, chain, mlp, pure, scaled, twin
from torch import nn

from torchclose import compare_modules

TOKENS = torch.arange(24).view(2, 12)
X = torch.randn(4, 6, 16, generator=torch.Generator().manual_seed(1))
DTYPES = [torch.float32, torch.bfloat16]

# Each change to a Decoder, in the order of execution, and the layer at which it must show.
BUGS = [
    ({"blocks__0__norm1__eps": 3.0}, "blocks.0.norm1"),
    ({"blocks__0__attn__scale": 1.0}, "blocks.0.attn.out"),
    ({"blocks__0__mlp__act": nn.GELU()}, "blocks.0.mlp.act"),
    ({"blocks__1__attn__key_gain": -1}, "blocks.1.attn.out"),  # the cache has it too
    ({"blocks__1__skip": 0.5}, "blocks.1.norm2"),  # the block's output has it too
    ({"blocks__2__branch": 0}, "blocks.2"),
]


@pytest.mark.parametrize("dtypes", [(a, b) for a in [*DTYPES, torch.float16] for b in DTYPES])
def test_correct_port_has_no_wrong_layer(dtypes, device):
    model = Decoder()
    port = twin(model, dtypes[0], blocks__1__attn__is_eager=True).to(device)
    result = compare_modules(port, twin(model, dtypes[1]), TOKENS)
    assert result, result
    assert len(result.layers) == len(list(model.modules())) - 1  # a ModuleList is never called
    worst = max(layer.roundings for layer in result.layers)
    # In float32, PyTorch's attention may run the very operators of the eager one.
    assert worst < 4 and (worst > 0 or dtypes == (torch.float32, torch.float32))
    assert "blocks.1.attn output[1]" in str(result)
    assert "amplify" not in str(result)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bugs", [*([bug] for bug in BUGS), BUGS[::2], BUGS[1::2], BUGS])
def test_every_bug_is_named_and_no_other_layer(bugs, dtype, device):
    model = Decoder()
    changes = {name: value for change, _ in bugs for name, value in change.items()}
    result = compare_modules(twin(model, dtype, **changes).to(device), model, [TOKENS])
    assert not result
    assert blamed(result) == [name for _, name in bugs]
    assert result.wrong == tuple(layer for layer in result.layers if layer.roundings > 8)


def test_roundings_are_the_relative_error_in_epsilons():
    model = mlp()
    port = twin(model, act=pure(lambda x: nn.functional.silu(x) * 1.001))
    result = compare_modules(port, model, X)
    assert [layer.name for layer in result.layers] == ["up", "act", "down", ""]
    assert result.layers[1].roundings == pytest.approx(0.001 * 2**23, rel=1e-3)
    assert result.layers[1].comparison.relative_l2 == pytest.approx(0.001, rel=1e-3)
    assert [bool(layer.comparison) for layer in result.layers] == [True, False, True, True]
    assert compare_modules(port, model, X, max_roundings=8500)
    assert not compare_modules(port, model, X, max_roundings=8300)


def test_text_tells_of_weights_inputs_and_the_final_output():
    model = Decoder()
    port = twin(scaled(model, "blocks.0.attn.v"), blocks__1__attn__scale=1.0)
    lines = str(compare_modules(port, model, TOKENS)).splitlines()
    rows = {line.split()[0]: line.split()[2:] for line in lines if line.startswith("blocks")}
    assert rows == {"blocks.0.attn.v": ["right", "differ"], "blocks.1.attn.out": ["wrong", "equal"]}
    assert sum("between modules, in blocks.1.attn:" in line for line in lines) == 1
    assert any("blocks.0.attn.v.weight differs" in line for line in lines)
    assert any("What:" in line and "2 times" in line for line in lines)
    ours, theirs = port(TOKENS).logits.detach(), model(TOKENS).logits.detach()
    assert lines[-1].endswith(f" {(ours - theirs).norm() / theirs.norm():.3g}.")


def test_text_names_a_weight_that_is_used_between_modules():
    gain = nn.Parameter(torch.ones(16))
    model = Apply(lambda m, x: m.fc(x * m.gain), fc=nn.Linear(16, 16), gain=gain)
    assert "gain differs" in str(
        compare_modules(twin(model, gain=nn.Parameter(2 * gain)), model, X)
    )


def test_text_stays_short_and_printable():
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(60)))
    model.add_module("\x1b[2J", nn.Linear(16, 16))
    result = compare_modules(scaled(model, *model._modules), model, X)
    assert len(result.wrong) == 61
    assert "Also wrong, with the same signs: * (59)." in str(result)
    assert "\\x1b[2J" in str(result)
    assert str(result).count("weight differs") == 2
    assert len(str(result).splitlines()) < 20


def test_module_that_is_called_twice():
    model = Apply(lambda m, x: m.act(m.act(x) - 3), act=nn.ELU())
    port = twin(model, act=pure(lambda x: nn.functional.elu(x).clamp(min=-0.9)))
    result = compare_modules(port, model, X.abs())
    assert [(x.name, x.call) for x in result.layers] == [("act", 0), ("act", 1), ("", 0)]
    assert [(x.name, x.call) for x in result.wrong] == [("act", 1)]
    assert "act (call 1)" in str(result)


def test_calls_that_cannot_be_paired_count_at_the_caller():
    model = Apply(lambda m, x: m.last(m.fc(x)), fc=nn.Linear(16, 16), last=nn.Tanh())
    chunked = twin(model, function=lambda m, x: m.last(torch.cat([*map(m.fc, x.chunk(2))])))
    result = compare_modules(chunked, model, X)
    assert result, result
    assert "often than in the reference: fc." in str(result)
    assert blamed(compare_modules(scaled(chunked, "fc"), model, X)) == [""]


@pytest.mark.parametrize("uses_result", [False, True])
def test_modules_that_work_in_place(uses_result):
    def forward(m, x):
        result = m.act(x := m.up(x))
        m.same(x := result if uses_result else x).add_(1)
        return m.down(x)

    model = Apply(forward, **mlp()._modules, same=nn.Identity())
    model.act = nn.ReLU(inplace=True)
    assert compare_modules(twin(model, torch.bfloat16), model, X)
    result = compare_modules(twin(model, act=nn.LeakyReLU(0.5, inplace=True)), model, X)
    assert blamed(result) == ["act"]
    assert "between modules" not in str(result)


@pytest.mark.parametrize(
    ("forward", "name"),
    [
        (lambda m, x: x + m.body(x), "block"),
        (lambda m, x: x + m.body([m.norm(x), x][1]), "block.body.up"),
    ],
)
def test_right_tensor_in_a_wrong_place_is_blamed_once(forward, name):
    block = Apply(lambda m, x: x + m.body(m.norm(x)), norm=nn.LayerNorm(16), body=mlp())
    model = chain(first=nn.Linear(16, 16), block=block)
    result = compare_modules(twin(model, block__function=forward), model, 5 * X)
    assert blamed(result) == [name]
    assert ("between modules, in block:" in str(result)) == (name != "block")


def test_wrong_view_does_not_spoil_the_tensor_behind_it():
    model = Apply(lambda m, x: m.norm(x) + m.fc(x), norm=nn.LayerNorm(16), fc=nn.Linear(16, 16))
    assert blamed(compare_modules(twin(model, norm=nn.Identity()), model, 3 * X)) == ["norm"]


@dataclass(frozen=True)
class Frozen:
    y: torch.Tensor


Named = namedtuple("Named", "y")
WRAPPERS = {
    "nested": (lambda y: (None, [{"y": y}], "text"), lambda out: out[1][0]["y"]),
    "named": (Named, lambda out: out.y),
    "dataclass": (Frozen, lambda out: out.y),
    "object": (lambda y: SimpleNamespace(y=y), lambda out: out.y),
    "structseq": (lambda y: y.sort(), lambda out: out.values),
    "expanded": (lambda y: y.expand(2, *y.shape), lambda out: out[1]),
    "complex": (lambda y: torch.complex(y, y), lambda out: out.imag),
}


def wrapping(wrap, unwrap, gain=1):
    return chain(first=pure(lambda x: wrap(gain * x)), last=pure(lambda out: unwrap(out).sin()))


@pytest.mark.parametrize("kind", WRAPPERS)
def test_outputs_of_every_kind_are_measured_and_replaced(kind):
    model = wrapping(*WRAPPERS[kind])
    assert compare_modules(wrapping(*WRAPPERS[kind]), model, X)
    assert blamed(compare_modules(wrapping(*WRAPPERS[kind], gain=2), model, X)) == ["first"]


def test_a_tensor_is_paired_with_one_in_a_container():
    model = wrapping(*WRAPPERS["nested"])
    assert compare_modules(wrapping(torch.clone, torch.clone), model, X)
    assert blamed(compare_modules(wrapping(torch.clone, torch.clone, 2), model, X)) == ["first"]


def test_wrong_cache_is_found_if_nothing_else_shows_it():
    model = Decoder()
    port = twin(model, blocks__1__attn__key_gain=2, blocks__1__attn__scale=0.125)
    result = compare_modules(port, model, TOKENS)
    assert blamed(result) == [""]
    assert "output.cache.keys[1]" in str(result)


def test_output_that_a_hook_collects_is_blamed_once():
    def forward(m, x):
        m.kept.clear()
        return m.body(x), tuple(m.kept)

    def build(body):
        model = Apply(forward, body=body, kept=[])
        body.up.register_forward_hook(lambda *call: model.kept.append(call[2]))
        return model

    body = mlp()
    assert blamed(compare_modules(build(scaled(body, "up")), build(body), X)) == ["body.up"]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (lambda x: x.argmax(-1), lambda x: x.argmin(-1)),
        (lambda x: x > 0, lambda x: x > 0.01),
        (lambda x: x.sum().item(), lambda x: x.mean().item()),
        (lambda x: x.log(), lambda x: x.abs().log()),
        (lambda x: x, lambda x: x.index_fill(0, torch.tensor(0), math.inf)),
        (lambda x: 0 * x, lambda x: 1e-9 * x),
        (lambda x: x[:1], lambda x: x[:0]),
        (lambda x: x[..., :8], lambda x: x[..., :9]),
        (lambda x: x.to(torch.float8_e4m3fn), lambda x: (0 * x).to(torch.float8_e4m3fn)),
    ],
)
def test_unusual_values_and_shapes(right, wrong):
    model = chain(f=pure(right))
    assert compare_modules(copy.deepcopy(model), model, X)
    assert blamed(compare_modules(chain(f=pure(wrong)), model, X)) == ["f"]


def test_layouts_may_differ_inside_but_not_at_the_end():
    model = Apply(lambda m, x: m.body(x), body=mlp())
    flat = twin(model, function=lambda m, x: m.body(x.flatten(0, 1)).view(x.shape))
    assert len(compare_modules(flat, model, X).layers) == 5
    assert blamed(compare_modules(scaled(flat, "body.up"), model, X)) == ["body.up"]
    swapped = twin(model, function=lambda m, x: m.body(x.transpose(0, 1)).transpose(0, 1))
    assert len(compare_modules(swapped, model, X).layers) == 5
    for x in X, X[:, :4]:  # in the second, only the values tell the tokens from the batch
        assert compare_modules(swapped, model, x)
        assert blamed(compare_modules(scaled(swapped, "body.up"), model, x)) == ["body.up"]
    forgotten = twin(model, function=lambda m, x: m.body(x.transpose(0, 1)))
    assert blamed(compare_modules(forgotten, model, X[:, :4])) == [""]
    (layer,) = compare_modules(twin(model, function=lambda m, x: m.body(x)[None]), model, X).wrong
    assert (layer.name, layer.roundings, layer.comparison) == ("", math.inf, None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mask_fill_neither_counts_nor_hides_an_error(dtype):
    def biased(gain):
        bias = pure(lambda x: (gain * x).masked_fill(X > 1, torch.finfo(x.dtype).min))
        return chain(fc=nn.Identity(), bias=bias, soft=nn.Softmax(-1), last=nn.Linear(16, 4))

    model = biased(1)
    assert compare_modules(twin(model, dtype), model, X)
    assert blamed(compare_modules(twin(model, dtype, bias=biased(2).bias), model, X)) == ["bias"]


def test_one_huge_token_does_not_hide_the_others():
    x = X.clone()
    x[0, 0] *= 1e4
    model = Apply(lambda m, x: x + m.fc(x.tanh()), fc=nn.Linear(16, 16))
    assert compare_modules(twin(model, torch.bfloat16), model, x)
    port = twin(model, torch.bfloat16, function=lambda m, x: x - m.fc(x.tanh()))
    assert blamed(compare_modules(port, model, x)) == [""]


@pytest.mark.parametrize("dtype", DTYPES)
def test_layer_that_amplifies_rounding_is_not_blamed_for_it(dtype):
    model = chain(fc=nn.Linear(16, 16), norm=nn.LayerNorm(16))
    model.fc.bias.data += 60

    def norm(x):
        return (x / 3 - (x / 3).mean(-1, keepdim=True)) * 3 / (x.var(-1, False, True) + 1e-5).sqrt()

    port = twin(model, dtype) if dtype == torch.bfloat16 else twin(model, norm=pure(norm))
    result = compare_modules(port, model, X)
    assert result, result
    assert result.layers[1].comparison.relative_l2 > 8 * torch.finfo(dtype).eps
    assert "amplify rounding: norm." in str(result)
    assert blamed(compare_modules(scaled(twin(model, dtype), "norm"), model, X)) == ["norm"]


def test_long_sum_may_be_added_in_another_order():
    def one_by_one(m, x):
        return sum(map(torch.mul, x.T[:, :, None], m.weight.T))

    model, x = chain(fc=nn.Linear(8192, 16, bias=False)), torch.randn(4, 8192)
    port = chain(fc=Apply(one_by_one, weight=model.fc.weight))
    result = compare_modules(port, model, x)
    assert result, result
    assert result.layers[0].comparison.relative_l2 > 8 * 2**-23
    assert blamed(compare_modules(scaled(port, "fc", by=1.00001), model, x)) == ["fc"]


def test_router_may_break_near_ties_otherwise():
    def router(shift=0, alone=False):
        def forward(m, x):
            values, indices = (x.to(m.bias.dtype) + m.bias).topk(2)
            return indices if alone else (values, indices + shift)

        return chain(gate=Apply(forward, bias=nn.Parameter(torch.ones(()))))

    x = X.bfloat16().float().flatten(0, 1)
    x[0] = torch.arange(16) * 2.0**-14  # equal in bfloat16, once the bias is added
    assert compare_modules(router().bfloat16(), router(), x)
    assert not compare_modules(router(shift=1).bfloat16(), router(), x)
    assert not compare_modules(router(alone=True).bfloat16(), router(alone=True), x)


def test_mixed_precision():
    model = Apply(lambda m, x: m.head(m.body(x).float()), body=mlp(), head=nn.Linear(16, 16))
    port = twin(model, body=twin(model.body, torch.bfloat16))
    assert compare_modules(port, model, X)
    assert blamed(compare_modules(scaled(port, "head", by=1.02), model, X)) == ["head"]
    autocast = twin(model, function=torch.autocast("cpu")(model.function))
    assert compare_modules(autocast, model, X)
    hidden = twin(model, body__act=pure(lambda x: nn.functional.silu(x.half()).float()))
    assert blamed(compare_modules(hidden, model, X)) == ["body.act"]
