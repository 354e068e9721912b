"""The operators' inputs, errors and use of memory."""

import math
import platform

import pytest
import torch
from support.process import run_python
from timing import MIB, extra_memory

import torchclose
from torchclose import _native

ops = torch.ops.torchclose
OPERATORS = [ops.allclose, ops.isclose, ops.compare]


def test_the_schemas_are_as_released():
    arguments = (
        "(Tensor a, Tensor b, float rtol=1.0000000000000001e-05, float atol=1e-08, "
        "bool equal_nan=False, bool symmetric=False, Tensor? mask=None, Tensor? atol_tensor=None)"
    )
    assert [str(op.default._schema) for op in OPERATORS] == [
        f"torchclose::allclose{arguments} -> Tensor",
        f"torchclose::isclose{arguments} -> Tensor",
        f"torchclose::compare{arguments} -> (Tensor counts, Tensor figures)",
    ]


def test_the_verdict_is_a_scalar_on_the_device(device):
    a = torch.ones(3, device=device)
    verdict = torchclose.allclose(a, a)
    assert (verdict.shape, verdict.dtype, verdict.device) == ((), torch.bool, a.device)


def test_no_elements_means_close(device):
    a, b = torch.ones(0, 3, device=device), torch.zeros(1, 3, device=device)
    assert torchclose.allclose(a, b)
    assert torchclose.isclose(a, b).shape == (0, 3)
    assert torchclose.compare(a, b).worst_index is None


def test_a_cpu_scalar_stands_beside_any_device(device):
    a = torch.full((5000,), 2.0, device=device)
    for scalar in (torch.tensor(2), torch.tensor(2 + 0j).conj(), torch.tensor(2.0)):
        assert torchclose.allclose(a, scalar) and torchclose.allclose(scalar, a)
        assert torchclose.isclose(scalar + 1, a).device == a.device
        assert torchclose.compare(scalar + 1, a).mismatches == 5000


def test_results_carry_no_gradient_and_inputs_do_not_change(device):
    a = torch.randn(100, device=device, requires_grad=True)
    before = a.detach().clone()
    results = [ops.allclose(a, a * 2), ops.isclose(a, a * 2), *ops.compare(a, a * 2)]
    assert not any(result.requires_grad for result in results)
    assert torch.equal(a, before) and a._version == 0


def test_inference_mode(device):
    with torch.inference_mode():
        a = torch.ones(100, device=device)
        assert not torchclose.allclose(a, a + 1)
    assert torchclose.allclose(a, a)


def test_zero_tensors(device):
    zeros = torch._efficientzerotensor((3, 400), device=device)
    values = torch.zeros(3, 400, device=device)
    assert torchclose.allclose(zeros, values) and torchclose.allclose(zeros, zeros)
    values[1, 2] = 1
    assert torchclose.compare(values, zeros).worst_index == (1, 2)


def test_the_mask_keeps_a_dense_layout(device):
    a = torch.randn(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    assert torchclose.isclose(a, a).stride() == a.stride()
    assert torchclose.isclose(a[0, 0, 0, 0], a).stride() == a.stride()


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "broadcast", "sliced"])
def test_inputs_of_many_tiles_match_pytorch(device, layout):
    b = torch.randn(1031, 777, device=device)
    b = {"transposed": b.T.contiguous().T, "broadcast": b[:, :1], "sliced": b[::2, 3::2]}.get(
        layout, b
    )
    a = b + 1e-3 * torch.randn(len(b), 777 if layout == "broadcast" else b.shape[1], device=device)
    a = a.contiguous()
    for atol in (1e-3, 4e-3, 1e-2):
        expected = torch.isclose(a, b, 0, atol)
        assert torch.equal(torchclose.isclose(a, b, 0, atol), expected)
        assert torchclose.allclose(a, b, 0, atol) == expected.all()
        found = torchclose.compare(a, b, rtol=0, atol=atol)
        assert found.mismatches == (~expected).sum()
        assert (a - b).abs()[found.worst_index] == (a - b).abs().max() == found.max_abs_error


def test_dimensions_along_which_all_is_expanded_are_walked_once(device):
    """Walking these 10^16 pairs would take months."""
    shape = (10**7, 5, 10**7, 40)
    b = torch.ones(5, 1, 40, device=device)
    a, mask = b.clone(), torch.arange(40, device=device) != 9
    a[3, 0, 7], a[4, 0, 8], a[0, 0, 9] = 2, math.nan, 5
    assert torchclose.allclose(b.expand(shape), b.new_ones(()).expand(shape))
    assert not torchclose.allclose(a.expand(shape), b)
    found = torchclose.compare(a.expand(shape), b, mask=mask)
    assert (found.numel, found.worst_index) == (195 * 10**14, (0, 3, 0, 7))
    assert (found.mismatches, found.nonfinite_mismatches) == (2 * 10**14, 10**14)
    assert found.relative_l2 == pytest.approx(194**-0.5)
    everywhere = torchclose.compare(a[3, 0, 7].expand(shape), b[0, 0, 0])
    assert (everywhere.mismatches, everywhere.worst_index) == (2 * 10**16, (0, 0, 0, 0))
    # A mask that varies along such a dimension keeps it.
    assert torchclose.compare(a[3, 0, 7].expand(40), b[0, 0, 0], mask=mask).mismatches == 39


def test_flushing_subnormals_changes_no_verdict():
    a, b = torch.full((1 << 20,), 1e-40), torch.zeros(1 << 20)
    least = torch.tensor([1e-310], dtype=torch.float64)
    torch.set_flush_denormal(True)
    try:
        assert not torchclose.isclose(a, b, 0, 0).any()
        assert torchclose.allclose(least, b[:1], 0, 1e-309) and not torchclose.allclose(
            least, b[:1], 0, 1e-311
        )
        assert (a[:1] * 1).view(torch.int32) == 0, "the setting is back in force"
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize(
    "view", ["plain", "transposed", "conjugate", "negative", "mixed", "broadcast"]
)
def test_allclose_and_compare_copy_nothing(view):
    a = torch.ones(2048, 2048, dtype=torch.complex64 if view == "conjugate" else torch.float32)
    b = {
        "plain": a.clone,
        "transposed": lambda: a.T,
        "conjugate": a.conj,
        "negative": lambda: torch._neg_view(-a),
        "mixed": a.bfloat16,
        "broadcast": lambda: a[0],
    }[view]()
    assert torchclose.allclose(a, b) and torchclose.compare(a, b)
    assert extra_memory(lambda: (torchclose.allclose(a, b), torchclose.compare(a, b))) < MIB
    assert extra_memory(lambda: a + b) > 8 * MIB, "the measure sees a copy"


@pytest.mark.parametrize("operator", OPERATORS, ids=str)
@pytest.mark.filterwarnings("ignore")
class TestErrors:
    @pytest.mark.parametrize("value", [-1.0, math.nan])
    @pytest.mark.parametrize("name", ["rtol", "atol"])
    @pytest.mark.parametrize("place", ["cpu", "meta"])
    def test_tolerance(self, operator, name, value, place):
        a = torch.ones(0, device=place)
        with pytest.raises(RuntimeError, match=f"`{name}` to be zero or more, but got (-1|nan)"):
            operator(a, a, **{name: value})

    def test_shapes(self, operator, device):
        with pytest.raises(RuntimeError, match=r"broadcast, but got \[2, 3\] and \[4\]"):
            operator(torch.ones(2, 3, device=device), torch.ones(4, device=device))

    def test_devices(self, operator):
        with pytest.raises(RuntimeError, match="one device, but got cpu and meta"):
            operator(torch.ones(2), torch.ones(2, device="meta"))

    def test_dtype(self, operator):
        with pytest.raises(RuntimeError, match=r"`b` to have a .* dtype, but got Bits8"):
            operator(torch.ones(2), torch.empty(2, dtype=torch.bits8))
        with pytest.raises(RuntimeError, match="got QInt8; dequantize"):
            operator(torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8), torch.ones(2))

    def test_layout(self, operator):
        dense = torch.eye(2)
        others = {
            "Sparse": dense.to_sparse(),
            "SparseCsr": dense.to_sparse_csr(),
            "a nested tensor": torch.nested.nested_tensor([dense]),
            "a jagged tensor": torch.nested.nested_tensor([dense], layout=torch.jagged),
        }
        for name, other in others.items():
            with pytest.raises(RuntimeError, match=f"strided layout, but got {name}"):
                operator(other, other)

    def test_cuda_tensor_without_a_cuda_kernel(self, operator):
        class OnCuda(torch.Tensor):
            __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

        a = torch.Tensor._make_wrapper_subclass(OnCuda, (2,), device="cuda")
        # The kernel that the dispatcher falls back on in a CPU-only build.
        with pytest.raises(RuntimeError, match="CUDA tensor, but this build is CPU-only"):
            operator.default._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, a, a)


def test_the_instruction_set_follows_pytorch():
    code = "from torchclose import _native; print(_native.instruction_set())"
    baseline = "portable" if platform.machine() == "x86_64" else "neon"
    assert run_python(code, env={"ATEN_CPU_CAPABILITY": "default"}) == f"{baseline}\n"
    assert _native.instruction_set() == {"AVX2": "avx2", "AVX512": "avx512"}.get(
        torch.backends.cpu.get_cpu_capability(), baseline
    )
    with pytest.raises(ValueError, match=r"one of portable.*but got mmx"):
        _native.force_instruction_set("mmx")


def test_a_torch_that_is_too_old_is_named():
    message = run_python("""
        import torch
        torch.__version__ = "2.3.0"
        try:
            import torchclose
        except ImportError as error:
            print(error)
    """)
    assert "needs torch 2.11 or newer, but this is torch 2.3.0" in message


def test_the_package_may_be_imported_twice():
    output = run_python("""
        import sys, torch
        from unittest import mock
        with mock.patch.dict(sys.modules):
            import torchclose
        import torchclose, torch.distributed.tensor
        print(torch.vmap(torchclose.allclose)(torch.eye(2)[0], torch.ones(2)).tolist())
    """)
    assert output == "[True, False]\n"


def test_nothing_heavy_is_imported():
    imported = run_python("""
        import sys, torch
        before = set(sys.modules)
        import torchclose
        torchclose.testing.assert_close([torch.ones(3)], [torch.ones(3)])
        try:
            torchclose.testing.assert_close(torch.randn(9, 9), torch.ones(9, 9))
        except AssertionError:
            print(*(x for x in set(sys.modules) - before if not x.startswith("torchclose")))
    """).split()
    assert len(imported) < 10, imported


@pytest.mark.slow
def test_a_thread_may_have_a_small_stack():
    printed = run_python("""
        import threading, torch, torchclose
        from torchclose.testing import assert_close

        def work():
            a = torch.rand(512, 512, dtype=torch.float64)
            b = a.T.contiguous().T
            print(bool(torchclose.allclose(a, b)), bool(torchclose.isclose(a, b).all()))
            print(bool(torchclose.compare(a, b)), bool(torchclose.explain(a, 2 * b)))
            print(assert_close(a, b, max_relative_l2=0.1))

        threading.stack_size(128 * 1024)
        threading.Thread(target=work).start()
    """)
    assert printed.split() == ["True", "True", "True", "False", "None"]
