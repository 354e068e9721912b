"""Builds, tests, sanitizes and benchmarks on a GPU, offline. `--rehearse` does it all on the CPU.

Logs go to build/gpu-check, or to the folder that `--logs` names.
"""

import argparse
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parents[1]
TESTS = ["rule", "compare", "operators", "frameworks", "gpu"]
TESTS_WITH_NUMPY = ["assert_close", "helpers", "diagnosis"]
SANITIZED = "tests/test_gpu.py::test_every_kind_of_kernel"


@dataclass(frozen=True)
class Stage:
    name: str
    command: list[str]
    seconds: int  # on 16 cores; along any one path they add up to under 8 minutes
    env: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    name: str
    passed: bool
    seconds: float
    output: str

    def line(self) -> str:
        last = (self.output.strip().splitlines() or [""])[-1]
        verdict = "ok" if self.passed else "FAILED"
        return f"{self.name:14}{verdict:8}{self.seconds:4.0f} s  {last[:70]}"


def run(stage: Stage, logs: Path, patience: int) -> Outcome:
    log, start = logs / f"{stage.name}.log", time.monotonic()
    env = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1", **stage.env}
    limited = ["timeout", "--verbose", "--kill-after=5", str(stage.seconds * patience)]
    with log.open("w") as output:
        status = subprocess.call(
            [*limited, *stage.command], cwd=ROOT, env=env, stdout=output, stderr=output
        )
    outcome = Outcome(stage.name, status == 0, time.monotonic() - start, log.read_text())
    print(outcome.line(), flush=True)
    return outcome


def checks(rehearse: bool) -> list[Stage]:
    marker = "rehearsal" if rehearse else "gpu"
    strict = {"TORCHCLOSE_FORBID_SKIPS": "1", "OMP_NUM_THREADS": "2"}

    def pytest(target: str) -> list[str]:
        return [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-m", marker, target]

    names = [*TESTS, *(TESTS_WITH_NUMPY if importlib.util.find_spec("numpy") else []), "large"]
    stages = [Stage(name, pytest(f"tests/test_{name}.py"), 160, strict) for name in names]
    in_toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin/compute-sanitizer")
    sanitizer = shutil.which(in_toolkit.name) or str(in_toolkit)
    for tool in ("memcheck", "racecheck"):
        prefix = [] if rehearse else [sanitizer, "--tool", tool, "--error-exitcode", "1"]
        # With the caching allocator, a read past a tensor would land in valid memory.
        env = {**strict, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        stages.append(Stage(tool, [*prefix, *pytest(SANITIZED)], 160, env))
    return stages


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--logs", type=Path, default=ROOT / "build/gpu-check")
    options = parser.parse_args()
    options.logs.mkdir(parents=True, exist_ok=True)
    cores = os.cpu_count() or 1

    def run_stage(stage: Stage) -> Outcome:
        return run(stage, options.logs, patience=1 if cores >= 16 else 4)

    build = [sys.executable, "setup.py", "build_ext", "--inplace"]
    benchmark = [sys.executable, "benchmarks/gpu.py", *(["cpu"] if options.rehearse else [])]
    forced = {} if options.rehearse else {"TORCHCLOSE_CUDA": "1"}
    outcomes = [run_stage(Stage("build", build, 190, forced))]
    with ThreadPoolExecutor(cores) as pool:
        outcomes += pool.map(run_stage, checks(options.rehearse))
    outcomes.append(run_stage(Stage("benchmark", benchmark, 120)))  # alone on the GPU

    for outcome in outcomes:
        if not outcome.passed:
            print(f"\n--- {outcome.name}", *outcome.output.splitlines()[-25:], sep="\n")
    print("", *re.findall(r"^[#|].*", outcomes[-1].output, re.MULTILINE), "", sep="\n")
    print(*(outcome.line() for outcome in outcomes), sep="\n")
    if not importlib.util.find_spec("numpy"):
        print(f"Not run, for want of NumPy: {', '.join(TESTS_WITH_NUMPY)}, and its benchmark rows.")
    if options.rehearse:
        print("A rehearsal: nothing ran on a GPU or under compute-sanitizer.")
    return 0 if all(outcome.passed for outcome in outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
