"""Compares the tensors of two sides: by key, and then by content."""

from dataclasses import replace

from .._weights.keys import Key
from .._weights.renames import find_renames
from .entries import Entry, Trouble, one_line
from .interleaving import deinterleaved, have_other_orders
from .keys import Side
from .pairs import (
    NEEDS_DEQUANTIZING,
    NeedsDequantizing,
    Pair,
    Settings,
    compare_pair,
    with_progress,
)
from .relations import Relation, find_copies, find_fused
from .result import Result, Skipped
from .sampling import Sketches


def _attempt(x: str, in_a: Entry, y: str, in_b: Entry, settings: Settings) -> Pair | Skipped:
    try:
        return replace(compare_pair(y, (in_a, in_b), settings), key_in_a=None if x == y else x)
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
    result.prefixes.extend(renames.prefixes)
    result.rules.extend(renames.rules)
    result.renamed.extend((str(x), str(y)) for x, y in renames.by_flags.items())
    result.relations.extend(Relation("renamed", (x,), (y,)) for x, y in renames.by_content.items())
    return {**shared, **renames.by_flags, **renames.by_content}


def compare_sides(result: Result, a: Side, b: Side, settings: Settings) -> None:
    sketches = Sketches()
    partners = _pair_keys(result, a, b, sketches)
    if have_other_orders([(a[x], b[y]) for x, y in partners.items()], sketches):
        for x, y in partners.items():
            if bool(a[x].interleaved_heads) != bool(b[y].interleaved_heads):
                result.deinterleaved.append(str(y))
                a[x], b[y] = deinterleaved(a[x]), deinterleaved(b[y])

    compared = {}
    for x, y in with_progress(partners.items(), "comparing"):
        found = _attempt(str(x), a[x], str(y), b[y], settings)
        if isinstance(found, Pair):
            compared[x, y] = found
        else:
            result.not_compared.append(found)
    result.pairs.extend(compared.values())

    def compare(x: str, in_a: Entry, y: str, in_b: Entry) -> Pair | None:
        found = _attempt(x, in_a, y, in_b, replace(settings, dequantize=True, check_dtype=False))
        return found if isinstance(found, Pair) else None

    lone = _without(a, set(partners)), _without(b, set(partners.values()))
    for relation, pairs in find_fused(*lone, sketches, compare):
        result.relations.append(relation)
        result.pairs.extend(pairs)
    result.relations.extend(find_copies((a, b), lone, compared, sketches, compare))
    for missing, side in zip((result.only_in_a, result.only_in_b), lone, strict=True):
        missing.unpaired.extend(map(str, sorted(side)))
        missing.scales.extend(str(key) for key, entry in side.items() if entry.is_scale)
    result.pairs.sort(key=lambda pair: (pair.rank(), pair.key))
