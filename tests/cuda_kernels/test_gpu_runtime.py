"""The kernel library has a CUDA runtime of its own, which must agree with PyTorch's."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.process import ROOT, run_python

import torchclose
from torchclose._core.devices import why_no_kernel


def test_the_build_has_code_for_this_device(device):
    assert why_no_kernel(torch.empty(0, device=device).device) is None


def test_a_thread_that_has_not_used_the_device(device):
    a, b = torch.ones(100_000, device=device), torch.zeros(100_000, device=device)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torchclose.compare, a, b).result().mismatches == 100_000


@pytest.mark.slow
def test_the_very_first_call_can_be_captured(gpu):
    code = """
        import torch, torchclose
        a, b = torch.ones(2, 100_000, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            verdict = torchclose.allclose(a, b)
        for value in (1, 2):
            a[-1] = value
            graph.replay()
            print(verdict.item())
        """
    assert run_python(code) == "True\nFalse\n"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_a_card_without_code_is_served_by_the_host(device, tmp_path):
    """A library that is loaded first answers for the card, and has code for another one."""
    other = 90 if device == "cuda" and torch.cuda.get_device_capability()[0] == 8 else 80
    library = tmp_path / "other_card.so"
    options = ["-shared", "-Xcompiler=-fPIC", f"-gencode=arch=compute_{other},code=sm_{other}"]
    subprocess.check_call(
        ["nvcc", *options, "-Icsrc", "csrc/cuda/runtime.cu", "-o", library], cwd=ROOT
    )
    code = """
        import sys, warnings, torch, torchclose
        a, b = torch.tensor([[1.0, 2.0], [1.0, 3.0]], device=sys.argv[1])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            print(bool(torchclose.allclose(a, b)), torchclose.isclose(a, b).tolist())
            print(torchclose.compare(a, b).worst_index, torchclose.explain(a, b).comparison.close)
            torchclose.testing.assert_close(a, a)
        print(any("has no kernel" in str(warning.message) for warning in caught))
        """
    output = run_python(code, device, env={"LD_PRELOAD": str(library)})
    assert output == f"False [True, False]\n(1,) False\n{device == 'cuda'}\n"


@pytest.mark.slow
def test_the_benchmarks_reader_loads_16_bytes_at_a_time():
    triton = pytest.importorskip("triton")
    import gpu_reader
    from triton.backends.compiler import GPUTarget

    if not isinstance(gpu_reader.add_up, triton.JITFunction):
        pytest.skip("Triton is interpreting")
    signature = {"words": "*i32", "sums": "*i32", "BLOCK": "constexpr"}
    aligned = {(0,): [["tt.divisibility", 16]]}  # as a launch finds a storage
    for block in gpu_reader.WORDS_PER_BLOCK:
        source = triton.compiler.ASTSource(gpu_reader.add_up, signature, {"BLOCK": block}, aligned)
        options = {"num_warps": gpu_reader.WARPS}
        ptx = triton.compile(source, GPUTarget("cuda", 90, 32), options).asm["ptx"]
        assert ptx.count("ld.global") == ptx.count("ld.global.v4") == block // 1024
