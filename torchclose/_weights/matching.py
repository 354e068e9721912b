"""Pairs the weights of two models by their sampled lines alone, with no regard to their names."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .keys import Key
from .nearest import SampleIndex
from .pieces import PieceFinder, PieceSamples, piece_samples_of
from .sketches import SampledLines, TensorSample

_MOST_TIES = 16  # with more weights equally near, content does not tell

_Weights = dict[Key, PieceSamples]


class WeightMatch(NamedTuple):
    """The names of weights that hold the same values in the two models.

    One side has one name. The other has one too, or those of that weight's pieces in their order.
    """

    a: tuple[str, ...]
    b: tuple[str, ...]


def _along_longest(weight: PieceSamples) -> TensorSample:
    return weight.samples[weight.shape.index(max(weight.shape))]


def _distinctive(weights: Mapping[str, SampledLines]) -> _Weights:
    """Leaves out the constant weights, which fit any other of their shape."""
    found = {Key(0, name, ""): piece_samples_of(x) for name, x in weights.items() if x.lines}
    return {key: x for key, x in found.items() if not _along_longest(x).is_constant}


def _whole(a: _Weights, b: _Weights) -> Iterator[WeightMatch]:
    """Matches one weight with one, as it is or transposed."""
    index = SampleIndex({key: x.samples for key, x in b.items()})
    for key, weight in a.items():
        ties = index.ties(key, _along_longest(weight))
        if len(ties) < _MOST_TIES:
            for other in dict.fromkeys(x.key for x in ties):  # a symmetric matrix fits both ways
                yield WeightMatch((key.label,), (other.label,))


def _fused(wholes: Mapping[str, SampledLines], pieces: _Weights) -> Iterator[WeightMatch]:
    """Matches each of `wholes` with the pieces that make it up, which may be permuted for RoPE."""
    finder = PieceFinder(pieces)
    for name, lines in wholes.items():
        if found := finder.take(Key(0, name, ""), lines):
            yield WeightMatch((name,), tuple(piece.key.label for piece in found))


def match_weights(
    a: Mapping[str, SampledLines], b: Mapping[str, SampledLines]
) -> list[WeightMatch]:
    """Finds the weights of `a` and `b` that are copies: rounded, transposed, permuted or fused.

    A name occurs in several matches where content does not tell, as with tied weights. A constant
    weight occurs in none. Only samples are read, so a match does not prove that weights are close.
    """
    in_a, in_b = _distinctive(a), _distinctive(b)
    found = list(_whole(in_a, in_b))
    paired_a, paired_b = {x.a[0] for x in found}, {x.b[0] for x in found}
    in_a = {key: x for key, x in in_a.items() if key.label not in paired_a}
    in_b = {key: x for key, x in in_b.items() if key.label not in paired_b}
    found += _fused({key.label: a[key.label] for key in in_a}, in_b)
    for whole, pieces in _fused({key.label: b[key.label] for key in in_b}, in_a):
        if len(pieces) > 1:  # a single piece has been found from the other side
            found.append(WeightMatch(pieces, whole))
    return found
