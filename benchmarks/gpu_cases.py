"""What the GPU's table times: our call and PyTorch's, on operands of `size` bytes each."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from cases import Pair, close_pair

import torchclose

ops = torch.ops.torchclose
TOLERANCE = {"rtol": 0.02, "atol": 1e-5}
_FLOAT8_TOLERANCE = {"rtol": 0.25, "atol": 0.002}
_CONTIGUOUS = [
    *("float32", "bfloat16", "float16", "float64", "float8_e4m3fn", "float8_e5m2"),
    *("bool", "uint8", "int8", "int16", "int32", "int64", "complex64", "complex128"),
]


@dataclass(frozen=True)
class Race:
    ours: Callable[[], object]
    theirs: Callable[[], object]
    operands: tuple[torch.Tensor, ...]  # for the kernel that only reads


@dataclass(frozen=True)
class Case:
    name: str
    make: Callable[[], Race]
    share: float | None = None  # the target on an H100, as a share of the reading kernel's speed
    lead: float | None = None  # and as a lead over PyTorch


def pair_of(name: str, size: int, device: str) -> Pair:
    dtype = getattr(torch, name)
    if dtype in (torch.bool, torch.int8):  # which cannot hold the values of close_pair
        b = torch.randint(2, (size,), dtype=torch.uint8, device=device).view(dtype)
        return b.clone(), b
    return close_pair(dtype, size // dtype.itemsize, device)


def _is_float8(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize == 1


def _tolerance(a: torch.Tensor) -> dict[str, float]:
    return _FLOAT8_TOLERANCE if _is_float8(a) else TOLERANCE


def _for_torch(a: torch.Tensor, b: torch.Tensor) -> Pair:
    """PyTorch takes neither float8 nor two dtypes, so its users pay for a conversion."""
    dtype = torch.float16 if _is_float8(b) else b.dtype
    return a.to(dtype), b.to(dtype)


def _allclose(a: torch.Tensor, b: torch.Tensor, is_close: bool = True) -> Race:
    ours = partial(ops.allclose, a, b, **_tolerance(a))
    assert bool(ours()) == is_close
    return Race(ours, lambda: torch.allclose(*_for_torch(a, b), **_tolerance(a)), (a, b))


def _isclose(a: torch.Tensor, b: torch.Tensor) -> Race:
    ours, theirs = (partial(f, a, b, **TOLERANCE) for f in (ops.isclose, torch.isclose))
    return Race(ours, theirs, (a, b))


def _compare(a: torch.Tensor, b: torch.Tensor) -> Race:
    def count_and_largest_error() -> object:
        x, y = _for_torch(a, b)
        return torch.isclose(x, y, **_tolerance(a)).count_nonzero(), (x - y).abs().max()

    return Race(partial(ops.compare, a, b, **_tolerance(a)), count_and_largest_error, (a, b))


def _as_matrix(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(2 ** (int(math.log2(len(tensor))) // 2), -1)


def _transposed(a: torch.Tensor, b: torch.Tensor) -> Race:
    return _allclose(_as_matrix(a), _as_matrix(b).T.contiguous().T)


def _masked(a: torch.Tensor, b: torch.Tensor) -> Race:
    mask = torch.rand_like(a) < 0.9
    a = a.where(mask, math.nan)
    ours = partial(ops.allclose, a, b, **TOLERANCE, mask=mask)
    assert ours()
    return Race(ours, lambda: (torch.isclose(a, b, **TOLERANCE) | ~mask).all(), (a, b, mask))


def _mismatch(position: int, a: torch.Tensor, b: torch.Tensor) -> Race:
    a[position] += 1
    return _allclose(a, b, is_close=False)


def _failing(a: torch.Tensor, b: torch.Tensor) -> Race:
    a, b = _as_matrix(a), _as_matrix(b)
    a[64:128, 128:192] = 0

    def fail(assert_close: Callable[..., None]) -> str:
        try:
            assert_close(a, b, **TOLERANCE)
        except AssertionError as error:
            return str(error)
        raise RuntimeError("a wrong tile passed")

    return Race(*(partial(fail, each.testing.assert_close) for each in (torchclose, torch)), (a, b))


def _with_baseline(a: torch.Tensor, b: torch.Tensor) -> Race:
    a, b, baseline = map(_as_matrix, (a, b, a.clone()))
    ours = partial(torchclose.testing.assert_close, a, b, baseline=baseline)
    return Race(
        ours, lambda: (a - b).abs().max() <= 2 * (baseline - b).abs().max(), (a, b, baseline)
    )


def _state_dict(a: torch.Tensor, b: torch.Tensor) -> Race:
    trees = [{f"layer{i}": part for i, part in enumerate(x.chunk(256))} for x in (a, b)]
    calls = (
        partial(each.testing.assert_close, *trees, **TOLERANCE) for each in (torchclose, torch)
    )
    return Race(*calls, (a, b))


def cases(size: int, device: str) -> Iterator[Case]:
    def case(name: str, dtype: str, race: Callable[..., Race], **target: float | None) -> Case:
        return Case(f"{name}, {dtype}", lambda: race(*pair_of(dtype, size, device)), **target)

    for dtype in _CONTIGUOUS:
        lead = 8 if dtype in ("float32", "bfloat16", "float16") else None
        yield case("allclose", dtype, _allclose, share=0.95, lead=lead)
    for dtype in ("float32", "bfloat16"):
        yield case("isclose", dtype, _isclose)
        yield case("compare", dtype, _compare, share=0.8)
        yield case("allclose, one operand transposed", dtype, _transposed, share=0.7)
        yield case("a failing assert_close", dtype, _failing, lead=1)
        yield case("assert_close with a baseline", dtype, _with_baseline)
    for dtype in ("float16", "float8_e4m3fn", "int32", "complex64"):
        yield case("compare", dtype, _compare)
    yield case("allclose against bfloat16", "float32", lambda a, b: _allclose(a.bfloat16(), b))
    yield case("allclose, every second element", "float32", lambda a, b: _allclose(a[::2], b[::2]))
    yield case("allclose with a mask", "float32", _masked)
    yield case("allclose, a mismatch at the start", "float32", partial(_mismatch, 0))
    yield case("allclose, a mismatch at the end", "float32", partial(_mismatch, -1))
    yield case("assert_close on a state dict of 256 tensors", "bfloat16", _state_dict)
