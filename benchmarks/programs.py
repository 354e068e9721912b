"""Whole programs: a test suite, the audit of one, and a diff of two checkpoints."""

import contextlib
import functools
import io
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
from cases import close_pair
from safetensors.torch import save_file
from timing import MIB, duration, medians, print_header, print_row, times

from torchclose._cli.main import main

# Runs before each program. It times torch's import within the same process, since that varies from
# one process to the next by more than a diff takes. It also reads the peak of memory, since the
# kernel's own figure for a child would start from its parent's.
_PRELUDE = """
import atexit, re, runpy, sys, time
start = time.perf_counter()
import torch
importing = time.perf_counter() - start
status = lambda: open("/proc/self/status").read()
atexit.register(lambda: print(importing, re.findall(r"VmHWM:\\s+(\\d+)", status())[0]))
"""

# `torchclose diff` spares itself the collector's walk over all of torch at exit. Its peers get the
# same, or a bare import could take longer than a diff.
_QUICK_EXIT = "import gc; gc.freeze()\n"

_LOAD_AND_ASSERT = """
from safetensors.torch import load_file
a, b = map(load_file, sys.argv[1:])
for key in b:
    torch.testing.assert_close(a[key], b[key])
"""

_AUDITED_TEST = """
import time, torch
x = torch.linspace(1, 2, 8)
y = x * (1 + 1e-7)
def test():
    start = time.process_time()
{comparisons}
    print("\\nCPU {label}", time.process_time() - start)
"""

_COMPARISONS = (
    "ok = torch.allclose(x, y); assert ok",
    "assert torch.allclose(x, y)",
    "torch.testing.assert_close(x, y)",
)
_FEW, _MANY = 100, 400  # comparisons in one test function


class _Cost(NamedTuple):
    seconds: float  # from the start of the process to its exit
    without_import: float  # the same, less torch's import
    peak: float  # of resident memory, in bytes


def _module(name: str) -> str:
    return f"runpy.run_module({name!r}, run_name='__main__')"


def _run(code: str, *arguments: object) -> _Cost:
    """Runs the code in a new process, with these as its command line."""
    start = time.perf_counter()
    command = [sys.executable, "-c", _PRELUDE + code, *map(str, arguments)]
    *_, importing, peak = subprocess.check_output(command, text=True).split()
    seconds = time.perf_counter() - start
    return _Cost(seconds, seconds - float(importing), int(peak) * 1024)


def _race(title: str, programs: dict[str, tuple[object, ...]], rounds: int) -> None:
    """Prints the median costs of programs that take turns. The first is the baseline."""
    runs = [{name: _run(*program) for name, program in programs.items()} for _ in range(rounds)]
    costs = {
        name: _Cost(*map(statistics.median, zip(*(one[name] for one in runs), strict=True)))
        for name in programs
    }
    print_header(title, "program", "time", "lead", "without torch's import", "peak memory")
    baseline = next(iter(costs.values())).seconds
    for name, (seconds, without_import, peak) in costs.items():
        lead, memory = times(baseline / seconds), f"{peak / MIB:.0f} MiB"
        print_row([name, duration(seconds), lead, duration(without_import), memory])


def suite() -> None:
    tests = Path(__file__).with_name("operator_suite.py")
    plain = _module("pytest"), "-p", "no:cacheprovider", tests
    programs = {"`pytest`": plain, "`pytest --torchclose`": (*plain, "--torchclose")}
    _race("A suite of 40 operator tests", programs, rounds=3)


def _cpu_times(folder: str, *flags: str) -> dict[tuple[int, int], float]:
    """Runs the generated tests, and gives the median for each kind and count of comparisons."""
    command = [sys.executable, "-m", "pytest", "-s", *flags]
    output = subprocess.check_output(command, cwd=folder, text=True)
    samples = defaultdict(list)
    for kind, count, seconds in re.findall(r"^CPU (\d+) (\d+) (\S+)$", output, re.MULTILINE):
        samples[int(kind), int(count)].append(float(seconds))
    return {key: statistics.median(values) for key, values in samples.items()}


def audit() -> None:
    """Each test has a file of its own, so its time includes the audit's parsing of that file."""
    with tempfile.TemporaryDirectory() as folder:
        for turn in range(7):
            for kind, line in enumerate(_COMPARISONS):
                for count in _FEW, _MANY:
                    lines, label = f"    {line}\n" * count, f"{kind} {count}"
                    test = _AUDITED_TEST.format(comparisons=lines, label=label)
                    Path(folder, f"test_{turn}_{kind}_{count}.py").write_text(test)
        plain, audited = _cpu_times(folder), _cpu_times(folder, "--torchclose-audit")
    print_header(
        "The CPU time that the audit adds to a test function, on tensors of 8 elements",
        "comparison",
        f"for each of {_FEW}",
        f"for each of {_MANY}",
        f"{_MANY} as a multiple of {_FEW}",
    )
    for kind, line in enumerate(_COMPARISONS):
        few, many = (audited[kind, count] - plain[kind, count] for count in (_FEW, _MANY))
        print_row([f"`{line}`", duration(few / _FEW), duration(many / _MANY), times(many / few)])


def diff() -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "a.safetensors"), Path(folder, "b.safetensors")
        for path, values in zip(paths, close_pair(torch.float32, 4096 * 4096), strict=True):
            save_file({f"layer{i}": values.view(4096, -1) * 2.0**-i for i in range(32)}, path)
        subprocess.run(["sync", *paths], check=True)
        programs = {
            "load both, and `assert_close` for each key": (_QUICK_EXIT + _LOAD_AND_ASSERT, *paths),
            # The values are one step apart. This is assert_close's rtol, and diff's own is 0.
            "`torchclose diff`": (_module("torchclose"), "diff", "--rtol", 1.3e-6, *paths),
            "`import torch` alone": (_QUICK_EXIT,),
        }
        _race("Two checkpoints of 2 GiB, in tensors of 64 MiB", programs, rounds=5)


def _diff_in_process(status: int, *arguments: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(["diff", *map(str, arguments)]) == status


def diff_top() -> None:
    """A fine-tuned model against its base. Without torch's import, which would hide the cost."""
    print_header(
        "`torchclose diff --top 5` where every tensor differs, in bfloat16",
        *("tensors", "equal files", "all differ", "as a multiple"),
    )
    torch.manual_seed(0)
    for count, (rows, columns) in (600, (64, 32)), (256, (2048, 1024)), (32, (4096, 2048)):
        values, change = torch.randn(2, rows + count, columns)
        with tempfile.TemporaryDirectory() as folder:
            base, copy, tuned = (Path(folder, f"{x}.safetensors") for x in ("a", "b", "c"))
            for path, x in (base, values), (copy, values), (tuned, values + 0.05 * change):
                save_file({f"layer{i}": x[i : i + rows].bfloat16() for i in range(count)}, path)
            runs = {
                "equal": functools.partial(_diff_in_process, 0, copy, base, "--top", 5),
                "tuned": functools.partial(_diff_in_process, 1, tuned, base, "--top", 5),
            }
            equal, differing = medians(runs).values()
        cells = duration(equal), duration(differing), times(differing / equal)
        print_row([f"{count} of {rows} x {columns}", *cells])
