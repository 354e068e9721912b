"""torchclose.record, and compare_modules against its file."""

import gc
import json
import os
import zlib
from types import SimpleNamespace

import pytest
import torch
from porting_models import GPT, Llama
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import references
from support.models import Apply, blamed, chain, mlp, pure, scaled, twin
from support.process import ROOT
from torch import nn

from torchclose import compare_modules, record

X = torch.randn(4, 6, 16, generator=torch.Generator().manual_seed(1))
TOKENS = torch.arange(0, 48, 2).view(2, 12)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "reference.safetensors"


def figures(result):
    return [(x.name, x.counterparts, x.roundings) for x in result.layers]


@pytest.mark.parametrize(
    ("build", "port_of", "name"),
    [
        (references.llama, lambda x: Llama(x, 1e4), "model.layers.0.mlp.gate_up_proj"),
        (references.gpt2, GPT, "blocks.0.attention.query"),
    ],
)
def test_recording_gives_what_the_model_gives(build, port_of, name, path):
    model = build(depth=1)
    record(model, path, TOKENS)
    port = scaled(port_of(model), name).bfloat16()
    result = compare_modules(port, str(path), TOKENS)
    assert blamed(result) == [name]
    assert f"{name}.weight differs" in str(result)
    assert figures(result) == figures(compare_modules(port, model, TOKENS))


def test_recording_knows_what_amplifies_rounding(path, device):
    model = chain(fc=nn.Linear(16, 16), norm=nn.LayerNorm(16))
    model.fc.bias.data += 60
    record(twin(model).to(device), path, X)
    result = compare_modules(twin(model, torch.bfloat16).to(device), path, X.bfloat16())
    assert result, result
    assert "amplify rounding: norm." in str(result)


def waves(*shape, step):
    return (torch.arange(torch.Size(shape).numel()) ** 2 * step % 101 / 50 - 1).view(shape)


def first_reference():
    """That of tests/data/recording-1.safetensors. No generator is needed to build it again."""
    model = Apply(
        lambda m, x: {"y": m.norm(m.a(x) * m.b(x) + 40), "rows": len(x)},
        a=nn.Linear(12, 16, bias=False),
        b=nn.Linear(12, 16, bias=False),
        norm=nn.LayerNorm(16),
    )
    model.a.weight.data, model.b.weight.data = waves(16, 12, step=3) / 2, waves(16, 12, step=7) / 2
    return model, waves(5, 12, step=11)


def test_recording_of_the_first_format_still_opens():
    model, x = first_reference()
    path = ROOT / "tests/data/recording-1.safetensors"

    def forward(m, x):
        return {"y": m.norm(torch.mul(*m.both(x).chunk(2, -1)) + 40), "rows": len(x)}

    port = Apply(forward, both=nn.Linear(12, 32, bias=False), norm=model.norm)
    port.both.weight.data = torch.cat([model.b.weight, model.a.weight])
    result = compare_modules(twin(port, torch.bfloat16), path, x)
    assert result, result
    assert result.layers[0].counterparts == ("b", "a")
    assert "amplify rounding: norm" in str(result)
    assert blamed(compare_modules(scaled(port, "norm"), path, x)) == ["norm"]


def test_file_is_plain_safetensors(path):
    model = mlp()
    record(model, path, X)
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    assert (metadata["format"], metadata["format_version"]) == ("torchclose.recording", "1")
    calls, tensors = json.loads(metadata["manifest"])["calls"], load_file(path)
    assert [x["module"] for x in calls] == ["", "up", "act", "down"]
    assert torch.equal(tensors[calls[1]["outputs"][0]["tensor"]], model.up(X))
    assert sum(name.startswith("value") for name in tensors) == 4
    save_file(tensors, path.with_name("again"), metadata)
    assert compare_modules(model, path.with_name("again"), X)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: torch.complex(x.double(), x.double()).conj(),
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: {(1, "\udc80"): x > 0, "none": x[:0], "sum": x.sum().item(), "text": "a"},
    ],
)
def test_outputs_of_any_dtype(wrap, path):
    record(chain(f=pure(wrap)), path, X)
    assert compare_modules(chain(f=pure(wrap)), path, X)
    assert blamed(compare_modules(chain(f=pure(lambda x: wrap(-x))), path, X)) == ["f"]


@pytest.mark.slow
def test_only_a_few_tensors_are_in_memory(path):
    def count(x):
        tensors = [y for y in gc.get_objects() if type(y) is torch.Tensor and y.numel() == 1237]
        counts.append(len({y.data_ptr() for y in tensors}))
        return x

    counts, x, layers = [], torch.randn(1237), [nn.Softsign() for _ in range(24)]
    record(nn.Sequential(*layers, pure(torch.clone)), path, x)
    assert compare_modules(nn.Sequential(*layers, pure(count)), path, x)
    assert max(counts) < 10


@pytest.mark.parametrize(
    ("args", "kwargs", "text"),
    [
        ([-X], {"gain": 2}, r"args\[0\] has other values in 384 of 384"),
        ([X[:2]], {"gain": 2}, r"shape \(2, 6, 16\), and was a tensor of shape \(4, 6, 16\)"),
        ([X], {"gain": 3}, r"kwargs\.gain is 3, and was 2"),
        ([X], {}, r"kwargs\.gain is missing"),
        ([X], {"gain": 2, "more": None}, r"kwargs\.more is None, and was missing"),
    ],
)
def test_other_inputs_are_refused(args, kwargs, text, path):
    model = Apply(lambda m, x, gain: x.mul_(gain))
    record(model, path, X, {"gain": 2})
    assert compare_modules(model, path, X, {"gain": 2})
    with pytest.raises(ValueError, match=f"recorded with, but .*{text}"):
        compare_modules(model, path, args, kwargs)


def test_objects_and_long_texts_among_the_inputs(path):
    model, text = Apply(lambda m, x, options, text: x * options.gain), "a" * 99
    record(model, path, [X, SimpleNamespace(gain=1.0), text + "b"])
    with pytest.raises(ValueError, match=r"args\[1\]\.gain is 2\.0, and was 1\.0"):
        compare_modules(model, path, [X, SimpleNamespace(gain=2.0), text + "b"])
    with pytest.raises(ValueError, match=r"is \.\.\.a+c', and was \.\.\.a+b'"):
        compare_modules(model, path, [X, SimpleNamespace(gain=1.0), text + "c"])


def test_damage_anywhere_is_refused_or_harmless(path):
    model, x = chain(fc=nn.Linear(3, 2)), torch.randn(2, 3)
    record(model, path, x)
    data, expected = path.read_bytes(), figures(compare_modules(model, path, x))
    start = 8 + int.from_bytes(data[:8], "little")
    for at in range(0, len(data), 23):
        path.write_bytes(data[:at])
        with pytest.raises(ValueError, match="damaged"):
            compare_modules(model, path, x)
        path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        try:
            found = figures(compare_modules(model, path, x))
        except ValueError as error:
            assert str(error).startswith("torchclose: expected `expected` to be a recording")
        else:
            assert at < start
            assert found == expected


def rewritten(path, **changes):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file(load_file(path), other := path.with_name("other"), metadata | changes)
    return other


def test_files_of_other_kinds(path):
    record(model := mlp(), path, X)
    with pytest.raises(ValueError, match=r"format_version 2.*Update torchclose"):
        compare_modules(model, rewritten(path, format_version="2"), X)
    with pytest.raises(ValueError, match="does not describe a run"):
        compare_modules(
            model, rewritten(path, manifest="{}", manifest_crc32=str(zlib.crc32(b"{}"))), X
        )
    with pytest.raises(ValueError, match="such as a checkpoint"):
        compare_modules(model, rewritten(path, format="pt"), X)
    torch.save(model.state_dict(), path)
    with pytest.raises(ValueError, match="is no safetensors file"):
        compare_modules(model, path, X)
    with pytest.raises(FileNotFoundError):
        compare_modules(model, path.with_name("none"), X)


def test_failed_write_leaves_the_old_file_and_no_other(path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    record(mlp(), path, -X)
    old = path.read_bytes()
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        record(mlp(), path, X)
    assert [x.read_bytes() for x in path.parent.iterdir()] == [old]


def test_only_a_recording_is_replaced(path):
    save_file((model := mlp()).state_dict(), path, {"format": "pt"})
    weights = path.read_bytes()
    with pytest.raises(FileExistsError, match=r"a recording.*reference\.safetensors"):
        record(pure(pytest.fail), path, X)
    assert path.read_bytes() == weights
    path.write_bytes((ROOT / "tests/data/recording-1.safetensors").read_bytes()[:-9])
    record(model, path, X)
    assert compare_modules(model, path, X)


def test_bad_path_costs_no_run(path):
    model = pure(pytest.fail)
    with pytest.raises(FileNotFoundError, match="missing/file"):
        record(model, path.parent / "missing/file", X)
    with pytest.raises(OSError, match="regular file"):
        record(model, path.parent, X)
    with pytest.raises(TypeError, match="`path` to be a path"):
        record(model, X)
