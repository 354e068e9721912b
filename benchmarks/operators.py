"""allclose and isclose on the CPU, beside their peers."""

from functools import partial
from pathlib import Path
from statistics import median

import torch
from cases import CASES, Case, close_pair, instruction_set
from chart import save_chart
from limit import LIMIT, medians_and_limit
from peers import OURS, PEERS, contenders
from timing import MIB, duration, extra_memory, medians, print_header, print_row, times

import torchclose
from torchclose import _native

CHART = Path(__file__).parents[1] / "build" / "speed.png"
SIZES = [4**power for power in (2, 4, 6, 8, 10, 12)]
FLOAT32 = CASES[0]
# On large inputs the eager peers take seconds, and are never the fastest.
FUSING_PEERS = "compiled", "jax"


def _leads(seconds: dict[str, float]) -> list[str]:
    return [times(seconds[who] / seconds[OURS]) if who in seconds else "" for who in PEERS]


def _least_lead(seconds: dict[str, float]) -> str:
    peers = seconds.keys() & set(PEERS)
    if not peers:
        return ""
    best = min(peers, key=seconds.__getitem__)
    return f"{times(seconds[best] / seconds[OURS])} {best}"


def large() -> None:
    print_header(
        "allclose on 256 MiB",
        *("case", "time", "share of the limit", *PEERS, "isclose, share", "isclose, least lead"),
    )
    shares, most_memory = {}, 0.0
    for case in CASES:
        # The last set is the one that the other rows use.
        if case.instruction_set not in (None, *_native.instruction_sets()[:-1]):
            continue
        a, b = case.make(case.large)
        with instruction_set(case.instruction_set):
            runs = contenders("allclose", a, b, case)
            seconds = medians_and_limit(runs, a, b, rounds=21)
            # One sample can include code pages that the system had taken back.
            memory = median(extra_memory(runs[OURS]) for _ in range(3))
            most_memory = max(most_memory, memory)
            mask_runs = contenders("isclose", a, b, case, peers=FUSING_PEERS)
            masks = medians_and_limit(mask_runs, a, b, rounds=9, fills_mask=True)
        shares[case.name] = {who: seconds[LIMIT] / seconds[who] for who in runs}
        figures = duration(seconds[OURS]), f"{shares[case.name][OURS]:.2f}", *_leads(seconds)
        print_row([case.name, *figures, f"{masks[LIMIT] / masks[OURS]:.2f}", _least_lead(masks)])
    print(f"\nThe most extra memory of allclose in any row: {most_memory / MIB:.2f} MiB")
    save_chart(shares, CHART)
    print(f"The chart is in {CHART}")


def sizes() -> None:
    print_header("allclose on float32, by size", "elements", "time", *PEERS, "isclose, least lead")
    for count in SIZES:
        a, b = FLOAT32.make(count)
        seconds = medians(contenders("allclose", a, b, FLOAT32), rounds=21)
        masks = medians(contenders("isclose", a, b, FLOAT32))
        print_row([f"{count:,}", duration(seconds[OURS]), *_leads(seconds), _least_lead(masks)])


def corners() -> None:
    """Slow, for all that it compiles."""
    counts = SIZES[:-1]
    print_header("The least lead of allclose or isclose", "case", *(f"{n:,}" for n in counts))
    for case in CASES:
        if not case.symmetric and case.instruction_set is None:
            print_row([case.name, *(_corner(case, count) for count in counts)])


def _corner(case: Case, count: int) -> str:
    results = [
        medians(contenders(name, *case.make(count), case, dynamic=True))
        for name in ("allclose", "isclose")
    ]
    ratios = [{who: seconds[who] / seconds[OURS] for who in seconds} for seconds in results]
    return _least_lead({who: min(r[who] for r in ratios if who in r) for who in ratios[0]})


def scaling() -> None:
    threads = torch.get_num_threads()

    def timer_for(a: torch.Tensor, b: torch.Tensor, count: int) -> object:
        if torch.get_num_threads() != count:
            torch.set_num_threads(count)
        return torchclose.allclose(a, b, FLOAT32.rtol, FLOAT32.atol)

    print_header("Threads and size, float32", "elements", "gain from a second thread")
    for count in (2**14, 2**16, 2**17, 2**18, 2**20, 2**26):
        a, b = close_pair(torch.float32, count)
        runs = {str(n): partial(timer_for, a, b, n) for n in (1, 2)}
        one, two = medians(runs, rounds=21).values()
        print_row([f"{count:,}", f"{one / two:.2f}x"])
    torch.set_num_threads(threads)

    # These two take turns as well: the memory's speed drifts from one minute to the next.
    pairs = (close_pair(torch.float32, count) for count in (30_000_000, 300_000_000))
    few, many = medians(
        {str(len(a)): partial(timer_for, a, b, threads) for a, b in pairs}, rounds=21
    ).values()
    print(f"\n300 million elements take {many / few:.1f}x as long as 30 million")

    a, b = close_pair(torch.float32)
    early = a.clone()
    early[0] += 9
    runs = {
        name: lambda x=x: bool(torchclose.allclose(x, b, FLOAT32.rtol, FLOAT32.atol))
        for name, x in (("full", a), ("early", early))
    }
    full, stopped = medians(runs).values()
    print(f"\nA mismatch in the first of 256 MiB: {duration(stopped)}, {times(full / stopped)}")
