"""Seeded inputs that crowd the tolerance boundary, in every layout."""

import math
import random

import torch
from hypothesis import strategies as st

from torchclose._core.tolerance import Tolerance

from . import reference

BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SPECIAL = [0.0, -0.0, 1.0, math.inf, -math.inf, math.nan]
_ORDINARY = [0.0, 1e-8, 1e-5, 1e-3, 0.016, 0.1, 0.25, 1.0, 2.0]
_EXTREME = [5e-324, 1e-42, 2.5, 300.0, 2.0**53, 2.0**64, 3e38, 4e38, 1e300, math.inf]

seeds = st.integers(0, 2**32)


def random_tolerance(rng, extreme=True):
    pool = _ORDINARY * 3 + _EXTREME * extreme
    return Tolerance(rng.choice(pool), rng.choice(pool), rng.random() < 0.5, rng.random() < 0.5)


def _from_numbers(numbers, dtype):
    if dtype in reference.INTEGERS:
        low, high = (
            (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
        whole = (min(max(int(x), low), high) if math.isfinite(x) else high for x in numbers)
        return torch.tensor(list(whole), dtype=dtype)
    return torch.tensor(list(map(float, numbers)), dtype=torch.float64).to(dtype)


def _real_values(rng, dtype, count, wild):
    if not wild:
        scale = 10.0 ** rng.randint(-2, 1) if dtype.is_floating_point else 50
        return _from_numbers([rng.gauss(0, scale) for _ in range(count)], dtype)
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(torch.int64)
    raw = torch.tensor(list(rng.randbytes(count * dtype.itemsize)), dtype=torch.uint8)
    anything = reference.values(raw % 2 if dtype == torch.bool else raw.view(dtype))
    special = [*_SPECIAL, info.max, info.min, info.max * 0.6, getattr(info, "tiny", 4) / 4]
    return _from_numbers([rng.choice([x, x, rng.choice(special)]) for x in anything], dtype)


def _pack(rng, parts, dtype, nudge):
    """Moves values by up to `nudge` representable steps."""
    real = dtype.to_real()
    columns = [_from_numbers(part, real) for part in parts[: 2 if dtype.is_complex else 1]]
    tensor = torch.stack([column.view(BITS[real.itemsize]) for column in columns], -1)
    if dtype != torch.bool:
        steps = [rng.randint(-nudge, nudge) for _ in range(tensor.numel())]
        tensor += torch.tensor(steps, dtype=tensor.dtype).view(tensor.shape) * (tensor != 0)
    return tensor.view(dtype).view(-1)


def boundary_pair(rng, a_dtype, b_dtype, count, tolerance, wild):
    """`wild` draws from all bit patterns; without it, values are of an everyday size."""
    b_parts = [
        reference.values(_real_values(rng, b_dtype.to_real(), count, wild)) for _ in range(2)
    ]
    b = _pack(rng, b_parts, b_dtype, 0)
    a_parts = [], []
    for y in reference.values(b):
        relative = tolerance.rtol * math.hypot(y.real, y.imag)
        reach = max(tolerance.atol, relative) if tolerance.symmetric else tolerance.atol + relative
        reach *= rng.choice([0, 0.5, 1, 1, 1, 1 - 1e-12, 1 + 1e-12, 3]) * rng.choice([-1, 1])
        angle = rng.random() * 7 if a_dtype.is_complex else 0
        step = reach * math.cos(angle)
        # A float would round a large integer.
        step = (
            int(step)
            if isinstance(y, int) and a_dtype in reference.INTEGERS and abs(step) < 1e30
            else step
        )
        a_parts[0].append(rng.choice([y.real + step] * 6 + [y.real, -y.real]))
        a_parts[1].append(y.imag + reach * math.sin(angle))
    return _pack(rng, a_parts, a_dtype, rng.choice([0, 1, 1])), b


def raw(tensor):
    """As integers, which every indexing operation supports."""
    return tensor.view(BITS[tensor.itemsize]) if tensor.itemsize <= 8 else tensor


def take(tensor, positions):
    return raw(tensor)[torch.as_tensor(positions, dtype=torch.int64)].view(tensor.dtype)


def relaid(rng, tensor):
    """The same values in another order in memory, with gaps, misaligned, or behind a lazy flag."""
    dtype = tensor.dtype
    conjugate = dtype.is_complex and rng.random() < 0.3
    negative = (
        dtype.itemsize > 1 and dtype.is_signed and dtype != torch.complex32 and rng.random() < 0.15
    )
    if conjugate:
        real, imag = torch.view_as_real(tensor).unbind(-1)
        tensor = torch.view_as_complex(torch.stack([real, -imag], -1))
    tensor = -tensor if negative else tensor
    order = list(range(tensor.dim()))
    if rng.random() < 0.6:
        rng.shuffle(order)
    strides, extent = [0] * tensor.dim(), rng.choice([1, 1, 1, 2, 3])
    for dim in reversed(order):
        strides[dim] = extent
        extent *= max(tensor.shape[dim], 1) + rng.choice([0, 0, 0, 1])
    offset = rng.choice([0, 0, 1, 3])
    memory = torch.zeros(offset + extent, dtype=raw(tensor).dtype)
    view = memory.as_strided(tensor.shape, strides, offset).copy_(raw(tensor)).view(dtype)
    view = view.conj() if conjugate else view
    return torch._neg_view(view) if negative else view


def _spread_over(rng, shape, draw, dtype):
    """A tensor that broadcasts to `shape`, in any layout; often with one value for each row."""
    own = [rng.choice([size, size, 1]) for size in shape][rng.choice([0, 0, 0, 1]) :]
    own = [*shape[:-1], 1] if shape and rng.random() < 0.4 else own
    tensor = _from_numbers([draw() for _ in range(math.prod(own))], dtype).view(own)
    return relaid(rng, tensor) if rng.random() < 0.5 else tensor


def with_mask_and_atol(rng, tolerance, shape, wild):
    """Gives the tolerance one of the two, or both. Most entries keep the pairs at the boundary."""
    has_mask, has_atol = rng.choice([(True, False), (False, True), (True, True)])
    if has_mask:
        share = rng.choice([0.1, 0.5, 0.9])
        mask = _spread_over(rng, shape, lambda: rng.random() < share, torch.bool)
        tolerance = tolerance._replace(mask=mask)
    if has_atol:
        pool = [tolerance.atol] * 20 + _ORDINARY + [math.inf, -0.0] + _EXTREME * wild
        pool += [math.nan, -1.0, -5e-324, -math.inf] * (rng.random() < 0.3)
        dtype = rng.choice([*reference.FORMATS, *[torch.float32, torch.float64] * 4])
        entries = _spread_over(rng, shape, lambda: rng.choice(pool), dtype)
        tolerance = tolerance._replace(atol=rng.choice([0.0, 1e9]), atol_tensor=entries)
    return tolerance


def random_problem(seed, dtypes=None, wild=None, extras=False):
    """Two operands that broadcast, in any layouts, and a rule; `extras` adds a mask or an atol."""
    rng = random.Random(seed)
    if dtypes is None:
        dtypes = [rng.choice(reference.DTYPES + [torch.float32, torch.bfloat16] * 4)] * 2
        if rng.random() < 0.4:
            dtypes[rng.randrange(2)] = rng.choice(reference.DTYPES + [torch.float32] * 6)
    wild = rng.random() < 0.4 if wild is None else wild
    tolerance = random_tolerance(rng, extreme=wild)
    shape = rng.choice(
        [(), (1,), (5,), (150,), (263,), (70, 3), (17, 19), (2, 67), (3, 4, 5, 2), (4, 0)]
        + [(5, 32), (3, 41), (4, 64), (2, 2, 70)] * extras
    )
    pair = boundary_pair(rng, *dtypes, max(math.prod(shape), 1), tolerance, wild)
    operands = [x[: math.prod(shape)].view(shape) for x in pair]
    if shape and rng.random() < 0.25:
        side, dim = rng.randrange(2), rng.randrange(len(shape))
        if shape[dim]:
            operands[side] = operands[side][0] if dim == 0 else operands[side].narrow(dim, 0, 1)
    if extras:
        shape = torch.broadcast_tensors(*operands)[0].shape
        tolerance = with_mask_and_atol(rng, tolerance, shape, wild)
    return *(relaid(rng, x) if rng.random() < 0.6 else x for x in operands), tolerance
