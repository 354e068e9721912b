"""--by-content, and fused weights that are put together unlike the rest."""

import json

import pytest
import torch
from support.checkpoints import diff_fixture, model  # noqa: F401


def ported(order=lambda layer: "qkv", source=lambda layer: layer):
    tensors = model()
    fused = {
        f"h.{layer}.qkv": torch.cat(
            [tensors.pop(f"layers.{source(layer)}.attn.{name}.weight") for name in order(layer)]
        )
        for layer in range(12)
    }
    return {key.replace("layers", "h"): x.bfloat16() for key, x in {**tensors, **fused}.items()}


@pytest.mark.parametrize("order", [1, -1], ids=["AB", "BA"])
def test_a_right_port_passes_only_with_the_flag(diff, order):
    pair = (ported(), model())[::order]
    status, out, _ = diff(*pair, "--by-content")
    assert status == 0 and out.endswith("close: all 86 tensors, 84 under another key\n")
    assert diff(*pair)[0] == diff(*pair, "--by-content", "--check-dtype")[0] == 1


def test_names_that_say_nothing(diff):
    a = {f"t{at * 7919 % 101}": value for at, value in enumerate(model().values())}
    assert diff(a, model(), "--by-content")[0] == 0


FAULTS = {
    "one element": lambda a: a["h.3.qkv"].view(-1)[77:78].add_(1),
    "a gain": lambda a: a["h.3.ln_1.weight"].mul_(2),
    "a missing tensor": lambda a: a.pop("h.3.mlp.up.weight"),
    "an extra copy": lambda a: a.update({"h.12.mlp.up.weight": a["h.11.mlp.up.weight"].clone()}),
    "a tensor written twice": lambda a: a["h.3.qkv"].copy_(a["h.2.qkv"]),
    "a transposition": lambda a: a.update({"embed.weight": a["embed.weight"].T.contiguous()}),
    "a swap": lambda a: a.update(
        {"h.3.mlp.up.weight": a["h.4.mlp.up.weight"], "h.4.mlp.up.weight": a["h.3.mlp.up.weight"]}
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_port_does_not_pass(diff, fault):
    a = ported()
    FAULTS[fault](a)
    assert diff(a, model(), "--by-content")[0] == diff(model(), a, "--by-content")[0] == 1


@pytest.mark.parametrize("odd", [0, 10])
def test_pieces_in_another_order_than_in_the_other_layers(diff, odd):
    a = ported(order=lambda layer: "kqv" if layer == odd else "qkv")
    for pair in (a, model()), (model(), a):
        status, out, _ = diff(*pair, "--by-content")
        assert status == 1 and f"odd one out: h.{odd}.qkv has its pieces in another order" in out
        assert out.endswith("1 fused unlike the rest\n")
    assert diff(ported(order=lambda layer: "kqv"), model(), "--by-content")[0] == 0


def test_pieces_of_another_layer(diff):
    a = ported(source=lambda layer: {3: 4, 4: 3}.get(layer, layer))
    report = json.loads(diff(a, model(), "--by-content", "--json")[1])
    assert [x["key"] for x in report["odd_fusions"]] == ["h.3.qkv", "h.4.qkv"]
    assert report["different"]
