"""How often the diagnosis is right, and what it costs on small and on large tensors."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from timing import medians, print_header, print_row

import torchclose
from torchclose._core.tolerance import Tolerance

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import kernel_bugs  # type: ignore[import-not-found]
from support.planted import (  # type: ignore[import-not-found]
    only_rounding,
    operator_calls,
    plain_noise,
    planted,
)

# Far from the seeds of the tests.
_SEEDS = range(100_000, 101_400)
_LARGE_SHAPES = (1 << 26,), (8192, 8192), (1 << 24, 4), (64, 16, 16, 16, 16, 16)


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
    rounded = (torchclose.explain(*only_rounding(seed), rtol=0, atol=0) for seed in _SEEDS)
    kinds = [{cause.kind for cause in found.causes} for found in rounded]
    # A sum that overflows float16 is rightly called infinite.
    invented = sum(bool(each - {"noise", "rounding", "nonfinite"}) for each in kinds)
    print_row(["a cause is invented for rounding alone", f"{invented} of {len(_SEEDS)}"])
    places, causes = kernel_bugs.verdicts()
    print_row(["kernel bugs: the place is right", f"{sum(places)} of {len(places)}"])
    print_row(["kernel bugs: the cause is named first", f"{sum(causes)} of {len(causes)}"])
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
            ratios.append(f"{ours / theirs:.1f}x")
        print_row(
            [" x ".join(map(str, shape)) if len(shape) < 5 else "12 dimensions of 2", *ratios]
        )


def _large_bugs(expected: torch.Tensor) -> Iterator[torch.Tensor]:
    actual, count = expected.clone(), expected.numel()
    actual.view(-1)[count // 3 : count // 3 + count // 50] *= 2
    yield actual
    actual.copy_(expected)[..., 3::8] *= 2
    yield actual
    yield actual.normal_().add_(expected)
    yield actual.copy_(expected).mul_(1.04)
    yield actual.copy_(expected).clamp_(-2, 2)
    yield expected.roll(1, -1)


def large_failures(shapes: Sequence[Sequence[int]] = _LARGE_SHAPES) -> None:
    """PyTorch takes seconds whatever is wrong, so it is timed once, on its quickest case."""
    columns = "a block", "a lane", "noise", "4% too large", "clipped", "rolled"
    print_header("a failing assert_close on 256 MiB: the lead over PyTorch's", "shape", *columns)
    torch.manual_seed(0)
    for shape in shapes:
        expected, theirs, leads = torch.randn(shape), 0.0, []
        for actual in _large_bugs(expected):
            runs = {"ours": partial(fail, torchclose.testing.assert_close, actual, expected)}
            if not theirs:
                runs["theirs"] = partial(fail, torch.testing.assert_close, actual, expected)
            found = medians(runs, rounds=3)
            theirs = found.get("theirs", theirs)
            leads.append(f"{theirs / found['ours']:.1f}x")
        print_row([" x ".join(map(str, shape)), *leads])
