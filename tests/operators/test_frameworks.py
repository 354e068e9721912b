"""TorchScript, torch.compile, torch.export, torch.vmap and LibTorch."""

import subprocess
from pathlib import Path

import pytest
import torch
from support import torchscript
from support.process import run_python
from torch.utils._python_dispatch import TorchDispatchMode

import torchclose
from torchclose._core import library

pytestmark = pytest.mark.slow

ops = torch.ops.torchclose
DATA = Path(__file__).parents[1] / "data"


class Check(torch.nn.Module):
    def forward(self, a, b):
        counts, _ = torch.ops.torchclose.compare(a, b, 0.0, 0.5)
        return torchclose.allclose(a, b, atol=0.5), torchclose.isclose(a, b, 0.0, 0.5), counts[1]


def assert_checks(module, device="cpu", count=6):
    a = torch.arange(count, dtype=torch.float32, device=device)
    b = a + 0.25
    assert [x.tolist() for x in module(a, b)] == [True, [True] * count, 0]
    b[-1] = 99
    assert [x.tolist() for x in module(a, b)] == [False, [True] * (count - 1) + [False], 1]


EXAMPLE = (torch.zeros(4), torch.ones(4))


def exported():
    size = torch.export.Dim("size")
    return torch.export.export(Check(), EXAMPLE, dynamic_shapes=({0: size}, {0: size}))


def test_script_and_trace(device):
    assert_checks(torchscript.script(Check()), device)
    assert_checks(torchscript.trace(Check(), EXAMPLE), device)


def test_saved_models_load_in_a_new_process(tmp_path):
    torchscript.script(Check()).save(tmp_path / "script.pt")
    torchscript.trace(Check(), EXAMPLE).save(tmp_path / "trace.pt")
    torch.export.save(exported(), tmp_path / "export.pt2")
    output = run_python(
        """
        import torch, torchclose
        from torch.jit._serialization import load
        for model in load("script.pt"), load("trace.pt"), torch.export.load("export.pt2").module():
            print([x.tolist() for x in model(torch.tensor([1.0, 2.0]), torch.tensor([1.0, 3.0]))])
        """,
        cwd=tmp_path,
    )
    assert output == "[False, [True, False], 1]\n" * 3


def test_models_saved_by_the_first_release_still_load():
    assert_checks(torchscript.load(DATA / "check-0.1.0.pt"))
    assert_checks(torch.export.load(DATA / "check-0.1.0.pt2").module())


def test_the_library_needs_no_python():
    """docs/reference.md runs saved models without it."""
    dynamic = subprocess.check_output(["readelf", "-d", library.PATH], text=True)
    needed = [line for line in dynamic.splitlines() if "NEEDED" in line]
    assert needed and not any("python" in line for line in needed)


def test_compile_once_for_every_size(device):
    compiled = torch.compile(Check(), fullgraph=True, dynamic=True)
    assert_checks(compiled, device, 6)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_checks(compiled, device, 19)


def test_compile_with_broadcast_strided_and_data_dependent_shapes():
    def misses(a, b):
        kept = a[a > 0]
        return (~torchclose.isclose(a.T, b)).sum(0), torchclose.isclose(kept, kept.round()).sum()

    a, b = torch.tensor([[1.0, 2.0, -3.0], [1.5, 2.0, 0.0]]), torch.tensor([1.0, 2.0])
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        results = torch.compile(misses, fullgraph=True, dynamic=True)(a, b)
    assert [x.tolist() for x in results] == [[2, 2], 3]


@pytest.mark.parametrize("name", ["allclose", "isclose"])
def test_modes_subclasses_and_fx_see_the_operator(name):
    function, seen = getattr(torchclose, name), []

    def note(_self, operator, _types, args=(), kwargs=None):
        seen.append(str(operator))
        return torch.tensor(True)

    class Subclass(torch.Tensor):
        __torch_function__ = classmethod(note)

    class FunctionMode(torch.overrides.TorchFunctionMode):
        __torch_function__ = note

    class DispatchMode(TorchDispatchMode):
        __torch_dispatch__ = note

    a, b = EXAMPLE
    assert function(a, b.as_subclass(Subclass)).all()
    for mode in (FunctionMode, DispatchMode):
        with mode():
            result = function(a, b)
        assert result.all()
    full = f"torchclose.{name}"
    assert seen == [full, full, f"{full}.default"]
    assert full in torch.fx.symbolic_trace(lambda a, b: function(a, b)).code


def test_export():
    assert_checks(exported().module(), count=11)


def test_meta():
    a, b = torch.empty(2, 1, device="meta"), torch.empty(3, dtype=torch.int8, device="meta")
    results = [ops.allclose(a, b), ops.isclose(a, b), *ops.compare(a, b)]
    assert all(x.is_meta for x in results)
    assert [x.shape for x in results] == [(), (2, 3), (6,), (6,)]


@pytest.mark.parametrize("operator", [ops.allclose, ops.isclose, ops.compare], ids=str)
def test_opcheck(operator, device):
    a = torch.randn(4, 5, device=device)
    samples = [
        (a, a + 1e-3, 0.0, 1e-2),
        (a.T, a[:, 0].half()),
        (a.clone().requires_grad_(), a[:, :1], 0.1, 0.1, True, True),
        (a[:0], a[0]),
    ]
    for sample in samples:
        assert set(torch.library.opcheck(operator.default, sample).values()) == {"SUCCESS"}


@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 1), (1, 0)])
@pytest.mark.parametrize(
    "shapes", [((3, 2), (3, 2)), ((2,), (3, 2)), ((3,), (1,)), ((40_000,), (40_000,))]
)
@pytest.mark.filterwarnings("error")
def test_vmap_gives_one_result_for_each_sample(device, in_dims, shapes):
    batches = [torch.zeros(4, *shape, device=device) for shape in shapes]
    for batch, dim, sample in zip(batches, in_dims, (1, 2), strict=True):
        if dim is not None:
            batch[sample].view(-1)[-1] = 1
    inputs = [
        x[0] if dim is None else x.movedim(0, dim) for x, dim in zip(batches, in_dims, strict=True)
    ]
    masks = torch.stack([torch.isclose(x, y) for x, y in zip(*batches, strict=True)])
    assert torch.equal(torch.vmap(torchclose.isclose, in_dims)(*inputs), masks)
    assert torch.equal(torch.vmap(torchclose.allclose, in_dims)(*inputs), masks.flatten(1).all(1))
    counts, _ = torch.vmap(ops.compare, in_dims)(*inputs)
    assert torch.equal(counts[:, 1], (~masks).flatten(1).sum(1))


def test_nested_vmap_over_scalars_with_keywords():
    a = torch.tensor([[0.0, 1.0], [2.0, 3.0]])
    verdicts = torch.vmap(torch.vmap(lambda x: ops.allclose(x, torch.tensor(0.0), atol=1.5)))(a)
    assert verdicts.tolist() == [[True, True], [False, False]]
