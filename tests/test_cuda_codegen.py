"""What nvcc makes of the kernels, with the flags of the real build."""

import re
import shutil
import subprocess

import pytest
from support.cuda_host import NATIVE, make

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")


@pytest.fixture(
    scope="module",
    params=[f"sm_{sm}/{kernel}" for sm in (80, 90) for kernel in ("all_close", "mask", "record")],
)
def kernels(request):
    """The PTX of each walk and what ptxas said of it, by its C++ name."""
    listing = make(NATIVE / f"{request.param}.txt")
    reports = dict(re.findall(r"Function properties for (\S+)\n\s*(.*)", listing.read_text()))
    bodies = dict(
        re.findall(
            r"\.entry (\w*walk_\w+)\((.*?)\n}", listing.with_suffix(".ptx").read_text(), re.S
        )
    )
    names = subprocess.check_output(["c++filt", *bodies], text=True).splitlines()
    assert len(names) >= 20
    return {name: (bodies[key], reports[key]) for name, key in zip(names, bodies, strict=True)}


def test_no_spills_and_no_local_memory(kernels):
    for name, (ptx, report) in kernels.items():
        assert report == "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads", name
        assert ".local" not in ptx, name


def test_contiguous_kernels_issue_several_16_byte_loads_together(kernels):
    dense = {name: ptx for name, (ptx, _) in kernels.items() if "walk_dense" in name}
    assert len(dense) >= 8
    for name, ptx in dense.items():
        straight_runs = re.split(r"\bbra\b|\$L__\w+:", ptx)
        loads = max(len(re.findall(r"ld\.global\.nc\.v4\.[ub]32", run)) for run in straight_runs)
        assert loads >= (4 if "RecordFold" in name else 8), name


def test_every_step_of_the_bound_is_rounded(kernels):
    for name, (ptx, _) in kernels.items():
        assert re.search(r"mul\.rn\.f(32|64)", ptx), name
        # Without an explicit rounding mode, ptxas would be free to fuse them.
        assert not re.search(
            r"\b(fma|mad)\.\S*f(32|64)|\b(mul|add|sub)\.f(32|64)|\.ftz|\.approx", ptx
        ), name
