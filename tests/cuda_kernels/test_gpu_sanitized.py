"""Every kind of kernel once, short enough for `make gpu-check` to run under compute-sanitizer.

Operands are built on the host and fill their allocations, so that a read past the end is seen.
"""

import math
import re

import pytest
import torch
from support.backends import moved

import torchclose
from torchclose._core.accuracy import accuracy_of
from torchclose._core.tolerance import Tolerance
from torchclose._explain.operands import Operands
from torchclose._explain.profile import Axis, Request, Term

ops = torch.ops.torchclose
DTYPES = [
    *("float32", "float16", "bfloat16", "float64", "float8_e4m3fn", "complex64", "complex128"),
    *("uint8", "int32", "int64", "bfloat16 float32", "int64 complex64"),
]
# The shape, and how each operand lies in memory.
LAYOUTS = {
    "tiny": ((3,), "dense", "dense"),
    "one block": ((1025,), "dense", "dense"),
    "many blocks": ((140_001,), "dense", "dense"),
    "both unaligned": ((40_001,), "unaligned", "unaligned"),
    "one unaligned": ((40_001,), "unaligned", "dense"),
    "every second": ((40_001,), "gapped", "gapped"),
    "gaps in every dimension": ((5, 7, 9, 33), "gapped", "dense"),
    "transposed": ((131, 203), "dense", "reversed"),
    "transposed, in whole tiles": ((256, 128), "reversed", "dense"),
    "permuted": ((67, 3, 70), "reversed", "dense"),
    "broadcast": ((131, 203), "dense", "row"),
    "host scalar": ((40_001,), "dense", "scalar"),
}


def laid_out(values, layout, device):
    if layout == "scalar":
        return values.flatten()[0].clone()
    if layout == "row":
        return values[0].clone().to(device)
    strides = values.stride()
    if layout == "gapped":
        strides = [
            math.prod(size + 1 for size in values.shape[dim + 1 :]) * 2
            for dim in range(values.dim())
        ]
    if layout == "reversed":
        strides = [math.prod(values.shape[:dim]) for dim in range(values.dim())]
    first = int(layout == "unaligned")
    last = first + sum((size - 1) * step for size, step in zip(values.shape, strides, strict=True))
    memory = torch.zeros(last + 1, dtype=values.dtype)
    return moved(memory.as_strided(values.shape, strides, first).copy_(values), device)


def operands(device, dtypes, layout):
    """Ones, but for a 4 in the last place of the first operand."""
    shape, *layouts = LAYOUTS[layout]
    a, b = torch.ones(shape), torch.ones(shape)
    a.view(-1)[-1] = 4
    names = dtypes.split()[0], dtypes.split()[-1]
    return [
        laid_out(values.to(getattr(torch, name)), how, device)
        for values, name, how in zip((a, b), names, layouts, strict=True)
    ]


def check(a, b, wrong, **options):
    """`wrong` says whether the last pair is a mismatch. No other is."""
    assert ops.allclose(a, b, **options).item() != wrong
    verdicts = ops.isclose(a, b, **options).cpu().flatten()
    assert verdicts[:-1].all() and verdicts[-1] != wrong
    _, mismatches, nonfinite, worst = ops.compare(a, b, **options)[0].tolist()[:4]
    assert (mismatches, nonfinite) == (int(wrong), 0)
    assert not wrong or worst == a.numel() - 1


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtypes", DTYPES)
def test_the_operators(device, dtypes, layout):
    check(*operands(device, dtypes, layout), wrong=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtypes", ["float16", "complex128", "uint8"])
def test_a_mask_and_a_tensor_of_tolerances(device, dtypes, layout):
    a, b = operands(device, dtypes, layout)
    is_last = (torch.arange(a.numel()) == a.numel() - 1).view(a.shape)
    how = LAYOUTS[layout][1]
    check(a, b, wrong=False, mask=laid_out(~is_last, how, device))
    check(a, b, wrong=False, atol_tensor=laid_out(is_last * 3.0, how, device))
    row = torch.ones(a.shape[-1], dtype=torch.bool)
    check(a, b, wrong=True, mask=row.to(device), atol_tensor=(row * 2.0).to(device))


@pytest.mark.parametrize("layout", ["many blocks", "gaps in every dimension", "transposed"])
@pytest.mark.parametrize("dtypes", ["bfloat16", "float64", "complex128", "int64"])
def test_a_profile_with_every_input_and_output(device, dtypes, layout):
    a, b = operands(device, dtypes, layout)
    row = torch.arange(a.shape[-1]) > 0
    both = Operands(a, b, Tolerance(0, 0, mask=row.to(device), atol_tensor=(row / 2).to(device)))
    dims = range(a.dim())
    grid = Axis.over(both.box, dims[:-1], 7), Axis.over(both.box, dims[-1:], 5)
    request = Request(along_dims=True, sums=True, notable=True, picture=True, grid=grid)
    found = both.profile(both.box, request, both.coefficient(2), both.coefficient(-1))
    assert (found.mismatches, found.total(Term.ERROR), found.total(Term.MOST_USED)) == (1, 3, 6)
    assert found.tiles(Term.MISMATCHES)[-1] == found.along(Term.MISMATCHES, 0)[-1] == 1
    assert found.outputs.notable[0, 1] == a.numel() - 1
    assert found.outputs.histogram.sum() == a.numel() - a[..., 0].numel()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtypes", ["bfloat16 float32", "float64", "complex128", "int32"])
def test_accuracy_with_a_baseline_and_a_mask(device, dtypes, layout):
    a, b = operands(device, dtypes, layout)
    b = b.expand(a.shape) if b.dim() else b
    baseline = torch.full(a.shape, 2).to(a.dtype).to(device)
    row = torch.arange(a.shape[-1]) > 0
    found = accuracy_of(a, b, baseline, mask=row.to(device))
    selected = a.numel() - a[..., 0].numel()
    assert (found.selected, found.largest.error, found.largest.baseline) == (selected, 3, 1)
    assert found.l2.error == pytest.approx(3 / math.sqrt(selected))


@pytest.mark.parametrize("layout", ["tiny", "many blocks", "gaps in every dimension", "permuted"])
@pytest.mark.parametrize("dtypes", ["float32", "float16", "complex128", "int32"])
def test_a_failure_and_its_diagnosis(device, dtypes, layout):
    a, b = operands(device, dtypes, layout)
    last = tuple(size - 1 for size in a.shape)
    with pytest.raises(AssertionError, match=re.escape(f"at index {last}")):
        torchclose.testing.assert_close(a, b)
    # Mismatches everywhere make the threads contend for what they gather.
    with pytest.raises(AssertionError, match=f"Mismatched elements: {a.numel()} / {a.numel()}"):
        torchclose.testing.assert_close(a, moved(torch.zeros(a.shape, dtype=a.dtype), device))
