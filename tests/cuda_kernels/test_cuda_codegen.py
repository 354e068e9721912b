"""What nvcc makes of the kernels, with the flags of the real build."""

import functools
import re
import shutil
import subprocess

import pytest
from support import sass
from support.cuda_host import NATIVE, ROOT, make

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")]

# Without an explicit rounding mode, ptxas is free to fuse these, in the screens too.
MAY_BE_FUSED = re.compile(r"(?<![\w.])(mul|add|sub)\.f(32|64)")


def listing(kernel):
    return make(NATIVE / "sm_90" / f"{kernel}.txt")


@pytest.fixture(params=["all_close", "mask", "record"])
def kernel(request):
    return request.param


@functools.cache
def functions(kernel):
    """The PTX of each kernel and of each function that they call, by its mangled name."""
    ptx = listing(kernel).with_suffix(".ptx").read_text()
    return dict(re.findall(r"(_ZN10torchclose\w+)\([^;{]*\n{\n(.*?)\n}\n", ptx, re.S))


@functools.cache
def walks(kernel):
    return sass.disassemble(listing(kernel).with_suffix(".cubin"))


def test_no_spills_and_no_local_memory(kernel):
    reports = re.findall(
        r"Function properties for (\w+walk_\w+)\n\s*(.*)", listing(kernel).read_text()
    )
    assert len(reports) >= 14
    for name, report in reports:
        assert report == "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads", name
        assert ".local" not in functions(kernel)[name], name


def test_the_profile_has_no_spills_and_leaves_nothing_to_be_fused():
    reports = re.findall(r"(\d+) bytes spill stores", listing("profile").read_text())
    assert set(reports) == {"0"}
    assert not MAY_BE_FUSED.search(listing("profile").with_suffix(".ptx").read_text())


def test_every_step_of_the_rule_is_rounded(kernel):
    rules = [ptx for name, ptx in functions(kernel).items() if "_by_rule" in name]
    assert len(rules) == 4  # one for each arithmetic type
    for ptx in rules:
        assert re.search(r"mul\.rn\.f(32|64)", ptx)
        assert not re.search(r"\b(fma|mad)\.\S*f(32|64)|\.ftz|\.approx", ptx)
    everything = listing(kernel).with_suffix(".ptx").read_text()
    assert not MAY_BE_FUSED.search(everything)
    assert not re.search(r"(?<!sqrt\.approx)\.ftz", everything)


# Each dtype's name in C++, its size, and the instructions that one pair may take.
BYTES = [
    *("Float8<3, 7, (Specials)1>", "Float8<2, 15, (Specials)0>"),
    *("unsigned char", "signed char", "Bool"),
]
BUDGETS = [
    *(("all_close", name, 1, 16) for name in BYTES),
    *(("all_close", name, 2, 18) for name in ["BFloat16", "Half", "short"]),
    *(("all_close", name, 4, 18) for name in ["float", "int"]),
    ("all_close", "ComplexOf<float>", 8, 40),
    ("record", "BFloat16", 2, 36),
    ("record", "Half", 2, 36),
    ("record", "float", 4, 48),
]
FLOAT64_OR_DIVISION = re.compile(r"\bD(ADD|MUL|FMA|SETP)\b|F64|MUFU\.RCP")


@pytest.mark.parametrize(("kernel", "dtype", "size", "budget"), BUDGETS)
def test_instructions_for_each_pair(kernel, dtype, size, budget):
    (lines,) = (
        lines
        for name, lines in walks(kernel).items()
        if f"Dense<{dtype},{dtype}>".replace(" ", "") in name
    )
    path = sass.common_path(lines)
    loads = sum(bool(sass.WIDE_LOAD.search(instruction)) for instruction in path)
    pairs = loads * 16 // (2 * size)
    assert loads == 8
    # A path that skipped the screen would not compare once for each pair.
    assert sum("FSETP" in instruction for instruction in path) >= pairs
    print(f"{len(path) / pairs:.1f} instructions for each pair")
    assert len(path) / pairs <= budget


def test_narrow_lanes_take_no_float64_and_no_division_between_calls(kernel):
    narrow = {
        name: lines
        for name, lines in walks(kernel).items()
        if "walk_dense" in name and "double" not in name
    }
    assert len(narrow) >= 7
    for name, lines in narrow.items():
        assert list(filter(FLOAT64_OR_DIVISION.search, sass.common_path(lines))) == [], name


def test_the_strided_walks_have_16_byte_loads(kernel):
    strided = {name: lines for name, lines in walks(kernel).items() if "walk_strided" in name}
    assert len(strided) == 6
    for name, lines in strided.items():
        assert sum(bool(sass.WIDE_LOAD.search(text)) for _, text in lines) >= 4, name


@pytest.mark.parametrize(("sm", "has_hardware"), [(75, False), (89, True)])
def test_float8_is_decoded_by_the_hardware_that_can(sm, has_hardware, tmp_path):
    (tmp_path / "decode.cu").write_text(
        '#include "cuda/lanes.cuh"\n'
        "__global__ void decode(uint32_t word, float* value) {\n"
        "  *value = torchclose::cuda::float_at(torchclose::Float8E4M3{}, word, 0);\n"
        "}\n"
    )
    command = ["nvcc", "-std=c++20", f"-I{ROOT}/csrc", f"-arch=sm_{sm}", "-cubin", "--keep"]
    subprocess.run([*command, "decode.cu"], cwd=tmp_path, check=True)
    assert ("e4m3x2" in (tmp_path / "decode.ptx").read_text()) == has_hardware
