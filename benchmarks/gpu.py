"""The GPU's tables. With the argument `cpu`, a small rehearsal whose figures mean nothing."""

import importlib.util
import sys
import traceback
from collections.abc import Callable
from functools import partial

import torch
from gpu_cases import TOLERANCE, Case, cases, ops, pair_of
from timing import duration, medians, print_header, print_row, times, wall_clock

import torchclose

IS_REHEARSAL = sys.argv[1:] == ["cpu"]
DEVICE, SIZE = ("cpu", 1 << 20) if IS_REHEARSAL else ("cuda", 1 << 30)


def events(run: Callable[[], object], repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


measure = partial(medians, timer=wall_clock if IS_REHEARSAL else events)


def readers(*tensors: torch.Tensor) -> dict[str, Callable[[], object]]:
    if IS_REHEARSAL:
        return {"copying": lambda: [tensor.untyped_storage().clone() for tensor in tensors]}
    return importlib.import_module("gpu_reader").readers(*tensors)


def against(value: float, target: float | None, text: Callable[[float], str]) -> str:
    return "" if target is None else text(target) + " (missed)" * (value < target)


def time_case(case: Case) -> None:
    race = case.make()
    runs = {"ours": race.ours, "theirs": race.theirs, **readers(*race.operands)}
    ours, theirs, *readings = measure(runs).values()
    reading = min(readings)
    rate = sum(x.untyped_storage().nbytes() for x in race.operands) / reading
    share, lead = reading / ours, theirs / ours
    targets = against(share, case.share, str), against(lead, case.lead, times)
    cells = duration(ours), duration(theirs), f"{duration(reading)}, {rate / 1e12:.2f} TB/s"
    print_row([case.name, *cells, times(lead), f"{share:.2f}", "; ".join(filter(None, targets))])


def time_lead(name: str, seconds: dict[str, float], target: float) -> None:
    ours, theirs = seconds.values()
    lead = theirs / ours
    print_row([name, duration(ours), duration(theirs), times(lead), against(lead, target, times)])


def small() -> None:
    a, b = pair_of("float32", 4096, DEVICE)
    runs = {"ours": lambda: bool(torchclose.allclose(a, b)), "torch": lambda: torch.allclose(a, b)}
    time_lead("torch.allclose on 1,024 elements, with bool()", medians(runs, rounds=21), 5)


def time_size(size: int) -> None:
    """By the host's clock, with the wait for the verdict, as a test meets it."""
    a, b = pair_of("bfloat16", size, DEVICE)
    runs = {}
    for module in (torchclose, torch):
        runs[f"{module.__name__}.allclose"] = lambda m=module: bool(m.allclose(a, b, **TOLERANCE))
        runs[f"{module.__name__}.assert"] = partial(module.testing.assert_close, a, b, **TOLERANCE)
    runs["compare"] = partial(torchclose.compare, a, b, **TOLERANCE)
    allclose, assertion, their_allclose, their_assertion, compare = medians(runs).values()
    leads = (
        f"{duration(allclose)}, {times(their_allclose / allclose)}",
        f"{duration(assertion)}, {times(their_assertion / assertion)}",
    )
    print_row([f"{size >> 10:,} KiB", *leads, duration(compare)])


def on_the_host(a: torch.Tensor, b: torch.Tensor) -> bool:
    import numpy

    wide = torch.float32 if a.dtype == torch.bfloat16 else a.dtype  # NumPy has no bfloat16
    return bool(numpy.allclose(a.cpu().to(wide).numpy(), b.cpu().to(wide).numpy(), **TOLERANCE))


def peer(name: str, function: Callable[..., object], size: int, target: float) -> None:
    for dtype in ("float32", "bfloat16"):
        pair = pair_of(dtype, size, DEVICE)
        runs = {"ours": partial(ops.allclose, *pair, **TOLERANCE), name: partial(function, *pair)}
        time_lead(f"{name}, {dtype}", measure(runs), target)


def attempt(step: Callable[..., None], *arguments: object) -> bool:
    """Time on a GPU is scarce, so a row that fails leaves the others standing."""
    try:
        step(*arguments)
    except Exception:
        traceback.print_exc()
        return False
    return True


def main() -> int:
    title = "A rehearsal on the CPU" if IS_REHEARSAL else f"{torch.cuda.get_device_name()}, 1 GiB"
    columns = "torchclose", "PyTorch", "only reading", "lead", "share of reading speed"
    print_header(title, "case", *columns, "target on an H100")
    done = [attempt(time_case, case) for case in cases(SIZE, DEVICE)]

    title = "Smaller bfloat16 operands, with the lead over PyTorch"
    print_header(title, "each operand", "allclose", "assert_close", "compare")
    done += [attempt(time_size, 1 << bits) for bits in range(13, 28, 2) if 1 << bits <= SIZE]

    print_header(
        "allclose and its peers", "peer", "torchclose", "peer", "lead", "target on an H100"
    )
    done.append(attempt(small))
    if importlib.util.find_spec("numpy"):
        # At the full size, NumPy alone would use up gpu-check's time.
        name = "numpy.allclose on the host, at 1/8 of the size"
        done.append(attempt(peer, name, on_the_host, SIZE // 8, 100))
    compiled = torch.compile(lambda a, b: torch.isclose(a, b, **TOLERANCE).all(), dynamic=False)
    done.append(attempt(peer, "torch.compile", compiled, SIZE, 1))
    return 0 if all(done) else 1


if __name__ == "__main__":
    sys.exit(main())
