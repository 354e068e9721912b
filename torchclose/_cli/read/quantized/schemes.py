"""Recognizes a quantized weight by the keys and dtypes of the tensors that are stored with it."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from ..entries import Array, Entry, Refused, dtype_of
from .decoding import Encoding, dequantized, times_overall_scale

_WIDE = {"float64", "float32", "float16", "bfloat16"}
_FP8 = {"float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"}
_FP4 = {"uint8", "float4_e2m1fn_x2"}
_EXPONENTS = {"uint8", "float8_e8m0fnu"}
_CODES = re.compile(r"u?int(8|16|32)|float[48]_.*|F[468]_.*")

# The dtypes of the codes, those of the scales, and how to decode them.
_KINDS = {
    "int8": ({"int8"}, _WIDE, Encoding()),
    "uint8": ({"uint8"}, _WIDE, Encoding()),  # with no zero point, it is two packed elements
    "FP8": (_FP8, _WIDE, Encoding()),
    "MXFP8": (_FP8, _EXPONENTS, Encoding(has_exponents=True)),
    "MXFP4": (_FP4, _EXPONENTS, Encoding(is_packed=True, has_exponents=True)),
    "NVFP4": (_FP4, {"float8_e4m3fn"}, Encoding(is_packed=True)),
    # Its scale is the row's largest value, and it quantizes in float16.
    "bitsandbytes": ({"int8"}, _WIDE, Encoding(divisor=127, arithmetic=torch.float16)),
}


class _Scheme(NamedTuple):
    """How one library names the tensors of a quantized weight, and the `_KINDS` that it stores.

    Each name is the end of a key. The keys of one weight start alike.
    """

    kinds: str
    codes: str
    scale: str
    others: tuple[tuple[str, str], ...] = ()  # each with its role
    weight: str | None = None  # the key of the unquantized weight, if it is not that of the codes


_ZERO = ("_zero_point", "zero_point")
_OVERALL = (("_scale_2", "factor"), ("_global_scale", "divisor"))
_SCHEMES = (
    # DeepSeek and transformers. It multiplies too: it is the inverse of what quantizing applied.
    _Scheme("int8 uint8 FP8 MXFP8", "", "_scale_inv", (_ZERO,)),
    # ModelOpt and compressed-tensors
    _Scheme("int8 uint8 FP8 MXFP8 MXFP4", "", "_scale", (_ZERO,)),
    _Scheme("NVFP4", "", "_scale", _OVERALL),
    _Scheme("MXFP4", "_packed", "_scale", weight=""),
    _Scheme("NVFP4", "_packed", "_scale", _OVERALL, ""),
    # gpt-oss
    _Scheme("MXFP4", "_blocks", "_scales", weight=""),
    _Scheme("MXFP4", ".blocks", ".scales", weight=""),
    # ComfyUI, which lays out its other kinds in tiles
    _Scheme("FP8", "weight", "scale_weight"),
    _Scheme("FP8", "weight", "weight_scale", (("comfy_quant", "note"),)),
    # Mistral
    _Scheme("FP8", "weight", "qscale_weight"),
    _Scheme("bitsandbytes", "weight", "SCB", (("weight_format", "layout"),)),
    # torchao: in torch.save, and in safetensors
    _Scheme("int8 FP8", ".qdata", ".scale", ((".zero_point", "zero_point"),), ""),
    _Scheme(
        "int8 FP8",
        "_weight_qdata",
        "_weight_scale",
        (("_weight_zero_point", "zero_point"),),
        "weight",
    ),
)
# transformers transposes the experts of gpt-oss when it dequantizes them.
_TRANSPOSED = ("experts.gate_up_proj_blocks", "experts.down_proj_blocks")

# These match what follows the name of a module.
_REST = re.compile(r"(?:^|(?<=\.))(?:_?weight[._].*|[^.]*)\Z", re.DOTALL)
_ANY_CODES = re.compile(r"q?weight|W_q|_?weight[._](.*[._])?(packed|q?data|packed_weight)")
_DESCRIBES = re.compile(r"scale|zero|absmax|quant|codebook|g_idx|^biases$|^SCB$|weight_shape")
_OF_ACTIVATIONS = re.compile(
    r"(.*weight[._])?(input|output|act|activation|act_quant|[qkv]|kv|prob)_(global_)?"
    r"(scale|zero_point)|scale_input|qscale_act"
)
_FACTOR = re.compile(r"_?weight[._](global_)?scale(_inv|_2)?|q?scale_weight|SCB")
_PACKED_BESIDE = re.compile(r"qzeros$|quant_state[^/]*$")
_MOST_BESIDE = 32  # no scheme has as many tensors for one weight


def _stored_dtype(entry: Entry) -> str:
    try:
        return dtype_of(entry.read())
    except Exception:  # the comparison reads it again, and says why it cannot
        return ""


def _split(key: str) -> tuple[str, str]:
    """`h.0.fc.weight_scale` gives the module `h.0.fc.` and the rest, `weight_scale`."""
    rest = _REST.search(key)
    assert rest is not None
    return key[: rest.start()], rest[0][:200]


def _refuse(reason: str) -> Array:
    raise Refused(reason)


class _Weight(NamedTuple):
    """A quantized weight, whose entry has a `dequantize`."""

    key: str  # as it would be without quantization
    entry: Entry
    beside: Collection[str]  # the keys that describe it


class _Recognizer:
    """Tells of each key whether it holds the codes of a quantized weight."""

    def __init__(self, entries: dict[str, Entry]) -> None:
        self._entries = entries
        self._dtype = functools.cache(lambda key: _stored_dtype(entries[key]))
        self._describing = defaultdict[str, list[str]](list)
        for key in entries:
            module, rest = _split(key)
            if _DESCRIBES.search(rest) and not _OF_ACTIVATIONS.fullmatch(rest):
                self._describing[module].append(key)

    def _known(self, key: str, scheme: _Scheme, beside: dict[str, str]) -> Entry | None:
        """Returns the entry with its decoder, if the dtypes fit one of the scheme's kinds."""
        parts = {role: self._entries[name] for name, role in beside.items()}
        [scale] = (name for name, role in beside.items() if role == "scale")
        for kind in scheme.kinds.split():
            codes, scales, encoding = _KINDS[kind]
            is_whole = kind != "uint8" or "zero_point" in parts
            if is_whole and self._dtype(key) in codes and self._dtype(scale) in scales:
                encoding = encoding._replace(kind=kind, is_transposed=key.endswith(_TRANSPOSED))
                entry = self._entries[key]
                read = functools.partial(dequantized, encoding, entry, **parts)
                return replace(entry, dequantize=read, is_packed=encoding.is_packed)
        return None

    def _unknown(self, key: str, name: str, beside: list[str]) -> _Weight | None:
        """Returns a weight that refuses to be dequantized, or None if the tensor holds no codes.

        bitsandbytes can store its four-bit codes in any dtype.
        """
        if not _CODES.fullmatch(self._dtype(key)) and not any("quant_state" in x for x in beside):
            return None
        names = ", ".join(sorted({_split(x)[1] for x in beside})[:8])
        reason = f"quantized in a scheme that diff does not know ({self._dtype(key)}, with {names})"
        entry = replace(
            self._entries[key],
            dequantize=functools.partial(_refuse, reason),
            is_packed=True,
            unknown_scheme=reason,
        )
        return _Weight(name, entry, beside)

    def _fitting(self, key: str) -> Iterator[tuple[_Scheme, str, dict[str, str]]]:
        """Yields each scheme whose keys are there, with the plain key and each other key's role."""
        for scheme in _SCHEMES:
            stem = key.removesuffix(scheme.codes)
            if key.endswith(scheme.codes) and stem + scheme.scale in self._entries:
                roles = (*scheme.others, (scheme.scale, "scale"))
                beside = {stem + end: role for end, role in roles if stem + end in self._entries}
                yield scheme, key if scheme.weight is None else stem + scheme.weight, beside

    def weight(self, key: str) -> _Weight | None:
        """Returns the quantized weight whose codes this key holds, or None."""
        entry, (module, rest) = self._entries[key], _split(key)
        if entry.dequantize:  # GGUF, whose blocks hold their own scales
            scale = key.removesuffix("weight") + "scale"
            if scale not in self._entries or self._dtype(key) != "NVFP4":
                return None
            read = functools.partial(times_overall_scale, entry, self._entries[scale])
            return _Weight(key, replace(entry, dequantize=read), [scale])
        is_weight = _ANY_CODES.fullmatch(rest)
        describing = self._describing.get(module, [])[:_MOST_BESIDE] if is_weight else []
        name = module + "weight" if is_weight else key
        for scheme, plain_key, beside in self._fitting(key):
            # Anything more, such as an order of columns or a smoothing, changes what it means.
            is_all = all(other in beside for other in describing)
            if is_all and (known := self._known(key, scheme, beside)):
                return _Weight(plain_key, known, beside)
            if not is_weight:
                name, describing = plain_key, list(beside)
        return self._unknown(key, name, describing) if describing else None


def _is_factor(key: str, entries: dict[str, Entry]) -> bool:
    rest = _split(key)[1]
    is_named_so = _FACTOR.fullmatch(rest) or (_OF_ACTIVATIONS.fullmatch(rest) and "scale" in rest)
    return bool(is_named_so) or (key.endswith("_scale") and key.removesuffix("_scale") in entries)


def attach_scales(entries: dict[str, Entry], dequantize: bool) -> None:
    """Gives each quantized weight in `entries` its decoder, and marks the scales, in place.

    With `dequantize`, each weight also takes its plain key, and the entries that describe it are
    removed.
    """
    search = _Recognizer(dict(entries))
    weights = {key: weight for key in entries if (weight := search.weight(key))}
    for key in [key for key in entries if _is_factor(key, entries)]:
        entries[key] = replace(entries[key], is_factor=True)
    describing = {name for weight in weights.values() for name in weight.beside}
    for key, weight in weights.items():
        if key in describing:
            continue
        entries[key] = weight.entry
        for name in weight.beside:
            entries[name] = replace(
                entries[name],
                is_scale=True,
                is_packed=_PACKED_BESIDE.search(name) is not None,
                is_factor=re.search("scale|absmax|SCB", _split(name)[1]) is not None,
                unknown_scheme=weight.entry.unknown_scheme,
            )
        if dequantize and weight.key not in entries:
            entries[weight.key] = entries.pop(key)
    for key in [key for key, entry in entries.items() if dequantize and entry.is_scale]:
        del entries[key]
