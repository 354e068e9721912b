"""The GPU's table. With the argument `cpu`, a small rehearsal whose figures mean nothing."""

import importlib.util
import sys
from collections.abc import Callable
from functools import partial

import torch
from cases import close_pair
from timing import duration, medians, print_header, print_row, times, wall_clock

import torchclose

TOLERANCE = 0.02, 1e-5


def events(run: Callable[[], object], repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def row(name: str, value: float, target: float | None, text: Callable[[float], str]) -> None:
    verdict = "" if target is None else text(target) + " (missed)" * (value < target)
    print_row([name, text(value), verdict])


def terabytes(rate: float) -> str:
    return f"{rate / 1e12:.2f} TB/s"


def on_the_host(a: torch.Tensor, b: torch.Tensor) -> bool:
    import numpy

    wide = torch.float32 if a.dtype == torch.bfloat16 else a.dtype  # NumPy has no bfloat16
    return bool(numpy.allclose(a.cpu().to(wide).numpy(), b.cpu().to(wide).numpy(), *TOLERANCE))


def large(device: str, size: int) -> None:
    measure = partial(medians, timer=events if device == "cuda" else wall_clock)
    ops = torch.ops.torchclose

    def rate(
        name: str, operator: Callable[..., object], *pair: torch.Tensor, target: float | None = None
    ) -> None:
        seconds = measure({name: lambda: operator(*pair, *TOLERANCE)})[name]
        row(name, sum(x.nbytes for x in pair) / seconds, target, terabytes)

    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        name = str(dtype).removeprefix("torch.")
        a, b = close_pair(dtype, size // dtype.itemsize, device)
        assert ops.allclose(a, b, *TOLERANCE)
        rate(f"allclose, {name}", ops.allclose, a, b, target=2.9e12)
        rate(f"isclose, {name}", ops.isclose, a, b)
        rate(f"compare, {name}", ops.compare, a, b, target=2e12 if a.itemsize == 4 else None)
    a, b = close_pair(torch.float32, size // 4, device)
    rate("allclose, bfloat16 against float32", ops.allclose, a.bfloat16(), b, target=2.9e12)
    rate("allclose, every second element", ops.allclose, a[::2], b[::2])

    # The peers come last: if one fails to compile, the rows above still stand.
    compiled = torch.compile(lambda a, b: torch.isclose(a, b, *TOLERANCE).all(), dynamic=False)
    peers = {
        "torch.allclose": (lambda a, b: torch.allclose(a, b, *TOLERANCE), 8, size),
        "torch.compile": (compiled, 1, size),
    }
    if importlib.util.find_spec("numpy"):
        # At the full size, NumPy alone would use up gpu-check's time.
        peers["numpy.allclose on the host, at 1/8 of the size"] = on_the_host, 100, size // 8
    for peer, (function, target, nbytes) in peers.items():
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            pair = close_pair(dtype, nbytes // dtype.itemsize, device)
            runs = {
                "ours": partial(ops.allclose, *pair, *TOLERANCE),
                peer: partial(function, *pair),
            }
            ours, theirs = measure(runs).values()
            row(
                f"lead over {peer}, {str(dtype).removeprefix('torch.')}",
                theirs / ours,
                target,
                times,
            )


def small(device: str) -> None:
    a, b = close_pair(torch.float32, 1024, device)
    runs = {"ours": lambda: bool(torchclose.allclose(a, b)), "torch": lambda: torch.allclose(a, b)}
    ours, theirs = medians(runs, rounds=21).values()
    row(f"lead on 1,024 elements, in {duration(ours)} with bool()", theirs / ours, 5, times)


if __name__ == "__main__":
    is_rehearsal = sys.argv[1:] == ["cpu"]
    device = "cpu" if is_rehearsal else "cuda"
    title = "A rehearsal on the CPU" if is_rehearsal else f"{torch.cuda.get_device_name()}, 1 GiB"
    print_header(title, "case", "measured", "target on an H100")
    small(device)
    large(device, 1 << (20 if is_rehearsal else 30))
