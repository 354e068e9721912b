"""Blocks, moved values, errors by value, and places by size, each on several kinds of bug."""

import math

import pytest
import torch
from support import kernel_bugs
from support.planted import only_rounding
from support.strict import only_with_kernels, only_without_kernels, traffic
from torch.nn.functional import leaky_relu

from torchclose import explain
from torchclose._explain.wording import span

ROWS, COLUMNS = torch.arange(192)[:, None], torch.arange(256)


def product():
    torch.manual_seed(0)
    return torch.randn(192, 64) @ torch.randn(64, 256) / 8


def explained(actual, expected, device="cpu", **options):
    """With the rounding of a bfloat16 kernel."""
    options = {"rtol": 0.02, "atol": 0.02} | options
    return explain(actual.bfloat16().to(device), expected.to(device), **options)


def said(explanation):
    return [(cause.kind, cause.dims, cause.value) for cause in explanation.causes]


@pytest.mark.parametrize("kind", ["factor", "offset"])
@pytest.mark.parametrize(
    ("shape", "block", "dims"),
    [
        ((192, 256), (32, 64), (0, 1)),
        ((192, 256), (1, 32), (1,)),
        ((200, 130), (64, 130), (0,)),
        ((4, 300, 32), (1, 48, 1), (1,)),
        ((20_000,), (1024,), (0,)),
        ((16, 32, 24), (4, 8, 6), (0, 1, 2)),
    ],
)
def test_one_number_for_each_block(kind, shape, block, dims, device):
    expected = torch.randn(shape)
    numbers = torch.rand([-(-size // length) for size, length in zip(shape, block, strict=True)])
    for dim, length in enumerate(block):
        numbers = numbers.repeat_interleave(length, dim).narrow(dim, 0, shape[dim])
    actual = expected * (numbers + 1.2) if kind == "factor" else expected + numbers + 0.2
    assert said(explained(actual, expected, device)) == [
        (f"{kind}_by_block", dims, block[dims[-1]])
    ]


def test_a_factor_that_drifts_has_no_blocks():
    expected = product()
    assert said(explained(expected * (1.2 + COLUMNS / 256), expected)) == [
        ("factor_along", (1,), None)
    ]


def test_a_few_large_rows_have_a_factor_each():
    expected = product()
    expected[[3, 77, 150]] *= 400
    actual = expected.clone()
    actual[[3, 77, 150]] *= torch.tensor([[0.59], [0.6], [0.62]])
    assert said(explained(actual, expected)) == [("factor_along", (0,), None)]


MOVES = {
    "swizzle": (lambda x: x.gather(1, COLUMNS ^ (ROWS % 8 * 8)), (1,)),
    "fragments": (lambda x: x.view(24, 8, 32, 8).transpose(1, 3).reshape_as(x), (0, 1)),
    "wrap": (lambda x: x.flatten()[torch.arange(x.numel()) % 10_000].view_as(x), (0, 1)),
    "each column shuffled": (lambda x: x.gather(0, torch.rand_like(x).argsort(0)), (0,)),
}


@pytest.mark.parametrize(("move", "dims"), MOVES.values(), ids=MOVES)
def test_moved_values(move, dims, device):
    expected = product()
    assert said(explained(move(expected), expected, device)) == [("moved", dims, None)]


@pytest.mark.parametrize("draw", [torch.randn, torch.rand, lambda *x: torch.randn(x).softmax(-1)])
def test_other_values_of_the_same_distribution_have_no_cause(draw):
    for side in range(40, 240, 10):
        assert said(explained(draw(side, 128), draw(side, 128), atol=1e-4)) == []


def test_a_shift_of_smooth_values_is_no_noise():
    expected = product().cumsum(1)
    assert said(explained(expected.roll(1, 1), expected)) == [("shift", (1,), 1)]


BY_VALUE = {
    "clipped below at -2 and above at 2": (lambda x: x.clamp(-2, 2), 2),
    "clipped above at 3.5": (lambda x: x.clamp(max=3.5), 3.5),
    "clipped below at 0": (torch.relu, 0),
    "-1 times expected where expected is below 0": (torch.abs, 0),
    "0.1 times expected where expected is below 0": (lambda x: leaky_relu(x, 0.1), 0),
    "zero where expected is smaller in size than 0.2": (lambda x: x * (x.abs() > 0.2), 0.2),
    "wrong only where expected is above 1": (lambda x: x.where(x < 1, x - 4), 1),
    "is a function of expected": (lambda x: 1.5 * x + 1, None),
}


@pytest.mark.parametrize("text", BY_VALUE)
def test_errors_by_value(text, device):
    expected, (bug, value) = product(), BY_VALUE[text]
    cause = explained(bug(expected), expected, device).causes[0]
    assert (cause.kind, cause.value) == ("by_value", value)
    assert text in cause.text


def test_saturation_of_outlier_channels_has_a_place_and_a_value():
    expected = product()
    expected[:, [5, 77]] *= 600
    explanation = explained(expected.clamp(-448, 448), expected)
    assert [region[1] for region in explanation.regions] == [slice(5, 6), slice(77, 78)]
    assert said(explanation)[0] == ("by_value", (), 448)


def test_a_large_error_to_one_side_is_a_bias():
    expected = product()
    (cause,) = explained(expected + torch.rand_like(expected), expected).causes
    assert cause.kind == "bias" and "upwards" in cause.text


def test_an_error_with_a_pattern_of_no_name_is_not_noise():
    expected = product()
    actual = expected * (1 + torch.randn(192, 1) / 5) + torch.randn(192, 1) / 4
    assert said(explained(actual, expected)) == []


def test_noise_is_counted_in_epsilons():
    expected = torch.rand(200, 200) + 1
    error = 8 * 2**-7 * 1.5 * torch.randn_like(expected).sign()
    (cause,) = explained(expected + error, expected).causes
    assert (cause.kind, cause.value) == ("noise", pytest.approx(8, rel=0.02))
    assert "or 8 roundings of bfloat16" in cause.text


@pytest.mark.parametrize("atol", [0, 0.01, 0.04, 0.06])
def test_the_place_does_not_move_with_the_tolerance(atol, device):
    expected = product()
    actual = expected.clone()
    actual[64:128, 128:192] += torch.randn(64, 64) / 40
    explanation = explained(actual, expected, device, rtol=0, atol=atol)
    assert explanation.regions == ((slice(64, 128), slice(128, 192)),)
    assert "Would pass" not in str(explanation)


def test_a_place_ends_where_its_errors_do():
    expected = torch.rand(2, 50, 7) + 1
    actual, mask = expected.clone(), torch.arange(50)[:, None] < torch.tensor([[[30]], [[50]]])
    actual[1, 48:] = 0
    found = explain(actual, expected, mask=mask)
    assert found.regions == ((slice(1, 2), slice(48, 50), slice(0, 7)),)
    actual = (torch.arange(1000) < 997).float()
    assert explain(actual, torch.ones(1000)).regions == ((slice(997, 1000),),)


def test_a_row_stays_whole_where_luck_spares_its_ends():
    expected = torch.ones(32, 32)
    actual = expected.clone()
    actual[20, 3:31] += torch.tensor([float(x) for x in "1101110011101001110101101101"])
    assert explain(actual, expected).regions == ((slice(20, 21), slice(0, 32)),)


def test_no_atol_is_offered_for_a_named_bug():
    expected = product()
    for actual in (expected + torch.randn(256) / 10, expected * 1.05, expected.clamp(max=3.5)):
        explanation = explained(actual, expected)
        assert explanation.causes and "Would pass" not in str(explanation)


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo(torch.float32).min, -math.inf])
def test_a_fill_makes_no_gross_error_look_like_rounding(fill):
    expected = product().masked_fill(COLUMNS > ROWS, fill)
    actual = expected.clone()
    actual[40, 3] += 5
    assert said(explain(actual, expected)) == []


def test_a_slice_of_small_values_makes_no_error_look_like_rounding():
    expected = product()
    expected[:100] /= 50
    actual = expected.clone()
    actual[:100] += torch.randn(100, 256) / 2000
    assert "rounding" not in [cause.kind for cause in explained(actual, expected, atol=0).causes]


@pytest.mark.slow
def test_nothing_is_invented_for_rounding():
    for seed in range(120):
        explanation = explain(*only_rounding(seed), rtol=0, atol=0)
        assert {cause.kind for cause in explanation.causes} <= {"noise", "rounding"}, seed


@pytest.mark.slow
def test_bugs_of_real_kernels():
    places, causes = kernel_bugs.verdicts()
    assert all(places)
    # One is labelled a bias, and is reported as wrong only where expected is 0, which is true too.
    assert causes.count(False) == 1


@only_with_kernels
def test_a_diagnosis_waits_little_and_copies_little(strict):
    expected = product()
    tile = expected * (1 + (ROWS // 64 == 1) * (COLUMNS // 64 == 2))
    noisy, swizzled = expected + torch.randn_like(expected) / 9, MOVES["swizzle"][0](expected)
    for actual, waits in ((tile, 8), (noisy, 8), (expected.roll(1, 0), 11), (swizzled, 12)):
        pair = actual.to("strict"), expected.to("strict")
        with traffic() as counts:
            assert explain(*pair).causes
        assert counts.waits <= waits and counts.bytes_to_host < 50_000, str(counts)


@only_without_kernels
def test_a_large_tensor_on_a_device_with_no_kernel_is_explained_as_on_the_cpu(strict, monkeypatch):
    monkeypatch.setattr("torchclose._core.fold.PIECE_ELEMENTS", 20_000)
    expected = product()
    bugs = [move(expected) for move, _ in MOVES.values()]
    bugs += [expected.tril(), expected.abs(), expected.roll(3, 1), expected * (ROWS // 32 + 2)]
    for actual in (*bugs, expected.bfloat16()):
        on_the_cpu = explain(actual, expected, rtol=1e-4, atol=0)
        found = explain(actual.to("strict"), expected.to("strict"), rtol=1e-4, atol=0)
        assert found.causes and (found.regions, found.causes) == (
            on_the_cpu.regions,
            on_the_cpu.causes,
        )


def test_a_range_has_two_ends():
    assert span(1.0801, 1.0804) == "from 1.0801 to 1.0804"
    assert span(0.51234, 2) == "from 0.512 to 2"


@pytest.mark.parametrize("seed", range(8))
def test_an_error_as_large_as_the_values_is_no_noise(seed):
    torch.manual_seed(seed)
    unrelated = torch.randn(6, 100)
    codes = torch.randint(256, (2, 40, 40)).unbind()
    for pair in (unrelated, torch.randn(6, 100) / 200), (unrelated, torch.zeros(6, 100)), codes:
        assert "noise" not in str(explain(*pair))
