"""Turns codes and scales into values, with a bound on the error of each."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from ...._core.devices import HOST
from ...._core.judge.conversion import worst_rounding
from ...._core.precision import WORST_ERROR, precision_of
from ..entries import (
    LEAST_ERROR,
    Dequantized,
    Entry,
    Opaque,
    Refused,
    check_expansion,
    dtype_of,
    loaded,
)

_HALF = 0.51  # of a step, with room for the rounding of the step itself
_LEAST_LEVEL, _LEAST_SHARE = 2, 0.25  # of a tensor's largest code, and of that in each block
_USUAL_SIDES, _OTHER_SIDES = (128, 64, 32, 16), (512, 256, 8, 4, 2)
# Four-bit floats (E2M1), and the larger of the steps on either side of each.
_FP4_LEVELS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP4_STEPS = (0.5, 0.5, 0.5, 0.5, 1.0, 1.0, 2.0, 2.0)
# NVFP4's smallest block scales are 2 ** -9 apart, so rounding one can clip a value by this much.
_NVFP4_CLIPPING = _FP4_LEVELS[-1] * 2**-10


class Encoding(NamedTuple):
    """How the codes and the scales of one kind of quantization are to be read."""

    kind: str = ""
    is_packed: bool = False  # two four-bit floats in a byte, the first in its low half
    # The MX specification rounds the exponent down, which may clip a block's largest values.
    has_exponents: bool = False
    divisor: int = 1  # of the scales
    arithmetic: torch.dtype | None = None  # where the quantizer's is coarser than its scales
    is_transposed: bool = False


def _aligned(scale: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Gives the scales the weight's number of dimensions. A vector is for rows, if it can be."""
    if scale.numel() == 1:
        return scale.reshape([1] * len(shape))
    if scale.dim() == 2 * len(shape) and set(scale.shape[1::2]) == {1}:  # ModelOpt's blocks
        return scale.reshape(scale.shape[::2])
    if scale.dim() == len(shape) + 1:
        scale = scale.squeeze(-1)
    if scale.dim() > len(shape):
        scale = scale.squeeze()
    ones = [1] * (len(shape) - scale.dim())
    is_for_columns = scale.shape == shape[-1:] != shape[:1]
    return scale.reshape([*ones, *scale.shape] if is_for_columns else [*scale.shape, *ones])


def _block_of(shape: torch.Size, counts: torch.Size) -> list[int]:
    """Gives the sides of the block that shares one scale, where the scales have the shape `counts`.

    The last block may be cut short: 192 rows with two scales are 128 and 64, not 96 twice.
    """
    if len(counts) == len(shape) and 0 not in counts:
        dims = list(zip(shape, counts, strict=True))
        cut = [(size, count) for size, count in dims if 1 < count != size]
        is_even = all(size % count == 0 for size, count in dims)
        for side in _USUAL_SIDES if is_even else _USUAL_SIDES + _OTHER_SIDES:
            if all(-(-size // side) == count for size, count in cut):
                return [side if (size, count) in cut else size // count for size, count in dims]
        if is_even:
            return [size // count for size, count in dims]
    raise ValueError(f"scales of shape {tuple(counts)} fit no blocks of its shape {tuple(shape)}")


def _spread(per_block: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Repeats the value of each block for its elements, as far as broadcasting does not."""
    for dim, side in enumerate(_block_of(shape, per_block.shape)):
        if 1 < per_block.shape[dim] < shape[dim]:
            per_block = per_block.index_select(dim, torch.arange(shape[dim]) // side)
    return per_block


def _is_trusted(levels: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Tells for each block whether its codes use enough of their range.

    A scale so large that it wastes the range must not excuse the error that this causes.
    """
    peaks = levels.abs().nan_to_num_(0)
    for dim, side in enumerate(_block_of(levels.shape, scales.shape)):
        if side > 1:
            peaks = torch.cat([block.amax(dim, True) for block in peaks.split(side, dim)], dim)
    if dtype.is_floating_point:
        return peaks >= precision_of(dtype).tiny
    # A byte may hold fewer bits, so the fullest block tells the range. Others may share its scale.
    top, fullest = peaks.flatten().max(0)
    is_shared = (scales == scales.flatten()[fullest]) & (peaks > 0)
    return (top >= _LEAST_LEVEL) & ((peaks >= top * _LEAST_SHARE) | is_shared)


def _stored(entry: Entry) -> tuple[torch.Tensor, str]:
    """Reads an entry as it is stored, with the name of its dtype."""
    with loaded(entry, HOST) as stored:
        if not isinstance(stored, torch.Tensor | Opaque):
            raise Refused("quantized in a scheme that diff does not know: its codes are sparse")
        tensor = stored.data.view(stored.shape) if isinstance(stored, Opaque) else stored
        check_expansion(16 * tensor.numel())
        return tensor, dtype_of(stored)


def _floats(entry: Entry, shape: torch.Size) -> torch.Tensor:
    return _aligned(_stored(entry)[0].float(), shape)


def _levels(encoding: Encoding, codes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, float]:
    """Returns what the codes stand for before scaling, and its absolute and its relative error."""
    if encoding.is_packed:
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()
        levels, errors = torch.tensor(_FP4_LEVELS), torch.tensor(_FP4_STEPS) * _HALF
        errors[-1] *= 1 + encoding.has_exponents  # anything below 8 becomes 6
        return torch.cat([levels, -levels])[nibbles], errors.repeat(2)[nibbles], 0.0
    levels = codes.to(torch.float32, copy=True)
    if not codes.is_floating_point():
        return levels, torch.tensor(_HALF), 0.0
    errors = torch.tensor(_HALF * precision_of(codes.dtype).rounding(0))
    if encoding.has_exponents:
        top = torch.finfo(codes.dtype).max
        errors = errors.where(levels.abs() < top, 2.0 ** math.ceil(math.log2(top)) - top)
    return levels, errors, worst_rounding(codes.dtype)


def _in_rows_of_blocks(
    encoding: Encoding, values: torch.Tensor, scales: torch.Tensor
) -> torch.Tensor:
    """Merges the dimension that gpt-oss gives its blocks, and checks that the scales fit."""
    values = values.flatten(-2) if values.dim() > scales.dim() > 1 else values
    fits = (scales.shape == (*values.shape[:-1], -(-values.shape[-1] // x)) for x in (16, 32))
    if not any(fits):
        raise Refused(
            f"quantized in a scheme that diff does not know: scales of shape {tuple(scales.shape)} "
            f"are not those of {encoding.kind} for a weight of shape {tuple(values.shape)}"
        )
    return values


def dequantized(
    encoding: Encoding,
    weight: Entry,
    scale: Entry,
    zero_point: Entry | None = None,
    factor: Entry | None = None,
    divisor: Entry | None = None,
    layout: Entry | None = None,
    note: Entry | None = None,
) -> Dequantized:
    """Reads a weight and its scales, and returns the values with a bound on each one's error.

    `factor` and `divisor` apply to all the scales. A `layout` other than zero raises `Refused`, and
    nothing in a `note` matters.
    """
    if layout is not None and _stored(layout)[0].any():
        raise Refused("quantized in a scheme that diff does not know: int8 in tiles, not in rows")
    (codes, dtype), (stored_scales, _) = _stored(weight), _stored(scale)
    values, errors, rtol = _levels(encoding, codes)
    if encoding.is_packed:
        values = _in_rows_of_blocks(encoding, values, stored_scales)
        errors, dtype = errors.view_as(values), encoding.kind
    if values.numel() == 0:
        return Dequantized(values, dtype, 0.0, torch.zeros(()))
    shape, scales, floor = values.shape, stored_scales.float() / encoding.divisor, torch.zeros(())
    # Narrow scales are rounded before the codes are chosen. Others may be rounded afterwards.
    scale_rtol = worst_rounding(stored_scales.dtype) if stored_scales.element_size() > 1 else 0.0
    if stored_scales.dtype == torch.uint8:
        scales = stored_scales.view(torch.float8_e8m0fnu).float()
    elif stored_scales.element_size() > 1 and scales.half().float().equal(scales):
        # They may have been rounded to float16, whose small numbers are coarse.
        floor = WORST_ERROR * precision_of(torch.float16).rounding(0) * values.abs().max()
    if encoding.arithmetic:
        rtol += 3 * worst_rounding(encoding.arithmetic)  # the weight, the factor and their product
    scales = _aligned(scales, shape)
    if zero_point is not None:
        # Rounding the scale shortens the whole range, which then clips at either end.
        errors = errors + scale_rtol * (values.max() - values.min())
        values -= _spread(_floats(zero_point, shape), shape)
    is_trusted = _is_trusted(values, scales, codes.dtype)
    overall = torch.ones(()) if factor is None else _floats(factor, shape)
    overall = overall if divisor is None else overall / _floats(divisor, shape)
    if encoding.kind == "NVFP4":
        floor = _NVFP4_CLIPPING * overall.abs().nan_to_num(0, 0, 0)
    scales = scales * overall
    errors = errors * _spread(scales.abs().nan_to_num(0, 0, 0) * is_trusted, shape)
    errors += _spread(floor.where(is_trusted, LEAST_ERROR), shape)
    values *= _spread(scales, shape)
    found = Dequantized(values, dtype, rtol, errors, scale_rtol, codes, scales)
    return found.map(lambda x: x.mT) if encoding.is_transposed else found


def times_overall_scale(weight: Entry, factor: Entry) -> Dequantized:
    """Dequantizes GGUF's NVFP4, which has one more scale for the tensor, or for each expert."""
    found = weight.dequantized().read()
    assert isinstance(found, Dequantized) and found.atol is not None
    overall = _stored(factor)[0].float().view(-1, *[1] * (len(found.shape) - 1))
    atol = found.atol.add_(_NVFP4_CLIPPING).mul_(overall.abs().nan_to_num(0, 0, 0))
    return replace(found, values=found.values.mul_(overall), atol=atol)
