"""int8 and float8 weights, with the scales that are stored beside them."""

import functools
from dataclasses import replace

import torch

from .._core.dtypes import is_float8
from .entries import CPU, LEAST_ERROR, Dequantized, Entry, check_expansion, dtype_name, loaded

# Both multiply: `_scale_inv` is the inverse of the factor that was applied when quantizing.
_SCALES = ("_scale_inv", "_scale")
_ZERO_POINT = "_zero_point"
_HALF = 0.51  # of a step, with room for the rounding of the step itself
_USUAL_SIDES, _OTHER_SIDES = (128, 64, 32, 16), (512, 256, 8, 4, 2)


def rounding_of(dtype: torch.dtype) -> float:
    """The largest relative error of rounding to it."""
    return torch.finfo(dtype).eps / 2 if dtype.is_floating_point else 0.0


def _aligned(scale: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """With the weight's number of dimensions. A list of scales is for rows, if it can be."""
    if scale.numel() == 1:
        return scale.reshape([1] * len(shape))
    if scale.dim() > len(shape):
        scale = scale.squeeze()
    ones = [1] * (len(shape) - scale.dim())
    is_for_columns = scale.shape == shape[-1:] != shape[:1]
    return scale.reshape([*ones, *scale.shape] if is_for_columns else [*scale.shape, *ones])


def _block_of(shape: torch.Size, counts: torch.Size) -> list[int]:
    """The last block may be cut short: 192 rows with two scales are 128 and 64, not 96 twice."""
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
    """One for each element, or a shape that broadcasts to that."""
    for dim, side in enumerate(_block_of(shape, per_block.shape)):
        if 1 < per_block.shape[dim] < shape[dim]:
            per_block = per_block.index_select(dim, torch.arange(shape[dim]) // side)
    return per_block


def _holds_something(values: torch.Tensor, counts: torch.Size) -> torch.Tensor:
    found = values != 0
    for dim, side in enumerate(_block_of(values.shape, counts)):
        if side > 1:
            found = torch.cat([block.any(dim, True) for block in found.split(side, dim)], dim)
    return found


def _copy_of(entry: Entry) -> tuple[torch.Tensor, torch.dtype]:
    with loaded(entry, CPU) as stored:
        if not isinstance(stored, torch.Tensor):
            raise ValueError(f"{entry.key} is {stored.dtype}, which cannot be dequantized")
        check_expansion(8 * stored.numel())
        return stored.to(torch.float32, copy=True), stored.dtype


def _dequantize(weight: Entry, scale: Entry, zero_point: Entry | None) -> Dequantized:
    (values, dtype), (scales, scale_dtype) = _copy_of(weight), _copy_of(scale)
    if values.numel() == 0:
        return Dequantized(values, dtype_name(dtype), 0.0, torch.zeros(()))
    shape = values.shape
    scales, rtol = _aligned(scales, shape), rounding_of(scale_dtype)
    if scale_dtype == torch.float8_e8m0fnu:  # powers of two, which are chosen and not rounded
        rtol = 0.0
    if zero_point is not None:
        values -= _spread(_aligned(_copy_of(zero_point)[0], shape), shape)
    step = 1.0
    if is_float8(dtype):
        rtol, step = rtol + rounding_of(dtype), torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    # A scale so large that it turned its whole block to zeros must not excuse that.
    errors = (
        scales.abs().nan_to_num(0, 0, 0) * (step * _HALF) * _holds_something(values, scales.shape)
    )
    values *= _spread(scales, shape)
    return Dequantized(values, dtype_name(dtype), rtol, _spread(errors + LEAST_ERROR, shape))


def _is_quantized(weight: Entry, has_zero_point: bool) -> bool:
    try:
        dtype = weight.read().dtype
    except Exception:  # the comparison reads it again, and says why it cannot
        return False
    if not isinstance(dtype, torch.dtype):
        return False
    # Without a zero point, uint8 is two packed elements.
    is_scaled_float = is_float8(dtype) and "float8" in str(dtype)
    return dtype == torch.int8 or is_scaled_float or (dtype == torch.uint8 and has_zero_point)


def attach_scales(entries: dict[str, Entry]) -> None:
    for key, weight in list(entries.items()):
        scale = next((key + suffix for suffix in _SCALES if key + suffix in entries), None)
        zero_point = entries.get(key + _ZERO_POINT)
        if scale is not None and _is_quantized(weight, zero_point is not None):
            read = functools.partial(_dequantize, weight, entries[scale], zero_point)
            entries[key] = replace(weight, dequantize=read)
            for beside in {scale, key + _ZERO_POINT} & entries.keys():
                entries[beside] = replace(entries[beside], is_scale=True)
