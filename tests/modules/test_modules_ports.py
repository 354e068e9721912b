"""Ports that share no structure with their references: pairing with no map of names."""

import functools

import pytest
import torch
from porting_bugs import gpt_bugs, llama_bugs, resnet_bugs
from porting_models import GPT, AddNorm, Llama, ResNet, folded
from support import references
from support.models import Apply, blamed, chain, mlp, pure, scaled, twin
from torch import nn
from torch.nn import functional

from torchclose import compare_modules

TOKENS = torch.arange(0, 48, 2).view(2, 12)
X = torch.randn(4, 6, 16, generator=torch.Generator().manual_seed(1))
IMAGES = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(1))
MODELS = {
    "llama": (references.llama, functools.partial(Llama, base=1e4), TOKENS, llama_bugs),
    "gpt2": (references.gpt2, GPT, TOKENS, gpt_bugs),
    "resnet": (references.resnet, ResNet, IMAGES, resnet_bugs),
}


def counterparts(result):
    return {layer.name: layer.counterparts for layer in result.layers}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", MODELS)
def test_right_port_passes_with_all_its_parameters_compared(name, dtype):
    build, port_of, inputs, _ = MODELS[name]
    model = build()
    result = compare_modules(port_of(model).to(dtype), model, inputs)
    assert result, result
    assert str(result).count("(100% of the parameters)") == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_each_bug_is_placed(name):
    build, port_of, inputs, bugs_of = MODELS[name]
    model = build()
    port = port_of(model)
    for bug in bugs_of(port):
        with bug.planted(port):
            assert blamed(compare_modules(port, model, inputs)) == [bug.layer], bug.what


@pytest.mark.parametrize("is_trained", [True, False])
def test_fused_modules_pair_without_a_name_in_common(is_trained):
    model = references.llama(is_trained=is_trained)
    port = references.with_other_names(Llama(model, 1e4))
    port.model.layers[0].self_attn.qkv_proj.weight.data[40:].neg_()
    port.model.layers[1].input_layernorm.weight.data += 1
    result = compare_modules(port, model, TOKENS)
    found = {name.replace("my_", ""): names for name, names in counterparts(result).items()}
    at = "model.layers.0.self_attn."
    assert found[at + "qkv_proj"] == (at + "q_proj", at + "k_proj", at + "v_proj")
    assert all(names == (name,) for name, names in found.items() if len(names) == 1)
    assert len(found) == 23
    wrong = [name.replace("my_", "") for name in blamed(result)]
    assert wrong == [at + "qkv_proj", "model.layers.1.input_layernorm"]
    assert "qkv_proj.weight differs: 768 of 2048 elements" in str(result)


def test_split_modules_name_their_piece():
    model = references.gpt2(depth=1)
    result = compare_modules(scaled(GPT(model), "blocks.0.attention.key"), model, TOKENS)
    assert [(x.name, x.counterparts) for x in result.wrong] == [
        ("blocks.0.attention.key", ("transformer.h.0.attn.c_attn",))
    ]
    assert "features 32:64 of transformer.h.0.attn.c_attn" in str(result)


def test_reference_with_the_residual_pair():
    port = references.llama()
    model = Llama(port, 1e4)
    assert compare_modules(twin(port, torch.bfloat16), model, TOKENS)
    names = ["model.layers.1.input_layernorm", "model.layers.1.mlp.up_proj"]
    assert blamed(compare_modules(scaled(port, *names), model, TOKENS)) == names


def test_parts_that_cancel_do_not_spoil_the_next_layer():
    def apart(m, x):
        return m.norm(*m.block(x))[0]

    norm = Apply(lambda m, x: m.weight * functional.rms_norm(x, (16,), eps=1e-5))
    norm.weight, norm.variance_epsilon = nn.Parameter(torch.rand(16)), 1e-5
    large = torch.zeros(4, 6, 1).index_fill(1, torch.tensor(0), 64)
    model = chain(block=pure(lambda x: (x - large) + large), norm=norm)
    block = pure(lambda x: (x - large.to(x), large.to(x).expand_as(x).clone()))
    result = compare_modules(Apply(apart, block=block, norm=AddNorm(norm)), model, X)
    assert result.layers[1].roundings < 2


@pytest.mark.parametrize("is_folded", [True, False])
def test_batch_norm_that_became_an_identity(is_folded):
    model = references.conv_layer(3, 16, 3, activation=nn.ReLU())
    convolution = folded(model) if is_folded else model.convolution
    port = twin(model, convolution=convolution, normalization=nn.Identity())
    result = compare_modules(port, model, IMAGES)
    assert blamed(result) == ([] if is_folded else ["normalization"])
    assert counterparts(result)["convolution"] == ("convolution", "normalization")[: 1 + is_folded]


def test_numbers_that_have_shifted_do_not_pair():
    a, b, c = (nn.Linear(16, 16) for _ in range(3))
    model = nn.Sequential(a, nn.Dropout(), b, nn.Tanh(), c).eval()
    result = compare_modules(scaled(nn.Sequential(a, b, nn.Tanh(), c), "3"), model, X)
    assert counterparts(result) == {"0": ("0",), "1": ("2",), "2": ("3",), "3": ("4",), "": ("",)}
    assert blamed(result) == ["3"]


@pytest.mark.parametrize("names", ["abcd", "wxyz"])
def test_weights_in_the_wrong_place_are_a_bug(names):
    a, b, c, d = (nn.Linear(16, 16) for _ in range(4))
    port = chain(**dict(zip(names, (a, c, b, d), strict=True)))
    result = compare_modules(port, chain(a=a, b=b, c=c, d=d), X)
    assert [(x.name, x.counterparts) for x in result.wrong] == [
        (names[1], ("b",)),
        (names[2], ("c",)),
    ]


def test_branches_in_another_order_are_no_bug():
    a, b = mlp(), mlp()
    model = Apply(lambda m, x: m.a(x) + m.b(-x), a=a, b=b)
    result = compare_modules(Apply(lambda m, x: m.y(-x) + m.x(x), x=a, y=b), model, X)
    assert result, result
    assert counterparts(result)["y.up"] == ("b.up",)


def test_rename_wins_over_weights():
    model = mlp()
    port = chain(first=model.up, act=model.act, down=model.down)
    assert counterparts(compare_modules(port, model, X))["first"] == ("up",)
    assert "first" not in counterparts(compare_modules(port, model, X, rename={"first": None}))


@pytest.mark.parametrize(
    ("key", "inside"), [("body", ["body.up", "body.act", "body.down"]), ("body.", [])]
)
def test_rename_unpairs_a_module_alone_or_with_all_inside(key, inside):
    model = chain(body=mlp(), head=nn.Linear(16, 4))
    result = compare_modules(twin(model), model, X, rename={key: None})
    assert list(counterparts(result)) == [*inside, "head", ""]


def permuted(block):
    order = torch.randperm(32)
    block.up.weight.data, block.up.bias.data = block.up.weight[order], block.up.bias[order]
    block.down.weight.data = block.down.weight[:, order]


def gain_in_the_next_layer(block):
    block.up.weight.data *= block.norm.weight
    block.norm.weight.data.fill_(1)


def gain_in_the_last_layer(block):
    block.down.weight.data *= block.gain
    block.down.bias.data *= block.gain
    block.gain = 1


@pytest.mark.parametrize("has_bug", [False, True])
@pytest.mark.parametrize("change", [permuted, gain_in_the_next_layer, gain_in_the_last_layer])
def test_work_that_is_divided_otherwise_is_not_blamed(change, has_bug):
    def block():
        def forward(m, x):
            return x + m.gain * m.down(m.act(m.up(m.norm(x))))

        norm = nn.RMSNorm(16)
        norm.weight.data.uniform_(0.5, 2)
        return Apply(forward, norm=norm, **mlp()._modules, gain=3)

    model = chain(first=nn.Linear(16, 16), blocks=nn.Sequential(block(), block()))
    port = scaled(model, "first") if has_bug else twin(model)
    for one in port.blocks:
        change(one)
    result = compare_modules(port, model, X, backward=True)
    assert blamed(result) == ["first"] * has_bug
    assert "may divide the work between modules otherwise: blocks.0." in str(result)
    assert blamed(compare_modules(port.bfloat16(), model, X)) == ["first"] * has_bug


def test_tokens_that_nothing_reads_may_differ():
    def padded(fill):
        return lambda m, x: m.act(functional.pad(x, (0, 0, 0, 2), value=fill))[:, :-2]

    model = chain(experts=Apply(padded(0), act=nn.SiLU()), fc=nn.Linear(16, 16))
    port = twin(model, experts__function=padded(5))
    assert compare_modules(port, model, X)
    assert blamed(compare_modules(twin(port, experts__act=nn.Tanh()), model, X)) != []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_expert_may_get_its_tokens_in_another_order(dtype):
    model = chain(moe=Apply(lambda m, x: m.expert(x), expert=mlp()), out=nn.Linear(16, 16))
    port = twin(model, dtype, moe__function=lambda m, x: m.expert(x.flip(1)).flip(1))
    result = compare_modules(port, model, X)
    assert result, result
    assert "rows in another order: moe.expert.up" in str(result)
    assert blamed(compare_modules(scaled(port, "moe.expert.down"), model, X)) == ["moe"]
    unsorted = twin(port, moe__function=lambda m, x: m.expert(x.flip(1)))
    assert blamed(compare_modules(unsorted, model, X)) == ["moe"]


def test_guessed_pair_is_not_blamed_for_what_changes_nothing():
    fc = nn.Linear(16, 16)
    model = chain(block=Apply(lambda m, x: m.fc(x).relu(), fc=fc), last=nn.Tanh())
    port = Apply(lambda m, x: m.last(m.wrapper(x).relu()), wrapper=chain(fc=fc), last=nn.Tanh())
    assert compare_modules(port, model, X)


def test_padding_that_is_cut_off_again_is_not_blamed():
    model = Apply(lambda m, x: m.head(x)[..., :10], head=nn.Linear(16, 10, bias=False))
    port = twin(model, head__weight=nn.Parameter(functional.pad(model.head.weight, (0, 0, 0, 6))))
    assert compare_modules(port, model, X)
    assert not compare_modules(scaled(port, "head"), model, X)


def test_attention_in_one_module_pairs_with_one_in_four():
    attention = nn.MultiheadAttention(16, 1, bias=False, batch_first=True)
    model = Apply(lambda m, x: m.fc(m.mha(x, x, x)[0]), mha=attention, fc=nn.Linear(16, 16))
    parts = {name: nn.Linear(16, 16, bias=False) for name in "qkvo"}
    weights = *attention.in_proj_weight.chunk(3), attention.out_proj.weight
    for linear, weight in zip(parts.values(), weights, strict=True):
        linear.weight.data = weight.detach().clone()

    def forward(m, x):
        return m.o(functional.scaled_dot_product_attention(m.q(x), m.k(x), m.v(x)))

    port = chain(attn=Apply(forward, **parts), fc=model.fc)
    assert counterparts(result := compare_modules(port, model, X))["attn"] == ("mha",)
    assert result, result
    assert blamed(compare_modules(scaled(port, "attn.v"), model, X)) == ["attn"]
