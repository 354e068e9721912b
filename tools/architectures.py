"""Which GPUs a build serves. setup.py asks; no compiler or GPU is needed to test it."""

import re
import sys
from collections.abc import Callable, Iterable, Mapping

Capability = tuple[int, int]

# Turing to Blackwell. PyTorch serves Ada with the code for 8.6, which cannot decode float8.
_USUAL = {(7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0)}
_OLDEST = (7, 0)


def _capabilities(names: str) -> set[Capability]:
    return {(int(major), int(minor)) for major, minor in re.findall(r"_(\d+)(\d)", names)}


def _spelled(capabilities: Iterable[Capability]) -> str:
    """With the PTX of the newest, from which the driver serves later cards."""
    return ";".join(f"{major}.{minor}" for major, minor in sorted(capabilities)) + "+PTX"


def _for_cards(cards: Iterable[Capability], known: set[Capability]) -> str:
    chosen: dict[Capability, bool] = {}  # whether it needs its PTX
    for card in sorted(cards):
        best = max((each for each in known if _OLDEST <= each <= card), default=None)
        if best is None:
            print(
                f"torchclose: a GPU of compute capability {card[0]}.{card[1]} is too old for this "
                "build, so its tensors will be compared on the CPU",
                file=sys.stderr,
            )
        else:
            chosen[best] = best[0] != card[0]  # machine code runs within its major version
    return ";".join(
        f"{major}.{minor}" + "+PTX" * (needs_ptx or (major, minor) == max(chosen))
        for (major, minor), needs_ptx in chosen.items()
    )


def choose(
    environment: Mapping[str, str],
    of_nvcc: str,
    of_torch: str,
    visible_cards: Callable[[], Iterable[Capability]],
) -> str:
    """The value for TORCH_CUDA_ARCH_LIST, from lists of names such as compute_80 or sm_90.

    `visible_cards` initializes CUDA, so it is called only if nothing was asked for.
    """
    if (requested := environment.get("TORCH_CUDA_ARCH_LIST", "")) not in ("", "native"):
        return requested
    in_torch = _capabilities(of_torch)
    # nvcc also lists some that PyTorch's extension builder refuses.
    known = _capabilities(of_nvcc) & (_USUAL | in_torch)
    try:
        cards = list(visible_cards())
    except RuntimeError:  # such as a driver that is too old for this torch
        cards = []
    usual = {each for each in known if each >= min(_USUAL)}
    runs_torch = {x for x in usual if any(x[0] == y[0] and x >= y for y in in_torch)}
    return (
        _for_cards(cards, known)
        or environment.get("TORCHCLOSE_ARCH_LIST_WITHOUT_GPU")
        or _spelled(runs_torch or usual)
    )
