"""The default tolerance of a pair with a dequantized side: what the quantization explains."""

import functools

import torch

from ..._core.judge.conversion import worst_rounding
from ..read.entries import Array, Dequantized, dtype_of

_ARITHMETIC = 1e-6  # the relative error of quantizing and dequantizing in float32
# Two sides are one quantization with two scales if this share of a sample has one ratio.
_SAMPLES, _FEWEST_SAMPLES, _SHARE = 4099, 128, 0.95
_LEAST_FACTOR = 0.01  # less may come from two roundings of the original
_MOST_TIES = 0.2  # the share of codes that may have been rounded the other way, with equal scales


def _have_the_same_codes(a: Dequantized, b: Dequantized) -> bool:
    if a.codes is None or b.codes is None or a.dtype != b.dtype:
        return False
    return torch.equal(a.codes.view(torch.uint8), b.codes.view(torch.uint8))


def _ratios(a: Dequantized, b: Dequantized) -> torch.Tensor:
    """Samples the ratios of A's values to B's, without the elements that are zero on both sides."""
    count = min(_SAMPLES, a.values.numel())
    places = torch.arange(count, device=a.values.device) * a.values.numel() // max(count, 1)
    ratios = a.values.take(places) / b.values.take(places)
    return ratios[~ratios.isnan()]


def _should_be_equal(a: Dequantized, b: Dequantized) -> bool:
    """Tells whether both are one quantization, in which either the scales or the codes changed."""
    if _have_the_same_codes(a, b):
        return True
    if len(ratios := _ratios(a, b)) < _FEWEST_SAMPLES:
        return False
    has_equal_scales = a.scales is not None and b.scales is not None and a.scales.equal(b.scales)
    if a.dtype == b.dtype and has_equal_scales:
        return bool((ratios != 1).float().mean() > _MOST_TIES)
    # This tells also where two formats pack the same codes differently.
    factor = ratios.median()
    share = ((ratios / factor - 1).abs() < 10 * _ARITHMETIC).float().mean()
    return bool(share >= _SHARE and abs(factor - 1) > _LEAST_FACTOR)


def _are_mostly_equal(a: Dequantized, b: Dequantized) -> bool:
    ratios = _ratios(a, b)
    return len(ratios) >= _FEWEST_SAMPLES and bool((ratios == 1).float().mean() >= _SHARE)


def quantization_tolerances(a: Array, b: Array) -> tuple[float, torch.Tensor | float | None]:
    """Gives the rtol and the atol that quantization explains, where a side is dequantized.

    The atol may be a tensor that broadcasts to the values, and is None where no bound is known. If
    both sides hold the same quantization, their codes must be equal. Only the scales may then
    differ, by rounding.
    """
    sides = [side for side in (a, b) if isinstance(side, Dequantized)]
    if len(sides) == 2 and a.shape == b.shape and _should_be_equal(*sides):
        return _ARITHMETIC + sum(side.scale_rtol for side in sides), 0.0
    # assert_close's rtol for bfloat16 would hide a scale that is wrong by 2%.
    plain = sum(worst_rounding(side.dtype) for side in (a, b) if isinstance(side, torch.Tensor))
    relative = _ARITHMETIC + plain + sum(side.rtol + side.scale_rtol for side in sides)
    rtol = relative / max(1 - relative, 0.5)
    known = [side.atol for side in sides if side.atol is not None]
    if len(known) < len(sides) and dtype_of(a) != dtype_of(b):
        return rtol, None
    if not known or a.shape != b.shape:  # one may still be the other transposed
        return rtol, sum(float(bound.max()) for bound in known)
    if len(known) == 2 and _are_mostly_equal(*sides):  # a tie may have been rounded the other way
        return rtol, 2 * torch.minimum(*known)
    return rtol, functools.reduce(torch.add, known)
