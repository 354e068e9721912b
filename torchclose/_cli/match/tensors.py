"""Compares the tensors of two sides: by key, and then by content."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from ..._weights.keys import Key
from ..._weights.layouts import WeightLayout
from ..._weights.renames import find_renames
from ..read.configs import Config
from ..read.entries import Entry
from .checks.exchanges import find_exchanges, find_misordered
from .checks.layouts import find_disagreements, find_untransposed
from .checks.llama import find_wrong_rows
from .checks.order import find_irregular_order
from .comparing import NEEDS_DEQUANTIZING, Pair, Skipped, compare_again, compare_pair, with_progress
from .copies import find_copies
from .flags import Flags
from .fused import find_fused
from .interleaving import (
    META_QUERY_OR_KEY,
    deinterleaved,
    have_other_orders,
    may_have_other_orders,
    must_have_other_orders,
)
from .naming import Side
from .result import KeyedPair, Relation, Result
from .sampling import Sketches


def _without(side: Side, keys: set[Key]) -> Side:
    return {key: entry for key, entry in side.items() if key not in keys}


def _pair_keys(result: Result, a: Side, b: Side, sketches: Sketches) -> dict[Key, Key]:
    """Maps A's keys to their partners in B, and notes in the result what is missing or renamed."""
    shared = {key: key for key in a if key in b}
    lone_in_a, lone_in_b = _without(a, set(shared)), _without(b, set(shared))
    result.only_in_a.every.extend(map(str, sorted(lone_in_a)))
    result.only_in_b.every.extend(map(str, sorted(lone_in_b)))
    if not lone_in_a or not lone_in_b:
        return shared
    sketched = [sketches.of(lone_in_a), sketches.of(lone_in_b)]
    renames = find_renames(lone_in_a, lone_in_b, shared, sketched, result.by_content)
    result.prefixes.extend(renames.prefixes)
    result.rules.extend(renames.rules)
    result.renamed.extend(renames.by_flags.items())
    result.relations.extend(Relation("renamed", (x,), (y,)) for x, y in renames.by_content.items())
    return {**shared, **renames.by_flags, **renames.by_content}


def _undo_interleaving(
    result: Result, a: Side, b: Side, partners: dict[Key, Key], sketches: Sketches
) -> dict[Key, tuple[Entry, Entry]]:
    """Replaces GGUF's interleaved entries in `a` and `b`, if the other side has the halves apart.

    It returns, as they were stored, the pairs whose names say that they must differ in order.
    """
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
    """Compares each pair of partners. Those that get no verdict go to the result instead."""
    as_stored, compared = _undo_interleaving(result, a, b, partners, sketches), {}
    for x, y in with_progress(partners.items(), "comparing"):
        found = compare_pair(str(x), a[x], str(y), b[y], flags)
        if isinstance(found, Skipped):
            result.not_compared.append(found)
            continue
        if not found.close and y in as_stored:
            stored = compare_pair(str(x), as_stored[y][0], str(y), as_stored[y][1], flags)
            if isinstance(stored, Pair) and stored.close:
                found = replace(stored, close=False)
                result.deinterleaved.remove(str(y))
                result.not_interleaved.append(str(y))
        compared[x, y] = found
    return compared


def _by_values(flags: Flags, x: str, in_a: Entry, y: str, in_b: Entry) -> Pair | None:
    found = compare_pair(x, in_a, y, in_b, replace(flags, dequantize=True))
    return found if isinstance(found, Pair) else None


def _compare_pieces(
    result: Result, lone: tuple[Side, Side], sketches: Sketches, flags: Flags
) -> Iterator[KeyedPair]:
    """Finds the fused tensors among the `lone` ones, and yields a pair for each piece."""
    compare = functools.partial(_by_values, replace(flags, by_content=True))
    for relation, links in find_fused(*lone, sketches, compare):
        result.relations.append(relation)
        for link in links:
            if link.pair.is_dequantized and flags.by_content and not flags.dequantize:
                result.not_compared.append(Skipped(link.pair.key, NEEDS_DEQUANTIZING))
            else:
                yield link


def _compare_interleaved_pieces(
    result: Result, lone: tuple[Side, Side], sketches: Sketches, flags: Flags
) -> Iterator[KeyedPair]:
    """Runs `_compare_pieces` again, with GGUF's queries and keys de-interleaved.

    GGUF may hold the queries and keys of a fused weight as separate tensors.
    """
    if any(META_QUERY_OR_KEY.fullmatch(x.key) for side in lone for x in side.values()):
        return
    undone = [(side, key, x) for side in lone for key, x in side.items() if x.interleaved_heads]
    for side, key, entry in undone:
        side[key] = deinterleaved(entry)
    if undone:
        yield from _compare_pieces(result, lone, sketches, flags)
    for side, key, entry in undone:
        if key in side:
            side[key] = entry
        else:
            result.deinterleaved.append(str(key))


def _check_names(result: Result, a: Side, b: Side, sketches: Sketches) -> None:
    """Adds the anomalies that the names of renamed and fused tensors show.

    Tensors that are alike, such as biases of zero, were paired in any order, so their order is not
    checked.
    """
    relations = [Relation("renamed", (x,), (y,)) for x, y in result.renamed] + result.relations
    in_a, in_b = sketches.alike(a), sketches.alike(b)
    unambiguous = [x for x in relations if in_a.isdisjoint(x.a) and in_b.isdisjoint(x.b)]
    # A stack of experts is named as each of them is.
    edges = (x.edges[0] for x in relations if len({key.family for key in x.a + x.b}) <= 2)
    renamed = {(x, y): sketch for x, y in edges if (sketch := sketches.get(a[x]))}
    result.anomalies.extend(find_irregular_order(unambiguous))
    result.anomalies.extend(find_exchanges(unambiguous, renamed))
    found = {x.key for x in result.anomalies}
    result.anomalies.extend(x for x in find_misordered(unambiguous) if x.key not in found)


def _check_layouts(
    result: Result, links: list[KeyedPair], flags: Flags, configs: tuple[Config, Config]
) -> None:
    """Adds the anomalies and the doubts about which tensors are transposed or permuted."""

    def fits(pair: Pair, layout: WeightLayout) -> bool:
        if layout.rotary and pair.shapes[1][layout.dim] % layout.rotary.head:
            return False
        found = compare_again(pair, flags, layout)
        return isinstance(found, Pair) and found.close

    result.anomalies.extend(find_disagreements(links, fits))
    if flags.by_content:
        for found, is_certain in *find_untransposed(links, fits), *find_wrong_rows(links, configs):
            (result.anomalies if is_certain else result.doubts).append(found)


def _diagnose_rows(result: Result, flags: Flags) -> None:
    """Diagnoses the rows that --top shows, which are known only once all pairs are ranked."""
    shown = {id(pair) for pair in result.rows[: flags.rows]}
    for at, pair in enumerate(result.pairs):
        if id(pair) in shown and isinstance(again := compare_again(pair, flags), Pair):
            result.pairs[at] = replace(pair, diagnosis=again.diagnosis)


def compare_sides(
    result: Result, a: Side, b: Side, flags: Flags, configs: tuple[Config, Config]
) -> None:
    """Compares the tensors of A and B, and adds the pairs and all findings to the result.

    Keys pair by name, then by content, and then as the pieces of fused weights. `configs` are the
    two models' config.json, which tell the checks of layouts what the architecture is.
    """
    sketches, quiet = Sketches(), replace(flags, diagnoses=False)
    first = flags if flags.rows is None else quiet
    partners = _pair_keys(result, a, b, sketches)
    compared = _compare_partners(result, a, b, partners, sketches, first)
    lone = _without(a, set(partners)), _without(b, set(partners.values()))
    links = [KeyedPair(x, y, pair) for (x, y), pair in compared.items()]
    links += _compare_pieces(result, lone, sketches, first)
    links += _compare_interleaved_pieces(result, lone, sketches, first)
    _check_names(result, a, b, sketches)
    _check_layouts(result, links, quiet, configs)
    compare = functools.partial(_by_values, replace(quiet, check_dtype=False, by_content=False))
    result.relations.extend(find_copies((a, b), lone, compared, sketches, compare))
    for missing, side in zip((result.only_in_a, result.only_in_b), lone, strict=True):
        missing.unpaired.extend(map(str, sorted(side)))
        scales = (key for key, x in side.items() if x.is_scale and not x.unknown_scheme)
        missing.scales.extend(map(str, scales))
    result.pairs.extend(sorted((x.pair for x in links), key=lambda pair: (pair.rank(), pair.key)))
    if flags.rows is not None:
        _diagnose_rows(result, flags)
