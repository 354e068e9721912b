"""What a mask, a tensor atol, fills or extreme values cost, beside the same call without them."""

import math
from functools import partial

import torch
from cases import close_pair
from timing import MIB, extra_memory, medians, print_header, print_row

import torchclose

OPERATORS = torchclose.allclose, torchclose.isclose, torch.ops.torchclose.compare
NAMES = "allclose", "isclose", "compare"
RTOL, ATOL = 0.02, 1e-5


def _shares(plain: tuple[object, ...], variant: tuple[object, ...]) -> list[str]:
    cells = []
    for operator in OPERATORS:
        runs = {"plain": partial(operator, *plain), "variant": partial(operator, *variant)}
        without, with_it = medians(runs, rounds=15).values()
        cells.append(f"{without / with_it:.2f}")
    return cells


def masks() -> None:
    print_header(
        "Share of the plain call's speed on 256 MiB", "dtype", "one value for", "given", *NAMES
    )
    most_memory = 0
    for dtype in (torch.float32, torch.bfloat16):
        pair = close_pair(dtype)
        for each, width in (("row", 4096), ("row", 128), ("column", 4096), ("element", 4096)):
            a, b = (x.view(-1, width) for x in pair)
            shape = {"row": (len(a), 1), "column": (width,), "element": a.shape}[each]
            plain = a, b, RTOL, ATOL, False, False
            extras = {
                "mask": (torch.rand(shape) < 0.95, None),
                "atol": (None, torch.empty(shape).uniform_(ATOL, 2 * ATOL)),
            }
            for name, extra in extras.items():
                label = f"each row of {width}" if each == "row" else f"each {each}"
                cells = _shares(plain, (*plain, *extra))
                print_row([str(dtype).removeprefix("torch."), label, name, *cells])
                for operator in OPERATORS[::2]:
                    most_memory = max(most_memory, extra_memory(partial(operator, *plain, *extra)))
    print(f"\nThe most extra memory of allclose or compare: {most_memory / MIB:.2f} MiB")


def fills() -> None:
    print_header("Share of the plain call's speed on 256 MiB", "dtype", "fill", *NAMES)
    for dtype in (torch.float32, torch.bfloat16, torch.float64):
        a, b = (x.view(-1, 1024, 1024) for x in close_pair(dtype))
        hidden = torch.ones(1024, 1024, dtype=torch.bool).triu(1)
        for name, fill in {"the lowest value": torch.finfo(dtype).min, "-inf": -math.inf}.items():
            filled = a.masked_fill(hidden, fill), b.masked_fill(hidden, fill)
            cells = _shares((a, b, RTOL, ATOL), (*filled, RTOL, ATOL))
            print_row([str(dtype).removeprefix("torch."), name, *cells])


def extremes() -> None:
    print_header("Share of the plain call's speed on 64 MiB of float32", "case", *NAMES)
    a, b = close_pair(torch.float32, 1 << 24)
    huge = torch.full_like(b, 3e38)
    garbage = torch.randint_like(b, -(2**31), 2**31, dtype=torch.int32).view(torch.float32)
    cases = {
        "an infinite `rtol`": (a, b, math.inf, 0.0),
        "an infinite `atol`": (a, b, 0.0, math.inf),
        "every difference overflows, and passes": (huge, -huge, 3.0, 0.0),
        "every difference overflows, and fails": (huge, -huge, RTOL, ATOL),
        "random bits": (garbage, b, RTOL, ATOL),
    }
    for name, variant in cases.items():
        cells = _shares((a, b, RTOL, ATOL), variant)
        # A mismatch ends allclose at once.
        print_row([name, cells[0] if torchclose.allclose(*variant) else "", *cells[1:]])
