"""--dequantize for each scheme. The quantizers here follow the schemes' own definitions."""

import json

import gguf
import pytest
import torch
from support.checkpoints import diff_fixture, save_gguf  # noqa: F401

E4M3 = torch.float8_e4m3fn
WEIGHT = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)) * 0.02
WEIGHT *= torch.logspace(-1, 0, 64)[:, None]
ORIGINAL = {"l.weight": WEIGHT}
LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def nibbles(scaled):
    return ((scaled.abs()[..., None] - LEVELS).abs().argmin(-1) + 8 * (scaled < 0)).byte()


def packed(scaled):
    codes = nibbles(scaled).flatten(-2)
    return codes[..., ::2] + 16 * codes[..., 1::2]


def microscaled(weight, top_exponent):
    """As in the MX specification, which rounds the exponent down."""
    blocks = weight.unflatten(-1, (-1, 32))
    exponents = blocks.abs().amax(-1).log2().floor() - top_exponent
    return blocks / exponents.exp2()[..., None], (exponents + 127).byte()


def mxfp8(weight, scale_dtype=torch.uint8):
    scaled, scales = microscaled(weight, 8)
    codes = scaled.clamp(-448, 448).to(E4M3).flatten(1)
    return {"l.weight": codes, "l.weight_scale": scales.view(scale_dtype)}


def mxfp4(weight, codes="l.weight", scales="l.weight_scale", shape=(64, 128), dtype=torch.uint8):
    scaled, exponents = microscaled(weight, 2)
    return {codes: packed(scaled).view(shape).view(dtype), scales: exponents}


def two_levels(weight):
    blocks, overall = weight.view(len(weight), -1, 16), weight.abs().max() / (6 * 448)
    scales = (blocks.abs().amax(2) / 6 / overall).clamp(2**-9, 448).to(E4M3)
    return blocks / (scales.float() * overall)[..., None], scales, overall


def modelopt_nvfp4(weight):
    scaled, scales, overall = two_levels(weight)
    return {"l.weight": packed(scaled), "l.weight_scale": scales, "l.weight_scale_2": overall}


def compressed_nvfp4(weight):
    codes, scales, overall = modelopt_nvfp4(weight).values()
    return {
        "l.weight_packed": codes,
        "l.weight_scale": scales,
        "l.weight_global_scale": 1 / overall,
    }


def fp8_blocks(weight, rows):
    blocks = weight.view(-1, rows, 4, 64)
    scales = blocks.abs().amax((1, 3), True) / 448
    return {"l.weight": (blocks / scales).to(E4M3).view(64, 256), "l.weight_scale": scales}


def fp8(weight, name):
    scale = weight.abs().max() / 448
    return {"l.weight": (weight / scale).to(E4M3), name: scale}


def bitsandbytes(weight):
    largest = weight.half().abs().amax(1)
    codes = (weight.half() * (127 / largest[:, None])).round().char()
    return {"l.weight": codes, "l.SCB": largest.float(), "l.weight_format": torch.tensor(0).byte()}


def torchao(weight, prefix):
    low, high = weight.aminmax(dim=1, keepdim=True)
    scale = (high - low) / 255
    zero = -128 - (low / scale).round()
    codes = ((weight / scale).round() + zero).clamp(-128, 127).char()
    return {prefix + "qdata": codes, prefix + "scale": scale, prefix + "zero_point": zero.char()}


# With a factor that the tolerance must not hide.
SCHEMES = {
    "FP8 in blocks": (lambda w: fp8_blocks(w, 16), 1.1),
    "FP8 in one row of blocks": (lambda w: fp8_blocks(w, 64), 1.1),
    "FP8 of ComfyUI": (lambda w: fp8(w, "l.scale_weight"), 1.1),
    "FP8 of Mistral": (lambda w: fp8(w, "l.qscale_weight"), 1.1),
    "MXFP8": (mxfp8, 1.1),
    "MXFP8 with float8 scales": (lambda w: mxfp8(w, torch.float8_e8m0fnu), 1.1),
    "MXFP4": (mxfp4, 1.3),
    "MXFP4 as float4": (lambda w: mxfp4(w, dtype=torch.float4_e2m1fn_x2), 1.3),
    "MXFP4 of compressed-tensors": (lambda w: mxfp4(w, "l.weight_packed"), 1.3),
    "MXFP4 of gpt-oss": (
        lambda w: mxfp4(w, "l.weight.blocks", "l.weight.scales", (64, 8, 16)),
        1.3,
    ),
    "NVFP4 of ModelOpt": (modelopt_nvfp4, 1.05),
    "NVFP4 of compressed-tensors": (compressed_nvfp4, 1.05),
    "bitsandbytes": (bitsandbytes, 1.01),
    "torchao": (lambda w: torchao(w, "l.weight."), 1.01),
    "torchao in safetensors": (lambda w: torchao(w, "l._weight_"), 1.01),
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_right_file_is_close_and_a_wrong_one_is_not(diff, scheme):
    quantize, factor = SCHEMES[scheme]
    assert diff(quantize(WEIGHT), ORIGINAL, "--dequantize")[1].endswith("close: all 1 tensor\n")
    assert diff(ORIGINAL, quantize(WEIGHT), "--dequantize")[0] == 0
    assert diff(quantize(WEIGHT * factor), ORIGINAL, "--dequantize")[0] == 1
    out = diff(quantize(WEIGHT), ORIGINAL)[1]
    assert "add --dequantize" in out and "shape:" not in out


def test_transformers_has_the_experts_of_gpt_oss_transposed(diff):
    experts, key = WEIGHT.view(4, 64, 64), "mlp.experts.down_proj"
    a = mxfp4(experts, f"{key}_blocks", f"{key}_scales", (4, 64, 2, 16))
    assert diff(a, {key: experts.mT.contiguous()}, "--dequantize")[0] == 0


def gpt_oss_in_gguf(path, stored, damage=lambda blocks: blocks):
    """llama.cpp puts a block's second half in the high bits, and splits gate_up."""
    tensors = {}
    for layer in range(2):
        for name, parts in ("gate_up", ("gate", "up")), ("down", ("down",)):
            key = f"layers.{layer}.mlp.experts.{name}_proj"
            codes = torch.stack([stored[f"{key}_blocks"] % 16, stored[f"{key}_blocks"] // 16], -1)
            low, high = codes.flatten(-2).chunk(2, -1)
            blocks = damage(torch.cat([stored[f"{key}_scales"][..., None], low + 16 * high], -1))
            for at, part in enumerate(parts):
                rows, new = slice(at, None, len(parts)), f"blk.{layer}.ffn_{part}_exps"
                tensors[f"{new}.weight"] = blocks[:, rows].flatten(-2).contiguous().numpy()
                tensors[f"{new}.bias"] = stored[f"{key}_bias"][:, rows].contiguous()
    save_gguf(tensors, path, gguf.GGMLQuantizationType.MXFP4, architecture="gpt-oss")
    return path


@pytest.mark.parametrize("inner", [64, 96])
def test_the_experts_of_gpt_oss_in_gguf(diff, tmp_path, inner):
    generator, stored, path = torch.Generator().manual_seed(0), {}, tmp_path / "a.gguf"
    for layer in range(2):
        for name, rows, columns in ("gate_up", 2 * inner, 64), ("down", 64, inner):
            key = f"layers.{layer}.mlp.experts.{name}_proj"
            weight = torch.randn(4, rows, columns, generator=generator)
            stored |= mxfp4(weight, f"{key}_blocks", f"{key}_scales", (4, rows, -1, 16))
            stored[f"{key}_bias"] = torch.randn(4, rows, generator=generator)
    flags = "--dequantize", "--by-content"
    for pair in (gpt_oss_in_gguf(path, stored), stored), (stored, path):
        status, out, _ = diff(*pair, *flags)
        assert status == 0 and "in turns" in out and "close: all 12 tensors" in out

    def one_scale_doubled(blocks):
        blocks[1, 2, 0, 0] += 1
        return blocks

    for damage in one_scale_doubled, lambda x: x[..., [0, *range(16, 0, -1)]]:
        assert diff(gpt_oss_in_gguf(path, stored, damage), stored, *flags)[0] == 1


def gguf_nvfp4(path, experts):
    raws, overalls = [], []
    for weight in experts:
        scaled, scales, overall = two_levels(weight)
        codes = nibbles(scaled)
        parts = scales.view(torch.uint8), codes[..., :8] + 16 * codes[..., 8:]
        raws.append(torch.cat([part.reshape(64, 4, -1) for part in parts], 2).view(64, -1))
        overalls.append(overall)
    tensors = {"l.weight": torch.stack(raws).squeeze(0).numpy(), "l.scale": torch.stack(overalls)}
    save_gguf(tensors, path, gguf.GGMLQuantizationType.NVFP4)
    return path


def test_nvfp4_in_gguf(diff, tmp_path):
    experts = torch.stack([WEIGHT, WEIGHT.flip(0) * 5])
    path = gguf_nvfp4(tmp_path / "a.gguf", experts)
    assert diff(path, {"l.weight": experts}, "--dequantize")[0] == 0
    assert diff(path, {"l.weight": experts.flip(0, 1)}, "--dequantize")[0] == 1
    for factor, status in (1, 0), (1.05, 1):
        gguf_nvfp4(path, [WEIGHT * factor])
        assert diff(path, compressed_nvfp4(WEIGHT), "--dequantize")[0] == status


@pytest.mark.parametrize("flags", [[], ["--atol=0.001"], ["--dequantize"]], ids=str)
@pytest.mark.parametrize("size", [1, 1e-4])
def test_a_scale_is_judged_relatively(diff, flags, size):
    a, b = modelopt_nvfp4(WEIGHT * size), modelopt_nvfp4(WEIGHT * size)
    assert diff(a, b, *flags)[0] == 0
    assert diff({**a, "l.weight_scale_2": a["l.weight_scale_2"] * 1.005}, b, *flags)[0] == 1
    a["l.input_scale"], b["l.input_scale"] = torch.tensor(2e-6), torch.tensor(3e-6)
    assert diff(a, b, *flags)[0] == 1


def test_two_schemes_of_one_weight_are_close(diff):
    for other in mxfp4, mxfp8, bitsandbytes, compressed_nvfp4:
        assert diff(modelopt_nvfp4(WEIGHT), other(WEIGHT), "--dequantize")[0] == 0


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype)


UNKNOWN = {
    "GPTQ": {"qweight": ones(32, 64).int(), "scales": ones(2, 64), "qzeros": ones(2, 8).int()},
    "packed int4": {"weight_packed": ones(64, 32).int(), "weight_scale": ones(64, 2)},
    "AWQ of ModelOpt": {"weight": ones(32, 256).byte(), "weight_scale": ones(64, 2)},
    "MXFP6": {"weight_packed": ones(64, 192).byte(), "weight_scale": ones(64, 8).byte()},
    "NF4": {"weight": ones(4096, 1), "weight.quant_state.bitsandbytes__nf4": ones(9).byte()},
    "MLX": {
        "weight": ones(64, 32, dtype=torch.uint32),
        "scales": ones(64, 4),
        "biases": ones(64, 4),
    },
    "quanto": {"weight._data": ones(64, 256).char(), "weight._scale": ones(64, 1)},
    "FP8 under a new name": {"weight": ones(64, 256, dtype=E4M3), "w_absmax": ones(1)},
    "smoothed": {
        "weight": ones(64, 256).char(),
        "weight_scale": ones(1),
        "pre_quant_scale": ones(256),
    },
    "tiles": {"weight": ones(64, 256).char(), "SCB": ones(64), "weight_format": ones(1).byte()},
    "no scales": {"weight": ones(64, 256).char()},
}


@pytest.mark.parametrize("scheme", UNKNOWN)
def test_an_unknown_scheme_is_not_compared(diff, scheme):
    a = {f"l.{key}": tensor for key, tensor in UNKNOWN[scheme].items()}
    bias = {"l.bias": ones(64)}
    status, out, err = diff({**a, **bias}, {**ORIGINAL, **bias}, "--dequantize", "--json")
    [skipped] = json.loads(out)["not_compared"]
    assert (status, skipped["key"]) == (2, "l.weight") and "know" in err
    assert diff(a, a)[0] == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.uint8])
def test_packed_codes_are_compared_by_their_bytes(diff, dtype):
    def nf4(codes, dtype):
        state = {"l.weight.quant_state.bitsandbytes__nf4": ones(9).byte()}
        return {"l.weight": codes.view(dtype)[:, None], "l.weight.absmax": ones(8), **state}

    codes = torch.arange(256).byte().repeat_interleave(4)  # some spell a NaN
    assert diff(nf4(codes, dtype), nf4(codes, dtype))[0] == 0
    assert diff(nf4(codes, dtype), nf4(codes, torch.int16))[0] == 0
    other = codes.clone()
    other[400] += 1
    status, out, _ = diff(nf4(other, dtype), nf4(codes, dtype), "--equal-nan", "--rtol=0.1")
    assert status == 1 and "1 of 1024 bytes differ" in out and "cosine" not in out


@pytest.mark.parametrize("key", ["qweight", "qzeros"])
def test_no_tolerance_applies_to_packed_integers(diff, key):
    b = {f"l.{name}": tensor * 1000 for name, tensor in UNKNOWN["GPTQ"].items()}
    status, out, _ = diff({**b, f"l.{key}": b[f"l.{key}"] + 1}, b, "--rtol=0.1")
    assert status == 1 and out.startswith(f"bytes: l.{key} (int32)")


def test_scales_that_were_computed_in_float16(diff):
    """As torchao does for a float16 model, and then stores them as float32."""
    weight = (WEIGHT / 100).half()
    scale = (weight.abs().amax(1, True) / 127.5).float()
    codes = (weight / scale).round().clamp(-128, 127).char()
    a = {"l.weight.qdata": codes, "l.weight.scale": scale}
    assert diff(a, {"l.weight": weight}, "--dequantize")[0] == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch, "quantize_per_tensor"), reason="this PyTorch has no qint8")
def test_a_qint8_weight_has_its_own_scale(diff):
    weight, beside = torch.quantize_per_tensor(WEIGHT, 0.001, 0, torch.qint8), {"l.scale": ones(1)}
    a, b = {"l.weight": weight, **beside}, {"l.weight": weight.dequantize(), **beside}
    assert diff(a, b, saver=torch.save)[0] == diff(a, b, "--dequantize", saver=torch.save)[0] == 0


def int8(weight, tops, rounding=torch.round):
    scale = weight.abs().amax(1, True) / tops
    return {"l.weight": rounding(weight / scale).char(), "l.weight_scale": scale}


def test_a_scale_that_wastes_the_range_excuses_nothing(diff):
    one_row = torch.full((64, 1), 127.0).index_fill(0, torch.tensor(9), 3)
    shared = 127 * WEIGHT.abs().amax(1, True) / WEIGHT.abs().max()
    scale = (WEIGHT.abs().max() / 127).expand(64, 1).clone()
    subnormal = {"l.weight": (WEIGHT / 10).to(E4M3), "l.weight_scale": torch.tensor(10.0)}
    for a in int8(WEIGHT, 1), int8(WEIGHT, one_row), subnormal:
        assert diff(a, ORIGINAL, "--dequantize")[0] == 1
    for a in int8(WEIGHT, 7), {**int8(WEIGHT, shared), "l.weight_scale": scale}:
        assert diff(a, ORIGINAL, "--dequantize")[0] == 0


def test_with_equal_scales_only_a_few_codes_may_differ(diff):
    b = int8(WEIGHT, 127)
    assert diff(int8(WEIGHT, 127, torch.trunc), b, "--dequantize")[0] == 1
    assert diff(int8(WEIGHT, 127, lambda x: (x + 0.01).round()), b, "--dequantize")[0] == 0
