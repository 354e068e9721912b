"""Pairing the weights of two models from their sampled lines."""

import pytest
import torch

from torchclose._weights.layouts import Rotary, WeightLayout, layout_between
from torchclose._weights.matching import match_weights
from torchclose._weights.sketches import sampled_lines_of


def randn(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def matches(a, b):
    lines = ({name: sampled_lines_of(x) for name, x in side.items()} for side in (a, b))
    return sorted(match_weights(*lines))


@pytest.mark.parametrize("shape", [(48, 48), (16, 200), (200, 16)])
def test_equal_and_transposed_weights_pair_through_rounding(shape):
    x, y, z = (randn(seed, *shape) for seed in range(3))
    a = {"x": x.bfloat16(), "y": y.T.half(), "other": -z}
    assert matches(a, {"0": y, "1": x, "2": z}) == [(("x",), ("1",)), (("y",), ("0",))]


@pytest.mark.parametrize("is_transposed", [False, True])
def test_fused_weights_pair_in_both_directions(is_transposed):
    pieces = {"q": randn(0, 32, 32), "k": randn(1, 8, 32), "v": randn(2, 8, 32)}
    whole = torch.cat([pieces[name] for name in "qvk"])
    fused = {"w": whole.T if is_transposed else whole}
    assert matches(fused, pieces) == [(("w",), ("q", "v", "k"))]
    assert matches(pieces, fused) == [(("q", "v", "k"), ("w",))]
    assert matches(fused, {**pieces, "k": randn(3, 8, 32)}) == []


def test_biases_and_convolutions():
    b = {"f": randn(0, 8, 3, 3, 3), "g": randn(1, 4, 3, 3, 3), "s": randn(2, 32), "t": randn(3, 16)}
    a = {"conv": torch.cat([b["f"], b["g"]]), "bias": torch.cat([b["s"], b["t"]])}
    a["linear"], b["pointwise"] = randn(4, 6, 5), randn(4, 6, 5, 1, 1)
    assert matches(a, b) == [
        (("bias",), ("s", "t")),
        (("conv",), ("f", "g")),
        (("linear",), ("pointwise",)),
    ]


def test_tied_weights_pair_with_each_other_and_constant_ones_with_nothing():
    side = {"embed": randn(0, 50, 8), "head": randn(0, 50, 8), "gain": torch.ones(8)}
    side |= {"scalar": torch.tensor(2.0), "empty": torch.ones(0, 3)}
    tied = ("embed",), ("head",)
    assert matches(side, side) == [(x, y) for x in tied for y in tied]


def interleaved(weight, head, span=None):
    half = (span or head) // 2
    within = [row + side for row in range(half) for side in (0, half)] + [*range(2 * half, head)]
    return weight[[start + row for start in range(0, len(weight), head) for row in within]]


@pytest.mark.parametrize(("head", "span"), [(8, 8), (48, 48), (32, 8), (96, 48)])
@pytest.mark.parametrize("shape", [(96, 96), (192, 40), (96,)])
def test_a_permutation_for_rope_is_recognized(head, span, shape):
    b = randn(0, *shape)
    a, rotary = interleaved(b, head, span), Rotary(head, span, True)
    assert layout_between(a.bfloat16(), b) == WeightLayout((), rotary)
    assert layout_between(b, a.bfloat16()) == WeightLayout((), rotary.inverse)
    turned = layout_between(a.t(), b)
    assert turned.apply(b).equal(a.t()) and turned.undo(a.t()).equal(b)
    assert matches({"a": a.half()}, {"b": b}) == [(("a",), ("b",))]


def test_what_has_no_layout():
    b = randn(0, 32, 32)
    for a in b.half(), randn(1, 32, 32), b.flip(0), b[:8], interleaved(b.T, 8).T:
        assert not layout_between(a, b)
    assert not layout_between(b + b.T, b + b.T)


def test_the_dimensions_of_a_convolution():
    b = randn(0, 8, 8, 3, 3)
    layout = layout_between(b.permute(2, 3, 1, 0), b)
    assert layout == WeightLayout((2, 3, 1, 0)) and layout.undo(b.permute(2, 3, 1, 0)).equal(b)


def test_permuted_pieces_of_a_fused_weight():
    q, k, v = randn(0, 64, 48), randn(1, 32, 48), randn(2, 32, 48)
    fused = {"w": torch.cat([interleaved(q, 16), interleaved(k, 16), v])}
    pieces = {"k": k, "q": q, "v": v}
    assert matches(fused, pieces) == [(("w",), ("q", "k", "v"))]
    assert matches(pieces, fused) == [(("q", "k", "v"), ("w",))]


def test_the_places_of_the_sampled_lines_never_change():
    """Recordings hold these lines."""
    lines = sampled_lines_of(torch.arange(1000.0).expand(2, 1000)).lines
    assert lines[0][0].tolist() == [
        0x9E3779B97F4A7C15**n % (2**64 - 59) % 1000 for n in range(2, 10)
    ]
