"""The library that was built is safe on any x86-64, and threaded whichever compiler made it."""

import platform
import re
import subprocess
import sys

import pytest
from support.process import run_python

from torchclose._core import library

pytestmark = pytest.mark.slow


@pytest.mark.skipif(platform.machine() != "x86_64", reason="x86-64 only")
def test_avx_stays_in_the_code_that_is_chosen_at_run_time():
    listing = subprocess.check_output(
        ["objdump", "-d", "--no-show-raw-insn", library.KERNELS_PATH], text=True
    )
    functions = re.findall(r"^\w+ <(.*)>:\n((?:.+\n)+)", listing, re.M)
    with_avx = {name for name, code in functions if re.search(r"\tv\w+ .*%[xyz]mm", code)}
    with_avx512 = {name for name, code in functions if re.search(r"%(zmm|k[0-7])", code)}
    assert with_avx512 and with_avx - with_avx512
    assert [name for name in with_avx if not re.search("3cpu(4avx2|6avx512)", name)] == []
    assert [name for name in with_avx512 if "3cpu6avx512" not in name] == []


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_large_comparison_starts_the_threads_of_torch():
    code = """
        import os, torch, torchclose
        def threads_started_by(work):
            before = set(os.listdir("/proc/self/task"))
            work()
            return len(set(os.listdir("/proc/self/task")) - before)
        a, b = torch.ones(1 << 24), torch.ones(1 << 24)
        torch.set_num_threads(2)
        print(threads_started_by(lambda: torchclose.allclose(a, b)), threads_started_by(a.sum))
        """
    assert run_python(code, env={"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}) == "1 0\n"
