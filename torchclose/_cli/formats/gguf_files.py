"""GGUF files, through the gguf package."""

import functools
import hashlib
import struct
from pathlib import Path
from typing import Any

import gguf
import numpy
import torch

from ..._core.arrays import as_tensor
from ..entries import LEAST_ERROR, Contents, Dequantized, Entry, Opaque, check_expansion, mapped

# The largest error that each type explains, as a share of the largest value in the block: without
# and with an importance matrix. Types that round to the nearest level have an exact bound, plus the
# rounding of their scale. Those that search have none; docs/cli.md says how they were measured.
_ERRORS: dict[str, tuple[float, float | None]] = {
    "Q8_0": (0.0045, 0.0045),
    "Q5_0": (0.064, 0.2),
    "Q5_1": (0.034, 0.2),
    "Q4_0": (0.127, 0.45),
    "Q4_1": (0.069, 0.45),
    "MXFP4": (0.34, 0.34),
    "NVFP4": (0.25, 0.25),
    "TQ1_0": (0.501, 0.501),
    "TQ2_0": (0.501, 0.501),
    "Q6_K": (0.025, 0.13),
    "Q5_K": (0.08, 0.17),
    "Q4_K": (0.15, 0.38),
    "Q3_K": (0.32, None),
    "Q2_K": (0.6, None),
    "IQ4_NL": (0.18, 0.38),
    "IQ4_XS": (0.16, 0.38),
    "IQ3_S": (0.58, 0.69),
    "IQ3_XXS": (0.73, None),
}
# llama.cpp's converter interleaves the halves of each query and key head for these.
_INTERLEAVED = {
    *("arcee", "baichuan", "chameleon", "deci", "deepseek", "granite", "granitemoe"),
    *("internlm2", "llama", "llama-embed", "minicpm", "mistral3", "olmo", "smollm3", "xverse"),
}


class _Reader(gguf.GGUFReader):
    """The package reads on past the end of a file, and spends seconds on a vocabulary."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        ordered = numpy.dtype(dtype).newbyteorder(override_order or self.byte_order)
        return numpy.frombuffer(self.data, ordered, int(count), int(offset))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = gguf.GGUFValueType(self._get(orig_offs, "u4")[0])
        count, end = int(self._get(orig_offs + 4, "u8")[0]), orig_offs + 12
        if kind == gguf.GGUFValueType.STRING:
            length = struct.Struct("<Q" if self.byte_order == "I" else ">Q")
            data = self.data.data
            for _ in range(count):
                end += 8 + length.unpack_from(data, end)[0]
        elif kind in self.gguf_scalar_to_np:
            end += self._get(end, self.gguf_scalar_to_np[kind], count).nbytes
        else:
            return super()._get_field_parts(orig_offs, raw_type)
        whole = self._get(orig_offs, "u1", end - orig_offs)
        return len(whole), [whole], [0], [gguf.GGUFValueType.ARRAY]


def _value(field: Any) -> object:
    if field.types[0] == gguf.GGUFValueType.ARRAY:
        digest = hashlib.sha256(b"".join(field.parts[3:])).hexdigest()
        return f"a list with SHA-256 {digest[:12]}"
    if field.types[0] == gguf.GGUFValueType.STRING:
        return field.parts[-1].tobytes().decode(errors="backslashreplace")
    return field.parts[-1].item()


def _entry(path: Path, tensor: Any, is_native: bool, has_importance: bool, heads: int) -> Entry:
    kind, shape = tensor.tensor_type, tuple(reversed(tensor.shape.tolist()))
    dtype, stored_shape = tensor.data.dtype, tensor.data.shape
    stored = functools.partial(mapped, path, tensor.data_offset, tensor.n_bytes)

    def read() -> torch.Tensor | Opaque:
        if dtype != numpy.uint8:
            return as_tensor(stored().numpy().view(dtype).reshape(shape))
        if not is_native:
            raise ValueError(f"{kind.name} is not read from a big-endian file")
        if kind.name == "BF16":
            return stored().view(torch.bfloat16).view(shape)
        return Opaque(kind.name, shape, stored())

    def dequantize() -> Dequantized:
        check_expansion(8 * tensor.n_elements)
        data = read()
        assert isinstance(data, Opaque)
        with numpy.errstate(all="ignore"):  # a damaged scale is a finding, not a warning
            values = as_tensor(gguf.dequantize(data.data.numpy().reshape(stored_shape), kind))
        share = _ERRORS.get(kind.name, (None, None))[has_importance]
        if share is None:
            return Dequantized(values, kind.name, 0.0, None)
        blocks = values.view(-1, gguf.GGML_QUANT_SIZES[kind][0])
        largest = torch.maximum(blocks.amax(1, True), -blocks.amin(1, True)).nan_to_num(0, 0, 0)
        return Dequantized(
            values, kind.name, 0.0, (share * largest + LEAST_ERROR).expand_as(blocks).reshape(shape)
        )

    is_quantized = dtype == numpy.uint8 and kind.name != "BF16"
    return Entry(
        tensor.name,
        path,
        read,
        dequantize=dequantize if is_quantized else None,
        interleaved_heads=heads if heads and shape and shape[0] % (2 * heads) == 0 else 0,
    )


def _heads(values: dict[str, object]) -> dict[str, int]:
    architecture = values.get("general.architecture")
    queries = values.get(f"{architecture}.attention.head_count")
    keys = values.get(f"{architecture}.attention.head_count_kv", queries)
    if architecture in _INTERLEAVED and isinstance(queries, int) and isinstance(keys, int):
        return {"attn_q": queries, "attn_k": keys}
    return {}


def read_gguf(path: Path) -> Contents:
    try:
        reader = _Reader(path)
        values = {key: _value(x) for key, x in reader.fields.items() if not key.startswith("GGUF.")}
    except Exception as error:
        is_newer = "GGMLQuantizationType" in str(error) or "cannot handle" in str(error)
        cause = "a type or version that gguf lacks" if is_newer else "a truncated or damaged file"
        raise ValueError(f"{cause} ({error})") from None
    heads, has_importance = _heads(values), any(x.startswith("quantize.imatrix") for x in values)
    entries = [
        _entry(
            path,
            tensor,
            reader.byte_order == "I",
            has_importance,
            heads.get(tensor.name.rpartition(".")[0].rpartition(".")[2], 0),
        )
        for tensor in reader.tensors
    ]
    return Contents(entries, list(values.items()))
