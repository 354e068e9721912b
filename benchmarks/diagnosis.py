"""How often the diagnosis is right, and what it costs on small tensors."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from timing import medians, print_header, print_row

import torchclose
from torchclose._core.tolerance import Tolerance

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.planted import operator_calls, plain_noise, planted  # type: ignore[import-not-found]

# Far from the seeds of the tests, on which the diagnosis was tuned.
_SEEDS = range(100_000, 101_400)


def score() -> None:
    print_header(f"explain on {len(_SEEDS)} seeds", "measure", "result")
    places = causes = invented = calls = 0
    for seed in _SEEDS:
        bug, noise = planted(seed), plain_noise(seed)
        found, imagined = (
            torchclose.explain(x.actual, x.expected, rtol=x.rtol, atol=x.atol) for x in (bug, noise)
        )
        places += bug.has_place(found.regions)
        causes += bug.has_cause(found.causes)
        invented += any(cause.kind not in ("noise", "rounding") for cause in imagined.causes)
        calls = max(calls, operator_calls(bug.actual, bug.expected, Tolerance(bug.rtol, bug.atol)))
    print_row(["the place is right", f"{places / len(_SEEDS):.1%}"])
    print_row(["the cause is named", f"{causes / len(_SEEDS):.1%}"])
    print_row(["a cause is invented for plain noise", f"{invented} of {len(_SEEDS)}"])
    print_row(["the most operator calls in one diagnosis", str(calls)])


def fail(check: Callable[..., None], a: torch.Tensor, b: torch.Tensor) -> None:
    with contextlib.suppress(AssertionError):
        check(a, b)
        raise RuntimeError("expected a failure")


def _bugs(expected: torch.Tensor) -> Iterator[torch.Tensor]:
    noise = torch.randn_like(expected)
    yield expected + noise * (noise == noise.max())
    yield expected + noise * (noise > 2)
    yield expected + noise
    yield expected * 1.04
    yield expected.roll(1, 0)
    yield expected.half().float()
    yield expected.index_fill(-1, torch.tensor(1), 0)


def small_failures() -> None:
    columns = "one element", "2% of them", "noise", "4% too large", "rolled", "rounded", "a column"
    print_header("a failing assert_close, as a multiple of PyTorch's time", "shape", *columns)
    torch.manual_seed(0)
    for shape in ((4096,), (64, 64), (4, 8, 8, 16), (2,) * 12):
        expected, ratios = torch.randn(shape), []
        for actual in _bugs(expected):
            checks = {"ours": torchclose.testing.assert_close, "theirs": torch.testing.assert_close}
            runs = {name: partial(fail, check, actual, expected) for name, check in checks.items()}
            ours, theirs = medians(runs).values()
            ratios.append(f"{ours / theirs:.0f}x")
        print_row(
            [" x ".join(map(str, shape)) if len(shape) < 5 else "12 dimensions of 2", *ratios]
        )
