"""How compare_modules pairs modules, and the kinds of model that it takes."""

import pytest
import torch
from support import torchscript
from support.models import Apply, blamed, chain, mlp, pure, scaled, twin
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from torchclose import compare_modules

X = torch.randn(4, 6, 16, generator=torch.Generator().manual_seed(1))


def renamed_pair():
    model = chain(blocks=nn.Sequential(mlp(), mlp()))
    blocks = [chain(fc1=x.up, act=x.act, down=x.down) for x in twin(model).blocks]
    return chain(layers=nn.Sequential(*blocks)), model


@pytest.mark.parametrize(
    "rename",
    [
        {"layers": "blocks", "fc1": "up"},
        {"layers.": "blocks.", "layers.0.fc1": "blocks.0.up", "layers.1.fc1": "blocks.1.up"},
        lambda name: name.replace("layers", "blocks").replace("fc1", "up"),
    ],
)
def test_rename(rename):
    port, model = renamed_pair()
    result = compare_modules(scaled(port, "layers.1.fc1"), model, X, rename=rename)
    assert blamed(result) == ["layers.1.fc1"]
    assert len(result.layers) == 10
    assert "layers.1.fc1.weight differs" in str(result)


def test_rename_of_a_full_name_leaves_its_namesakes():
    model = chain(body=mlp(), last=nn.Linear(16, 16))
    port = chain(body=model.body, up=model.last)
    assert len(compare_modules(port, model, X, rename={"up": "last"}).layers) == 6


def test_rename_adds_or_drops_a_wrapper():
    model = mlp()
    result = compare_modules(chain(module=scaled(model, "up")), model, X, rename={"module.": ""})
    assert blamed(result) == ["module.up"]
    result = compare_modules(scaled(model, "up"), chain(module=model), X, rename={"": "module"})
    assert blamed(result) == ["up"]


@pytest.mark.parametrize("name", ["up", "act", "down"])
def test_error_of_a_module_with_no_counterpart_shows_at_the_enclosing_one(name):
    model = chain(body=mlp(), head=nn.Linear(16, 4))
    port = twin(model, body__act=nn.GELU()) if name == "act" else scaled(model, f"body.{name}")
    result = compare_modules(port, model, X, rename={f"body.{name}": None})
    assert blamed(result) == ["body"]
    assert f"only in the port: body.{name}." in str(result)
    assert f"only in the reference: body.{name}." in str(result)


def test_module_that_the_port_never_calls():
    model = chain(body=Apply(lambda m, x: m.down(m.act(m.up(x))), **mlp()._modules))
    result = compare_modules(twin(model, body__function=lambda m, x: m.down(m.up(x))), model, X)
    assert blamed(result) == ["body"]
    assert "only in the reference: body.act." in str(result)


def test_one_model_shares_a_module_and_the_other_does_not():
    act = nn.Tanh()
    shared = chain(a=act, fc=nn.Linear(16, 16), b=act)
    apart = twin(shared, b=nn.Sigmoid())
    assert [(x.name, x.call) for x in compare_modules(apart, shared, X).wrong] == [("b", 0)]
    assert [(x.name, x.call) for x in compare_modules(shared, apart, X).wrong] == [("a", 1)]


def test_lstm_alone_and_packed():
    model, packed = nn.LSTM(16, 8, 2), pack_sequence([X[0], X[1, :3]])
    port = twin(model)
    port.weight_hh_l1.data.neg_()
    for inputs in X, packed:
        assert compare_modules(twin(model, torch.float64), model, inputs)
        assert "weight_hh_l1 differs" in str(compare_modules(port, model, inputs))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_transformer_encoder_with_its_fast_path():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    padding = {"src_key_padding_mask": torch.arange(6) >= torch.tensor([[6], [3], [4], [5]])}
    assert str(compare_modules(twin(model), model, X, padding)).endswith("error 0.")
    assert compare_modules(twin(model, torch.bfloat16), model, X, padding)
    port = scaled(model, "layers.0.linear1", "layers.1.self_attn.out_proj")
    result = compare_modules(port, model, X, padding)
    assert blamed(result) == ["layers.0.linear1", "layers.1.self_attn"]
    assert "layers.1.self_attn.out_proj.weight differs" in str(result)
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.slow
def test_compiled_port():
    model, graphs = chain(body=mlp()), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    whole = torch.compile(scaled(model, "body.up"), backend=backend, fullgraph=True)
    part = chain(body=torch.compile(scaled(model.body, "up"), backend=backend))
    for port in whole, part:
        result = compare_modules(port, model, X)
        assert blamed(result) == ["body.up"]
        assert "uncompiled" in str(result)
    assert len(graphs) == 2


def test_scripted_module_counts_at_the_enclosing_one():
    model = chain(body=mlp(), head=nn.Linear(16, 4))
    port = twin(model, body=torchscript.script(scaled(model.body, "up")))
    assert blamed(compare_modules(port, model, X)) == [""]
    with pytest.raises(ValueError, match="TorchScript"):
        compare_modules(torchscript.script(model), model, X)


def test_model_that_differentiates_itself():
    @torch.enable_grad()
    def forces(m, x):
        return torch.autograd.grad(m.energy(x.requires_grad_()).sum(), x)[0]

    model = Apply(forces, energy=mlp())
    assert compare_modules(twin(model, torch.bfloat16), model, X)


def test_sparse_output_is_listed():
    model = chain(f=pure(torch.Tensor.to_sparse), g=pure(torch.Tensor.to_dense))
    assert "not dense: f output." in str(compare_modules(model, model, X))


@pytest.mark.parametrize(
    ("changes", "error", "text"),
    [
        ({"actual": torch.sin}, TypeError, "`actual` to be an nn.Module"),
        ({"expected": nn.LazyLinear(4)}, ValueError, "`expected`.*'weight' is not initialized"),
        ({"actual": nn.Linear(2, 2, device="meta")}, ValueError, "meta device"),
        ({"actual": chain(fc=nn.Linear(16, 16))}, ValueError, "none matched.*fc.*up, act, down"),
        ({"args": {"input": X}}, TypeError, "pass it as `kwargs`"),
        ({"args": (x for x in [X])}, TypeError, "`args` to be a tuple"),
        ({"args": [(x for x in [X])]}, TypeError, "containers that can be read"),
        ({"kwargs": [X]}, TypeError, "`kwargs` to be a mapping"),
        ({"rename": "up"}, TypeError, "`rename` to be a mapping or a function"),
        ({"rename": {"upp": "up"}}, ValueError, "`actual` has no 'upp'"),
        ({"rename": {"up": 1}}, TypeError, "map names to names"),
        ({"rename": len}, TypeError, "return a name or None, but got 2"),
        ({"max_roundings": -1}, ValueError, "`max_roundings`.*-1"),
        ({"max_roundings": float("nan")}, ValueError, "`max_roundings`.*nan"),
        ({"max_roundings": "8"}, TypeError, "`max_roundings`.*'8'"),
        (
            {"actual": pure(str), "expected": pure(str)},
            ValueError,
            "`actual` to return a dense tensor",
        ),
    ],
)
def test_bad_arguments(changes, error, text):
    with pytest.raises(error, match=text):
        compare_modules(**{"actual": mlp(), "expected": mlp(), "args": X, **changes})


def test_nesting_has_a_limit_and_cycles_end():
    deep, cycle = [X], [X]
    cycle.append(cycle)
    for _ in range(200):
        deep = [deep]
    model = chain(f=pure(lambda x: x))
    assert compare_modules(model, model, [cycle])
    with pytest.raises(ValueError, match="nested at most 100 deep"):
        compare_modules(model, model, deep)
