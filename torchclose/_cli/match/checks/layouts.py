"""Finds the weights that are transposed or permuted unlike those that must agree with them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from ...._weights.keys import Key
from ...._weights.layouts import WeightLayout
from ..comparing import Pair
from ..result import Anomaly, KeyedPair
from .order import unlike_the_majority
from .words import role_in

# Whether a pair is still close if A is made from B in that way too, as a tensor of zeros is.
Fits = Callable[[Pair, WeightLayout], bool]


def _across_layers(links: list[KeyedPair], fits: Fits) -> Iterator[Anomaly]:
    """Finds the weights whose layout is not that of the same weight in most other layers."""
    families = defaultdict(list)
    for link in links:
        families[link.a.family, link.b.family, len(link.pair.shapes[1])].append(link)
    for family, members in families.items():
        layouts = Counter(link.pair.layout for link in members if link.pair.layout)
        for usual, _ in layouts.most_common(1):
            choices = (
                (family, x, pair.layout or (usual if fits(pair, usual) else WeightLayout()))
                for x, _, pair in members
            )
            yield from unlike_the_majority(choices, "is transposed or permuted otherwise")


def _within_attention(links: list[KeyedPair], fits: Fits) -> Iterator[Anomaly]:
    """Finds the breaches of RoPE's rule that queries and keys, and nothing else, share one order.

    Their biases and norms must have that order too.
    """
    # A fused weight's name tells no role, so the side that has the pieces is asked first.
    by_side = [[role_in(link.b) for link in links], [role_in(link.a) for link in links]]
    roles = [x or y for x, y in zip(*sorted(by_side, key=lambda x: x.count(None)), strict=True)]
    modules = defaultdict(list)
    for link, role in zip(links, roles, strict=True):
        if role and role[1] != "v":
            modules[role[0]].append(link)
        elif link.pair.layout.rotary and any(roles):
            yield Anomaly(link.name, "is permuted for RoPE, but it is no query and no key")
    for members in modules.values():
        first = next((link for link in members if link.pair.layout.rotary), None)
        if first is None:
            continue
        _, rotary, dim = first.pair.layout
        assert rotary is not None
        for link in members:
            shape, own = link.pair.shapes[1], link.pair.layout.rotary
            along = dim if len(shape) == len(first.pair.shapes[1]) else 0
            if own == rotary or not shape or (not own and shape[along] % rotary.head):
                continue
            if own or not fits(link.pair, WeightLayout((), rotary, along)):
                yield Anomaly(link.name, f"is not permuted for RoPE as {first.name} is")


def _alone(links: list[KeyedPair]) -> Iterator[Anomaly]:
    """Finds a sole transposed matrix, unless a new name shows that it was meant."""
    matrices = [link for link in links if len(link.pair.shapes[1]) > 1]
    transposed = [link for link in matrices if link.pair.layout.order]
    if len(transposed) == 1 < len(matrices) and transposed[0].a == transposed[0].b:
        yield Anomaly(transposed[0].name, "is the only tensor that is transposed")


def find_disagreements(links: list[KeyedPair], fits: Fits) -> list[Anomaly]:
    """Finds the tensors that are close in some layout, but not in the one that others demand."""
    close = [link for link in links if link.pair.close]
    if not any(link.pair.layout for link in close):
        return []
    return [*_across_layers(close, fits), *_within_attention(close, fits), *_alone(links)]


def _parent(key: Key) -> str:
    """`h.3.attn.c_proj.weight` gives `h.3.attn`."""
    return key.name.removesuffix(".weight").removesuffix(".kernel").rpartition(".")[0]


def find_untransposed(links: list[KeyedPair], fits: Fits) -> Iterator[tuple[Anomaly, bool]]:
    """Finds the square weights that are not transposed, though others of their layer are.

    A converter may have forgotten them, since no shape told it. With each comes whether that is
    certain: it is if a neighbour is transposed, and so is all of the layer that is not square.
    """
    layers = defaultdict(list)
    for link in links:
        if link.pair.close and len(link.pair.shapes[1]) == 2 and link.a.indices:
            layers[link.a.part, link.a.indices].append(link)
    finding = "is square and not transposed, but others of its layer are"
    for members in layers.values():
        turned = {_parent(x) for x, _, pair in members if pair.layout.order}
        oblong = [bool(x.pair.layout.order) for x in members if len(set(x.pair.shapes[1])) == 2]
        for x, y, pair in members if turned else ():
            is_left = len(set(pair.shapes[1])) == 1 and not pair.layout.order
            if is_left and not fits(pair, WeightLayout((1, 0))):
                is_certain = len(oblong) > 1 and all(oblong) and _parent(x) in turned
                yield Anomaly(str(y), finding), is_certain
