"""What the benchmarks share: interleaved timing, peak memory, and Markdown tables."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

MIB = 1 << 20
# Three samples do for whatever takes more seconds than this.
_SLOW = 0.1
_PR_SET_THP_DISABLE, _PR_GET_THP_DISABLE = 41, 42

Timer = Callable[[Callable[[], object], int], float]


def wall_clock(run: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats


def medians(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 9, timer: Timer = wall_clock
) -> dict[str, float]:
    """Seconds per call. The contenders take turns, so that noise falls on all alike."""
    repeats, samples = {}, {}
    for name, run in contenders.items():
        timer(run, 1)  # compiles, and warms up
        once = timer(run, 1)
        repeats[name] = max(1, int(0.01 / once))
        samples[name] = [once] if once > _SLOW else []
    for _ in range(rounds):
        for name, run in contenders.items():
            if len(samples[name]) < 3 or samples[name][-1] < _SLOW:
                if repeats[name] > 1:
                    timer(run, 1)  # the contender before it has had the caches and the threads
                samples[name].append(timer(run, repeats[name]))
    return {name: statistics.median(values) for name, values in samples.items()}


def status_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


@contextmanager
def _small_pages() -> Iterator[None]:
    """Where NumPy has asked for huge pages, touching one byte can otherwise count as 2 MiB."""

    def prctl(option: int, value: int = 0) -> int:
        return ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))

    before = prctl(_PR_GET_THP_DISABLE)
    prctl(_PR_SET_THP_DISABLE, 1)
    try:
        yield
    finally:
        prctl(_PR_SET_THP_DISABLE, before)


@_small_pages()
def extra_memory(run: Callable[[], object]) -> int:
    """How far a call raises this process's resident memory, in bytes."""
    # The call could otherwise hide in an earlier failure's garbage, or in what malloc has kept.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_bytes("VmRSS")
    run()
    return max(0, status_bytes("VmHWM") - before)


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def times(ratio: float) -> str:
    return f"{ratio:.0f}x" if ratio >= 10 else f"{ratio:.1f}x"


def print_header(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    print_row(columns)
    print_row(["---"] * len(columns))


def print_row(cells: Sequence[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)
