"""A diff's result, for people."""

import shlex
from collections.abc import Iterator

from ..._core.comparison import round_up
from ..._core.text import counted, printable, table
from ..match.comparing import NEEDS_DEQUANTIZING, Pair
from ..match.result import Relation, Result
from ..match.values import DifferentValue
from ..read.configs import CONFIGS
from .listing import collapsed, flag_lines, limited, literal, shown, some

_VALUES_SHOWN = 20
_PIECES_NAMED = 4
_COLUMNS = (
    *("tensor", "mismatches", "non-finite", "relative L2"),
    *("max error", "required atol", "cosine"),
)


def _table_lines(pairs: list[Pair], top: int | None) -> list[str]:
    rows: list[tuple[str, ...]] = [_COLUMNS]
    below: list[list[str]] = [[]]
    for pair in pairs[:top]:
        found = pair.comparison
        assert found is not None
        rows.append(
            (
                shown(pair.key),
                f"{found.mismatches} / {found.numel}",
                str(found.nonfinite_mismatches),
                f"{found.relative_l2:.3g}",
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
    more = [f"and {len(pairs) - len(lines)} more"] if len(lines) < len(pairs) else []
    return [header, *lines, *more] if pairs else []


def _near_miss_lines(result: Result) -> list[str]:
    keys, flags = [x.key for x in result.pairs if x.near_miss], " ".join(result.tolerance_flags)
    return [f"near miss: {some(keys, 'tensor')} would pass with {flags}"] if flags else []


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


def _value_lines(values: list[DifferentValue], top: int) -> list[str]:
    both = [value for value in values if value.a is not None and value.b is not None]
    both.sort(key=lambda value: not value.counts)
    lines = [
        f"value: {shown(key)} "
        + ("differs" if a == b else printable(f"is {a} in A and {b} in B"))
        + ("" if counts else " (not counted)")
        for key, a, b, counts in both[:top]
    ]
    if len(both) > top:
        lines.append(f"value: and {len(both) - top} more, which --json lists")
    in_a, in_b = [v.key for v in values if v.b is None], [v.key for v in values if v.a is None]
    for side, keys in ("A", in_a), ("B", in_b):
        # A key that a configuration lacks has a default, which may be another.
        of_configs = [key for key in keys if any(f"{name}/" in key for name in CONFIGS)]
        lines += limited([f"value: only {side} has {shown(key)}" for key in of_configs], top)
        if others := [key for key in keys if key not in of_configs]:
            lines.append(f"value: only {side} has {some(others, 'value')}")
    return lines


def _file_lines(result: Result, top: int | None) -> list[str]:
    statements = (
        ("passed over: {} " + (f"is only in {side}" if side else "differs"), [file])
        for file, side in result.passed_over
    )
    return limited(collapsed(statements), top)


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
    """Gives the format and the keys that word a relation, for `collapsed`."""
    kind, a, b, dim, is_transposed, alternates = relation
    if kind == "swapped":
        return "swapped: A has {} and {} in each other's place", list(map(str, b[::-1]))
    if dim is None:
        verb = "is" if kind == "renamed" else "matches"
        return f"{kind}: A's {{}} {verb} B's {{}}", [str(a[0]), str(b[0])]
    (whole,), pieces, own, other = (a, b, "A", "B") if kind == "fused" else (b, a, "B", "A")
    listed = ", ".join(["{}"] * len(pieces))
    if len(pieces) > _PIECES_NAMED:
        listed, pieces = f"{{}}, {len(pieces) - 2} more, {{}}", (pieces[0], pieces[-1])
    how = ", each matrix transposed," if is_transposed else ""
    turns = "in turns " if alternates else ""
    text = f"{kind}: {own}'s {{}}{how} is {other}'s {listed} {turns}along dimension {dim}"
    return text, [str(whole), *map(str, pieces)]


def _layout_statement(pair: Pair) -> tuple[str, list[str]]:
    kind = "permuted" if pair.layout.rotary else "transposed"
    keys = [pair.key_in_a or pair.key, pair.key]
    return f"{kind}: A's {{}} is B's {{}} {pair.layout}", keys


def _pairing_lines(result: Result, top: int | None) -> list[str]:
    """Words the relations and the layouts, and with --by-content every pair of names assumed."""
    renamed = result.renamed if result.by_content else []
    relations = [*(Relation("renamed", (x,), (y,)) for x, y in renamed), *result.relations]
    layouts = (_layout_statement(pair) for pair in result.pairs if pair.layout)
    return [
        *limited(collapsed(map(_statement, relations), result.by_content), top),
        *limited(collapsed(layouts, by_family=True), top),
    ]


def _key_lines(result: Result, top: int | None) -> Iterator[str]:
    """Words the keys that are missing, moved or not compared, and the flags that match them."""
    for side, missing in (("A", result.only_in_a), ("B", result.only_in_b)):
        scales = set(missing.scales)
        keys = [key for key in missing.unpaired if key not in scales]
        yield from limited(collapsed((f"only in {side}: {{}}", [key]) for key in keys), top)
        if scales:
            yield f"only in {side}: {some(missing.scales, 'scale')}, which --dequantize applies"
    yield from _pairing_lines(result, top)
    for label, findings in ("out of order", result.anomalies), ("check", result.doubts):
        found = ((f"{label}: {{}} {literal(printable(text))}", [key]) for key, text in findings)
        yield from limited(collapsed(found, by_family=True), top)
    others = [skipped for skipped in result.not_compared if skipped.cause != NEEDS_DEQUANTIZING]
    statements = ((f"not compared: {{}}: {literal(printable(x.cause))}", [x.key]) for x in others)
    yield from limited(collapsed(statements), top)
    if quantized := [x.key for x in result.not_compared if x.cause == NEEDS_DEQUANTIZING]:
        yield f"not compared: {some(quantized, 'tensor')}: {NEEDS_DEQUANTIZING}"
    elif stored := [pair.key for pair in result.pairs if not pair.close and pair.is_as_stored]:
        yield f"compared as stored: {some(stored, 'tensor')}: {NEEDS_DEQUANTIZING}"
    if result.by_content:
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
    if values := sum(value.counts for value in result.values):
        verdict += f", {counted(values, 'value')}"
    pieces = (x for x in result.relations if x.kind in ("renamed", "fused", "split"))
    counts = {
        "under another key": len(result.renamed) + sum(max(len(x.a), len(x.b)) for x in pieces),
        "out of order": len(result.anomalies),
        "only in A": len(result.only_in_a.unpaired),
        "only in B": len(result.only_in_b.unpaired),
        "not compared": len(result.not_compared),
        "ignored": len(result.ignored),
    }
    return ", ".join([verdict, *(f"{count} {what}" for what, count in counts.items() if count)])


def as_lines(result: Result, top: int | None) -> list[str]:
    """Gives the report for a terminal, whose last line is the verdict. `top` limits each list."""
    sections = (
        _table_lines(result.rows, top),
        _near_miss_lines(result),
        limited(_shape_lines(result.pairs), top),
        _byte_lines(result, top),
        _dtype_lines(result.pairs)
        + _order_lines(result)
        + _value_lines(result.values, _VALUES_SHOWN if top is None else top)
        + _file_lines(result, top),
        list(_key_lines(result, top)),
    )
    return [*(line for section in sections if section for line in (*section, "")), _summary(result)]
