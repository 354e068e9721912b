"""The fold behind the diagnosis, against the same terms written in PyTorch."""

import math
import random

import pytest
import torch

from torchclose import _native
from torchclose._core.tolerance import Tolerance
from torchclose._explain.boxes import as_slices
from torchclose._explain.notable import read_notable
from torchclose._explain.operands import Operands
from torchclose._explain.profile import Axis, Levels, Request, Term

RTOL, ATOL = 0.125, 0.5
LEVELS = Levels(typical=2, gross=0.25, wild=4, constant=3)
DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int16, torch.int64]


@pytest.fixture(params=[*_native.instruction_sets(), pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("no GPU")
        yield "cuda"
    else:
        before = _native.instruction_set()
        _native.force_instruction_set(request.param)
        yield "cpu"
        _native.force_instruction_set(before)


def terms(a, b, mask):
    """For small whole numbers, whose sums are exact in any order."""
    a, b = a.double(), b.double()
    missed = mask & ~torch.isclose(a, b, RTOL, ATOL)
    error, yardstick = (a - b).abs(), b.abs() + LEVELS.typical
    summed = mask & error.isfinite() & (error <= LEVELS.wild * yardstick)
    sums = {
        Term.ERROR: a - b,
        Term.ABS_ERROR: error,
        Term.OUTWARD_ERROR: (a - b) * b.sign(),
        Term.SIZE: b.abs(),
    }
    return {term: value.where(summed, 0) for term, value in sums.items()} | {
        Term.MASKED_OUT: ~mask,
        Term.MISMATCHES: missed,
        Term.MARGINAL: missed & error.isfinite() & (error <= LEVELS.gross * yardstick),
        Term.ACTUAL_NONFINITE: missed & ~a.isfinite() & b.isfinite(),
        Term.EXPECTED_NONFINITE: missed & a.isfinite() & ~b.isfinite(),
        Term.BOTH_NONFINITE: missed & ~a.isfinite() & ~b.isfinite(),
        Term.CONSTANT: missed & (a == LEVELS.constant),
        Term.UNSUMMED: ~summed,
    }


def operand(pick, values):
    dtype = pick.choice(DTYPES)
    if dtype.is_floating_point and pick.random() < 0.5:
        values = values.where(torch.rand(values.shape) > 0.02, pick.choice([math.nan, math.inf]))
    order = pick.sample(range(values.dim()), values.dim())
    stored = values.to(dtype).permute(order).contiguous()
    return stored.permute([order.index(dim) for dim in range(len(order))])


def pooled(values, dim, width):
    line = values.double().movedim(dim, 0).reshape(values.shape[dim], -1).sum(1)
    return [float(part.sum()) for part in line.split(width)]


@pytest.mark.parametrize("shape", [(1,), (37,), (20_001,), (70, 300), (3, 9000), (5, 4, 33, 6)])
def test_profiles_and_tiles_of_any_box(shape, place):
    pick = random.Random(sum(shape))
    for _ in range(4):
        values = torch.randint(-20, 20, shape).float()
        wrong = values.where(torch.rand(shape) > pick.choice([0.01, 0.6]), values.flip(-1))
        a, b = operand(pick, wrong), operand(pick, values)
        mask = torch.rand(shape[-1]) < 0.8 if pick.random() < 0.5 else None
        box = tuple(range(pick.randint(0, n // 9), n, pick.choice([1, 1, 2])) for n in shape)
        dims = range(len(shape))
        rows, columns = Axis.over(box, dims[:-1], 7), Axis.over(box, dims[-1:], 5)
        tolerance = Tolerance(RTOL, ATOL, mask=None if mask is None else mask.to(place))
        request = Request(along_dims=True, sums=True, grid=(rows, columns), levels=LEVELS)
        profile = Operands(a.to(place), b.to(place), tolerance).profile(box, request)
        selected = torch.ones(shape, dtype=torch.bool) if mask is None else mask.expand(shape)
        for term, whole in terms(a, b, selected).items():
            part = whole[as_slices(box)].double()
            assert profile.total(term) == part.sum(), term
            for dim in profile.dims:
                assert profile.along(term, dim) == pooled(part, dim, profile.widths[dim]), term
            bands = part.reshape(-1, part.shape[-1]).split(rows.width)
            assert profile.tiles(term) == [x for y in bands for x in pooled(y, 1, columns.width)]


def test_coefficients_transform_expected(place):
    b = torch.randint(1, 20, (40, 50), device=place).float()
    factor, offset = (
        torch.randint(2, 9, size, device=place).double() for size in ((40, 1), (1, 50))
    )
    a = (b * factor + offset).float()
    a[7, 9] += 1
    operands = Operands(a, b, Tolerance(0, 0))
    assert operands.profile((range(40), range(50)), Request(), factor, offset).mismatches == 1


@pytest.mark.parametrize("shape", [(9,), (300, 700), (3, 50_000)])
def test_notable_elements_are_the_first_of_the_largest(shape, place):
    pick = random.Random(len(shape))
    for _ in range(4):
        b = torch.randint(1, 9, shape).double()
        a = b + torch.randint(-8, 9, shape) * (torch.rand(shape) < pick.choice([0.5, 0.9]))
        stored = a.T.contiguous().T if a.dim() == 2 and pick.random() < 0.5 else a
        operands = Operands(stored.to(place), b.to(place), Tolerance(RTOL, ATOL))
        notable = read_notable(operands, operands.profile(operands.box, Request(notable=True)))
        error = (a - b).abs().where(~torch.isclose(a, b, RTOL, ATOL), 0)
        scores = [error > 0, error, error / b, error / (ATOL + RTOL * b)]
        for elements, score in zip(vars(notable).values(), scores, strict=True):
            order = score.double().flatten().argsort(descending=True, stable=True)
            indices = torch.stack(torch.unravel_index(order[: len(elements)], shape), 1).tolist()
            assert [list(element.index) for element in elements] == indices
            assert all((x.actual, x.expected) == (a[x.index], b[x.index]) for x in elements)


def test_a_window_outside_the_tensor_is_refused():
    operands = Operands(torch.ones(4), torch.ones(4), Tolerance(0, 0))
    with pytest.raises(RuntimeError, match="`window` of _profile to lie within the inputs"):
        operands.profile((range(5),))
