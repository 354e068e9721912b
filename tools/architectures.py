"""Which GPUs a build serves. setup.py asks; no compiler or GPU is needed to test it."""

import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping

Capability = tuple[int, int]

# Turing to Blackwell. Machine code also runs on the later cards of its major version.
_USUAL = {(7, 5), (8, 0), (9, 0), (10, 0), (12, 0)}
_OLDEST = (7, 0)
# The names that PyTorch takes in TORCH_CUDA_ARCH_LIST.
_NAMED = {
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}


def visible_cards() -> list[Capability]:
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        listing = subprocess.check_output(query, text=True)
    except (OSError, subprocess.CalledProcessError):  # no driver, or none that works
        return []
    return [(int(major), int(minor)) for major, minor in re.findall(r"(\d+)\.(\d)", listing)]


def _for_cards(cards: Iterable[Capability], known: set[Capability]) -> str:
    """With the PTX of the newest, from which the driver serves later cards."""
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
    environment: Mapping[str, str], of_nvcc: str, cards: Callable[[], Iterable[Capability]]
) -> str:
    """A list such as 8.0;9.0+PTX. `of_nvcc` has the names that nvcc knows, such as compute_80."""
    if (requested := environment.get("TORCH_CUDA_ARCH_LIST", "").strip()) not in ("", "native"):
        return requested
    known = {(int(major), int(minor)) for major, minor in re.findall(r"_(\d+)(\d)", of_nvcc)}
    return (
        _for_cards(cards(), known)
        or environment.get("TORCHCLOSE_ARCH_LIST_WITHOUT_GPU")
        or _for_cards(_USUAL & known, known)
    )


def nvcc_flags(architectures: str) -> list[str]:
    flags = []
    numbers = re.sub(r"[A-Z][a-z]+", lambda name: _NAMED.get(name[0], name[0]), architectures)
    for item in numbers.replace(";", " ").split():
        if not (match := re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", item)):
            raise ValueError(
                f"expected TORCH_CUDA_ARCH_LIST to be a list such as 8.0;9.0+PTX, but got {item!r}"
            )
        number = match[1] + match[2]
        flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
        if match[3]:
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return list(dict.fromkeys(flags))
