"""What makes the result of compare_modules falsy, and what `mask=` leaves out."""

import collections
import math
import types

import pytest
import torch
from support.models import Apply, blamed, chain, mlp, pure, scaled, twin
from torch import nn

from torchclose import compare_modules

X = torch.randn(4, 6, 16, generator=torch.Generator().manual_seed(1))
MASK = torch.arange(6) < torch.tensor([[6], [3], [4], [5]])


def returning(outputs):
    return Apply(lambda m, x: outputs(m.act(x)), act=nn.Tanh())


def test_small_errors_that_add_up():
    def layers(gain):
        return nn.Sequential(*(pure(lambda x: x * gain) for _ in range(16)))

    model = chain(fc=nn.Linear(16, 16), body=layers(1))
    result = compare_modules(twin(model, body=layers(1 + 6 * 2**-23)), model, X[0])
    assert blamed(result) == [""]
    assert "No layer explains this error" in str(result)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_that_adds_up_is_no_error(dtype):
    model = nn.Sequential(*(chain(fc=nn.Linear(16, 16), act=nn.Tanh()) for _ in range(8)))
    for layer in model:
        layer.fc.weight.data *= 8
    port = twin(model, dtype)
    error = (port(X.to(dtype)) - model(X)).norm() / model(X).norm()
    assert error > 8 * torch.finfo(dtype).eps
    assert compare_modules(port, model, X)


@pytest.mark.slow
def test_error_that_only_compiled_code_makes():
    def backend(graph, _):
        return lambda *args: [2 * x for x in graph(*args)]

    model = mlp()
    assert blamed(compare_modules(torch.compile(twin(model), backend=backend), model, X)) == [""]


@pytest.mark.parametrize(
    "outputs",
    [
        lambda h, gain: (h, gain * h.numpy()),
        lambda h, gain: (h, collections.deque([gain * h])),
        lambda h, gain: (h, (gain * h).to_sparse()),
        lambda h, gain: (h, 1j * gain),
        lambda h, gain: (h, types.SimpleNamespace(score=gain / 2)),
        lambda h, gain: list(range(3 * gain)),
        lambda h, gain: [{"box": row} for row in h[: 4 // gain]],
        lambda h, gain: (h, f"label {gain}"),
        lambda h, gain: types.SimpleNamespace(h=h, loss=gain / 2),
    ],
)
def test_every_kind_of_output_counts(outputs):
    model = returning(lambda h: outputs(h, 1))
    assert compare_modules(model, model, X)
    assert blamed(compare_modules(returning(lambda h: outputs(h, 2)), model, X)) == [""]


@pytest.mark.parametrize(
    ("mine", "theirs", "names"),
    [
        (
            lambda h: {"h": h, "logit": h},
            lambda h: {"h": h, "logits": h},
            "output.logit in the port",
        ),
        (lambda h: (h, iter([h])), lambda h: (h, iter([h])), "output[1] in the port"),
    ],
)
def test_output_left_over_on_each_side(mine, theirs, names):
    result = compare_modules(returning(mine), returning(theirs), X)
    assert blamed(result) == [""]
    assert names in str(result)


def test_output_of_one_side_is_a_note_and_excuses_nothing():
    model = returning(lambda h: {"h": h})
    result = compare_modules(returning(lambda h: {"h": h, "cache": -h}), model, X)
    assert result
    assert "on one side only or not dense: (the model) output.cache." in str(result)
    for wrong in lambda h: {"h": -h, "cache": h}, lambda h: {"h": h / 2, "cache": h / 2}:
        assert not compare_modules(returning(wrong), model, X)


def test_further_tensor_in_a_tuple_is_a_note_and_a_sum_is_named():
    assert compare_modules(returning(lambda h: (h, -h, h)), returning(lambda h: (h, -h)), X)
    result = compare_modules(returning(lambda h: (h / 2, h / 2)), returning(torch.clone), X)
    assert str(result).endswith("on its own ([0] + [1]): relative L2 error 0.")


@pytest.mark.parametrize("x", [X[:0], X * math.nan])
def test_nothing_to_compare(x):
    with pytest.raises(ValueError, match="empty, masked or NaN"):
        compare_modules(mlp(), mlp(), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounded_frequencies_are_a_bug(dtype):
    def rotary(dtype):
        def forward(m, x):
            return (torch.arange(len(x))[:, None] * m.frequencies.float()).sin().to(x.dtype)

        module = Apply(forward)
        module.register_buffer("frequencies", (1e4 ** -(torch.arange(16) / 16)).to(dtype))
        return module

    model, x = chain(fc=nn.Linear(4, 4), rope=rotary(torch.float32)), torch.randn(2048, 4)
    port = twin(model, dtype)
    assert compare_modules(twin(port, rope=rotary(torch.float32)), model, x)
    result = compare_modules(twin(port, rope=rotary(torch.bfloat16)), model, x)
    assert blamed(result) == ["rope"]
    assert "rope.frequencies is bfloat16, and float32 in the reference" in str(result)


@pytest.mark.parametrize(
    "hide",
    [
        lambda x: x.masked_fill(X > 1, -1e9),
        lambda x: x.masked_fill(X > 1, -1e4),
        lambda x: x.index_fill(-1, torch.tensor(0), 3000),
    ],
)
def test_large_values_hide_no_error(hide):
    model = chain(fc=nn.Linear(16, 16), f=pure(hide))
    port = twin(model, torch.bfloat16)
    assert compare_modules(port, model, X)
    assert blamed(compare_modules(twin(port, f=pure(lambda x: hide(2 * x))), model, X)) == ["f"]


LAYOUTS = {
    "plain": (lambda x: x, lambda x: x),
    "merged": (lambda x: x.flatten(0, 1), lambda x: x.unflatten(0, (4, 6))),
    "tokens first": (lambda x: x.transpose(0, 1), lambda x: x.transpose(0, 1)),
    "channels first": (lambda x: x.mT, lambda x: x.mT),
    "heads": (lambda x: x.view(4, 6, 2, 8).transpose(1, 2), lambda x: x.transpose(1, 2).flatten(2)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_mask_leaves_out_the_padding_and_no_more(layout):
    there, back = LAYOUTS[layout]

    def build(kept, fill=math.nan):
        inner = pure(lambda x: there(back(x).masked_fill(~kept[..., None], fill)))
        return Apply(lambda m, x: back(m.inner(there(x))).tanh(), inner=inner)

    model = build(torch.ones_like(MASK))
    assert not compare_modules(build(MASK), model, X)
    assert compare_modules(build(MASK), model, X, mask=MASK.long())
    one_more = MASK & (torch.arange(24).view(4, 6) != 8)
    assert blamed(compare_modules(build(one_more, 9), model, X, mask=MASK)) == ["inner"]


def test_port_that_drops_the_padding():
    def packed(m, x):
        return torch.zeros_like(x).index_put((MASK,), m.body(x[MASK]))

    model = Apply(lambda m, x: m.body(x), body=mlp())
    port = twin(model, function=packed)
    assert len(compare_modules(port, model, X, mask=MASK).layers) == 5
    assert blamed(compare_modules(scaled(port, "body.up"), model, X, mask=MASK)) == ["body.up"]


@pytest.mark.parametrize(
    ("mask", "error", "text"),
    [
        (MASK.float(), TypeError, "bools.*but got torch.float32"),
        (MASK.tolist(), TypeError, "but got list"),
        (2 * MASK, ValueError, "other integers"),
        (MASK & False, ValueError, "with 0 True"),
        (MASK[:, :5], ValueError, r"got \(4, 5\) for \(4, 6, "),
    ],
)
def test_bad_masks(mask, error, text):
    with pytest.raises(error, match=text):
        compare_modules(mlp(), mlp(), X, mask=mask)
