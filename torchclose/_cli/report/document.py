"""A diff's result, for programs."""

from dataclasses import asdict
from typing import Any

from ..match.comparing import Pair
from ..match.result import Result

_FORMAT_VERSION = 2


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
        "layout": str(pair.layout) or None,
    }


def as_document(result: Result) -> dict[str, Any]:
    """Gives the report of --json, as data for `strict_json`."""
    by_key = [pair for pair in result.pairs if pair.key_in_a is None]
    return {
        "format_version": _FORMAT_VERSION,
        "close": result.close,
        "different": result.different,
        "tensors": [_tensor(pair) for pair in by_key],
        "only_in_a": result.only_in_a.every,
        "only_in_b": result.only_in_b.every,
        "not_compared": [asdict(skipped) for skipped in result.not_compared],
        "identical_files": result.identical_files,
        "passed_over": [file._asdict() for file in result.passed_over],
        "values": [{"key": key, "a": a, "b": b} for key, a, b, _ in result.values],
        "different_values": [value.key for value in result.values if value.counts],
        "ignored": result.ignored,
        "deinterleaved": result.deinterleaved,
        "not_interleaved": result.not_interleaved,
        "out_of_order": [x._asdict() for x in result.anomalies],
        "doubts": [doubt._asdict() for doubt in result.doubts],
        "suggested_tolerances": result.tolerance_flags,
        "suggested_prefixes": result.prefixes,
        "suggested_renames": result.rules,
        "counterparts": [
            {"key_in_a": pair.key_in_a, **_tensor(pair)}
            for pair in result.pairs
            if pair.key_in_a is not None
        ],
        "relations": [
            {"kind": kind, "a": list(map(str, a)), "b": list(map(str, b)), "dim": dim}
            for kind, a, b, dim, *_ in result.relations
        ],
    }
