"""A diff's result, for people and for programs."""

import shlex
from dataclasses import asdict
from typing import Any

import torch

from .._core.comparison import round_up
from .._core.text import counted, printable, table
from .diff import Pair, Result

_FORMAT_VERSION = 1
_KEYS_NAMED = 3


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _key(key: str) -> str:
    return printable(key) or "(no name)"


def _value_lines(pairs: list[Pair]) -> list[str]:
    rows = [
        (
            "tensor",
            "mismatches",
            "non-finite",
            "tolerance used",
            "max error",
            "required atol",
            "cosine",
        )
    ]
    below: list[list[str]] = [[]]
    for pair in pairs:
        if (found := pair.comparison) is not None:
            rows.append(
                (
                    _key(pair.key),
                    f"{found.mismatches} / {found.numel}",
                    str(found.nonfinite_mismatches),
                    f"{found.tolerance_used:.3g}",
                    f"{found.max_abs_error:.3g}",
                    round_up(found.required_atol),
                    f"{found.cosine:.6f}",
                )
            )
            below.append([f"  {line}" for line in pair.diagnosis])
    lines = [line for row, notes in zip(table(rows), below, strict=True) for line in (row, *notes)]
    return lines if len(rows) > 1 else []


def _shape_lines(pairs: list[Pair]) -> list[str]:
    lines = []
    for pair in pairs:
        a, b = map(tuple, pair.shapes)
        if a != b:
            lines.append(f"shape: {_key(pair.key)} is {a} in A and {b} in B")
            lines += [f"  {line}" for line in pair.diagnosis]
    return lines


def _dtype_lines(pairs: list[Pair]) -> list[str]:
    groups: dict[tuple[str, ...], list[str]] = {}
    for pair in pairs:
        if pair.dtypes[0] != pair.dtypes[1]:
            groups.setdefault(tuple(map(_dtype_name, pair.dtypes)), []).append(_key(pair.key))
    return [
        f"dtype: {a} in A and {b} in B for "
        + (", ".join(keys) if len(keys) <= _KEYS_NAMED else counted(len(keys), "tensor"))
        for (a, b), keys in groups.items()
    ]


def _key_lines(result: Result) -> list[str]:
    lines = [f"only in A: {_key(key)}" for key in result.only_in_a]
    lines += [f"only in B: {_key(key)}" for key in result.only_in_b]
    lines += [f"not numeric, so not compared: {_key(key)}" for key in result.not_numeric]
    if result.prefixes:
        flags = " ".join(f"--strip-prefix {shlex.quote(prefix)}" for prefix in result.prefixes)
        lines.append(printable(f"Keys differ by a prefix. To match them, add {flags}"))
    return lines


def _summary(result: Result) -> str:
    compared = counted(len(result.pairs), "tensor")
    if result.close:
        return f"close: all {compared}"
    parts = [f"different: {sum(not pair.close for pair in result.pairs)} of {compared}"]
    sides = ("A", result.only_in_a), ("B", result.only_in_b)
    return ", ".join(parts + [f"{len(keys)} only in {side}" for side, keys in sides if keys])


def as_lines(result: Result) -> list[str]:
    pairs = result.pairs
    sections = _value_lines(pairs), _shape_lines(pairs), _dtype_lines(pairs), _key_lines(result)
    return [*(line for section in sections if section for line in (*section, "")), _summary(result)]


def as_document(result: Result) -> dict[str, Any]:
    return {
        "format_version": _FORMAT_VERSION,
        "close": result.close,
        "tensors": [
            {
                "key": pair.key,
                "close": pair.close,
                "shapes": pair.shapes,
                "dtypes": [_dtype_name(dtype) for dtype in pair.dtypes],
                "rtol": pair.tolerance.rtol,
                "atol": pair.tolerance.atol,
                "comparison": None if pair.comparison is None else asdict(pair.comparison),
                "diagnosis": pair.diagnosis,
            }
            for pair in result.pairs
        ],
        "only_in_a": result.only_in_a,
        "only_in_b": result.only_in_b,
        "not_numeric": result.not_numeric,
        "suggested_prefixes": result.prefixes,
    }
