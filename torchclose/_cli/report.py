"""A diff's result, for people."""

import shlex
from collections.abc import Iterator

from .._core.comparison import round_up
from .._core.text import counted, printable, table
from .listing import collapsed, flag_lines, limited, literal, shown, some
from .pairs import NEEDS_DEQUANTIZING, Pair
from .relations import Relation
from .result import Result, Value

_VALUES_SHOWN = 20
_PIECES_NAMED = 4
_COLUMNS = (
    *("tensor", "mismatches", "non-finite", "tolerance used"),
    *("max error", "required atol", "cosine"),
)


def _table_lines(pairs: list[Pair], top: int | None) -> list[str]:
    rows: list[tuple[str, ...]] = [_COLUMNS]
    below: list[list[str]] = [[]]
    for pair in pairs:
        if (found := pair.comparison) is not None:
            rows.append(
                (
                    shown(pair.key),
                    f"{found.mismatches} / {found.numel}",
                    str(found.nonfinite_mismatches),
                    f"{found.tolerance_used:.3g}",
                    f"{found.max_abs_error:.3g}",
                    round_up(found.required_atol),
                    f"{found.cosine:.6f}",
                )
            )
            alias = [] if pair.key_in_a is None else [f"In A it is {shown(pair.key_in_a)}."]
            below.append([f"  {line}" for line in (*alias, *pair.diagnosis)])
    header, *lines = (
        "\n".join([row, *notes]) for row, notes in zip(table(rows), below, strict=True)
    )
    return [header, *limited(lines, top)] if lines else []


def _shape_lines(pairs: list[Pair]) -> list[str]:
    return collapsed(
        (
            "\n  ".join([f"shape: {{}} is {a} in A and {b} in B", *map(literal, pair.diagnosis)]),
            [pair.key],
        )
        for pair in pairs
        for a, b in [pair.shapes]
        if a != b
    )


def _byte_lines(result: Result, top: int | None) -> list[str]:
    pairs = [pair for pair in result.pairs if pair.by_bytes]
    lines = [
        f"bytes: {shown(pair.key)} ({printable(pair.dtypes[0])}): {line}"
        for pair in pairs
        for line in pair.diagnosis
    ]
    same = ([pair.key for pair in pairs if pair.close], "tensor"), (result.identical_files, "file")
    return limited(lines, top) + [
        f"the same byte for byte: {some(keys, noun)}" for keys, noun in same if keys
    ]


def _dtype_lines(pairs: list[Pair]) -> list[str]:
    groups: dict[tuple[str, str], list[str]] = {}
    for pair in pairs:
        if pair.dtypes[0] != pair.dtypes[1]:
            groups.setdefault(pair.dtypes, []).append(pair.key)
    return [
        printable(f"dtype: {a} in A and {b} in B for {some(keys, 'tensor')}")
        for (a, b), keys in groups.items()
    ]


def _value_lines(values: list[Value], top: int) -> list[str]:
    both = [value for value in values if value.a is not None and value.b is not None]
    lines = [
        f"value: {shown(key)} " + ("differs" if a == b else printable(f"is {a} in A and {b} in B"))
        for key, a, b in both[:top]
    ]
    if len(both) > top:
        lines.append(f"value: and {len(both) - top} more, which --json lists")
    in_a, in_b = [v.key for v in values if v.b is None], [v.key for v in values if v.a is None]
    sides = ("A", in_a), ("B", in_b)
    return lines + [f"value: only {side} has {some(keys, 'value')}" for side, keys in sides if keys]


def _order_lines(result: Result) -> list[str]:
    lines = []
    if result.deinterleaved:
        keys = some(result.deinterleaved, "tensor")
        lines.append(f"order: GGUF's interleaving of query and key heads was undone for {keys}")
    if result.not_interleaved:
        keys = some(result.not_interleaved, "tensor")
        lines.append(
            f"wrong order: llama.cpp needs the query and key heads of this architecture "
            f"interleaved, but the GGUF file has Hugging Face's order for {keys}"
        )
    return lines


def _statement(relation: Relation) -> tuple[str, list[str]]:
    kind, a, b, dim = relation
    if kind == "swapped":
        return "swapped: A has {} and {} in each other's place", list(map(str, b[::-1]))
    if dim is None:
        verb = "is" if kind == "renamed" else "matches"
        return f"{kind}: A's {{}} {verb} B's {{}}", [str(a[0]), str(b[0])]
    (whole,), pieces, own, other = (a, b, "A", "B") if kind == "fused" else (b, a, "B", "A")
    listed = ", ".join(["{}"] * len(pieces))
    if len(pieces) > _PIECES_NAMED:
        listed, pieces = f"{{}}, {len(pieces) - 2} more, {{}}", (pieces[0], pieces[-1])
    text = f"{kind}: {own}'s {{}} is {other}'s {listed} along dimension {dim}"
    return text, [str(whole), *map(str, pieces)]


def _key_lines(result: Result, top: int | None) -> Iterator[str]:
    for side, missing in (("A", result.only_in_a), ("B", result.only_in_b)):
        scales = set(missing.scales)
        keys = [key for key in missing.unpaired if key not in scales]
        yield from limited(collapsed((f"only in {side}: {{}}", [key]) for key in keys), top)
        if scales:
            yield f"only in {side}: {some(missing.scales, 'scale')}, which --dequantize applies"
    yield from limited(collapsed(map(_statement, result.relations)), top)
    odd = (
        (f"out of order: {{}} {literal(printable(text))}", [key]) for key, text in result.oddities
    )
    yield from limited(collapsed(odd), top)
    others = [skipped for skipped in result.not_compared if skipped.cause != NEEDS_DEQUANTIZING]
    statements = ((f"not compared: {{}}: {literal(printable(why))}", [key]) for key, why in others)
    yield from limited(collapsed(statements), top)
    if quantized := [key for key, why in result.not_compared if why == NEEDS_DEQUANTIZING]:
        yield f"not compared: {some(quantized, 'tensor')}: {NEEDS_DEQUANTIZING}"
    elif stored := [pair.key for pair in result.pairs if not pair.close and pair.is_as_stored]:
        yield f"compared as stored: {some(stored, 'tensor')}: {NEEDS_DEQUANTIZING}"
    if result.by_content:
        if result.renamed:
            yield f"paired by content: {counted(len(result.renamed), 'key')}, which --json lists"
        return
    if result.prefixes:
        flags = " ".join(f"--strip-prefix {shlex.quote(prefix)}" for prefix in result.prefixes)
        yield printable(f"Keys differ by a prefix. To match them, add {flags}")
    if result.rules:
        yield f"A has other names for {counted(len(result.renamed), 'key')}. To match them, add"
        yield from flag_lines(("--rename", *rule) for rule in result.rules)


def _summary(result: Result) -> str:
    compared = counted(len(result.pairs), "tensor")
    if result.close:
        verdict = f"close: all {compared}"
    elif result.different:
        verdict = f"different: {sum(not pair.close for pair in result.pairs)} of {compared}"
    else:
        verdict = f"incomplete: {compared} close"
    pieces = (x for x in result.relations if x.kind in ("renamed", "fused", "split"))
    counts = {
        "under another key": len(result.renamed) + sum(max(len(x.a), len(x.b)) for x in pieces),
        "out of order": len(result.oddities),
        "only in A": len(result.only_in_a.unpaired),
        "only in B": len(result.only_in_b.unpaired),
        "not compared": len(result.not_compared),
        "ignored": len(result.ignored),
    }
    return ", ".join([verdict, *(f"{count} {what}" for what, count in counts.items() if count)])


def as_lines(result: Result, top: int | None) -> list[str]:
    """`top` limits each list."""
    # Their own line says all that there is to say.
    swapped = {str(key) for x in result.relations if x.kind == "swapped" for key in x.b}
    pairs = [pair for pair in result.pairs if pair.key not in swapped]
    sections = (
        _table_lines(pairs, top),
        limited(_shape_lines(pairs), top),
        _byte_lines(result, top),
        _dtype_lines(result.pairs)
        + _order_lines(result)
        + _value_lines(result.values, _VALUES_SHOWN if top is None else top),
        list(_key_lines(result, top)),
    )
    return [*(line for section in sections if section for line in (*section, "")), _summary(result)]
