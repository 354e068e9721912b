"""The rule and the statistics in exact arithmetic, written from docs/reference.md."""

import cmath
import math
from fractions import Fraction

import torch

INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int16]
INTEGERS += [torch.uint32, torch.int32, torch.uint64, torch.int64]
# Mantissa bits, and the exponent of the smallest normal value.
FORMATS = {
    torch.float8_e8m0fnu: (0, -126),
    torch.float8_e5m2: (2, -14),
    torch.float8_e5m2fnuz: (2, -15),
    torch.float8_e4m3fn: (3, -6),
    torch.float8_e4m3fnuz: (3, -7),
    torch.bfloat16: (7, -126),
    torch.float16: (10, -14),
    torch.float32: (23, -126),
    torch.float64: (52, -1022),
}
COMPLEX = [torch.complex32, torch.complex64, torch.complex128]
DTYPES = [*INTEGERS, *FORMATS, *COMPLEX]


def values(tensor):
    """Python numbers, by PyTorch's own conversions."""
    if tensor.dtype not in INTEGERS:
        tensor = tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
    return tensor.resolve_conj().resolve_neg().reshape(-1).tolist()


def arithmetic(a_dtype, b_dtype):
    dtypes = {a_dtype, b_dtype}
    if dtypes & set(COMPLEX):
        return "complex"
    if dtypes <= set(INTEGERS):
        return "integer"
    return torch.float64 if dtypes & {*INTEGERS, torch.float64} else torch.float32


def _binade(size, dtype):
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= Fraction(2) ** exponent > size
    return max(exponent, FORMATS[dtype][1]) if size else FORMATS[dtype][1]


def rounded(size, dtype):
    """To nearest, ties to even, for a size that is not negative."""
    if size == math.inf:
        return size
    bits, least = FORMATS[dtype]
    step = Fraction(2) ** (_binade(Fraction(size), dtype) - bits)
    result = round(Fraction(size) / step) * step
    return result if result < 2 ** (2 - least) else math.inf


def ordinal(x, dtype):
    bits, least = FORMATS[dtype]
    size = abs(Fraction(x))
    binade = _binade(size, dtype)
    steps = round((binade - least) * 2**bits + size / Fraction(2) ** (binade - bits))
    return -steps if x < 0 else steps


def _exact(x):
    return x if x == math.inf else Fraction(x)


def square_root(x):
    return Fraction(math.isqrt(x.numerator * x.denominator << 400), x.denominator << 200)


def parts(x):
    return Fraction(x.real), Fraction(x.imag)


def _bound(scale, tolerance, fit=_exact):
    rtol, atol = fit(tolerance.rtol), fit(tolerance.atol)
    relative = 0 if scale == 0 else math.inf if rtol == math.inf else fit(rtol * scale)
    if math.inf in (atol, relative):
        return math.inf
    return max(atol, relative) if tolerance.symmetric else fit(atol + relative)


def measure(a, b, kind, tolerance):
    """A finite pair's error, scale and bound, and whether the rule fixes their every bit."""
    if kind != "integer":
        a, b = (complex(x) if kind == "complex" else float(x) for x in (a, b))
    (a_real, a_imag), (b_real, b_imag) = parts(a), parts(b)
    error = square_root((a_real - b_real) ** 2 + (a_imag - b_imag) ** 2)
    sizes = square_root(a_real**2 + a_imag**2), square_root(b_real**2 + b_imag**2)
    scale = max(sizes) if tolerance.symmetric else sizes[1]
    if kind == "integer":
        scale = rounded(scale, torch.float64)
        return error, scale, _bound(scale, tolerance, lambda x: rounded(x, torch.float64)), True
    if kind != "complex":
        bound = _bound(scale, tolerance, lambda x: rounded(x, kind))
        if math.inf not in (bound, rounded(error, kind), rounded(tolerance.rtol, kind)):
            return rounded(error, kind), scale, bound, True
        atol = rounded(tolerance.atol, kind)
        if kind == torch.float32 and rounded(tolerance.rtol, kind) == math.inf != atol:
            tolerance = tolerance._replace(atol=atol)
    return error, scale, _bound(scale, tolerance), False


def is_finite(a, b):
    return cmath.isfinite(a) and cmath.isfinite(b)


def is_close(a, b, kind, tolerance):
    """None where the true answer lies within float64's rounding of the boundary."""
    if cmath.isnan(a) or cmath.isnan(b):
        return tolerance.equal_nan and cmath.isnan(a) and cmath.isnan(b)
    if not is_finite(a, b) or a == b:
        return a == b
    error, _, bound, is_exact = measure(a, b, kind, tolerance)
    if bound == math.inf:
        return True
    if not is_exact and abs(error - bound) <= error / 2**49 + Fraction(1, 2**1072):
        return None
    return error <= bound


def selected_pairs(a, b, tolerance):
    """By position, both values and their own tolerance, for the pairs that the mask selects."""
    a, b = torch.broadcast_tensors(a, b)

    def spread(tensor, default):
        return [default] * a.numel() if tensor is None else values(tensor.expand(a.shape))

    atols, selected = spread(tolerance.atol_tensor, tolerance.atol), spread(tolerance.mask, True)
    return {
        i: (x, y, tolerance._replace(atol=atols[i]))
        for i, (x, y) in enumerate(zip(values(a), values(b), strict=True))
        if selected[i]
    }


def mask(a, b, tolerance):
    kind = arithmetic(a.dtype, b.dtype)
    verdicts = [True] * torch.broadcast_tensors(a, b)[0].numel()
    for i, (x, y, own) in selected_pairs(a, b, tolerance).items():
        verdicts[i] = own.atol >= 0 and is_close(x, y, kind, own)
    return verdicts


def as_float(x):
    return float(rounded(x, torch.float64))


def _ratio(error, limit):
    return 0 if error == 0 or limit == math.inf else math.inf if limit == 0 else error / limit


def statistics(a, b, tolerance):
    """`used` holds each finite pair's share of its bound, by position."""
    kind = arithmetic(a.dtype, b.dtype)
    pairs = selected_pairs(a, b, tolerance)
    finite = {i: (x, y) for i, (x, y, _) in pairs.items() if is_finite(x, y)}
    invalid = {i for i, (_, _, own) in pairs.items() if not own.atol >= 0}
    gaps = {
        i: measure(x, y, kind, tolerance if i in invalid else pairs[i][2])
        for i, (x, y) in finite.items()
    }
    max_error = max((gap[0] for gap in gaps.values()), default=0)
    convert = int if kind == "integer" else complex
    flat = [
        p
        for x, y in finite.values()
        for p in zip(parts(convert(x)), parts(convert(y)), strict=True)
    ]
    if kind == "integer":
        max_ulp = max_error
    else:
        real = [dtype.to_real() for dtype in (a.dtype, b.dtype) if dtype not in INTEGERS]
        coarser = min(real, key=lambda dtype: (FORMATS[dtype][0], -FORMATS[dtype][1]))
        max_ulp = max((abs(ordinal(x, coarser) - ordinal(y, coarser)) for x, y in flat), default=0)
    errors = square_root(sum(((x - y) ** 2 for x, y in flat), Fraction(0)))
    norms = [square_root(sum((pair[side] ** 2 for pair in flat), Fraction(0))) for side in (0, 1)]
    dot = sum(x * y for x, y in flat)
    return {
        "numel": len(pairs),
        "max_abs_error": max_error,
        "max_rel_error": max((_ratio(*gap[:2]) for gap in gaps.values()), default=0),
        "used": {
            i: math.inf if i in invalid else _ratio(gap[0], gap[2]) for i, gap in gaps.items()
        },
        "max_ulp": max_ulp,
        "relative_l2": _ratio(errors, norms[1]),
        "cosine": 1 if errors == 0 else 0 if 0 in norms else dot / (norms[0] * norms[1]),
    }
