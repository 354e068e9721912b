"""No weights in a folder are passed over, and none is blamed for its place or format."""

import argparse
import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.checkpoints import diff_fixture, save_shards, weights  # noqa: F401

ONE, TWO = {"w": torch.ones(4)}, {"w": torch.full((4,), 2.0)}
OTHER = {"v": torch.ones(4)}
ONNX = b"\x08\x07\x12\x07pytorch\x00\x00\x80\x3f"


def index(**weight_map):
    return json.dumps({"weight_map": weight_map}).encode()


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif isinstance(content, np.ndarray):
            np.save(path, content)
        else:
            (save_file if name.endswith(".safetensors") else torch.save)(content, path)
    return folder


@pytest.fixture
def folders(diff, tmp_path):
    """The status, and the keys that keep it from being 0."""

    def run(a, b):
        status, out, _ = diff(write(tmp_path / "a", a), write(tmp_path / "b", b), "--json")
        report = json.loads(out)
        named = [tensor["key"] for tensor in report["tensors"] if not tensor["close"]]
        named += [skipped["key"] for skipped in report["not_compared"]]
        return status, sorted(named + report["only_in_a"] + report["only_in_b"])

    return run


MODEL = {"model.safetensors": ONE}
INDEXED = {"model.safetensors.index.json": index(w="one.safetensors"), "one.safetensors": ONE}


@pytest.mark.parametrize("base", [MODEL, INDEXED], ids=["single", "indexed"])
@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("unet/diffusion_pytorch_model.safetensors", "unet/w"),
        ("text/encoder/pytorch_model.bin", "text/encoder/w"),
        (".hidden/weights", ".hidden/w"),
        ("pytorch_model.bin", "pytorch_model.bin/w"),
        ("adapter.safetensors", "adapter.safetensors/w"),
        ("optimizer.pt", "optimizer.pt/w"),
        ("disguised.txt", "disguised.txt/w"),
    ],
)
def test_weights_beside_the_model_are_compared(folders, base, name, key):
    assert folders({**base, name: ONE}, {**base, name: ONE}) == (0, [])
    assert folders({name: TWO}, {}) == (1, [key])


BOTH_FORMATS = {**MODEL, "pytorch_model.bin": ONE}
LAYERS = {"layer0.pt": ONE, "layer1.pt": TWO}
NUMBERED = {"m-00001-of-00002.safetensors": ONE, "m-00002-of-00002.safetensors": OTHER}
CASES = {
    "another format": (MODEL, {"pytorch_model.bin": ONE}, 0, []),
    "shards without an index": (NUMBERED, {"all.pt": {**ONE, **OTHER}}, 0, []),
    "a tensor that the index omits": (
        {**INDEXED, "one.safetensors": {**ONE, **OTHER}},
        MODEL,
        1,
        ["v"],
    ),
    "a shard that the index omits": (
        {**INDEXED, "two.safetensors": OTHER},
        MODEL,
        1,
        ["two.safetensors"],
    ),
    "a right copy": (BOTH_FORMATS, {"pytorch_model.bin": ONE}, 0, []),
    "a stale copy": ({**MODEL, "pytorch_model.bin": TWO}, MODEL, 1, ["pytorch_model.bin/w"]),
    "a missing component": ({**MODEL, "vae/model.pt": ONE}, MODEL, 1, ["vae/model.pt"]),
    "a missing layer": (LAYERS, {"layer1.pt": TWO}, 1, ["layer0.pt"]),
    "layers in another format": (
        LAYERS,
        {"layer0.safetensors": ONE, "layer1.safetensors": ONE},
        1,
        ["layer1.pt/w"],
    ),
    "arrays": (
        {"x.npy": np.ones(2), "y.npy": np.ones(2)},
        {"x.npy": np.ones(2), "z.npy": np.ones(2)},
        1,
        ["y.npy", "z.npy"],
    ),
    "the same unread file": ({**MODEL, "m.onnx": ONNX}, {**MODEL, "m.onnx": ONNX}, 0, []),
    "another unread file": (
        {**MODEL, "m.xyz": ONNX},
        {**MODEL, "m.xyz": ONNX[:-1] + b"@"},
        2,
        ["m.xyz"],
    ),
    "a lone unread file": ({**MODEL, "onnx/model.onnx": ONNX}, MODEL, 2, ["onnx/model.onnx"]),
    "an unread counterpart": (
        {**MODEL, "vae/m.onnx": ONNX},
        {**MODEL, "vae/m.pt": ONE},
        2,
        ["vae/m.onnx"],
    ),
    "an unread counterpart beside the model": (
        {**MODEL, "v.onnx": ONNX},
        {**MODEL, "v.pt": OTHER},
        2,
        ["v.onnx", "v.pt"],
    ),
    "a damaged file": ({**MODEL, "o.pt": b"PK\3\4"}, {**MODEL, "o.pt": b"PK\3\4"}, 2, ["o.pt"]),
    "a missing shard": (
        {**MODEL, "s/m-1-of-2.pt": ONE},
        {**MODEL, "s/m-1-of-2.pt": ONE},
        2,
        ["s/m-*-of-2.pt"],
    ),
    "pickled tensors": ({**MODEL, "o.pt": torch.nn.Linear(1, 1)}, MODEL, 1, ["o.pt"]),
    "no weights": (
        {
            **MODEL,
            **dict.fromkeys(
                ["a.png", "tokenizer.model", "._model.safetensors", ".git/index"], ONNX
            ),
            "vocab": "词".encode() * 2000,
            "scheduler.pt": {"step": 3},
            "training_args.bin": argparse.Namespace(out="a"),
        },
        {**MODEL, "training_args.bin": argparse.Namespace(out="b")},
        0,
        [],
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("order", [1, -1], ids=["AB", "BA"])
def test_folders(folders, case, order):
    a, b, status, named = CASES[case]
    found_status, found = folders(*(a, b)[::order])
    # A pair is named after its file in A.
    assert (found_status, [key.replace("layer1.safetensors", "layer1.pt") for key in found]) == (
        status,
        named,
    )


def test_a_download_cache_of_links(diff, tmp_path):
    save_shards(weights(), tmp_path / "blobs")
    snapshot = tmp_path / "snapshot"
    (snapshot / "text").mkdir(parents=True)
    for blob in (tmp_path / "blobs").iterdir():
        (snapshot / "text" / blob.name).symlink_to(blob)
    (snapshot / "text/loop").symlink_to(snapshot)
    assert diff(snapshot, weights())[:2] == (0, "close: all 4 tensors\n")
