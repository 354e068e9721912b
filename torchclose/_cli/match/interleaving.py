"""GGUF may hold queries and keys with the halves of each head interleaved, for rotary embeddings.

Under Hugging Face's names the other side has the halves apart, and under Meta's it has them
interleaved. Under other names the values decide. They decide once for all tensors: a file with some
in each order is broken.
"""

import re
from dataclasses import replace

from ..read.entries import Entry
from .sampling import Sketches, interleaving_of

META_QUERY_OR_KEY = re.compile(r"layers\.\d+\.attention\.w(q|k|qkv)\.weight")
_VOTERS = 5
_HALVES_APART = re.compile(r"\b[qk]_proj\b")


def must_have_other_orders(a: Entry, b: Entry) -> bool:
    """Tells whether GGUF's interleaved rows meet a name that stands for the halves apart."""
    plain = b if a.interleaved_heads else a
    return may_have_other_orders(a, b) and _HALVES_APART.search(plain.key) is not None


def may_have_other_orders(a: Entry, b: Entry) -> bool:
    """Tells whether GGUF's interleaved rows meet a name that does not stand for that order."""
    plain = b if a.interleaved_heads else a
    is_on_one_side = bool(a.interleaved_heads) != bool(b.interleaved_heads)
    return is_on_one_side and not META_QUERY_OR_KEY.fullmatch(plain.key)


def have_other_orders(pairs: list[tuple[Entry, Entry]], sketches: Sketches) -> bool:
    """Lets the samples of the first few pairs vote on whether undoing the interleaving helps."""
    votes = 0
    voters = [(a, b) for a, b in pairs if may_have_other_orders(a, b)]
    for a, b in voters[:_VOTERS]:
        x, y = sketches[a], sketches[b]
        if x and y:
            undone = (x.reordered or x.stored).distance(y.reordered or y.stored)
            stored = x.stored.distance(y.stored)
            votes += (undone < stored / 2) - (stored < undone / 2)
    return votes > 0


def deinterleaved(entry: Entry) -> Entry:
    """Returns the entry with the halves of each head apart, if GGUF has interleaved them."""
    if not (heads := entry.interleaved_heads):
        return entry
    undone = entry.rearranged(lambda x: interleaving_of(len(x), heads).inverse.apply(x))
    return replace(undone, interleaved_heads=0)
