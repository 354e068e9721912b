"""Where and why: bugs planted amid normal rounding noise, and what is said of them."""

import math
import re

import pytest
import torch
from support.planted import LOCAL_KINDS, WHOLE_KINDS, Planter, operator_calls, plain_noise, planted

import torchclose
from torchclose import explain
from torchclose._core.tolerance import Tolerance
from torchclose.testing import assert_almost_equal, assert_close

TOLERANCES = {"rtol": 1.6e-2, "atol": 0.02}


def matmul(rows=256, columns=256, device="cpu"):
    """A right bfloat16 result, and a float32 reference."""
    x, y = torch.randn(rows, 64).bfloat16(), torch.randn(64, columns).bfloat16()
    expected = (x.float() @ y.float()).to(device)
    return expected.bfloat16(), expected


def findings(actual, expected, **options):
    text = str(explain(actual, expected, **(TOLERANCES | options)))
    return [line for line in text.splitlines() if line.startswith(("Where", "What"))]


def mismatches(actual, expected):
    return int((~torch.isclose(actual.float(), expected, **TOLERANCES)).sum())


def test_close_tensors_have_no_findings():
    explanation = explain(*matmul(), **TOLERANCES)
    assert explanation
    assert (explanation.regions, explanation.causes) == ((), ())
    assert str(explanation) == "close: all 65536 elements"


def test_a_tile_that_is_added_twice_amid_strays(device):
    actual, expected = matmul(device=device)
    actual[64:128, 128:192] *= 2
    inside = mismatches(actual, expected)
    actual[3, 7] = actual[200, 100] = 99
    explanation = explain(actual, expected, **TOLERANCES)
    assert not explanation
    assert explanation.comparison.mismatches == inside + 2
    assert explanation.regions == ((slice(64, 128), slice(128, 192)),)
    assert explanation.causes == (
        torchclose.Cause("factor", (), 2, "actual is 2 times expected there"),
    )
    assert str(explanation).splitlines()[-2:] == [
        f"Where: [64:128, 128:192]: over 99% full, with {inside} of the {inside + 2} mismatches.",
        "What: actual is 2 times expected there.",
    ]


@pytest.mark.parametrize(
    ("region", "text"),
    [
        ((slice(None), [1, 3, 4, 6]), "heads 1, 3, 4, 6"),
        ((1, ..., slice(8, 24)), "batch 1, d 8:24"),
        ((..., slice(3, None, 4)), "d 3 mod 4"),
        ((..., slice(1, None), slice(None)), "everything but seq 0"),
        ((..., slice(96, None), slice(None)), "seq 96:100, at the edge"),
    ],
)
def test_places_use_the_names_of_dimensions(region, text):
    expected = torch.rand(2, 8, 100, 64) + 1
    actual = expected.clone()
    actual[region] = 0
    count = actual[region].numel()
    assert findings(actual, expected, dims=("batch", "head", "seq", "d")) == [
        f"Where: {text}: 100% full, with all {count} mismatches.",
        "What: actual is zero at every mismatch there.",
    ]


def test_a_triangle():
    expected = torch.rand(3, 50, 50) + 1
    assert findings(expected.tril(), expected) == [
        "Where: the triangle above the diagonal of dimensions 1 and 2: 100% full, "
        "with all 3675 mismatches.",
        "What: actual is zero at every mismatch there.",
    ]


def test_gross_errors_are_located_apart_from_marginal_ones():
    actual, expected = matmul()
    actual[32:48, 64:96] += 40
    explanation = explain(actual, expected, rtol=1e-4, atol=0)
    assert explanation.comparison.mismatches > 60_000
    assert explanation.regions == ((slice(32, 48), slice(64, 96)),)
    assert (explanation.causes[0].kind, explanation.causes[0].value) == ("offset", 40)


def test_a_right_result_under_too_tight_a_tolerance(device):
    actual, expected = matmul(device=device)
    assert findings(actual, expected, rtol=1e-5, atol=1e-5) == [
        "What: the mismatches are within the rounding of bfloat16: the tolerance is too tight."
    ]


def test_a_suggested_tolerance_passes_and_zeros_would_not():
    suggested = 0
    for seed in range(60):
        case = Planter(seed).case(("rounding", "noise", "factor")[seed % 3], strays=seed % 2)
        text = str(explain(case.actual, case.expected, rtol=case.rtol, atol=case.atol))
        if advice := re.search(r"Would pass with atol=(\S+) at rtol=(\S+)\.", text):
            atol, rtol = map(float, advice.groups())
            actual, expected = case.actual.double(), case.expected.double()
            assert torch.allclose(actual, expected, rtol, atol)
            assert not torch.allclose(torch.zeros_like(actual), expected, rtol, atol)
            suggested += 1
    assert suggested > 10
    assert "Would pass" not in str(explain(torch.tensor([5.0, 0]), torch.ones(2)))


def test_each_side_of_a_nan_is_named():
    actual, expected = torch.ones(2, 40, 40)
    actual[4, 5] = math.nan
    assert findings(actual, expected) == [
        "What: actual is NaN or infinite where expected is finite, at 1 element: (4, 5)."
    ]
    assert findings(expected, actual) == [
        "What: expected is NaN or infinite where actual is finite, at 1 element: (4, 5)."
    ]


@pytest.mark.parametrize("index", [(0, 0, 0), (4, 500, 500), (-1, -1, -1)])
def test_a_claim_admits_one_exception_anywhere(index):
    expected = torch.randn(5, 1000, 1001)
    actual = expected * 2
    actual[index] = 77
    assert findings(actual, expected, rtol=1e-6, atol=0)[-1] == (
        "What: actual is 2 times expected, but for 1 element."
    )


def test_what_holds_in_one_place_is_not_said_of_the_whole():
    expected = torch.arange(16.0)
    actual = expected + 3 * (expected < 8)
    assert findings(actual, expected) == [
        "Where: positions 0:8: 100% full, with all 8 mismatches.",
        "What: actual is expected plus 3 there.",
    ]


def test_unrelated_data_is_no_multiple_of_a_tiny_reference():
    for actual, expected in (torch.rand(2, 1000), torch.randn(2, 4096)):
        causes = explain(actual * 10, expected * 1e-8).causes
        assert {cause.kind for cause in causes} <= {"noise"}


def test_a_lane_of_a_dimension_too_long_for_a_bin_each():
    expected = torch.zeros(3_000_000, dtype=torch.int8)
    actual = expected.clone()
    actual[3::100] = 4
    assert explain(actual, expected).regions == ((slice(3, 2_999_904, 100),),)


def test_an_edge_within_a_bin_is_exact():
    expected = torch.rand(100_000) + 1
    actual = torch.cat([expected[:1001], -expected[1001:]])
    assert explain(actual, expected).regions == ((slice(1001, 100_000),),)


def test_pairs_swapped_along_a_long_dimension():
    expected = torch.randn(64, 1000)
    (cause,) = explain(expected.view(64, 500, 2).flip(2).flatten(1), expected).causes
    assert (cause.kind, cause.dims) == ("permutation", (1,))
    assert cause.text.endswith("(later ones were not looked up)")


def test_integers_that_wrap_around_are_exceptions_to_an_offset():
    expected = torch.arange(4096).byte()
    assert findings(expected + 1, expected, rtol=0, atol=0)[-1] == (
        "What: actual is expected plus 1, but for 16 elements."
    )


def test_masked_elements_are_in_no_finding():
    actual, expected = matmul()
    actual[:, 200:] = math.nan
    actual[64:96] *= -1
    explanation = explain(actual, expected, mask=torch.arange(256) < 200, **TOLERANCES)
    assert [(cause.kind, cause.value) for cause in explanation.causes] == [("factor", -1)]
    assert [region[0] for region in explanation.regions] == [slice(64, 96)]


def test_the_assertions_print_the_explanation():
    actual, expected = matmul()
    actual[-8:] = 0
    with pytest.raises(AssertionError) as failure:
        assert_close(actual.float(), expected, **TOLERANCES)
    assert str(failure.value).endswith(str(explain(actual.float(), expected, **TOLERANCES)))
    with pytest.raises(AssertionError, match="What: mine is -1 times yours"):
        assert_almost_equal(-expected, expected.numpy(), names=("mine", "yours"))


@pytest.mark.parametrize(
    ("dims", "error", "text"),
    [
        ("ab", TypeError, "a sequence of strings, but got 'ab'"),
        (("a", "a"), ValueError, "distinct"),
        (("a",), ValueError, r"to name 2 dimensions, but got \('a',\)"),
    ],
)
def test_bad_names_are_refused_even_when_close(dims, error, text):
    with pytest.raises(error, match=f"`dims` .*{text}"):
        explain(torch.ones(2, 2), torch.ones(2, 2), dims=dims)


@pytest.mark.slow
def test_planted_bugs_of_every_kind(device):
    cases = [planted(seed) for seed in range(140)]
    found = [
        explain(case.actual.to(device), case.expected.to(device), rtol=case.rtol, atol=case.atol)
        for case in cases
    ]
    misplaced = [c.name for c, x in zip(cases, found, strict=True) if not c.has_place(x.regions)]
    unnamed = [c.name for c, x in zip(cases, found, strict=True) if not c.has_cause(x.causes)]
    assert {case.kind for case in cases} == {*LOCAL_KINDS, *WHOLE_KINDS}
    assert not unnamed
    # The steps that cover one long diagonal may be more than twice its size.
    assert all(" in diagonal of " in name for name in misplaced), misplaced


@pytest.mark.slow
def test_nothing_is_invented_for_plain_noise():
    for seed in range(120):
        case = plain_noise(seed)
        explanation = explain(case.actual, case.expected, rtol=case.rtol, atol=case.atol)
        assert explanation.regions == (), seed
        assert {cause.kind for cause in explanation.causes} <= {"noise", "rounding"}, seed


@pytest.mark.slow
def test_the_operator_calls_of_a_failure_are_bounded_at_any_size():
    for seed in range(24):
        case = planted(seed)
        calls = operator_calls(case.actual, case.expected, Tolerance(case.rtol, case.atol))
        assert 3 < calls < 1500, case.name
    small, large = (
        operator_calls(x + torch.randn_like(x), x, Tolerance(0, 0.1))
        for x in (torch.randn(side, side) for side in (600, 3000))
    )
    assert large <= small + 5
