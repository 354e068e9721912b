"""The CUDA profile against the CPU's, which test_profile.py holds to an independent reference."""

import functools
import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from support import generate
from support.agreement import ordinary_problem
from support.cuda_host import Gpu
from support.cuda_profile import OPERATOR, profile

import torchclose
from torchclose._explain.operands import Operands
from torchclose._explain.profile import Axis, Levels, Request, Term, run_profile


def checked(kernels, calls, *arguments):
    calls.append(arguments)
    cells, notable, histogram = found = profile(kernels, *arguments)
    expected = OPERATOR(*arguments)
    assert torch.equal(cells[: Term.ERROR], expected[0][: Term.ERROR])
    assert torch.equal(notable, expected[1])
    # The CPU sums short runs in float32, and signed errors cancel.
    rows = [Term.ABS_ERROR] * 3 + [Term.SIZE, Term.MOST_USED]
    sums, scale = cells[Term.ERROR :], expected[0][rows]
    is_same = (sums - expected[0][Term.ERROR :]).abs() <= 1e-5 * scale + 1e-40
    assert (is_same | (cells[rows] > 1e38) & (scale > 1e38)).all()
    # A logarithm's last bit can move an element to the next bin.
    assert histogram.sum() == expected[2].sum()
    assert (histogram.cumsum(0)[:-1] <= expected[2].cumsum(0)[1:]).all()
    assert (histogram.cumsum(0)[1:] >= expected[2].cumsum(0)[:-1]).all()
    assert histogram[:30].sum() == expected[2][:30].sum()
    return found


@pytest.fixture
def calls(cuda_kernels, monkeypatch):
    """Sends every profile to both sides, compares the two, and lists the arguments."""
    calls = []
    operator = SimpleNamespace(default=functools.partial(checked, cuda_kernels, calls))
    monkeypatch.setattr(torch.ops.torchclose, "_profile", operator)
    return calls


def random_request(rng, box):
    dims = rng.sample(range(len(box)), len(box))
    grid = Axis.over(box, dims[1:], rng.choice([1, 7, 64])), Axis.over(box, dims[:1], 5)
    if len(box) > 1 and rng.random() < 0.3:  # diagonals
        weights = [0] * (len(box) - 2) + [-1, 1]
        grid = grid[1], Axis(len(box[-2]) - 1, 2, (len(box[-2]) + len(box[-1])) // 2, weights)
    wishes = (rng.random() < 0.5 for _ in range(4))
    return Request(*wishes, grid if rng.random() < 0.4 else None, Levels(2, 0.1, 4, 8))


@given(seed=generate.seeds)
def test_any_request(calls, seed):
    rng = random.Random(seed)
    if rng.random() < 0.5:
        shape = rng.choice([(2, 11, 67), (1, 1, 1100), (3, 40, 9), (1, 3, 530)])
        operands = Operands(*ordinary_problem(rng, shape))
    else:
        operands = Operands(*generate.random_problem(seed, extras=rng.random() < 0.5))
    if 0 in operands.shape:
        return
    box = tuple(range(rng.randint(0, n // 9), n, rng.choice([1, 1, 2])) for n in operands.shape)
    # As for a rank that holds the end of the box.
    origins = [rng.choice([0, 0, len(run) // 3]) for run in box]
    window = tuple(run[origin:] for run, origin in zip(box, origins, strict=True))
    coefficients = [None, None]
    if rng.random() < 0.3:
        shapes = ([rng.choice([1, len(run)]) for run in box] for _ in range(2))
        coefficients = [torch.rand(shape, dtype=torch.float64) + 0.5 for shape in shapes]
    before = len(calls)
    arguments = operands.actual, operands.expected, *operands.tolerance
    run_profile(arguments, window, origins, box, random_request(rng, box), coefficients)
    assert len(calls) == before + 1


@pytest.mark.parametrize(("shape", "threads"), [((40, 70), 256), ((17_000,), 4)])
def test_a_whole_diagnosis(cuda_kernels, calls, shape, threads):
    cuda_kernels.gpu = Gpu(2, threads, 2**31 - 1)
    expected = torch.rand(shape) + 1
    actual = expected.clone()
    actual[16:32] *= 2
    explanation = torchclose.explain(actual, expected)
    assert [region[0] for region in explanation.regions] == [slice(16, 32)]
    assert (explanation.causes[0].kind, explanation.causes[0].value) == ("factor", 2)
    assert len(calls) > 1
