"""Whole programs, each in a process of its own: a test suite, and a diff of two checkpoints."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from cases import close_pair
from safetensors.torch import save_file
from timing import MIB, duration, print_header, print_row, times

# The kernel's own figure for a child would start from its parent's peak.
_WITH_PEAK = """
import atexit, re, runpy, sys
status = lambda: open("/proc/self/status").read()
atexit.register(lambda: print(re.findall(r"VmHWM:\\s+(\\d+)", status())[0]))
"""

_LOAD_AND_ASSERT = """
import torch
from safetensors.torch import load_file
a, b = map(load_file, sys.argv[1:])
for key in b:
    torch.testing.assert_close(a[key], b[key])
"""


def _module(name: str) -> str:
    return f"runpy.run_module({name!r}, run_name='__main__')"


def _run(code: str, *arguments: object) -> tuple[float, int]:
    """Seconds, and the peak of resident memory in bytes."""
    start = time.perf_counter()
    command = [sys.executable, "-c", _WITH_PEAK + code, *map(str, arguments)]
    output = subprocess.check_output(command, text=True)
    return time.perf_counter() - start, int(output.split()[-1]) * 1024


def _race(title: str, programs: dict[str, tuple[object, ...]]) -> None:
    """The first program is the baseline."""
    rounds = [{name: _run(*program) for name, program in programs.items()} for _ in range(3)]
    print_header(title, "program", "time", "lead", "peak memory")
    seconds = {name: statistics.median(one[name][0] for one in rounds) for name in programs}
    for name, taken in seconds.items():
        peak = statistics.median(one[name][1] for one in rounds)
        lead = times(next(iter(seconds.values())) / taken)
        print_row([name, duration(taken), lead, f"{peak / MIB:.0f} MiB"])


def suite() -> None:
    plain = (
        _module("pytest"),
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("operator_suite.py"),
    )
    _race(
        "A suite of 40 operator tests",
        {"`pytest`": plain, "`pytest --torchclose`": (*plain, "--torchclose")},
    )


def diff() -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "a.safetensors"), Path(folder, "b.safetensors")
        for path, values in zip(paths, close_pair(torch.float32, 4096 * 4096), strict=True):
            save_file({f"layer{i}": values.view(4096, -1) * 2.0**-i for i in range(64)}, path)
        subprocess.run(["sync"], check=True)
        _race(
            "Two checkpoints of 4 GiB, in tensors of 64 MiB",
            {
                "load both, and `assert_close` for each key": (_LOAD_AND_ASSERT, *paths),
                "`torchclose diff`": (_module("torchclose"), "diff", *paths),
                "`import torch` alone": ("import torch",),
            },
        )
