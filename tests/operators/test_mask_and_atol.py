"""A mask and a tensor atol in the operators. test_rule.py and test_compare.py hold small problems
with them to exact arithmetic; these are the large ones, the errors and the frameworks."""

import math

import pytest
import torch
from support import torchscript
from timing import MIB, extra_memory

import torchclose
from torchclose._core.tolerance import Tolerance

ops = torch.ops.torchclose
OPERATORS = [ops.allclose, ops.isclose, ops.compare]

# The operands' shape, and that of the mask and the atol.
SHAPES = [
    ((700, 64), (700, 1)),
    ((300, 129), (300, 1)),
    ((9, 5000), (9, 1)),
    ((3, 17001), (3, 1)),
    ((5000, 7), (5000, 1)),
    ((150, 300), (300,)),
    ((150, 300), (150, 300)),
    ((6, 50, 100), (6, 1, 100)),
    ((40_000,), ()),
]


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int16], ids=str
)
def test_many_tiles(cpu_kernels, dtype):
    """Small whole numbers, on which PyTorch's own arithmetic is exact."""
    for shape, own in SHAPES:
        b = torch.randint(1, 9, shape).float()
        atol, mask = torch.randint(0, 4, own).float(), (torch.rand(own) < 0.8) | (own == ())
        error = (torch.rand(shape) * (atol + 1)).floor()
        planted = int(mask.expand(shape).flatten().nonzero()[-3])
        for is_wrong in (False, True):
            error.view(-1)[planted] += 4 * is_wrong
            a = (b + error).where(mask, math.nan if dtype.is_floating_point else -9).to(dtype)
            for x in (a, a.transpose(0, -1).contiguous().transpose(0, -1)):
                arguments = x, b.to(dtype), Tolerance(0, 99, mask=mask, atol_tensor=atol)
                assert cpu_kernels.allclose(*arguments) != is_wrong, (shape, own)
                misses = (~cpu_kernels.isclose(*arguments)).flatten().nonzero()[:, 0].tolist()
                assert misses == [planted] * is_wrong
                found, counted = cpu_kernels.compare(*arguments), error * mask
                used = (counted / atol).nan_to_num(0, math.inf)
                assert (found.numel, found.mismatches) == (mask.expand(shape).sum(), is_wrong)
                assert found.max_abs_error == found.required_atol == counted.max()
                assert found.tolerance_used == pytest.approx(float(used.max()))
                assert found.worst_index == torch.unravel_index(used.argmax(), shape)
                assert found.relative_l2 == pytest.approx(
                    float(counted.double().norm() / (b * mask).double().norm())
                )


@pytest.mark.parametrize("entry", [-1.0, -5e-324, -math.inf, math.nan])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e5m2, torch.int32], ids=str)
def test_an_invalid_atol_passes_nothing_unless_it_is_left_out(backend, dtype, entry):
    a = torch.ones(3, 70).to(dtype)
    for own in ((3, 1), (3, 70)):
        atol = torch.ones(own, dtype=torch.float64)
        atol[1, -1] = entry
        valid = atol >= 0
        tolerance = Tolerance(1, 1, atol_tensor=atol)
        assert not backend.allclose(a, a, tolerance)
        assert torch.equal(backend.isclose(a, a, tolerance), valid.expand(3, 70))
        assert backend.compare(a, a, tolerance).mismatches == 70 // own[1]
        assert backend.allclose(a, a, tolerance._replace(mask=valid))


@pytest.mark.parametrize("function", [torchclose.compare, torchclose.explain])
def test_values_that_were_not_compared_are_not_close(device, function):
    box, none = torch.ones(1, 4, device=device), torch.ones(0, 4, device=device)
    for found in function(none, box), function(box, none), function(box, box, mask=box < 0):
        assert not found and "no element to compare" in str(found)
    assert function(none, none) and function(none, none, mask=box[0] < 0)


def test_compare_takes_a_tensor_as_atol(device):
    a = torch.tensor([[1.0, 2.0], [math.nan, 5.0]], device=device)
    mask = torch.tensor([[True, True], [False, True]], device=device)
    found = torchclose.compare(a, torch.ones_like(a), rtol=0, atol=a[:, 1:] - 1.5, mask=mask)
    assert (found.numel, found.mismatches, found.worst_index) == (3, 2, (0, 1))
    nothing = torchclose.compare(a, a + 1, mask=mask & False)
    assert (nothing.numel, nothing.worst_index) == (0, None)
    with pytest.raises(TypeError, match="`mask` to be a tensor, but got list"):
        torchclose.compare(a, a, mask=[True, False])
    with pytest.raises(RuntimeError, match=r"`atol_tensor` to broadcast"):
        torchclose.compare(a, a, atol=a.flatten())


@pytest.mark.parametrize("own", [(2048, 1), (2048,), (2048, 2048)])
def test_nothing_is_copied(own):
    a, mask, atol = torch.ones(2048, 2048), torch.ones(own).bool(), torch.ones(own).half()

    def run():
        assert torchclose.allclose(a, a, mask=mask, atol_tensor=atol)
        assert torchclose.compare(a, a, mask=mask, atol=atol)

    run()
    assert extra_memory(run) < MIB


@pytest.mark.parametrize("operator", OPERATORS, ids=str)
@pytest.mark.parametrize(("name", "dtype"), [("mask", torch.bool), ("atol_tensor", torch.float32)])
def test_errors_name_the_argument(operator, name, dtype):
    a, good = torch.ones(2, 3), torch.ones(2, 3, dtype=dtype)
    wrong = {
        "to have .*dtype.*, but got Long": good.long(),
        "to have .*dtype.*, but got ComplexFloat": good.cfloat(),
        r"to broadcast to the operands' shape \[2, 3\], but got \[2\]": good[:, 0],
        r"to broadcast to the operands' shape \[2, 3\], but got \[1, 2, 3\]": good[None],
        "on the operands' device cpu, but got meta": good.to("meta"),
        "to have the strided layout, but got Sparse": good.to_sparse(),
    }
    for text, value in wrong.items():
        with pytest.raises(RuntimeError, match=f"`{name}` {text}"):
            operator(a, a, **{name: value})


class Check(torch.nn.Module):
    def forward(self, a, b, mask, atol):
        counts, _ = torch.ops.torchclose.compare(a, b, 0.0, mask=mask, atol_tensor=atol)
        return (
            torchclose.allclose(a, b, 0.0, mask=mask, atol_tensor=atol),
            torchclose.isclose(a, b, 0.0, mask=mask, atol_tensor=atol),
            counts[:2],
        )


def inputs(rows, device="cpu"):
    """Row i is off by i, which its atol allows. Row 1 is padding."""
    errors = torch.arange(rows, dtype=torch.float32, device=device)[:, None]
    a = errors.repeat(1, 3).masked_fill(errors == 1, math.nan)
    return a, torch.zeros_like(a), errors != 1, errors.clone()


def assert_checks(module, rows, device="cpu"):
    a, *rest = inputs(rows, device)
    verdicts = [[True] * 3 for _ in range(rows)]
    assert [x.tolist() for x in module(a, *rest)] == [True, verdicts, [3 * rows - 3, 0]]
    a[0, 2], verdicts[0][2] = 1, False
    assert [x.tolist() for x in module(a, *rest)] == [False, verdicts, [3 * rows - 3, 1]]


def test_script_and_trace(device):
    assert_checks(torchscript.script(Check()), 5, device)
    assert_checks(torchscript.trace(Check(), inputs(4)), 5, device)


def test_export_and_load(tmp_path):
    shapes = [{0: torch.export.Dim("rows", min=2)}] * 4
    program = torch.export.export(Check(), inputs(4), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "check.pt2")
    assert_checks(torch.export.load(tmp_path / "check.pt2").module(), 7)


def test_compile_once_for_every_size(device):
    compiled = torch.compile(Check(), fullgraph=True, dynamic=True)
    assert_checks(compiled, 5, device)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_checks(compiled, 9, device)


@pytest.mark.parametrize("operator", OPERATORS, ids=str)
def test_opcheck(operator, device):
    a, b, mask, atol = inputs(4, device)
    options = {"mask": mask, "atol_tensor": atol.requires_grad_()}
    results = torch.library.opcheck(operator.default, (a.nan_to_num(), b), options)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("columns", [3, 20_000])
@pytest.mark.parametrize("in_dims", [(0, 0, 0, 0), (1, None, None, 1), (None, None, 1, None)])
def test_vmap(device, in_dims, columns):
    shapes = (2, columns), (2, columns), (2, 1), (columns,)
    a, b, mask, atol = (torch.randint(3, (4, *shape), device=device).float() for shape in shapes)
    batches = [a, b, mask > 0, atol]
    batches[2][3] = False
    given = [x[0] if d is None else x.movedim(0, d) for x, d in zip(batches, in_dims, strict=True)]
    found = torch.vmap(Check(), in_dims)(*given)
    for i in range(4):
        a, b, mask, atol = (x[0 if d is None else i] for x, d in zip(batches, in_dims, strict=True))
        close = ((a - b).abs() <= atol) | ~mask
        counts = [mask.sum() * columns, (~close).sum()]
        assert [x[i].tolist() for x in found] == [close.all(), close.tolist(), counts]


@pytest.mark.parametrize("columns", [3, 40_000])
def test_vmap_of_an_empty_batch(device, columns):
    a = torch.ones(0, columns, device=device)
    found = torch.vmap(Check(), (0, None, 0, None))(a, a.new_ones(columns), a > 0, a.new_ones(1))
    assert [(x.shape, x.dtype) for x in found] == [
        ((0,), torch.bool),
        ((0, columns), torch.bool),
        ((0, 2), torch.int64),
    ]
