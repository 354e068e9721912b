"""Numbers and settings count. All else that differs, and is no tensor, is named."""

import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.checkpoints import diff_fixture, save_gguf  # noqa: F401
from torch import nn

ONE = {"w": torch.ones(4)}


def test_the_report_of_values(diff, tmp_path):
    same = {**ONE, "best": math.nan, "betas": (0.9, 0.99)}
    torch.save({**same, "by": "x", "step": 7, "groups": [{"lr": 0.1}], "n": "\x1b"}, tmp_path / "a")
    torch.save({**same, "by": "y", "step": 8, "groups": [{"lr": 0.2}]}, tmp_path / "b")
    assert diff(tmp_path / "a", tmp_path / "b")[:2] == (
        1,
        "value: step is 7 in A and 8 in B\n"
        "value: groups.0.lr is 0.1 in A and 0.2 in B\n"
        "value: by is 'x' in A and 'y' in B (not counted)\n"
        "value: only A has n\n\n"
        "different: 0 of 1 tensor, 2 values\n",
    )
    report = json.loads(diff(tmp_path / "a", tmp_path / "b", "--json")[1])
    assert report["different_values"] == ["step", "groups.0.lr"] and not report["close"]
    assert report["values"][1::2] == [
        {"key": "step", "a": "7", "b": "8"},
        {"key": "n", "a": r"'\x1b'", "b": None},
    ]
    assert diff(tmp_path / "a", tmp_path / "b", "--ignore", "step", "--ignore", "*.lr")[0] == 0


@pytest.mark.parametrize(
    ("a", "b", "status"),
    [
        (1e-9, 2e-9, 1),
        (1e-60, 0.0, 1),
        (2**53, 2**53 + 1, 1),
        (True, False, 1),
        (None, 4096, 1),
        (math.nan, 1.0, 1),
        ((0.9, 0.99), (0.9, 0.999), 1),
        (["linear", 2], ["linear", 4], 1),
        ((0.9, 0.99), [0.9, 0.99], 0),
        (1, 1.0, 0),
        (np.float32(0.1), 0.1, 0),
        ("run 1", "run 2", 0),
        ({1, 2}, {1, 3}, 1),
        ({"x"}, {"y"}, 0),
        (b"\x00\xff", b"\x00\xfe", 1),
        (b"run 1", b"run 2", 0),
    ],
)
def test_which_values_count(diff, tmp_path, a, b, status):
    torch.save({**ONE, "x": b}, tmp_path / "b")
    assert diff({**ONE, "x": a}, tmp_path / "b", saver=torch.save)[0] == status


@pytest.mark.parametrize(("a", "b", "status"), [("1", "2", 1), ("1e-3", "0.001", 0), ("x", "y", 0)])
def test_numbers_in_the_metadata_of_safetensors(diff, tmp_path, a, b, status):
    for name, text in ("a", a), ("b", b):
        save_file(ONE, tmp_path / name, {"step": text})
    assert diff(tmp_path / "a", tmp_path / "b")[0] == status


@pytest.mark.parametrize(
    ("key", "a", "b", "status"),
    [
        ("llama.rope.freq_base", 1e4, 5e5, 1),
        ("llama.attention.head_count_kv", [2, 2], [2, 4], 1),
        ("tokenizer.ggml.token_type", [1] * 5000, [1] * 4999 + [3], 1),
        ("llama.rope.scaling.type", "linear", "yarn", 1),
        ("tokenizer.ggml.tokens", ["x", "y"], ["y", "x"], 1),
        ("general.file_type", 1, 7, 0),
        ("general.name", "x", "y", 0),
    ],
    ids=lambda x: str(x)[:30],
)
def test_the_metadata_of_gguf(diff, tmp_path, key, a, b, status):
    for name, value in ("a", a), ("b", b):
        save_gguf(ONE, tmp_path / name, values={key: value})
    found, out, _ = diff(tmp_path / "a", tmp_path / "b")
    assert found == status and f"value: {key} " in out


def folder(path, files):
    path.mkdir()
    save_file(ONE, path / "model.safetensors")
    for name, content in files.items():
        (path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return path


@pytest.mark.parametrize(("base", "status"), [(500_000, 0), (10_000, 1)])
def test_gguf_against_the_config_that_it_was_made_from(diff, tmp_path, base, status):
    values = {"llama.rope.freq_base": 5e5, "llama.attention.layer_norm_rms_epsilon": 1e-5}
    save_gguf(ONE, tmp_path / "a.gguf", values=values)
    original = folder(tmp_path / "b", {"config.json": {"rope_theta": base, "rms_norm_eps": 1e-5}})
    for pair in (tmp_path / "a.gguf", original), (original, tmp_path / "a.gguf"):
        found, out, _ = diff(*pair)
        assert (found, "llama.rope.freq_base is" in out) == (status, bool(status))


@pytest.mark.parametrize(
    ("a", "b", "status", "line"),
    [
        ({"rope": {"theta": 1e4}}, {"rope": {"theta": 5e5}}, 1, "config.json/rope.theta is 1"),
        ({"act": "gelu"}, {"act": "silu"}, 1, "config.json/act is 'gelu' in A"),
        (dict.fromkeys("abcde", 1), {}, 0, "only A has config.json/e"),
        ({"quantization_config": {"bits": 4}}, {"quantization_config": {"bits": 8}}, 1, "bits is"),
        ({"id2label": {0: "no"}}, {"id2label": {0: "yes"}}, 1, "id2label.0 is"),
        ({"torch_dtype": "float16"}, {"torch_dtype": "float32"}, 0, "(not counted)"),
        ({"use_cache": True}, {"use_cache": False}, 0, "(not counted)"),
        (
            {"rope_scaling": None},
            {"rope_scaling": {"factor": 8}},
            1,
            "factor is 1.0 (by default) in A",
        ),
        ({"rope_parameters": {"rope_theta": 1e4}}, {"rope_theta": 5e5}, 1, "rope_theta is 1"),
        ({"rope_parameters": {"rope_theta": 1e4}}, {"rope_theta": 1e4}, 0, "close"),
        ("{", {}, 2, "config.json: expected a configuration, but it is not JSON"),
    ],
)
def test_the_keys_of_a_config_are_named(diff, tmp_path, a, b, status, line):
    pair = folder(tmp_path / "a", {"config.json": a}), folder(tmp_path / "b", {"config.json": b})
    found, out, _ = diff(*pair)
    assert found == status and line in out
    assert diff(*pair, "--ignore", "config.json")[:2] == (0, "close: all 1 tensor\n")


def test_two_schemes_may_hold_the_same_values(diff, tmp_path):
    configs = ({"config.json": {"quantization_config": {"bits": bits}}} for bits in (4, 8))
    assert diff(*map(folder, (tmp_path / "a", tmp_path / "b"), configs), "--dequantize")[0] == 0


@pytest.mark.parametrize("name", ["params.json", "scheduler_config.json"])
def test_the_configs_of_other_libraries_count(diff, tmp_path, name):
    assert diff(*(folder(tmp_path / str(x), {name: {"x": x}}) for x in (1, 2)))[0] == 1


@pytest.mark.parametrize(("base", "status"), [(1e4, 0), (5e5, 1)])
def test_gguf_without_a_base_has_the_default(diff, tmp_path, base, status):
    save_gguf(ONE, tmp_path / "a", architecture="llama")
    save_gguf(ONE, tmp_path / "b", values={"llama.rope.freq_base": base}, architecture="llama")
    for b in tmp_path / "b", folder(tmp_path / "c", {"config.json": {"rope_theta": base}}):
        assert [diff(tmp_path / "a", b)[0], diff(b, tmp_path / "a")[0]] == [status] * 2


@pytest.mark.parametrize(("key", "right"), [("block_count", 3), ("rope.dimension_count", 16)])
def test_the_sizes_of_a_llama_in_gguf(diff, tmp_path, key, right):
    config = {"num_hidden_layers": 3, "hidden_size": 64, "num_attention_heads": 4}
    original = folder(tmp_path / "b", {"config.json": {**config, "model_type": "llama"}})
    for value, status in (right, 0), (2, 1):
        save_gguf(ONE, tmp_path / "a", values={f"llama.{key}": value}, architecture="llama")
        assert diff(tmp_path / "a", original)[0] == status


@pytest.mark.parametrize(
    ("a", "b", "status"),
    [
        (nn.Tanh(), nn.Sigmoid(), 1),
        (nn.GELU("tanh"), nn.GELU(), 1),
        (nn.ReLU(inplace=True), nn.ReLU(), 0),
    ],
    ids=str,
)
def test_pickled_modules_that_compute_otherwise(diff, tmp_path, a, b, status):
    for name, last in ("a", a), ("b", b):
        torch.save(nn.Sequential(nn.LayerNorm(4), last), tmp_path / name)
    assert diff(tmp_path / "a", tmp_path / "b")[0] == status


def test_a_file_that_is_passed_over_is_named_if_it_differs(diff, tmp_path):
    a = folder(tmp_path / "a", {"same.txt": "x", "tokenizer.json": "1", "README.md": ""})
    b = folder(tmp_path / "b", {"same.txt": "x", "tokenizer.json": "2"})
    assert diff(a, b)[:2] == (
        0,
        "passed over: README.md is only in A\npassed over: tokenizer.json differs\n\n"
        "close: all 1 tensor\n",
    )
