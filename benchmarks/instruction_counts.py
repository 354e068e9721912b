"""Prints the instructions that each fold executes for a pair of elements, on Arm and with AVX2.

These are counts and not times. QEMU logs every instruction of one_fold.cpp, on operands of two
lengths. What both runs do cancels, which leaves the main loop and the step from tile to tile.
`make count-instructions` builds the programs and runs this. It needs no PyTorch.
"""

import math
import os
import random
import struct
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

# Of each operand. Both are whole tiles, and too short to be shared among threads.
SHORT_BYTES, LONG_BYTES = 1 << 15, 1 << 16
# The pairs repeat after so many.
PERIOD = 16
# The worst pair comes first, by whether all are close. So `compare` reads no later tile twice to
# find a new maximum, as it does for few tiles of a large tensor.
WORST_PAIRS = {True: (8.125, 8), False: (24, 8)}
# The most that NEON may execute, as a multiple of AVX2's count. Its vectors are half as wide.
TARGET = 2.5

# Without these two features, memset is a loop of vector stores, as on Arm, and not one `rep stosb`.
EMULATED_CPUS = {"aarch64": "cortex-a53", "x86_64": "max,-erms,-fsrm"}
# Each logged block is then one instruction. QEMU 8.1 renamed the setting.
ONE_AT_A_TIME = {"QEMU_SINGLESTEP": "1", "QEMU_ONE_INSN_PER_TB": "1"}

ENCODERS = {
    "float32": lambda x: struct.pack("<f", x),
    "bfloat16": lambda x: struct.pack("<f", x)[2:],
    "float16": lambda x: struct.pack("<e", x),
}


class Case(NamedTuple):
    """An operator, and the pair with which each period of its operands starts."""

    title: str
    operator: str
    first_pair: tuple[float, float]
    is_close: bool


CASES = [
    Case("`allclose`", "allclose", (1, 1), is_close=True),
    Case("`allclose`, with infinities", "allclose", (-math.inf, -math.inf), is_close=True),
    Case("`isclose`", "isclose", (1, 1), is_close=True),
    Case("`isclose`, with mismatches", "isclose", (2, 1), is_close=False),
    Case("`compare`", "compare", (1, 1), is_close=True),
    Case("`compare`, with mismatches", "compare", (2, 1), is_close=False),
]


def element_size(dtype: str) -> int:
    return len(ENCODERS[dtype](0))


@cache
def operands(case: Case, dtype: str) -> bytes:
    """The bytes of the actual values, and then those of the expected ones."""
    generator = random.Random(0)
    expected = [generator.gauss(0, 1) for _ in range(PERIOD - 1)]
    period = [case.first_pair, *((1.005 * x, x) for x in expected)]
    pairs = period * (LONG_BYTES // element_size(dtype) // PERIOD)
    pairs[0] = WORST_PAIRS[case.is_close]
    return b"".join(ENCODERS[dtype](pair[side]) for side in (0, 1) for pair in pairs)


def executed(program: Path, instruction_set: str, case: Case, dtype: str, pairs: int) -> int:
    """The number of instructions in one run of a program, whose folder names its processor."""
    processor = program.parent.name
    emulator = [f"qemu-{processor}", "-cpu", EMULATED_CPUS[processor], "-d", "exec,nochain"]
    arguments = [instruction_set, case.operator, dtype, str(pairs)]
    with tempfile.TemporaryFile() as source:
        source.write(operands(case, dtype))
        source.seek(0)
        with subprocess.Popen(
            [*emulator, program, *arguments],
            stdin=source,
            stderr=subprocess.PIPE,
            env=os.environ | ONE_AT_A_TIME,
        ) as process:
            count = sum(line.startswith(b"Trace") for line in process.stderr)
    if process.returncode != (0 if case.is_close else 1):
        sys.exit(f"{program} {' '.join(arguments)} exited with {process.returncode}")
    return count


def per_pair(program: Path, instruction_set: str, case: Case, dtype: str) -> float:
    short, long = SHORT_BYTES // element_size(dtype), LONG_BYTES // element_size(dtype)
    count = partial(executed, program, instruction_set, case, dtype)
    return (count(long) - count(short)) / (long - short)


def main(build_folder: Path) -> None:
    arm, x86 = build_folder / "aarch64/one_fold", build_folder / "x86_64/one_fold"
    print("| instructions for each pair | dtype | AVX2 | NEON | NEON / AVX2 | portable, on Arm |")
    print("| --- " * 6 + "|")
    ratios = []
    for case in CASES:
        for dtype in ENCODERS:
            avx2 = per_pair(x86, "avx2", case, dtype)
            neon = per_pair(arm, "neon", case, dtype)
            portable = per_pair(arm, "portable", case, dtype)
            ratios.append(neon / avx2)
            figures = " | ".join(f"{x:.2f}" for x in (avx2, neon, neon / avx2, portable))
            print(f"| {case.title} | {dtype} | {figures} |", flush=True)
    if max(ratios) > TARGET:
        sys.exit(f"expected at most {TARGET} times AVX2's count, but got {max(ratios):.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
