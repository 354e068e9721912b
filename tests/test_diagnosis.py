"""Bugs planted in a tiled bfloat16 matmul, amid its normal rounding noise."""

import io
import math

import pytest
import torch

import torchclose
from torchclose.testing import assert_almost_equal, assert_close

TILE = 64
TOLERANCES = {"rtol": 1.6e-2, "atol": 0.25}


def matmul(rows=256, columns=256, skipping=None, device="cpu"):
    """The tile at `skipping` leaves out one step of its inner loop."""
    x, y = torch.randn(rows, 256).bfloat16(), torch.randn(256, columns).bfloat16()
    actual = torch.zeros(rows, columns, dtype=torch.bfloat16)
    for i in range(0, rows, TILE):
        for j in range(0, columns, TILE):
            for k in range(0, 256, TILE):
                if (i, j, k) != (*(skipping or (-1, -1)), TILE):
                    step = (
                        x[i : i + TILE, k : k + TILE].float()
                        @ y[k : k + TILE, j : j + TILE].float()
                    )
                    actual[i : i + TILE, j : j + TILE] += step
    return actual.to(device), (x.float() @ y.float()).bfloat16().to(device)


def diagnosis(actual, expected, **tolerances):
    with pytest.raises(AssertionError) as failure:
        assert_close(actual, expected, **(tolerances or TOLERANCES))
    return [line for line in str(failure.value).splitlines() if line.startswith(("Where", "What"))]


def test_the_sound_matmul_has_noise_and_passes():
    actual, expected = matmul()
    assert (actual != expected).float().mean() > 0.2
    assert_close(actual, expected, **TOLERANCES)


def test_a_tile_skips_a_step(device):
    assert diagnosis(*matmul(skipping=(64, 128), device=device)) == [
        "Where: every mismatch is in [64:128, 128:192]."
    ]


def test_a_ragged_edge_tile_skips_a_step():
    assert diagnosis(*matmul(200, 215, skipping=(192, 192))) == [
        "Where: every mismatch is in [192:200, 192:215]."
    ]


def test_every_32nd_column_is_off():
    actual, expected = matmul()
    actual[:, 31::32] = expected[:, 30::32]
    assert diagnosis(actual, expected) == ["Where: every mismatch is in columns 31 mod 32."]


def test_everything_is_four_percent_too_large(device):
    actual, expected = matmul(device=device)
    assert diagnosis(actual * 1.04, expected) == ["What: actual is 1.04 times expected."]


def test_everything_is_shifted():
    actual, expected = matmul()
    assert diagnosis(actual - 3, expected) == ["What: actual is expected minus 3."]


def test_the_last_row_is_unwritten():
    actual, expected = matmul()
    actual[-1] = 0
    assert diagnosis(actual, expected) == [
        "Where: every mismatch is in [255:256, :].",
        "What: actual is zero at every mismatch.",
    ]


@pytest.mark.parametrize("rows", [256, 128])
def test_the_output_is_transposed(rows):
    actual, expected = matmul(rows)
    assert diagnosis(actual.T.reshape(expected.shape), expected) == [
        "What: actual matches expected with dimensions 0 and 1 swapped."
    ]


def test_a_bad_tile_and_one_nan(device):
    actual, expected = matmul(skipping=(64, 128), device=device)
    actual[3, 7] = math.nan
    assert diagnosis(actual, expected) == [
        "Where: every finite mismatch is in [64:128, 128:192].",
        "Where: every mismatch with a NaN or an infinity is in [3:4, 7:8].",
    ]


@pytest.mark.parametrize("count", [1, 2, 3, 5, 20, 500, 30_000])
def test_scattered_noise_gets_no_line(count):
    actual, expected = matmul()
    for _ in range(10):
        noisy = actual.clone()
        noisy.view(-1)[torch.randperm(noisy.numel())[:count]] += 9
        assert diagnosis(noisy, expected) == []


def test_rounding_noise_at_zero_tolerance_gets_no_line():
    assert diagnosis(*matmul(), rtol=0, atol=0) == []
    expected = torch.rand(99, 99) + 1
    assert diagnosis(expected.nextafter(expected + 1), expected, rtol=0, atol=0) == []


@pytest.mark.parametrize("index", [(0, 0, 0), (4, 500, 500), (-1, -1, -1)])
def test_one_exception_in_any_block_refutes_a_claim(index):
    expected = torch.randn(7, 1000, 1001)
    for actual, claim in (
        (expected * 2, "2 times expected"),
        (expected * 0, "zero at every mismatch"),
    ):
        assert diagnosis(actual, expected) == [f"What: actual is {claim}."]
        actual[index] = 77
        assert diagnosis(actual, expected) == []


def test_a_nan_is_found_amid_mismatches_everywhere():
    expected = torch.zeros(7, 1000, 1001)
    actual = torch.rand_like(expected) + 1
    actual[4, 5, 6] = math.nan
    assert diagnosis(actual, expected) == [
        "Where: every mismatch with a NaN or an infinity is in [4:5, 5:6, 6:7]."
    ]


def test_a_period_from_end_to_end_is_checked_in_the_middle():
    expected = torch.zeros(9_000_001)
    actual = expected.clone()
    actual[::1000] = torch.rand(9001) + 1
    assert diagnosis(actual, expected) == ["Where: every mismatch is in positions 0 mod 1000."]
    actual[5_000_001] = 1
    assert diagnosis(actual, expected) == []


def test_a_period_and_a_box_across_blocks():
    expected = torch.zeros(9_000_000, dtype=torch.int8)
    actual = expected.clone()
    actual[1_000_003:5_000_000:1000] = 4
    assert diagnosis(actual, expected) == [
        "Where: every mismatch is in [1000003:4999004].",
        "Where: every mismatch is in positions 3 mod 1000.",
        "What: actual is expected plus 4 there.",
    ]


def test_assert_almost_equal_diagnoses_under_its_names():
    expected = torch.randn(40, 40)
    with pytest.raises(AssertionError, match="What: mine is -1 times yours"):
        assert_almost_equal(-expected, expected.numpy(), names=("mine", "yours"))


@pytest.mark.parametrize("shape", [(3001, 1003), (3_000_001,), (3, 5, 300_001), (7,), ()])
def test_a_plot_shows_one_bad_element_in_its_place(shape):
    expected = torch.ones(shape)
    actual = expected + 0.125
    flat = actual.numel() * 5 // 7
    actual.view(-1)[flat] = 3
    figure = torchclose.plot(actual, expected, rtol=0, atol=0.25)
    image = figure.axes[0].images[0]
    cells = torch.tensor(image.get_array().data)
    assert set(cells.unique().tolist()) - {0.5} == {8}
    ((cell_row, cell_column),) = (cells == 8).nonzero().tolist()
    _, width, height, _ = image.get_extent()
    row, column = divmod(flat, shape[-1] if shape else 1)
    assert (cell_row, cell_column) == (row * len(cells) // height, column * cells.shape[1] // width)
    assert [patch.get_data().values.sum() for patch in figure.axes[1].patches] == [
        actual.numel() - 1,
        1,
    ]
    figure.savefig(io.BytesIO())


def test_a_plot_marks_nan_apart():
    actual = torch.tensor([[1, math.nan], [math.inf, 1]])
    image = torchclose.plot(actual, torch.tensor([[1, 1], [math.inf, 1]])).axes[0].images[0]
    assert image.get_array().mask.tolist() == [[False, True], [False, False]]
