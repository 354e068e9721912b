"""Compares the tensors of two sides: by key, and then by content."""

import functools
from dataclasses import replace

from .._weights.keys import Key
from .._weights.renames import find_renames, with_equal_leftovers
from .entries import Entry, Trouble, one_line
from .interleaving import (
    deinterleaved,
    have_other_orders,
    may_have_other_orders,
    must_have_other_orders,
)
from .keys import Side
from .order import find_oddities
from .pairs import (
    NEEDS_DEQUANTIZING,
    Flags,
    NeedsDequantizing,
    Pair,
    compare_pair,
    with_progress,
)
from .relations import Relation, find_copies, find_fused
from .result import Result, Skipped
from .sampling import Sketches


def _attempt(x: str, in_a: Entry, y: str, in_b: Entry, flags: Flags) -> Pair | Skipped:
    try:
        return replace(compare_pair(y, (in_a, in_b), flags), key_in_a=None if x == y else x)
    except NeedsDequantizing:
        return Skipped(y, NEEDS_DEQUANTIZING)
    except Trouble as trouble:
        return Skipped(y, str(trouble))
    except (ValueError, RuntimeError, MemoryError) as error:
        return Skipped(y, f"{in_a.path} and {in_b.path}: {one_line(error)}")


def _without(side: Side, keys: set[Key]) -> Side:
    return {key: entry for key, entry in side.items() if key not in keys}


def _pair_keys(result: Result, a: Side, b: Side, sketches: Sketches) -> dict[Key, Key]:
    shared = {key: key for key in a if key in b}
    lone_in_a, lone_in_b = _without(a, set(shared)), _without(b, set(shared))
    result.only_in_a.every.extend(map(str, sorted(lone_in_a)))
    result.only_in_b.every.extend(map(str, sorted(lone_in_b)))
    if not lone_in_a or not lone_in_b:
        return shared
    sketched = [sketches.of(lone_in_a), sketches.of(lone_in_b)]
    renames = find_renames(lone_in_a, lone_in_b, shared, sketched)
    if result.by_content:
        renames = with_equal_leftovers(renames, sketched)
    result.prefixes.extend(renames.prefixes)
    result.rules.extend(renames.rules)
    result.renamed.extend(renames.by_flags.items())
    result.relations.extend(Relation("renamed", (x,), (y,)) for x, y in renames.by_content.items())
    return {**shared, **renames.by_flags, **renames.by_content}


def _undo_interleaving(
    result: Result, a: Side, b: Side, partners: dict[Key, Key], sketches: Sketches
) -> dict[Key, tuple[Entry, Entry]]:
    """Returns, as they were stored, the pairs whose names say that they must differ in order."""
    pairs = {(x, y): (a[x], b[y]) for x, y in partners.items() if may_have_other_orders(a[x], b[y])}
    certain = {y: pair for (_, y), pair in pairs.items() if must_have_other_orders(*pair)}
    if certain or have_other_orders(list(pairs.values()), sketches):
        for x, y in pairs:
            result.deinterleaved.append(str(y))
            a[x], b[y] = deinterleaved(a[x]), deinterleaved(b[y])
    return certain


def _compare_partners(
    result: Result,
    a: Side,
    b: Side,
    partners: dict[Key, Key],
    sketches: Sketches,
    flags: Flags,
) -> dict[tuple[Key, Key], Pair]:
    as_stored, compared = _undo_interleaving(result, a, b, partners, sketches), {}
    for x, y in with_progress(partners.items(), "comparing"):
        found = _attempt(str(x), a[x], str(y), b[y], flags)
        if isinstance(found, Skipped):
            result.not_compared.append(found)
            continue
        if not found.close and y in as_stored:
            stored = _attempt(str(x), as_stored[y][0], str(y), as_stored[y][1], flags)
            if isinstance(stored, Pair) and stored.close:
                found = replace(stored, close=False)
                result.deinterleaved.remove(str(y))
                result.not_interleaved.append(str(y))
        compared[x, y] = found
    result.pairs.extend(compared.values())
    return compared


def _by_values(flags: Flags, x: str, in_a: Entry, y: str, in_b: Entry) -> Pair | None:
    found = _attempt(x, in_a, y, in_b, replace(flags, dequantize=True))
    return found if isinstance(found, Pair) else None


def _compare_pieces(
    result: Result, lone: tuple[Side, Side], sketches: Sketches, flags: Flags
) -> None:
    for relation, pairs in find_fused(*lone, sketches, functools.partial(_by_values, flags)):
        result.relations.append(relation)
        for pair in pairs:
            if pair.is_dequantized and flags.by_content and not flags.dequantize:
                result.not_compared.append(Skipped(pair.key, NEEDS_DEQUANTIZING))
            else:
                result.pairs.append(pair)


def _compare_interleaved_pieces(
    result: Result, lone: tuple[Side, Side], sketches: Sketches, flags: Flags
) -> None:
    """GGUF may hold the queries and keys of a fused weight as separate tensors."""
    undone = [(side, key, x) for side in lone for key, x in side.items() if x.interleaved_heads]
    for side, key, entry in undone:
        side[key] = deinterleaved(entry)
    if undone:
        _compare_pieces(result, lone, sketches, flags)
    for side, key, entry in undone:
        if key in side:
            side[key] = entry
        else:
            result.deinterleaved.append(str(key))


def _check_order(result: Result, a: Side, b: Side, sketches: Sketches) -> None:
    """Tensors that are alike, such as biases of zero, were paired in any order."""
    relations = [Relation("renamed", (x,), (y,)) for x, y in result.renamed] + result.relations
    in_a, in_b = sketches.alike(a), sketches.alike(b)
    told = [x for x in relations if in_a.isdisjoint(x.a) and in_b.isdisjoint(x.b)]
    result.oddities.extend(find_oddities(told))


def compare_sides(result: Result, a: Side, b: Side, flags: Flags) -> None:
    sketches = Sketches()
    partners = _pair_keys(result, a, b, sketches)
    compared = _compare_partners(result, a, b, partners, sketches, flags)
    lone = _without(a, set(partners)), _without(b, set(partners.values()))
    _compare_pieces(result, lone, sketches, flags)
    _compare_interleaved_pieces(result, lone, sketches, flags)
    _check_order(result, a, b, sketches)
    compare = functools.partial(_by_values, replace(flags, check_dtype=False))
    result.relations.extend(find_copies((a, b), lone, compared, sketches, compare))
    for missing, side in zip((result.only_in_a, result.only_in_b), lone, strict=True):
        missing.unpaired.extend(map(str, sorted(side)))
        scales = (key for key, x in side.items() if x.is_scale and not x.unknown_scheme)
        missing.scales.extend(map(str, scales))
    result.pairs.sort(key=lambda pair: (pair.rank(), pair.key))
