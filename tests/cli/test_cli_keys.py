"""Keys that differ: matching by content, the flags that the report suggests, --ignore and --top."""

import json
import re
import shlex
from collections import Counter

import pytest
import torch
from support.checkpoints import assert_trouble, diff_fixture, model, suggested  # noqa: F401

from torchclose._cli.match import comparing
from torchclose._cli.read.formats import safetensors_files


def renamed(tensors, *changes):
    for old, new in changes:
        tensors = {key.replace(old, new): value for key, value in tensors.items()}
    return {key: value.bfloat16() for key, value in tensors.items()}


RENAMES = {
    "two words": ([("layers", "h"), ("attn", "self_attn")], 2),
    "separators": ([("layers.", "layers_"), (".weight", "/kernel")], 2),
    "a word of many": ([("attn.q", "attn.query"), ("mlp.up", "mlp.w1")], 2),
    "a level": ([("mlp.", "ffn.dense.")], 1),
    "numbers for words": ([("mlp.up", "mlp.0"), ("mlp.down", "mlp.2")], 2),
    "a prefix for most": ([("layers", "net.layers"), ("embed", "wte")], 2),
    "constant tensors": ([("ln_1", "attn_norm"), ("ln_2", "mlp_norm"), ("layers", "blk")], 3),
    "a dash": ([("attn", "-a")], 1),
    "hard characters": ([("attn", "it's \\1 (a)+"), ("mlp", "模")], 2),
}


@pytest.mark.parametrize("case", RENAMES)
@pytest.mark.parametrize("order", [1, -1], ids=["AB", "BA"])
def test_the_suggested_flags_match_up_every_key(diff, case, order):
    changes, most = RENAMES[case]
    pair = (renamed(model(), *changes), model())[::order]
    status, out, _ = diff(*pair)
    assert status == 1 and "only in" not in out and "different: 0 of 86 tensors" in out
    assert suggested(out).count("--rename") <= most, out
    assert diff(*pair, *suggested(out))[1].endswith("close: all 86 tensors\n")


@pytest.mark.parametrize("key", ["layers.7.mlp.up.weight", "embed.weight"])
@pytest.mark.parametrize("rows", [1, 99])
def test_damage_shows_through_a_rename(diff, key, rows):
    a = model()
    a[key][:rows] = 0
    status, out, _ = diff(renamed(a, ("layers", "h"), ("embed", "wte")), model())
    assert status == 1 and out.splitlines()[1].startswith(key)
    assert out.endswith("different: 1 of 86 tensors, 85 under another key\n")


def test_rules_do_not_hide_a_swap(diff):
    a, x, y = model(), "layers.3.attn.q.weight", "layers.3.attn.k.weight"
    a[x], a[y] = a[y], a[x]
    a = renamed(a, ("attn.", "self_attn."))
    out = diff(a, model())[1]
    for text in (out, diff(a, model(), *suggested(out))[1]):
        assert f"swapped: A has {y} and {x} in each other's place" in text.replace("self_", "")
        assert "different: 2 of 86 tensors" in text


def shifted(word):
    return {
        re.sub(r"layers\.(\d+)", lambda x: f"{word}.{int(x[1]) + 1}", key): value
        for key, value in model().items()
    }


def test_content_overrules_a_prefix(diff):
    both = {"model": model(), "ema": {key: value + 0.01 for key, value in model().items()}}
    assert suggested(diff(both, model(), saver=torch.save)[1]) == ["--rename", r"^model\.", ""]
    assert diff(shifted("h"), model(), *suggested(diff(shifted("h"), model())[1]))[0] == 0


def test_layers_that_are_off_by_one(diff):
    out = diff(shifted("layers"), model(), "--top", 1)[1]
    line = r"moved: A's layers\.(\d+)\S* matches B's layers\.(\d+)\S* \(and \d+ more\)"
    first, second = re.search(line, out).groups()
    assert int(first) == int(second) + 1 and "--strip-prefix" not in out


def test_names_without_a_pattern_are_listed(diff):
    b = {key: value for key, value in model().items() if value.dim() == 2}
    a = {f"t{at * 7919 % 101}": value for at, value in enumerate(b.values())}
    report = json.loads(diff(a, b, "--json")[1])
    assert {x["key_in_a"]: x["key"] for x in report["counterparts"]} == dict(zip(a, b, strict=True))
    assert report["only_in_a"] == sorted(a) and report["tensors"] == []


def test_unrelated_tensors_stay_apart(diff):
    a, b = (
        {
            f"{name}.{i}": 1 + torch.randn(32, generator=torch.manual_seed(i + seed)) / 20
            for i in range(9)
        }
        for name, seed in (("x", 0), ("y", 9))
    )
    a = {key + ".gain": value for key, value in a.items()}
    assert diff(a, b)[1].splitlines()[:2] == [
        "only in A: x.*.gain (9 times)",
        "only in B: y.* (9 times)",
    ]


def relations(diff, a, b):
    report = json.loads(diff(a, b, "--json")[1])
    return [tuple(x.values()) for x in report["relations"]], report


@pytest.mark.parametrize(
    ("join", "dim"), [(torch.cat, 0), (torch.cat, 1), (torch.stack, 0), (torch.stack, 2)]
)
def test_fused_and_split(diff, join, dim):
    a, found = model(), []
    for layer in range(12):
        pieces = [f"layers.{layer}.attn.{name}.weight" for name in "qkv"]
        a[f"layers.{layer}.qkv"] = join([a.pop(key) for key in pieces], dim).half()
        found.append(([f"layers.{layer}.qkv"], pieces))
    assert sorted(relations(diff, a, model())[0]) == sorted(("fused", x, y, dim) for x, y in found)
    assert sorted(relations(diff, model(), a)[0]) == sorted(("split", y, x, dim) for x, y in found)
    a["layers.5.qkv"].view(-1)[-1] = 9
    status, out, _ = diff(a, model())
    assert status == 1 and out.splitlines()[1].startswith("layers.5.attn.v.weight")
    assert out.count("fused: ") == 1 and out.endswith("1 of 86 tensors, 36 under another key\n")


def test_pieces_of_different_lengths(diff):
    q, k, v = torch.randn(28, 16, generator=torch.manual_seed(0)).split([16, 6, 6])
    b = {"q": q.clone(), "k": k.clone(), "v": v.clone()}
    assert relations(diff, {"w": torch.cat([k, q, v])}, b)[0] == [("fused", ["w"], list("kqv"), 0)]
    assert relations(diff, {"w": torch.cat([q, k, -v])}, b)[0] == []


def test_a_tie_is_claimed_only_if_every_element_agrees(diff):
    a = {**model(), "head": model()["embed.weight"]}
    assert relations(diff, a, model())[0] == [("tied", ["head"], ["embed.weight"], None)]
    assert relations(diff, model(), a)[0] == [("tied", ["embed.weight"], ["head"], None)]
    a["head"][5, 5] += 0.01
    assert relations(diff, a, model())[0] == []


def test_a_layer_that_was_written_twice(diff):
    a, x, y = model(), "layers.3.mlp.up.weight", "layers.2.mlp.up.weight"
    a[x] = a[y].clone()
    assert f"moved: A's {x} matches B's {y}" in diff(a, model())[1]


def test_matching_reads_each_tensor_a_few_times(diff, monkeypatch):
    reads, entry = Counter(), safetensors_files.Entry

    def counting(key, path, read, *rest):
        return entry(key, path, lambda: reads.update([(path, key)]) or read(), *rest)

    monkeypatch.setattr(safetensors_files, "Entry", counting)
    assert "under another key" in diff(renamed(model(40), ("mlp", "ffn")), model(40))[1]
    assert max(reads.values()) == 2


def test_rename(diff):
    a, b = {"x.1.attn": torch.ones(1)}, {"1.self_attn": torch.ones(1)}
    flags = "--rename", r"x\.(\d)", r"\1", "--rename"
    assert diff(a, b, *flags, "attn", "self_attn")[0] == diff(a, b, *flags, "self_", "")[0] == 0
    assert_trouble(diff(model(), b, "--rename", r"\d+", ""), "A", "--rename gives")
    for rule in (("(", ""), ("a", r"\1"), ("a", r"\g<x>")):
        assert_trouble(diff(a, b, "--rename", *rule), "--rename", "regular expression")


def test_control_characters_in_suggested_flags_stay_text(diff):
    out = diff(renamed(model(), ("mlp", "m\x1b[2Jp")), model())[1]
    assert "--rename" in out and "\x1b" not in out and r"\x1b" in out


def test_ignore(diff, tmp_path):
    a = {**model(), "embed.weight": torch.zeros(1), "optimizer.0": torch.ones(1)}
    flags = shlex.split("--ignore 'embed.*' --ignore 'optimizer*'")
    assert diff(a, model(), *flags[:2])[0] == 1
    assert diff(a, model(), *flags)[:2] == (0, "close: all 85 tensors, 2 ignored\n")
    assert_trouble(diff(a, model(), "--ignore", "*"), "A", "no tensor to compare")
    (tmp_path / "folder/onnx").mkdir(parents=True)
    (tmp_path / "folder/onnx/model.onnx").write_bytes(b"\0")
    torch.save(model(), tmp_path / "folder/pytorch_model.bin")
    assert diff(tmp_path / "folder", model())[0] == 2
    assert diff(tmp_path / "folder", model(), "--ignore", "onnx/*")[0] == 0


def test_top_diagnoses_only_the_rows_that_it_shows(diff, monkeypatch):
    calls, diagnose = [], comparing.diagnose
    monkeypatch.setattr(comparing, "diagnose", lambda *x, **y: calls.append(x) or diagnose(*x, **y))
    a = {key: value * (2 + at) for at, (key, value) in enumerate(model(2).items())}
    shown = diff(a, model(2), "--top", 2)[1].splitlines()
    assert len(calls) == 2
    notes = [line for line in diff(a, model(2))[1].splitlines() if line.startswith("  ")]
    assert [line for line in shown if line.startswith("  ")] == notes[:4]


def test_top(diff):
    b = {name: torch.ones(3) for name in "abcde"}
    a = {name: value * (2 + at) for at, (name, value) in enumerate(b.items())}
    status, out, _ = diff(a, b, "--top", 2)
    rows = [line.split()[0] for line in out.splitlines() if line and line[0] != " "]
    assert (status, rows) == (1, ["tensor", "e", "d", "and", "different:"]) and "and 3 more" in out
    assert len(json.loads(diff(a, b, "--top", 2, "--json")[1])["tensors"]) == 5
