"""The statistics of every backend, against exact arithmetic."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given
from support import generate, reference

import torchclose
from torchclose._core.indexing import ravel
from torchclose._core.tolerance import Tolerance


def assert_ratio(got, exact, kind):
    """Ratios are computed in the arithmetic type, whose range they may leave."""
    info = torch.finfo(torch.float32 if kind == torch.float32 else torch.float64)
    exact = reference.as_float(exact)
    assert (
        got == pytest.approx(exact, rel=8 * info.eps, abs=info.tiny)
        or min(got, exact) > info.max * 0.99
    )


@pytest.mark.parametrize("extras", [False, True], ids=["plain", "mask_and_atol"])
@given(seed=generate.seeds)
def test_figures_match_exact_arithmetic(backend, extras, seed):
    a, b, tolerance = generate.random_problem(seed, extras=extras)
    kind = reference.arithmetic(a.dtype, b.dtype)
    found, exact = backend.compare(a, b, tolerance), reference.statistics(a, b, tolerance)
    mask = backend.isclose(a, b, tolerance)
    misses = {i for i, close in enumerate(mask.reshape(-1).tolist()) if not close}

    assert (found.close, found.numel, found.mismatches) == (not misses, exact["numel"], len(misses))
    assert found.nonfinite_mismatches == len(misses - exact["used"].keys())
    assert (found.tolerance_used > 1) == (found.mismatches > found.nonfinite_mismatches)
    assert found.max_ulp == exact["max_ulp"]
    assert (found.worst_index is None) == (not exact["used"])
    if kind == "integer":
        assert type(found.max_abs_error) is int
        assert found.max_abs_error == exact["max_abs_error"]
    error = reference.as_float(exact["max_abs_error"])
    # Under an infinite bound, an error may be rounded to float32 or not.
    owns = [own for *_, own in reference.selected_pairs(a, b, tolerance).values()]
    rounds = kind == torch.float32 and any(math.inf in (own.rtol, own.atol) for own in owns)
    assert found.max_abs_error == pytest.approx(error, rel=1e-7 if rounds else 1e-15, abs=1e-322)
    # A subnormal modulus or bound has too few bits for a ratio to mean much.
    if kind != "complex" or all(
        not 0 < abs(x.real) < 1e-290 and not 0 < abs(x.imag) < 1e-290
        for t in (a, b)
        for x in reference.values(t)
    ):
        assert_ratio(found.max_rel_error, exact["max_rel_error"], kind)
        assert found.relative_l2 == pytest.approx(
            reference.as_float(exact["relative_l2"]), rel=1e-6, abs=1e-300
        )
        assert found.cosine == pytest.approx(float(exact["cosine"]), abs=1e-6)
        # A bound beyond the range of float64 counts as infinite, so a pair uses none of it.
        overflows = tolerance.rtol == 1e300 and found.tolerance_used < 1e-290
        if exact["used"] and tolerance.rtol != 5e-324 and not overflows:
            assert_ratio(found.tolerance_used, max(exact["used"].values()), kind)
            assert_ratio(
                found.tolerance_used, exact["used"][ravel(found.worst_index, mask.shape)], kind
            )


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16], ids=str)
def test_figures_of_ordinary_noise(backend, dtype, symmetric):
    """With no extreme value to divert them, these pairs stay on each backend's fastest path."""
    b = (torch.rand(700) + 0.5).to(dtype)
    a = b * (1 + torch.randn(700) / 100).to(dtype)
    # The early pairs settle required_atol, and then a late one is the worst.
    a[:64], b[:64] = 110, 100
    a[555], b[555] = 0.75, 0.25
    tolerance = Tolerance(0.01, 0.001, symmetric=symmetric)
    found, exact = backend.compare(a, b, tolerance), reference.statistics(a, b, tolerance)
    assert found.mismatches == sum(used > 1 for used in exact["used"].values())
    assert (found.worst_index, found.max_ulp) == ((555,), exact["max_ulp"])
    assert found.tolerance_used == pytest.approx(float(exact["used"][555]))
    for name in ("max_abs_error", "max_rel_error", "relative_l2", "cosine"):
        assert getattr(found, name) == pytest.approx(float(exact[name])), name


@pytest.mark.parametrize("extras", [False, True], ids=["plain", "mask_and_atol"])
@given(seed=generate.seeds)
def test_required_atol_is_the_smallest_that_passes(backend, extras, seed):
    a, b, tolerance = generate.random_problem(seed, extras=extras)
    found = backend.compare(a, b, tolerance)
    tolerance = tolerance._replace(atol_tensor=None)
    nonfinite = backend.compare(a, b, tolerance).nonfinite_mismatches

    def finite_mismatches(atol):
        mask = backend.isclose(a, b, tolerance._replace(atol=atol))
        return int((~mask).sum()) - nonfinite

    assert finite_mismatches(found.required_atol) == 0
    if found.required_atol > 0:
        in_float32 = reference.arithmetic(a.dtype, b.dtype) == torch.float32
        in_float32 &= found.required_atol <= torch.finfo(torch.float32).max
        atol = torch.tensor(
            found.required_atol, dtype=torch.float32 if in_float32 else torch.float64
        )
        assert finite_mismatches(atol.nextafter(torch.zeros_like(atol)).item()) > 0


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0), (0, 2, 1)])
def test_the_lowest_index_wins_a_tie_whatever_the_strides(backend, order):
    a = torch.empty_permuted((5, 30, 70), order).fill_(1)
    b = torch.ones_like(a)
    assert backend.compare(a, b, Tolerance(0, 1)).worst_index == (0, 0, 0)
    for index in [(4, 0, 0), (2, 29, 1), (2, 3, 69), (2, 4, 0), (3, 0, 0)]:
        a[index] = 5
    assert backend.compare(a, b, Tolerance(0, 1)).worst_index == (2, 3, 69)
    assert backend.compare(b.contiguous(), a, Tolerance(0, 1)).worst_index == (2, 3, 69)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64], ids=str)
def test_a_ratio_that_barely_exceeds_those_of_earlier_tiles(cpu_kernels, dtype):
    for reach in (0.2, 1 / 3, 0.7):
        b = (torch.rand(30_000) + 1).to(dtype)
        a = b * (1 + reach)
        x, y = (t.to(reference.arithmetic(dtype, dtype)) for t in (a, b))
        used = (x - y) / (1e-9 + 0.3 * y)
        found = torchclose.compare(a, b, rtol=0.3, atol=1e-9)
        assert (found.max_rel_error, found.tolerance_used) == (((x - y) / y).max(), used.max())
        assert found.worst_index == (used.argmax(),)


def test_a_ratio_of_subnormals_in_a_late_tile(cpu_kernels):
    a, b = torch.full((9000,), 1.99), torch.ones(9000)
    a[-40], b[-40] = 2.0**-148, 2.0**-149
    assert torchclose.compare(a, b).max_rel_error == 1


def test_huge_errors_and_an_infinite_rtol_in_many_tiles(cpu_kernels):
    a, b = torch.full((9000,), 3.0), torch.ones(9000)
    a[5], a[5000], a[8000], b[8500] = 2.0**100, 2.0**101, -(2.0**127), 0
    assert torchclose.compare(a[:7000], b[:7000], rtol=0).required_atol == 2.0**101
    assert torchclose.compare(a, b, rtol=0).required_atol == 2.0**127
    found = torchclose.compare(a, b, rtol=math.inf, atol=1)
    assert (found.mismatches, found.worst_index, found.tolerance_used) == (1, (8500,), 3)


def test_one_nan_hides_nothing(backend):
    a, b = torch.ones(500), torch.ones(500)
    a[0], a[7], b[9], a[400] = math.nan, math.inf, -math.inf, 1.5
    found = backend.compare(a, b, Tolerance(0, 0.125))
    assert (found.mismatches, found.nonfinite_mismatches) == (4, 3)
    assert (found.max_abs_error, found.tolerance_used, found.worst_index) == (0.5, 4, (400,))
    assert found.relative_l2 == pytest.approx(0.5 / math.sqrt(497))


@pytest.mark.parametrize("copies", [1, 64])
def test_steps_of_a_format_without_a_mantissa(backend, copies):
    def steps(code, other):
        a = torch.full((copies,), code, dtype=torch.uint8).view(torch.float8_e8m0fnu)
        return backend.compare(a, other(a), Tolerance(0, 0)).max_ulp

    assert steps(0, lambda a: (a.view(torch.uint8) + 130).view(a.dtype)) == 130
    # Code 127 is 1. A tie goes to the even code, which is 128 from either side.
    assert steps(127, lambda a: a.float() * 1.5) == steps(127, lambda a: a.float() * 3) == 1


def test_integer_errors_are_exact(backend):
    top, bottom = torch.tensor([2**63 - 1, 5]), torch.tensor([-(2**63), 5])
    assert backend.compare(top, bottom, Tolerance(0, 0)).max_abs_error == 2**64 - 1
    unsigned = torch.tensor([2**64 - 1, 2**64 - 2], dtype=torch.uint64)
    assert backend.compare(unsigned, bottom[:1], Tolerance(0, 0)).max_ulp == 2**64 - 1 + 2**63


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (torch.float32, 2.0**100),
        (torch.float32, 2.0**-100),
        (torch.float64, 2.0**1020),
        (torch.float64, 2.0**-1000),
    ],
)
def test_sums_neither_overflow_nor_underflow(backend, dtype, size):
    b = torch.tensor([3.0, 4.0] * 200, dtype=dtype) * size
    found = backend.compare(b.flip(0), b, Tolerance(0, 0))
    assert found.relative_l2 == pytest.approx(math.sqrt(2) / 5, rel=1e-12)
    assert found.cosine == pytest.approx(24 / 25, rel=1e-12)


def test_sums_keep_small_errors_beside_a_large_one(device):
    b = torch.ones(1 << 24, device=device)
    a = b + 2.0**-13
    a[0] = 2
    found = torchclose.compare(a, b)
    assert found.relative_l2 == pytest.approx(
        math.sqrt((1 + (2**24 - 1) * 2.0**-26) / 2**24), rel=1e-6
    )


def test_cosine_is_precise_near_one(device):
    b = torch.randn(100_000, device=device)
    a = b + 1e-5 * torch.randn_like(b)
    exact = torch.nn.functional.cosine_similarity(a.double(), b.double(), dim=0).item()
    assert 1 - torchclose.compare(a, b).cosine == pytest.approx(1 - exact, rel=1e-3, abs=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int32])
def test_results_do_not_depend_on_the_thread_count(dtype):
    a, b = (torch.randn(1237, 811).mul(100).to(dtype) for _ in range(2))
    before, results = torch.get_num_threads(), set()
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.add((torchclose.compare(a, b), torchclose.compare(a.T, b.T.contiguous())))
    torch.set_num_threads(before)
    assert len(results) == 1


def test_a_comparison_is_a_plain_immutable_value():
    found = torchclose.compare(
        torch.tensor([[1.0, 2.5]]), torch.tensor([1.0, 2.0]), atol=0.25, rtol=0
    )
    assert not found
    assert str(found).splitlines()[:2] == [
        "not close: 1 of 2 elements",
        "  tolerance used  2 at (0, 1)",
    ]
    assert not any(isinstance(x, torch.Tensor) for x in vars(found).values())
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.close = True


def test_default_tolerances_are_those_of_assert_close():
    one = torch.ones(1)
    assert torchclose.compare(one.bfloat16() + 2**-6, one)
    assert not torchclose.compare(one + 2**-6, one)
    assert torchclose.compare(one + 1e-5, one).tolerance_used == pytest.approx(
        1e-5 / 1.13e-5, rel=0.01
    )
    assert not torchclose.compare(torch.tensor([10**9 + 1]), torch.tensor([10**9]))
    with pytest.raises(TypeError, match="`expected` to be a tensor, but got list"):
        torchclose.compare(one, [1.0])


@pytest.mark.parametrize("dtype", [d for d in reference.FORMATS if d.itemsize == 1], ids=str)
@pytest.mark.parametrize("wide", [torch.bfloat16, torch.float32], ids=str)
def test_float8_against_a_wider_dtype_is_allowed_its_rounding(dtype, wide):
    exact = torch.logspace(-7, 2, 999).to(wide)
    assert torchclose.compare(exact.to(dtype), exact) and torchclose.compare(exact, exact.to(dtype))
    assert not torchclose.compare(exact.to(dtype), exact * 3)
    assert not torchclose.compare(exact.to(dtype), (exact * 1.1).to(dtype))


def test_the_operator_packs_its_results_in_the_documented_order(device):
    a, b = torch.tensor([[4.0, 2.0, math.nan], [4.0, 1.0, 0.0]], device=device)
    counts, figures = torch.ops.torchclose.compare(a, b, 0.0, 0.25)
    assert counts.device == figures.device == a.device
    assert counts.tolist() == [3, 2, 1, 1, 2**23, 0]
    assert figures.tolist() == pytest.approx([1, 1, 4, 1, 17**-0.5, 18 / math.sqrt(20 * 17)])
