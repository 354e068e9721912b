"""The inputs. All are close, and none is bit-identical to its reference."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from torchclose import _native

LARGE_BYTES = 256 << 20

Pair = tuple[torch.Tensor, torch.Tensor]


def close_pair(dtype: torch.dtype, count: int | None = None, device: str = "cpu") -> Pair:
    """Values one step of the dtype apart, or for integers, 1 apart."""
    count = count or LARGE_BYTES // dtype.itemsize
    torch.manual_seed(0)
    if dtype.is_complex:
        a, b = close_pair(dtype.to_real(), 2 * count, device)
        return a.view(dtype), b.view(dtype)
    if not dtype.is_floating_point:
        b = torch.randint(100, 200, (count,), dtype=dtype, device=device)
        return b + 1, b
    # A short random pattern, repeated: drawing it all would take longer than the benchmark.
    values = torch.randn(min(count, 1_000_003), device=device).to(dtype)
    b = values.repeat(math.ceil(count / len(values)))[:count]
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
    return (b.view(bits) ^ 1).view(dtype), b


@contextmanager
def instruction_set(name: str | None) -> Iterator[None]:
    before = _native.instruction_set()
    _native.force_instruction_set(name or before)
    yield
    _native.force_instruction_set(before)


@dataclass(frozen=True)
class Case:
    name: str
    make: Callable[[int], Pair]  # from about how many elements it should have
    large: int = LARGE_BYTES // 4  # the count at which the wider operand has 256 MiB
    rtol: float = 0.02
    atol: float = 1e-5
    equal_nan: bool = False
    symmetric: bool = False
    instruction_set: str | None = None


def rounded_pair(coarse: torch.dtype, fine: torch.dtype, count: int | None = None) -> Pair:
    """A reference in the finer dtype, and before it the same values in the coarser."""
    b = close_pair(fine, count)[1]
    return b.to(coarse), b


def _half_filled(value: float, count: int) -> Pair:
    a, b = close_pair(torch.float32, count)
    chosen = torch.rand(count) < 0.5
    return a.masked_fill_(chosen, value), b.masked_fill_(chosen, value)


def _channels_last(count: int) -> Pair:
    side = min(64, 2 ** (count.bit_length() // 4))
    a, b = (
        x.view(-1, side, side, side).permute(0, 3, 1, 2) for x in close_pair(torch.float32, count)
    )
    return a, b


def _transposed(count: int) -> Pair:
    a, b = (x.view(math.isqrt(count), -1) for x in close_pair(torch.float32, count))
    return a, b.T.contiguous().T


def _broadcast(count: int) -> Pair:
    a, b = close_pair(torch.float32, count // 3)
    return a[:, None].repeat(1, 3), b[:, None]


def _every_second(count: int) -> Pair:
    a, b = close_pair(torch.float32, count)
    return a[::2], b[::2]


def _plain(name: str, suffix: str = "", **options: Any) -> Case:
    dtype = getattr(torch, name)
    large = LARGE_BYTES // dtype.itemsize
    return Case(name + suffix, partial(close_pair, dtype), large, **options)


FLOATS = ("float32", "float64", "bfloat16", "float16")

CASES = [
    *(_plain(name) for name in FLOATS),
    *(_plain(name, ", symmetric", symmetric=True) for name in FLOATS),
    *(_plain(name, ", AVX2 forced", instruction_set="avx2") for name in FLOATS),
    Case("bfloat16 against float32", partial(rounded_pair, torch.bfloat16, torch.float32)),
    Case("half the values -inf", partial(_half_filled, -math.inf)),
    Case("half NaN, `equal_nan`", partial(_half_filled, math.nan), equal_nan=True),
    Case("both channels-last", _channels_last),
    *(_plain(name) for name in ("int32", "int64", "complex64", "complex128")),
    *(_plain(name, rtol=0.25, atol=0.002) for name in ("float8_e4m3fn", "float8_e5m2")),
    _plain("uint8"),
    Case("one operand transposed", _transposed),
    Case("broadcast last dimension of 3", _broadcast),
    Case("every second element", _every_second),
]
