"""What a passing `assert_close(baseline=...)` costs."""

from collections.abc import Iterator
from functools import partial

import torch
from cases import instruction_set
from limit import LIMIT, medians_and_limit
from timing import MIB, duration, extra_memory, medians, print_header, print_row, times

from torchclose import _native
from torchclose.testing import assert_close

_NUMEL = 1 << 26


def _exact_values() -> Iterator[tuple[str, torch.Tensor]]:
    for dtype in (torch.float32, torch.float64):
        values = torch.randn(_NUMEL).to(dtype)
        for shape in ((_NUMEL,), (8192, 8192), (8, 32, 2048, 128), (8, 32, 4096, 64)):
            yield " x ".join(map(str, shape)), values.view(shape)
        future = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
        yield (
            "16 x 2048 x 2048, causal fill",
            values.view(-1, 2048, 2048).masked_fill_(future, -1e9),
        )


def _check_on(name: str, results: torch.Tensor, exact: torch.Tensor) -> None:
    with instruction_set(name):
        assert_close(results[0], exact, baseline=results[1])


def baseline() -> None:
    sets = _native.instruction_sets()[::-1]
    print_header(
        "assert_close(baseline=...) on 64 million bfloat16 elements, as a share of the limit",
        *("shape", "expected", "time", *sets, "extra memory"),
    )
    for shape, exact in _exact_values():
        # In one buffer, since the limit's loop reads two.
        both = torch.empty(2, *exact.shape, dtype=torch.bfloat16).copy_(exact)
        runs = {name: partial(_check_on, name, both, exact) for name in sets}
        seconds = medians_and_limit(runs, both, exact, rounds=9)
        shares = (f"{seconds[LIMIT] / seconds[name]:.2f}" for name in sets)
        dtype, memory = str(exact.dtype).removeprefix("torch."), extra_memory(runs[sets[0]]) / MIB
        print_row([shape, dtype, duration(seconds[sets[0]]), *shares, f"{memory:.1f} MiB"])

    exact = torch.randn(16, dtype=torch.float64)
    actual, plain = exact.bfloat16(), exact.bfloat16()
    contenders = {
        "ours": partial(assert_close, actual, exact, baseline=plain),
        "theirs": partial(torch.testing.assert_close, actual, plain),
    }
    ours, theirs = medians(contenders).values()
    print(f"\nOn 16 elements: {times(ours / theirs)} the time of PyTorch's plain assert_close")


if __name__ == "__main__":
    baseline()
