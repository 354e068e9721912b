"""The picture of a comparison."""

import io
import math

import pytest
import torch

import torchclose


def outlines(figure):
    return [tuple(patch.get_bbox().extents) for patch in figure.axes[0].patches]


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


def test_a_plot_outlines_the_regions_over_all_leading_dimensions():
    expected = torch.randn(2, 100, 90)
    actual = expected.clone()
    actual[:, 32:64, 16:48] = 0
    assert outlines(torchclose.plot(actual, expected)) == [(16, 32, 48, 64), (16, 132, 48, 164)]
    assert outlines(torchclose.plot(expected, expected)) == []


def test_outlines_finer_than_the_cells_are_joined():
    expected = torch.randn(5000, 2, 512)
    actual = expected.clone()
    actual[:, 0, 1::2] = 0
    assert outlines(torchclose.plot(actual, expected)) == [(1, 0, 512, 9999)]


def test_a_plot_takes_a_mask_and_an_atol_for_each_row():
    actual, expected = torch.tensor([[1, math.nan], [1, 4]]), torch.zeros(2, 2)
    mask, atol = torch.tensor([[True, False], [True, True]]), torch.tensor([[4.0], [2.0]])
    figure = torchclose.plot(actual, expected, rtol=0, atol=atol, mask=mask)
    assert figure.axes[0].images[0].get_array().tolist() == [[0.25, 1e-3], [0.5, 2]]
    assert [patch.get_data().values.sum() for patch in figure.axes[1].patches] == [2, 1]


def test_a_plot_ignores_the_default_dtype():
    actual, expected = torch.rand(2, 30, 30)
    usual = torchclose.plot(actual, expected).axes[0].images[0].get_array().tolist()
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert torchclose.plot(actual, expected).axes[0].images[0].get_array().tolist() == usual
    finally:
        torch.set_default_dtype(torch.float32)
