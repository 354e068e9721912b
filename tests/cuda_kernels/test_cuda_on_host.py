"""What the CUDA sources do beyond the verdicts, and proof that their tests on the host can fail."""

import shutil
import struct
from contextlib import closing

import pytest
import torch
from support.agreement import assert_same_figures, noisy_pair, permuted
from support.cuda_host import NATIVE, ROOT, Crashed, CudaOnHost, Gpu, Memory, make
from support.reference import DTYPES

from torchclose._core.tolerance import Tolerance

pytestmark = pytest.mark.slow

EXACT = Tolerance(0, 0)
H100 = Gpu(132 * 32, 256, 2**31 - 1)


@pytest.fixture(scope="module")
def host():
    with closing(CudaOnHost(make(NATIVE / "asan" / "cuda_host"))) as host:
        yield host


@pytest.mark.parametrize("count", [0, 1, 1024, 16384])
def test_small_inputs_take_one_launch(host, count):
    host.gpu = H100
    a = torch.ones(count)
    assert host.allclose(a, a.clone(), EXACT)
    assert host.launches == 1
    assert host.isclose(a, a.clone(), EXACT).all()
    assert host.launches == min(count, 1)


def test_blocks_of_the_real_size(host):
    host.gpu = H100._replace(max_blocks=3)
    a, b = torch.ones(40_003), torch.ones(40_003)
    assert host.allclose(a[1:], b[1:], EXACT)
    a[-1] = 2
    assert not host.allclose(a[1:], b[1:], EXACT)
    assert host.compare(a[1:], b[1:], EXACT).worst_index == (40_001,)


def test_a_miss_at_any_step_survives_the_early_exit(host):
    host.gpu = Gpu(2, 2, 2**31 - 1)
    for bad in range(0, 1300, 31):
        a = torch.ones(1300)
        a[bad] = 2
        assert not host.allclose(a, torch.ones(1300), EXACT)


@pytest.mark.parametrize("layout", ["dense", "transposed", "masked"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_screens_take_nearly_every_pack(host, dtype, layout):
    """Or the instructions of the common path would say nothing."""
    host.gpu = Gpu(1, 1, 2**31 - 1)
    a, b = noisy_pair((64, 128), dtype, dtype)
    b = permuted(b, (1, 0)) if layout == "transposed" else b
    extras = (torch.rand(128) < 0.9, torch.full((64, 1), 70.0)) if layout == "masked" else ()
    tolerance = Tolerance(0.1, 70, False, False, *extras)
    assert host.allclose(a, b, tolerance)
    assert host.declined_pairs == 0
    host.isclose(a, b, tolerance)
    assert host.declined_pairs == 0
    host.compare(a, b, tolerance)
    assert 0 < host.declined_pairs < a.numel() / 8


@pytest.mark.parametrize("mask", [None, torch.tensor(True)], ids=["dense", "strided"])
def test_the_screen_takes_most_of_a_first_step(host, mask):
    host.gpu = H100
    a, b = noisy_pair(8192, torch.bfloat16, torch.bfloat16)
    assert_same_figures(host, a, b, Tolerance(0.1, 2, mask=mask))
    print(f"{host.declined_pairs / len(a):.2f} of the pairs went to the rule")
    assert host.declined_pairs < len(a) / 5


@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("noise", [0, 1])
def test_a_causal_fill_counts_as_on_the_cpu(host, fill, noise):
    host.gpu = Gpu(2, 4, 2**31 - 1)
    b = torch.randn(40, 40)
    hidden = torch.ones(40, 40, dtype=torch.bool).tril()
    a, b = (x.masked_fill(hidden, fill) for x in (b + noise * torch.randn(40, 40), b))
    atols = torch.ones(40).index_fill(0, torch.tensor(3), -1)
    assert_same_figures(host, a, b, Tolerance(0.1, 1))
    assert_same_figures(host, a, b, Tolerance(0.1, 0, atol_tensor=atols))


def test_the_screen_takes_integers_that_tie(host):
    host.gpu = Gpu(1, 1, 2**31 - 1)
    for least, tolerance in [(3, Tolerance(0.1, 0.45)), (0, Tolerance(0.1, 3)), (3, EXACT)]:
        b = torch.randint(least, 9, (8192,))
        host.compare(b + 1, b, tolerance)
        assert host.declined_pairs < 200


def finds_the_last_of_five_billion(host, fold, strides):
    # A block for each step, of which only the last few run.
    host.gpu = Gpu(2**31 - 1, 256, 2**31 - 1, last_blocks_only=2)
    count = 5_000_003_584  # whole steps, so that the last element falls to the last block
    size = (count - 1) * strides[0] + 1
    a, b = Memory(torch.uint8, size, b"\1"), Memory(torch.uint8, count, b"\0")
    return host.request(fold, [[count, *strides, 1, 0, 0]], a, b, EXACT)[-2:]


@pytest.mark.parametrize("strides", [(1, 1), (2, 1), (1, 0)])
def test_indices_past_five_billion(host, strides):
    assert finds_the_last_of_five_billion(host, "allclose", strides) == b"\0"
    assert finds_the_last_of_five_billion(host, "isclose", strides) == b"\1\0"


def test_the_worst_index_past_five_billion(host):
    host.gpu = Gpu(3, 2, 2**31 - 1)
    a, b = Memory(torch.uint8, 5 * 10**9 + 4, b"\7"), Memory(torch.uint8, 4, bytes(4))
    dims = [[4, 1, 1, 1, 0, 0], [3, 25 * 10**8, 0, 25 * 10**8, 0, 0]]
    numel, mismatches, _, worst = struct.unpack_from(
        "4q", host.request("compare", dims, a, b, EXACT)
    )
    assert (numel, mismatches, worst) == (12, 1, 5 * 10**9 + 3)


def finds_a_bad_tail(host):
    a = torch.ones(67)
    a[-1] = 2
    return not host.allclose(a, torch.ones(67), EXACT)


def counts_across_a_block(host):
    host.gpu = Gpu(2, 8, 2**31 - 1)
    return host.compare(torch.ones(999), torch.zeros(999), EXACT).mismatches == 999


def finds_a_bad_element_far_away(host):
    return finds_the_last_of_five_billion(host, "allclose", (1, 1)) == b"\0"


FAULTS = {
    "tail dropped": (
        "asan",
        "all_close",
        "dense.cuh",
        "i < dense.head + (dense.numel - tail);",
        "i < dense.head;",
        finds_a_bad_tail,
    ),
    "barrier removed": (
        "tsan",
        "record",
        "block.cuh",
        "__syncthreads();\n    if (threadIdx.x < half)",
        "if (threadIdx.x < half)",
        counts_across_a_block,
    ),
    "index narrowed": (
        "asan",
        "all_close",
        "dense.cuh",
        "const int64_t first =",
        "const uint32_t first =",
        finds_a_bad_element_far_away,
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, tmp_path):
    sanitizer, kernel, file, before, after, check = FAULTS[fault]
    sound = make(NATIVE / sanitizer / "cuda_host")
    with closing(CudaOnHost(sound)) as host:
        assert check(host)

    shutil.copytree(
        ROOT / "csrc/cuda", tmp_path / "cuda", ignore=shutil.ignore_patterns("primitives*")
    )
    source = tmp_path / "cuda" / file
    assert source.read_text().count(before) == 1
    source.write_text(source.read_text().replace(before, after))
    # The other kernels need no rebuild: their copies are newer than any source.
    (tmp_path / sanitizer).mkdir()
    for built in sound.parent.glob("*.o"):
        if built.stem != kernel:
            shutil.copy(built, tmp_path / sanitizer)
    shadowed = f"NATIVE={tmp_path}", f"SHADOW={tmp_path}"
    # A wrong answer shows without AddressSanitizer, which would take most of the time.
    make(tmp_path / sanitizer / f"{kernel}.o", *shadowed, "SANITIZE_asan=")
    faulty = make(tmp_path / sanitizer / "cuda_host", *shadowed)

    with closing(CudaOnHost(faulty)) as host:
        if sanitizer == "tsan":
            with pytest.raises(Crashed, match="data race"):
                check(host)
        else:
            assert not check(host)
