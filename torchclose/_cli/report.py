"""A diff's result, for people and for programs."""

import shlex
from dataclasses import asdict
from typing import Any

from .._core.comparison import round_up
from .._core.text import counted, printable, table
from .diff import Result, Value
from .pairs import Pair

_FORMAT_VERSION = 1
_KEYS_NAMED = 3
_VALUES_SHOWN = 20


def _key(key: str) -> str:
    return printable(key) or "(no name)"


def _keys(keys: list[str], noun: str) -> str:
    return ", ".join(map(_key, keys)) if len(keys) <= _KEYS_NAMED else counted(len(keys), noun)


def _table_lines(pairs: list[Pair]) -> list[str]:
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
        a, b = pair.shapes
        if a != b:
            lines.append(f"shape: {_key(pair.key)} is {a} in A and {b} in B")
            lines += [f"  {line}" for line in pair.diagnosis]
    return lines


def _byte_lines(result: Result) -> list[str]:
    pairs = [pair for pair in result.pairs if pair.by_bytes]
    lines = [
        f"bytes: {_key(pair.key)} ({printable(pair.dtypes[0])}): {line}"
        for pair in pairs
        for line in pair.diagnosis
    ]
    same = ([pair.key for pair in pairs if pair.close], "tensor"), (result.identical_files, "file")
    return lines + [f"the same byte for byte: {_keys(keys, noun)}" for keys, noun in same if keys]


def _dtype_lines(pairs: list[Pair]) -> list[str]:
    groups: dict[tuple[str, str], list[str]] = {}
    for pair in pairs:
        if pair.dtypes[0] != pair.dtypes[1]:
            groups.setdefault(pair.dtypes, []).append(pair.key)
    return [
        printable(f"dtype: {a} in A and {b} in B for {_keys(keys, 'tensor')}")
        for (a, b), keys in groups.items()
    ]


def _value_lines(values: list[Value]) -> list[str]:
    both = [value for value in values if value.a is not None and value.b is not None]
    lines = [
        f"value: {_key(key)} " + ("differs" if a == b else printable(f"is {a} in A and {b} in B"))
        for key, a, b in both[:_VALUES_SHOWN]
    ]
    if len(both) > _VALUES_SHOWN:
        lines.append(f"value: and {len(both) - _VALUES_SHOWN} more, which --json lists")
    in_a, in_b = [v.key for v in values if v.b is None], [v.key for v in values if v.a is None]
    sides = ("A", in_a), ("B", in_b)
    return lines + [
        f"value: only {side} has {_keys(keys, 'value')}" for side, keys in sides if keys
    ]


def _key_lines(result: Result) -> list[str]:
    lines = [f"only in A: {_key(key)}" for key in result.only_in_a]
    lines += [f"only in B: {_key(key)}" for key in result.only_in_b]
    lines += [f"not compared: {_key(key)}: {printable(why)}" for key, why in result.not_compared]
    if result.prefixes:
        flags = " ".join(f"--strip-prefix {shlex.quote(prefix)}" for prefix in result.prefixes)
        lines.append(printable(f"Keys differ by a prefix. To match them, add {flags}"))
    return lines


def _summary(result: Result) -> str:
    compared = counted(len(result.pairs), "tensor")
    if result.close:
        return f"close: all {compared}"
    if result.different:
        verdict = f"different: {sum(not pair.close for pair in result.pairs)} of {compared}"
    else:
        verdict = f"incomplete: {compared} close"
    counts = {
        "only in A": len(result.only_in_a),
        "only in B": len(result.only_in_b),
        "not compared": len(result.not_compared),
    }
    return ", ".join([verdict, *(f"{count} {what}" for what, count in counts.items() if count)])


def as_lines(result: Result) -> list[str]:
    sections = (
        _table_lines(result.pairs),
        _shape_lines(result.pairs),
        _byte_lines(result),
        _dtype_lines(result.pairs),
        _value_lines(result.values),
        _key_lines(result),
    )
    return [*(line for section in sections if section for line in (*section, "")), _summary(result)]


def as_document(result: Result) -> dict[str, Any]:
    return {
        "format_version": _FORMAT_VERSION,
        "close": result.close,
        "different": result.different,
        "tensors": [
            {
                "key": pair.key,
                "close": pair.close,
                "shapes": pair.shapes,
                "dtypes": pair.dtypes,
                "rtol": pair.tolerance.rtol,
                "atol": pair.tolerance.atol,
                "comparison": None if pair.comparison is None else asdict(pair.comparison),
                "diagnosis": pair.diagnosis,
                "by_bytes": pair.by_bytes,
            }
            for pair in result.pairs
        ],
        "only_in_a": result.only_in_a,
        "only_in_b": result.only_in_b,
        "not_numeric": [pair.key for pair in result.pairs if not pair.is_numeric],
        "not_compared": [skipped._asdict() for skipped in result.not_compared],
        "identical_files": result.identical_files,
        "values": [value._asdict() for value in result.values],
        "suggested_prefixes": result.prefixes,
    }
