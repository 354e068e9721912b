"""The library that was built is safe on any x86-64."""

import platform
import re
import subprocess

import pytest

from torchclose._core import library


@pytest.mark.skipif(platform.machine() != "x86_64", reason="x86-64 only")
def test_avx_stays_in_the_code_that_is_chosen_at_run_time():
    listing = subprocess.check_output(
        ["objdump", "-d", "--no-show-raw-insn", library.PATH], text=True
    )
    functions = re.findall(r"^\w+ <(.*)>:\n((?:.+\n)+)", listing, re.M)
    with_avx = {name for name, code in functions if re.search(r"\tv\w+ .*%[xyz]mm", code)}
    with_avx512 = {name for name, code in functions if re.search(r"%(zmm|k[0-7])", code)}
    assert with_avx512 and with_avx - with_avx512
    assert [name for name in with_avx if not re.search("3cpu(4avx2|6avx512)", name)] == []
    assert [name for name in with_avx512 if "3cpu6avx512" not in name] == []
