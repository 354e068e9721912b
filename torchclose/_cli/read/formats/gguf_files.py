"""GGUF files, through the gguf package."""

import functools
import hashlib
import re
import struct
from pathlib import Path
from typing import Any

import gguf
import numpy
import torch

from ...._core.arrays import as_tensor
from ..entries import (
    LEAST_ERROR,
    Contents,
    Dequantized,
    Entry,
    LongList,
    Opaque,
    Trouble,
    UncountedValue,
    check_expansion,
    mapped,
)

# The largest error that each type explains, as a share of the largest value in the block: without
# and with an importance matrix. Types that round to the nearest level have an exact bound, plus the
# rounding of their scale. For those that search, see the measurements in docs/dev/formats.md.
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
    *("arcee", "arctic", "baichuan", "bailingmoe", "chameleon", "deci", "deepseek", "eagle3"),
    *("granite", "granite_swa", "granitehybrid", "granitemoe", "internlm2", "kolibri1", "llada"),
    *("llama", "llama-embed", "minicpm", "mistral3", "muse-glimmer", "muse-spark", "nanbeige"),
    *("nemotron_h", "nemotron_h_moe", "olmo", "smollm3", "xverse"),
}
_QUERY_OR_KEY = re.compile(r"(?:blk\.(\d{1,9})|.*)\.attn_([qk])\.(?:weight|bias)")
_OF_STORAGE = (
    "general.file_type",
    "general.quantization_version",
    "general.alignment",
    "quantize.",
)
_SHORT_LIST = 4096  # bytes


class _Reader(gguf.GGUFReader):
    """The package's reader, made to fail at the end of a file and to skip through long lists.

    As it is, it reads on past the end, and spends seconds on a vocabulary.
    """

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
            numbers = self._get(end, self.gguf_scalar_to_np[kind], count)
            head = self._get(orig_offs, "u1", 12)
            return 12 + numbers.nbytes, [head, numbers], [1], [gguf.GGUFValueType.ARRAY]
        else:
            return super()._get_field_parts(orig_offs, raw_type)
        whole = self._get(orig_offs, "u1", end - orig_offs)
        return len(whole), [whole], [0], [gguf.GGUFValueType.ARRAY]


def _value(field: Any) -> object:
    """Gives a field of the metadata as a Python value. A list of texts or a long one is hashed."""
    if field.types[0] == gguf.GGUFValueType.ARRAY:
        is_of_numbers = len(field.types) == 1 and len(field.parts) == 5
        if is_of_numbers and field.parts[-1].nbytes <= _SHORT_LIST:
            return field.parts[-1].tolist()
        digest = hashlib.sha256(b"".join(field.parts[3:])).hexdigest()
        return LongList(digest) if is_of_numbers else f"a list with SHA-256 {digest[:12]}"
    if field.types[0] == gguf.GGUFValueType.STRING:
        return field.parts[-1].tobytes().decode(errors="backslashreplace")
    return field.parts[-1].item()


def _entry(path: Path, tensor: Any, is_native: bool, has_importance: bool, heads: int) -> Entry:
    """Makes the entry of one tensor. `has_importance` says that an importance matrix was used."""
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
            return Dequantized(values, kind.name, 0.0, None, codes=data.data)
        blocks = values.view(-1, gguf.GGML_QUANT_SIZES[kind][0])
        largest = torch.maximum(blocks.amax(1, True), -blocks.amin(1, True)).nan_to_num(0, 0, 0)
        atol = (share * largest + LEAST_ERROR).expand_as(blocks).reshape(shape)
        return Dequantized(values, kind.name, 0.0, atol, codes=data.data)

    is_quantized = dtype == numpy.uint8 and kind.name != "BF16"
    return Entry(
        tensor.name,
        path,
        read,
        dequantize=dequantize if is_quantized else None,
        has_fixed_rows=True,
        interleaved_heads=heads if heads and shape and shape[0] % (2 * heads) == 0 else 0,
    )


def _heads(values: dict[str, object], name: str) -> int:
    """Gives the number of heads whose rows are interleaved in this tensor, or 0 for any other."""
    architecture, found = str(values.get("general.architecture")), _QUERY_OR_KEY.fullmatch(name)
    if architecture not in _INTERLEAVED or not found:
        return 0
    heads = values.get(f"{architecture}.attention.head_count")
    if found[2] == "k":
        heads = values.get(f"{architecture}.attention.head_count_kv", heads)
    if isinstance(heads, list) and found[1] and int(found[1]) < len(heads):
        heads = heads[int(found[1])]
    return heads if isinstance(heads, int) and heads > 0 else 0


def _opened(path: Path) -> tuple[_Reader, dict[str, object]]:
    try:
        with numpy.errstate(all="raise"):
            reader = _Reader(path)
        values = {key: _value(x) for key, x in reader.fields.items() if not key.startswith("GGUF.")}
    except Exception as error:
        is_newer = "GGMLQuantizationType" in str(error) or "cannot handle" in str(error)
        cause = "a type or version that gguf lacks" if is_newer else "a truncated or damaged file"
        raise Trouble(path, f"{cause} ({error})") from None
    return reader, values


def _check_split(paths: list[Path], files: list[tuple[_Reader, dict[str, object]]]) -> None:
    """Raises `Trouble` unless the files are all of one split model, in their order.

    It takes the keys about the split out of the metadata, since they are not the model's.
    """
    tensors = sum(len(reader.tensors) for reader, _ in files)
    for at, (path, (_, values)) in enumerate(zip(paths, files, strict=True)):
        count, number = values.pop("split.count", 0), values.pop("split.no", at)
        promised = values.pop("split.tensors.count", tensors)
        if count and count != len(paths):
            named = "-00001-of-NNNNN.gguf and so on"
            raise Trouble(path, f"one of {count} files of a split model, which must end in {named}")
        if count and number != at:
            raise Trouble(path, f"its split.no is {number}, but its name says {at}")
        if count and promised != tensors:
            raise Trouble(
                path, f"its split model has {promised} tensors, but the files hold {tensors}"
            )


def _end_of(reader: _Reader) -> int:
    end = max((x.data_offset + x.n_bytes for x in reader.tensors), default=reader.data_offset)
    return int(end) + -int(end) % int(reader.alignment)


def read_gguf(paths: list[Path]) -> list[Contents]:
    """Returns the contents of each file of one model. Only the first has the model's metadata."""
    files, found = [_opened(path) for path in paths], []
    _check_split(paths, files)
    metadata = files[0][1]
    has_importance = any(key.startswith("quantize.imatrix") for key in metadata)
    for path, (reader, values) in zip(paths, files, strict=True):
        is_native = reader.byte_order == "I"
        entries = [
            _entry(path, tensor, is_native, has_importance, _heads(metadata, tensor.name))
            for tensor in reader.tensors
        ]
        items = [
            (key, UncountedValue(x) if key.startswith(_OF_STORAGE) else x)
            for key, x in values.items()
        ]
        found.append(Contents(entries, items, _end_of(reader)))
    return found
