"""A diff's result, for programs."""

from dataclasses import asdict
from typing import Any

from .pairs import Pair
from .result import Result

_FORMAT_VERSION = 1


def _tensor(pair: Pair) -> dict[str, Any]:
    return {
        "key": pair.key,
        "close": pair.close,
        "shapes": pair.shapes,
        "dtypes": pair.dtypes,
        "rtol": pair.tolerance.rtol,
        "atol": pair.tolerance.atol,
        "comparison": None if pair.comparison is None else asdict(pair.comparison),
        "diagnosis": pair.diagnosis,
        "by_bytes": pair.by_bytes,
        "dequantized": pair.is_dequantized,
    }


def as_document(result: Result) -> dict[str, Any]:
    by_key = [pair for pair in result.pairs if pair.key_in_a is None]
    return {
        "format_version": _FORMAT_VERSION,
        "close": result.close,
        "different": result.different,
        "tensors": [_tensor(pair) for pair in by_key],
        "only_in_a": result.only_in_a.every,
        "only_in_b": result.only_in_b.every,
        "not_numeric": [pair.key for pair in by_key if not pair.is_numeric],
        "not_compared": [skipped._asdict() for skipped in result.not_compared],
        "identical_files": result.identical_files,
        "values": [value._asdict() for value in result.values],
        "ignored": result.ignored,
        "deinterleaved": result.deinterleaved,
        "not_interleaved": result.not_interleaved,
        "out_of_order": [oddity._asdict() for oddity in result.oddities],
        "suggested_prefixes": result.prefixes,
        "suggested_renames": result.rules,
        "counterparts": [
            {"key_in_a": pair.key_in_a, **_tensor(pair)}
            for pair in result.pairs
            if pair.key_in_a is not None
        ],
        "relations": [
            {"kind": kind, "a": list(map(str, a)), "b": list(map(str, b)), "dim": dim}
            for kind, a, b, dim in result.relations
        ],
    }
