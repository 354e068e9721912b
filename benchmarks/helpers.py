"""compare against the limit, and assert_close against PyTorch's."""

from functools import partial

import torch
from cases import close_pair, instruction_set, rounded_pair
from diagnosis import fail
from limit import LIMIT, medians_and_limit
from timing import MIB, duration, extra_memory, medians, print_header, print_row, times

import torchclose
from torchclose import _native


def _failing(dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    a, b = close_pair(dtype)
    return a + 1, b


def _compare_on(name: str, a: torch.Tensor, b: torch.Tensor) -> int:
    with instruction_set(name):
        return torchclose.compare(a, b).mismatches


def compare() -> None:
    sets = _native.instruction_sets()[::-1]
    print_header("compare on 256 MiB, as a share of the limit", "case", "time", *sets)
    cases = {
        "float32": partial(close_pair, torch.float32),
        "float32, all failing": partial(_failing, torch.float32),
        "float64": partial(close_pair, torch.float64),
        "bfloat16": partial(close_pair, torch.bfloat16),
        "bfloat16, all failing": partial(_failing, torch.bfloat16),
        "float16": partial(close_pair, torch.float16),
        "bfloat16 against float32": partial(rounded_pair, torch.bfloat16, torch.float32),
        "bfloat16 against float64": partial(rounded_pair, torch.bfloat16, torch.float64),
        "float16 against float32": partial(rounded_pair, torch.float16, torch.float32),
        "float32 against float64": partial(rounded_pair, torch.float32, torch.float64),
    }
    for case, make in cases.items():
        a, b = make()
        runs = {name: partial(_compare_on, name, a, b) for name in sets}
        assert runs[sets[0]]() == (len(b) if "failing" in case else 0)
        seconds = medians_and_limit(runs, a, b, rounds=21)
        shares = (f"{seconds[LIMIT] / seconds[name]:.2f}" for name in sets)
        print_row([case, duration(seconds[sets[0]]), *shares])
    a, b = close_pair(torch.float32, 16)
    runs = {
        "compare": lambda: bool(torchclose.compare(a, b)),
        "allclose": lambda: bool(torchclose.allclose(a, b)),
    }
    full, verdict = medians(runs, rounds=21).values()
    print(f"\nOn 16 elements: {times(full / verdict)} the time of allclose")


def assert_close() -> None:
    print_header(
        "assert_close on float32",
        *("case", "time", "PyTorch's", "speedup", "extra memory", "PyTorch's"),
    )
    a, b = (x.view(8192, 8192) for x in close_pair(torch.float32))
    one_tile = a.clone()
    one_tile[4096:4224, 128:256] += torch.randn(128, 128)
    losses = [i + 0.5 for i in range(20_000)]
    near = [x + 1e-9 for x in losses]
    cases = {
        "16 elements, passing": (a[0, :16].clone(), b[0, :16].clone()),
        "a dict of 2,000 of those, passing": tuple(
            {str(i): x[i, :16].clone() for i in range(2000)} for x in (a, b)
        ),
        "a list of 20,000 Python floats, passing": (near, losses),
        "the same, one wrong": ([*near[:-1], 0.0], losses),
        "the same, all wrong": ([x + 1 for x in losses], losses),
        "256 MiB, passing": (a, b),
        "256 MiB, one bad tile": (one_tile, b),
        "256 MiB, noise everywhere": (a + torch.randn_like(a), b),
        "256 MiB, 4% too large": (a * 1.04, b),
        "256 MiB, transposed": (a.T.contiguous(), b),
    }
    for name, (x, y) in cases.items():
        checks = torchclose.testing.assert_close, torch.testing.assert_close
        runs = [
            partial(check, x, y) if "passing" in name else partial(fail, check, x, y)
            for check in checks
        ]
        ours, theirs = medians({"ours": runs[0], "theirs": runs[1]}).values()
        memory = [f"{extra_memory(run) / MIB:.0f} MiB" for run in runs]
        figures = duration(ours), duration(theirs), times(theirs / ours)
        print_row([name, *figures, *memory])
