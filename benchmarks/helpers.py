"""compare against the limit, and assert_close against PyTorch's."""

from functools import partial

import torch
from cases import close_pair
from diagnosis import fail
from limit import reader
from timing import MIB, duration, extra_memory, medians, print_header, print_row, times

import torchclose


def compare() -> None:
    print_header("compare on 256 MiB", "case", "time", "share of the limit")
    for dtype in (torch.float32, torch.bfloat16):
        a, b = close_pair(dtype)
        for outcome, actual in (("passing", a), ("all failing", a + 1)):
            run = partial(torchclose.compare, actual, b)
            assert run().mismatches == (0 if outcome == "passing" else len(b))
            read, ours = medians({"read": reader(actual, b), "ours": run}, rounds=21).values()
            name = f"{str(dtype).removeprefix('torch.')}, {outcome}"
            print_row([name, duration(ours), f"{read / ours:.2f}"])
    a, b = close_pair(torch.float32, 16)
    runs = {
        "compare": lambda: bool(torchclose.compare(a, b)),
        "allclose": lambda: bool(torchclose.allclose(a, b)),
    }
    full, verdict = medians(runs, rounds=21).values()
    print(f"\nOn 16 elements: {duration(full)}, {times(full / verdict)} the time of allclose")


def assert_close() -> None:
    print_header(
        "assert_close on float32",
        *("case", "time", "PyTorch's", "lead", "extra memory", "PyTorch's"),
    )
    a, b = (x.view(8192, 8192) for x in close_pair(torch.float32))
    one_tile = a.clone()
    one_tile[4096:4224, 128:256] += torch.randn(128, 128)
    cases = {
        "16 elements, passing": (a[0, :16].clone(), b[0, :16].clone()),
        "a dict of 2,000 of those, passing": tuple(
            {str(i): x[i, :16].clone() for i in range(2000)} for x in (a, b)
        ),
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
