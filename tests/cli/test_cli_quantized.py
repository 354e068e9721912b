"""--dequantize: scales beside int8 and float8 weights, and GGUF."""

import json
import struct
import sys

import gguf
import numpy as np
import pytest
import torch
from support.checkpoints import (
    assert_trouble,
    diff_fixture,  # noqa: F401
    model,
    save_gguf,
    suggested,
    weights,
)

Type = gguf.GGMLQuantizationType
WEIGHT = torch.randn(192, 320, generator=torch.Generator().manual_seed(0))
WEIGHT *= torch.logspace(-2, 0, 192)[:, None]


def quantized(weight, dtype, block, scale_dtype):
    """One block at a time, with nothing in common with how diff spreads its scales."""
    top = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    stored, scales = torch.empty_like(weight, dtype=dtype), []
    for row in range(0, len(weight), block[0]):
        scales.append([])
        for column in range(0, weight.shape[1], block[1]):
            box = slice(row, row + block[0]), slice(column, column + block[1])
            scales[-1].append(float(weight[box].abs().max()) / top)
            levels = weight[box] / scales[-1][-1]
            stored[box] = (levels.round() if dtype == torch.int8 else levels).to(dtype)
    return stored, torch.tensor(scales, dtype=scale_dtype)


LAYOUTS = {
    "tensor": ((192, 320), ()),
    "rows": ((1, 320), (192,)),
    "rows as a column": ((1, 320), (192, 1)),
    "columns": ((192, 1), (320,)),
    "groups": ((1, 64), (192, 5)),
    "blocks cut short": ((128, 128), (2, 3)),
    "even blocks": ((96, 80), (2, 4)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "suffix", "precision", "wrong"),
    [
        (torch.int8, "_scale", torch.float32, 1.01),
        (torch.int8, "_scale", torch.bfloat16, 1.03),
        (torch.float8_e4m3fn, "_scale_inv", torch.float32, 1.1),
        (torch.float8_e5m2, "_scale", torch.float16, 1.25),
    ],
)
def test_a_right_copy_is_close_and_a_wrong_scale_is_found(
    diff, layout, dtype, suffix, precision, wrong
):
    block, shape = LAYOUTS[layout]
    weight = (WEIGHT * (1e3 if dtype == torch.float8_e5m2 else 1)).to(precision)
    stored, scales = quantized(weight, dtype, block, precision)
    a, b = {"w": stored, "w" + suffix: scales.view(shape)}, {"w": weight}
    assert diff(a, b, "--dequantize")[0] == diff(b, a, "--dequantize")[0] == 0
    scales[-1, -1] *= wrong
    status, out, _ = diff(a, b, "--dequantize", "--json")
    [found] = json.loads(out)["tensors"]
    row, column = found["comparison"]["worst_index"]
    assert status == 1 and found["dequantized"]
    assert (row // block[0] + 1, column // block[1] + 1) == scales.shape


def test_without_the_flag_the_report_suggests_it(diff):
    a = model()
    for key in [key for key in a if "mlp" in key]:
        a[key], a[key + "_scale"] = quantized(a[key], torch.int8, (1, 99), torch.float32)
    assert diff(a, model())[:2] == (
        1,
        "only in A: 24 scales, which --dequantize applies\n"
        "not compared: 24 tensors: quantized. To compare the values, add --dequantize\n\n"
        "different: 0 of 62 tensors, 24 only in A, 24 not compared\n",
    )
    assert diff(a, a)[:2] == (0, "close: all 110 tensors\n")
    a = {key.replace("mlp", "ffn"): value for key, value in a.items()}
    assert diff(a, model(), "--dequantize", *suggested(diff(a, model())[1]))[0] == 0


def test_two_quantizations_of_one_tensor(diff):
    a, b = (
        dict(
            zip(("w", "w_scale"), quantized(WEIGHT, torch.int8, block, torch.float32), strict=True)
        )
        for block in ((1, 320), (64, 64))
    )
    assert "add --dequantize" in diff(a, b)[1] and diff(a, b, "--dequantize")[0] == 0
    assert diff(a, b, "--dequantize", "--atol=0")[0] == 1


def test_a_zero_point(diff):
    b = {"w": torch.tensor([[-1.1, 0.0, 3.2]])}
    a = {"w": torch.tensor([[8, 10, 16]], dtype=torch.uint8), "w_scale": torch.tensor(0.5)}
    assert diff({**a, "w_zero_point": torch.tensor(10)}, b, "--dequantize")[0] == 0
    assert diff({**a, "w_zero_point": torch.tensor(11)}, b, "--dequantize")[0] == 1


@pytest.mark.parametrize("scale", [1e9, float("inf"), float("nan"), 0.0])
def test_a_scale_does_not_excuse_its_own_damage(diff, scale):
    stored, scales = quantized(WEIGHT, torch.int8, (1, 320), torch.float32)
    stored[7], scales[7] = 0, scale
    a = {"w": stored, "w_scale": scales}
    assert diff(a, {"w": WEIGHT}, "--dequantize")[::2] == (1, "")


def test_a_picture_of_a_quantized_piece(diff, tmp_path):
    stored, scales = quantized(WEIGHT, torch.int8, (1, 320), torch.float32)
    scales[7] *= 2
    a, b = {"w": stored, "w_scale": scales}, {"q": WEIGHT[:99].clone(), "k": WEIGHT[99:].clone()}
    status, out, err = diff(a, b, "--dequantize", "--plot", tmp_path / "p.svg")
    assert (status, err) == (1, "") and "In A it is w[0:99]." in out
    assert (tmp_path / "p.svg").stat().st_size > 0


def test_scales_that_fit_no_blocks(diff):
    a = {"w": WEIGHT.to(torch.int8), "w_scale": torch.ones(7, 7)}
    assert_trouble(diff(a, {"w": WEIGHT}, "--dequantize"), "A", "(7, 7) fit no blocks")


@pytest.mark.parametrize("kind", ["BF16", "F16", "Q8_0", "Q5_0", "Q5_1", "Q4_0", "Q4_1", "MXFP4"])
def test_gguf_types(diff, tmp_path, kind):
    path, b = tmp_path / "a.gguf", {"w": WEIGHT}
    save_gguf(b, path, Type[kind])
    assert diff(path, b, "--dequantize")[0] == diff(b, path, "--dequantize")[0] == 0
    status, _, err = diff(path, b)
    assert (status, "--dequantize" in err) == ((0, False) if "F16" in kind else (2, True))
    assert diff(path, path)[0] == 0
    wrong = WEIGHT.clone()
    wrong[100, 32:64] *= 1.02 if kind == "Q8_0" else 0.5
    save_gguf({"w": wrong}, path, Type[kind])
    assert diff(path, b, "--dequantize")[0] == 1


def save_blocks(path, kind, **values):
    """The package cannot quantize to these types, but any bytes are blocks of them."""
    data = np.random.default_rng(0).integers(0, 48, (4, gguf.GGML_QUANT_SIZES[kind][1]), "u1")
    save_gguf({"w": data}, path, kind, values)
    return torch.from_numpy(gguf.dequantize(data, kind))


def test_gguf_types_that_search_for_their_scales(diff, tmp_path):
    path, importance = tmp_path / "a.gguf", {"quantize.imatrix.entries_count": 1}
    exact = save_blocks(path, Type.Q4_K)
    off = {"w": exact + 0.25 * exact.abs().amax(1, True)}
    assert [diff(path, b, "--dequantize")[0] for b in ({"w": exact}, off)] == [0, 1]
    save_blocks(path, Type.Q4_K, **importance)
    assert diff(path, off, "--dequantize")[0] == 0
    b = {"w": save_blocks(path, Type.IQ1_S)}
    assert_trouble(diff(path, b, "--dequantize"), path, "give --atol")
    assert diff(path, b, "--dequantize", "--atol=0")[0] == diff(path, path, "--dequantize")[0] == 0


def converted(path, interleaved, architecture="llama"):
    tensors = {}
    for key, value in model().items():
        if any(f"attn.{name}" in key for name in interleaved):
            value = value[
                [head + half + i for head in (0, 16) for i in range(8) for half in (0, 8)]
            ]
        tensors[key.replace("layers", "blk").replace("attn.", "attn_")] = value
    save_gguf(tensors, path, Type.Q8_0, {f"{architecture}.attention.head_count": 2}, architecture)
    return path


@pytest.mark.parametrize(
    ("interleaved", "architecture", "wrong"),
    [("qk", "llama", 0), ("", "llama", 0), ("q", "llama", 12), ("qk", "qwen2", 24)],
)
def test_the_heads_of_a_converted_model(diff, tmp_path, interleaved, architecture, wrong):
    path = converted(tmp_path / "a.gguf", interleaved, architecture)
    flags = "--dequantize", "--rename", "blk", "layers", "--rename", "attn_", "attn."
    status, out, _ = diff(path, model(), *flags)
    assert status == bool(wrong) and out.endswith(
        f"{wrong or 'all'}{' of' * bool(wrong)} 86 tensors\n"
    )
    if not wrong:
        assert ("undone for 24 tensors" in out) == bool(interleaved)
        for pair in ((path, model()), (model(), path)):
            out = diff(*pair)[1]
            assert len(out.splitlines()) < 15 and "add --dequantize" in out
            assert diff(*pair, "--dequantize", *suggested(out))[0] == 0


def test_gguf_metadata(diff, tmp_path):
    for name, last in (("a", "y"), ("b", "z")):
        values = {"tokens": ["x", last], "types": [1, 2], "name": name}
        save_gguf(weights(), tmp_path / name, values=values)
    report = json.loads(diff(tmp_path / "a", tmp_path / "b", "--json")[1])
    assert report["close"] and [value["key"] for value in report["values"]] == ["tokens", "name"]


@pytest.mark.parametrize("kind", [gguf.GGUFValueType.UINT8, gguf.GGUFValueType.STRING])
def test_a_gguf_list_that_claims_to_be_endless(diff, tmp_path, kind):
    path = tmp_path / "a.gguf"
    path.write_bytes(b"GGUF" + struct.pack("<IQQQ1sIIQ", 3, 0, 1, 1, b"k", 9, kind, 2**60))
    assert_trouble(diff(path, weights()), path, "damaged")


def test_gguf_is_an_extra(diff, tmp_path, monkeypatch):
    save_gguf(weights(), tmp_path / "a")
    monkeypatch.setitem(sys.modules, "gguf", None)
    monkeypatch.delitem(sys.modules, "torchclose._cli.read.formats.gguf_files", raising=False)
    assert_trouble(diff(tmp_path / "a", weights()), "a", "pip install gguf")
