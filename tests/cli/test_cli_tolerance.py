"""The default tolerance allows what a cast explains, and a near miss names the flags it needs."""

import itertools
import json

import pytest
import torch
from support.checkpoints import diff_fixture, weights  # noqa: F401

FLOAT8 = torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz
FLOATS = torch.float64, torch.float32, torch.bfloat16, torch.float16, *FLOAT8


def neighbours(tensor, steps=1):
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return (tensor.view(integers[tensor.element_size()]) + steps).view(tensor.dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("value", [0.0, 1.0])
def test_two_tensors_of_one_dtype_are_equal(diff, dtype, value):
    b = torch.tensor([value]).to(dtype)
    assert [diff({"w": a}, {"w": b}, saver=torch.save)[0] for a in (b, neighbours(b))] == [0, 1]


@pytest.mark.parametrize(("wide", "narrow"), [*itertools.combinations(FLOATS[:6], 2)], ids=str)
def test_every_cast_passes(diff, tmp_path, wide, narrow):
    generator = torch.Generator().manual_seed(0)
    values = 2 ** (torch.rand(20_000, generator=generator, dtype=torch.float64) * 167 - 160)
    halfway = 1 + 2.0 ** -torch.arange(2, 25).double() + 2**-40  # rounded twice from float64
    b = torch.cat([values, -values, halfway]).to(wide)
    for x, y in (b.to(narrow), b), (b, b.to(narrow)):
        torch.save({"w": y}, tmp_path / "b")
        assert diff({"w": x}, tmp_path / "b", saver=torch.save)[0] == 0


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_half_a_step_passes_and_a_whole_one_does_not(diff, dtype):
    for low in torch.tensor([[1.0, 0.0], [1.0, 1.0]]).to(dtype):
        high = torch.cat([low[:1], neighbours(low[1:])])
        halfway = (low.double() + high.double()) / 2
        statuses = [
            diff({"w": high}, {"w": b}, saver=torch.save)[0] for b in (halfway, low.double())
        ]
        assert statuses == [0, 1]


@pytest.mark.parametrize("size", [1, 1e-3, 1e-4])
@pytest.mark.parametrize("factor", [0, 1.15])
def test_float8_weights_that_are_lost_or_too_large(diff, size, factor):
    b = size * weights()["d"]
    assert diff({"w": (factor * b).to(torch.float8_e4m3fn)}, {"w": b})[0] == 1


def test_a_large_sparse_tensor_that_is_lost(diff, tmp_path):
    b = torch.sparse_coo_tensor([[1], [1]], [1e-9], (2000, 2000), check_invariants=True)
    torch.save({"w": b}, tmp_path / "b")
    assert diff({"w": b.half()}, tmp_path / "b", saver=torch.save)[0] == 1


def test_an_integer_is_not_rounded(diff):
    b = {"step": torch.tensor(1001)}
    assert [diff({"step": b["step"].to(x)}, b)[0] for x in (torch.half, torch.bfloat16)] == [0, 1]


NEAR_MISSES = {
    "scaled": (lambda x: x * 1.01, ["--rtol"]),
    "shifted": (lambda x: x + 1e-4, ["--atol"]),
    "far": (lambda x: x * 1.1, []),
    "one element": (lambda x: x.index_put((torch.tensor(0),) * 2, x[0, 0] + 0.5), []),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_a_near_miss_prints_flags_that_pass_every_tensor(diff, case):
    change, names = NEAR_MISSES[case]
    b = {**weights(), "c.w": weights()["c.w"] / 100}
    a = {**b, "a.w": change(b["a.w"]), "c.w": b["c.w"].to(torch.float8_e4m3fn)}
    flags = json.loads(diff(a, b, "--json")[1])["suggested_tolerances"]
    status, out, _ = diff(a, b)
    assert (status, flags[::2], "near miss" in out) == (1, names, bool(names))
    if names:
        assert f"a.w would pass with {' '.join(flags)}\n" in out and diff(a, b, *flags)[0] == 0
