"""The verdicts of every backend, against fixed cases, exact arithmetic and PyTorch."""

import json
import math
import random
from pathlib import Path

import pytest
import torch
from hypothesis import given
from support import generate, reference

import torchclose
from torchclose._core.tolerance import Tolerance

CASES = json.loads((Path(__file__).parents[1] / "data" / "cases.json").read_text())


def _case_tensor(case, side):
    def number(x):
        return (
            complex(*map(float, x))
            if isinstance(x, list)
            else float(x)
            if isinstance(x, str)
            else x
        )

    dtype = getattr(torch, case[f"{side}_dtype"])
    exact = (
        torch.complex128
        if dtype.is_complex
        else torch.float64
        if dtype.is_floating_point
        else dtype
    )
    return torch.tensor([number(x) for x in case[side]], dtype=exact).to(dtype)


def _case(case):
    tolerance = Tolerance(
        float(case["rtol"]), float(case["atol"]), case["equal_nan"], case["symmetric"]
    )
    return _case_tensor(case, "a"), _case_tensor(case, "b"), tolerance


def test_the_reference_agrees_with_the_cases():
    for case in CASES:
        assert reference.mask(*_case(case)) == case["expected"], case["name"]


@pytest.mark.parametrize("copies", [1, 67], ids=["scalar", "vector"])
def test_cases(backend, copies):
    for case in CASES:
        a, b, tolerance = _case(case)
        expected = case["expected"] * copies
        a_all, b_all = (generate.take(x, list(range(len(x))) * copies) for x in (a, b))
        assert backend.isclose(a_all, b_all, tolerance).tolist() == expected, case["name"]
        assert backend.compare(a_all, b_all, tolerance).mismatches == expected.count(False), case[
            "name"
        ]
        for i, close in enumerate(case["expected"]):
            pair = generate.take(a, [i] * copies), generate.take(b, [i] * copies)
            assert backend.allclose(*pair, tolerance) == close, (case["name"], i)


@pytest.mark.parametrize("rtol", [1.0, 3e38, 3.5e38, 1e39, math.inf])
@pytest.mark.parametrize("atol", [1e-3, 0.7, 1000.1, 1e-45])  # float32 rounds 0.7 down
def test_at_a_huge_rtol_a_pair_has_one_verdict(backend, rtol, atol):
    edge = torch.tensor(atol)
    beyond = edge.nextafter(torch.tensor(math.inf))
    for x, y, close in ((edge, 0, True), (edge, 1e-45, True), (beyond, 0, False)):
        for length in (1, 15, 16, 300):
            a, b = x.repeat(length), torch.full((length,), float(y))
            for tolerance in (
                Tolerance(rtol, atol),
                Tolerance(rtol, 0, atol_tensor=torch.full((length,), atol, dtype=torch.float64)),
            ):
                assert backend.allclose(a, b, tolerance) == close
                assert backend.isclose(a, b, tolerance).tolist() == [close] * length
                found = backend.compare(a, b, tolerance)
                assert (found.close, found.tolerance_used <= 1) == (close, close)


def check_against_reference(backend, a, b, tolerance):
    mask = backend.isclose(a, b, tolerance)
    assert mask.shape == torch.broadcast_tensors(a, b)[0].shape
    got = mask.reshape(-1).tolist()
    exact = reference.mask(a, b, tolerance)
    assert got == [x if want is None else want for x, want in zip(got, exact, strict=True)]
    assert backend.allclose(a, b, tolerance) == all(got)


@pytest.mark.parametrize("extras", [False, True], ids=["plain", "mask_and_atol"])
@given(seed=generate.seeds)
def test_any_dtypes_and_layouts_match_exact_arithmetic(backend, extras, seed):
    check_against_reference(backend, *generate.random_problem(seed, extras=extras))


def test_every_pair_of_dtypes(backend):
    rng = random.Random(0)
    for a_dtype in reference.DTYPES:
        for b_dtype in reference.DTYPES:
            wild = rng.random() < 0.5
            tolerance = generate.random_tolerance(rng, extreme=wild)
            pair = generate.boundary_pair(rng, a_dtype, b_dtype, 35, tolerance, wild)
            check_against_reference(backend, *pair, tolerance)


@pytest.mark.parametrize("dtypes", [reference.DTYPES, [torch.complex64]], ids=["any", "complex64"])
@given(seed=generate.seeds)
def test_one_near_miss_among_equal_pairs_is_found(backend, dtypes, seed):
    """Such data reaches the shortcuts that pass a whole tile at once."""
    rng = random.Random(seed)
    dtype, wild = rng.choice(dtypes), rng.random() < 0.5
    tolerance = generate.random_tolerance(rng, extreme=wild)
    a, b = generate.boundary_pair(rng, dtype, dtype, 16, tolerance, wild)
    one = torch.ones(1).to(dtype)
    a, b = (torch.cat([generate.raw(x), generate.raw(one)]).view(dtype) for x in (a, b))
    for i, close in enumerate(reference.mask(a, b, tolerance)):
        if close is False:
            positions = [-1] * 130
            positions[rng.randrange(130)] = i
            assert not backend.allclose(
                generate.take(a, positions), generate.take(b, positions), tolerance
            )


@pytest.mark.parametrize("dtype", reference.DTYPES, ids=str)
def test_a_difference_in_the_lowest_bit_of_the_least_value_is_found(backend, dtype):
    zeros = torch.zeros(130 * dtype.itemsize, dtype=torch.uint8)
    least = zeros.clone()
    least[70 * dtype.itemsize] = 1
    assert not backend.allclose(least.view(dtype), zeros.view(dtype), Tolerance(0, 0))


@given(seed=generate.seeds)
def test_float32_and_float64_equal_torch_isclose_at_the_boundary(backend, seed):
    rng = random.Random(seed)
    dtype = rng.choice([torch.float32, torch.float64])
    tolerance = Tolerance(10 ** rng.uniform(-7, 0), 10 ** rng.uniform(-8, 0), rng.random() < 0.5)
    a, b = generate.boundary_pair(rng, dtype, dtype, 300, tolerance, wild=False)
    assert torch.equal(backend.isclose(a, b, tolerance), torch.isclose(a, b, *tolerance[:3]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_bound_is_not_fused(backend, dtype):
    """With rtol near 1, a is small and the error can equal the bound to the last bit."""
    b = torch.rand(1000, dtype=dtype) + 1
    tolerance = Tolerance(0.7, 0.3)
    bound = tolerance.atol + tolerance.rtol * b
    assert backend.allclose(b - bound, b, tolerance)
    assert not backend.isclose(b - bound.nextafter(bound + 1), b, tolerance).any()


@pytest.mark.parametrize("dtype", [d for d in reference.FORMATS if d.itemsize <= 2], ids=str)
def test_every_bit_pattern_is_read_as_pytorch_reads_it(backend, dtype):
    stored = torch.arange(256**dtype.itemsize).to(generate.BITS[dtype.itemsize]).view(dtype)
    for wide in (torch.float32, torch.float64):
        assert backend.allclose(stored, stored.to(wide), Tolerance(0, 0, True))


@pytest.mark.parametrize("dtype", [d for d in reference.FORMATS if d.itemsize == 1], ids=str)
def test_every_float8_beside_its_neighbours(cpu_kernels, dtype):
    """Each pair fills a tile, so that no other pair can spoil a shortcut for it."""
    bits, least = reference.FORMATS[dtype]
    step, subnormal = 2.0**-bits, 2.0 ** (least - bits)
    codes = torch.arange(256, dtype=torch.uint8)
    for rtol, atol in [
        (0, 0),
        (step, subnormal),
        (step * 0.99, subnormal),
        (step, subnormal * 0.99),
    ]:
        for shift in (0, 1, 255, 2):
            a, b = (codes + shift).view(dtype), codes.view(dtype)
            tiles = (x.view(torch.uint8)[:, None].repeat(1, 64).view(dtype) for x in (a, b))
            found = [
                bool(torchclose.allclose(x, y, rtol, atol)) for x, y in zip(*tiles, strict=True)
            ]
            assert found == reference.mask(a, b, Tolerance(rtol, atol))


@pytest.mark.parametrize("length", [1, 15, 16, 17, 64, 129, 700])
@pytest.mark.parametrize(
    "dtypes", [(torch.float32,) * 2, (torch.bfloat16, torch.float32), (torch.uint8,) * 2], ids=str
)
def test_one_bad_element_at_any_alignment(backend, dtypes, length):
    for shifts in [(0, 0), (1, 1), (3, 3), (1, 2), (4, 0)]:
        for bad in {0, 1 % length, length // 2, max(length - 5, 0), length - 1}:
            a, b = (
                torch.ones(length + n, dtype=d)[n:] for d, n in zip(dtypes, shifts, strict=True)
            )
            a[bad] = 3
            assert not backend.allclose(a, b, Tolerance(0, 1))
            assert backend.allclose(a, b, Tolerance(0, 2))
            assert (~backend.isclose(a, b, Tolerance(0, 1))).nonzero().tolist() == [[bad]]
            assert backend.compare(a, b, Tolerance(0, 1)).worst_index == (bad,)


def test_more_dimensions_than_one_launch_takes(backend):
    a = torch.zeros([2] * 18, dtype=torch.uint8)
    b = a.clone().permute(*range(17, -1, -1))
    b[(1,) * 17 + (0,)] = 1
    if hasattr(backend, "gpu"):
        backend.gpu = (2, 2, 2**31 - 1, 0)
    assert not backend.allclose(a, b, Tolerance(0, 0))


def test_a_negative_zero_tolerance_is_zero(device):
    a = torch.ones(100, device=device)
    assert torchclose.compare(a, a + 1, rtol=-0.0, atol=-0.0).tolerance_used == math.inf
