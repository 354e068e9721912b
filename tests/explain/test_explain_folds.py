"""The ways to read a large tensor give the profile that the plain fold gives."""

import re
from pathlib import Path

import pytest
import torch

from torchclose._core.tolerance import Tolerance
from torchclose._explain import thresholds
from torchclose._explain.operands import Operands
from torchclose._explain.profile import NOTABLE_ROWS, Axis, Request, Term

SHAPE = (5, 3, 1, 6, 4, 7)
WHOLE = tuple(map(range, SHAPE))
BOXES = [WHOLE, (range(1, 5, 2), *WHOLE[1:]), (*WHOLE[:-1], range(1, 7, 3))]
REQUEST = Request(along_dims=True, sums=True, notable=True)


def problem():
    """Small whole numbers, whose sums are exact in any order."""
    actual, expected = torch.randint(1, 99, (2, *SHAPE)).float()
    return actual, expected, Tolerance(0, 20, mask=torch.rand(SHAPE) < 0.9)


def assert_same(found, wanted):
    assert torch.equal(found.cells, wanted.cells)
    assert torch.equal(found.notable, wanted.notable)


@pytest.mark.parametrize("box", BOXES)
def test_short_rows_are_folded_as_one(box, monkeypatch):
    operands = Operands(*problem())
    wanted = operands.fold(box, REQUEST)
    monkeypatch.setattr(thresholds, "MANY_ROWS", 1)
    assert len(operands._short_dims(box, REQUEST, ())) > 1
    assert_same(operands.fold(box, REQUEST), wanted)


@pytest.mark.parametrize("box", BOXES)
def test_pieces_on_the_host_add_up(box, monkeypatch):
    monkeypatch.setattr("torchclose._core.fold.PIECE_ELEMENTS", 100)
    given = problem()
    request = REQUEST._replace(grid=(Axis.over(box, [0, 1], 4), Axis.over(box, [5], 3)))
    factor = torch.arange(len(box[0])).double().view(-1, 1, 1, 1, 1, 1)
    numbers = factor, torch.tensor(1.0).double()
    wanted = Operands(*given).fold(box, request, numbers)
    monkeypatch.setattr("torchclose._core.fold.has_kernel", lambda _: False)
    remote = Operands(*given)
    assert remote._goes_in_pieces
    assert_same(remote.fold(box, request, numbers), wanted)


def test_the_names_of_terms_and_leaders_are_those_of_the_headers():
    core = Path(__file__).parents[2] / "csrc" / "core"
    terms = re.search(r"enum Term \{(.*?)\}", (core / "profile.h").read_text(), re.DOTALL)[1]
    names = [term.name.title().replace("_", "") for term in Term]
    assert re.findall(r"^  k(\w+),", terms, re.MULTILINE) == names
    header = (core / "profile_notable.h").read_text()
    assert f"Leader {', '.join(NOTABLE_ROWS)}[kWorstKept];" in header
    rows = NOTABLE_ROWS["by_tolerance_used"]
    assert f"kWorstKept = {rows.stop - rows.start};" in header
