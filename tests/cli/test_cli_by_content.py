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
        assert status == 1 and f"out of order: h.{odd}.qkv has its pieces in another order" in out
        assert out.endswith("1 out of order\n")


@pytest.mark.parametrize(("name", "status"), [("qkv", 1), ("joint", 0)])
def test_one_order_in_all_layers_is_a_choice_unless_the_name_says_another(diff, name, status):
    a = {key.replace("qkv", name): x for key, x in ported(order=lambda layer: "kqv").items()}
    assert diff(a, model(), "--by-content")[0] == status


def test_pieces_of_another_layer(diff):
    a = ported(source=lambda layer: {3: 4, 4: 3}.get(layer, layer))
    report = json.loads(diff(a, model(), "--by-content", "--json")[1])
    assert {x["key"] for x in report["out_of_order"]} == {"h.3.qkv"} and report["different"]


NUMBERINGS = {
    "from one": (range(1, 13), 0),
    "with gaps": (range(0, 24, 2), 0),
    "sorted as text": ([sorted(map(str, range(12))).index(str(at)) for at in range(12)], 1),
    "reversed": (range(11, -1, -1), 1),
}


@pytest.mark.parametrize("case", NUMBERINGS)
def test_layers_and_experts_keep_their_order(diff, case):
    numbers, status = NUMBERINGS[case]
    b = {f"layers.{at}.w": model()[f"layers.{at}.attn.q.weight"] for at in range(12)}
    a = {f"blk.{number}.w": x for number, x in zip(numbers, b.values(), strict=True)}
    stacked = {"all": torch.stack([a[f"blk.{number}.w"] for number in sorted(numbers)])}
    for pair in (a, b), (b, a), (stacked, b), (b, stacked):
        assert diff(*pair, "--by-content")[0] == status


def test_tensors_that_are_alike_have_no_order(diff):
    a, b = {}, {}
    for at in range(12):
        q, k = (model()[f"layers.{at}.attn.{name}.weight"] for name in "qk")
        b |= {f"layers.{at}.q.weight": q, f"layers.{at}.k.weight": k}
        b |= {f"layers.{at}.{name}.bias": torch.zeros(32) for name in "qk"}
        a |= {f"h.{at + 1}.qk.weight": torch.cat([q, k]), f"h.{at + 1}.qk.bias": torch.zeros(64)}
        for side, layer in (a, f"h.{at + 1}"), (b, f"layers.{at}"):
            side |= {f"{layer}.gain": torch.ones(8), f"{layer}.angles": torch.arange(16.0)}
    assert diff(a, b, "--by-content")[0] == 0


def test_numbers_that_only_count_tensors_have_no_order(diff):
    a = {f"arr_{at}": model()[key] for at, key in enumerate(sorted(model()))}
    assert diff(a, model(), "--by-content")[0] == 0


def test_pieces_along_another_dimension(diff):
    a = ported()
    a["h.5.qkv"] = torch.cat(a["h.5.qkv"].chunk(3), 1)
    status, out, _ = diff(a, model(), "--by-content")
    assert status == 1 and "h.5.qkv has its pieces along another dimension" in out


def test_experts_that_were_fused_and_then_stacked(diff):
    b = {key: x for key, x in model(4).items() if "mlp" in key}
    experts = torch.cat(list(b.values())).view(4, 128, 32)
    assert diff({"experts": experts}, b, "--by-content")[0] == 0
    experts[2] = experts[2].roll(64, 0)
    assert diff({"experts": experts}, b, "--by-content")[0] == 1
