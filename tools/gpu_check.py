"""Builds, tests, sanitizes and benchmarks on a GPU, offline. `--rehearse` does it all on the CPU.

Logs go to build/gpu-check, or to the folder that `--logs` names, and into one archive there.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parents[1]
SANITIZED = "tests/cuda_kernels/test_gpu_sanitized.py"
# The tests that need one of these are left out where it is missing.
OPTIONAL = {"expecttest", "matplotlib", "ml_dtypes", "numpy", "safetensors", "tqdm"}
# Each waits for the one before it. On 16 cores they add up to under 10 minutes.
SECONDS = {"build": 220, "collect": 40, "tests": 180, "benchmark": 130}


@dataclass(frozen=True)
class Stage:
    name: str
    command: list[str]
    seconds: int
    env: dict[str, str] = field(default_factory=dict)
    judge: Callable[[int, str], bool] = lambda status, _: status == 0


@dataclass(frozen=True)
class Outcome:
    name: str
    passed: bool
    seconds: float
    output: str

    def line(self) -> str:
        last = (self.output.strip().splitlines() or [""])[-1]
        verdict = "ok" if self.passed else "FAILED"
        return f"{self.name:30}{verdict:8}{self.seconds:4.0f} s  {last[:70]}"


def run(stage: Stage, logs: Path, patience: int) -> Outcome:
    log, start = logs / f"{stage.name}.log", time.monotonic()
    env = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1", **stage.env}
    limited = ["timeout", "--verbose", "--kill-after=5", str(stage.seconds * patience)]
    with log.open("w") as output:
        status = subprocess.call(
            [*limited, *stage.command], cwd=ROOT, env=env, stdout=output, stderr=output
        )
    text = log.read_text(errors="replace")
    outcome = Outcome(stage.name, stage.judge(status, text), time.monotonic() - start, text)
    print(outcome.line(), flush=True)
    return outcome


def pytest(rehearse: bool, *arguments: str) -> list[str]:
    marker = f"{'rehearsal' if rehearse else 'gpu'} and not sweep"
    return [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-m", marker, *arguments]


def collection(rehearse: bool) -> Stage:
    def judge(status: int, listing: str) -> bool:
        is_excused = set(uncollected(listing).values()) <= OPTIONAL
        return status in (0, 2) and is_excused and SANITIZED in collected(listing)

    command = pytest(rehearse, "--collect-only", "--quiet", "--color=no")
    return Stage("collect", command, SECONDS["collect"], judge=judge)


def collected(listing: str) -> list[str]:
    return re.findall(r"^(tests/\S+\.py): \d+$", listing, re.MULTILINE)


def uncollected(listing: str) -> dict[str, str | None]:
    """Each file that failed to import, and the missing module if that was the cause."""
    _, *sections = re.split(r"ERROR collecting (\S+)", listing)
    missing = (
        re.search(r"^E +ModuleNotFoundError: No module named '(\w+)", text, re.M)
        for text in sections[1::2]
    )
    return {file: name and name[1] for file, name in zip(sections[::2], missing, strict=True)}


def checks(rehearse: bool, files: list[str]) -> list[Stage]:
    strict = {"TORCHCLOSE_FORBID_SKIPS": "1", "OMP_NUM_THREADS": "2"}
    stages = [
        Stage(Path(file).stem, pytest(rehearse, file), SECONDS["tests"], strict) for file in files
    ]
    in_toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin/compute-sanitizer")
    sanitizer = shutil.which(in_toolkit.name) or str(in_toolkit)
    for tool in ("memcheck", "racecheck"):
        # PyTorch's kernels would take most of the time, and its probes of the driver may fail.
        options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=torchclose"]
        options += ["--report-api-errors", "no"]
        command = [*([] if rehearse else [sanitizer, *options]), *pytest(rehearse, SANITIZED)]
        # With the caching allocator, a read past a tensor would land in valid memory.
        env = {**strict, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        stages.append(Stage(tool, command, SECONDS["tests"], env))
    return stages


def summary(outcomes: list[Outcome], listing: str, rehearse: bool) -> list[str]:
    lines = []
    for outcome in outcomes:
        if not outcome.passed:
            lines += ["", f"--- {outcome.name}", *outcome.output.splitlines()[-25:]]
    lines += ["", *re.findall(r"^[#|].*", outcomes[-1].output, re.MULTILINE), ""]
    lines += [outcome.line() for outcome in outcomes]
    missing = uncollected(listing)
    for module in sorted(OPTIONAL.intersection(missing.values())):
        files = ", ".join(Path(file).stem for file in missing if missing[file] == module)
        lines.append(f"Not run, for want of {module}: {files}")
    if rehearse:
        lines.append("A rehearsal: nothing ran on a GPU, on NCCL or under compute-sanitizer.")
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--logs", type=Path, default=ROOT / "build/gpu-check")
    options = parser.parse_args()
    logs, rehearse = options.logs, options.rehearse
    logs.mkdir(parents=True, exist_ok=True)
    cores = len(os.sched_getaffinity(0))

    def run_stage(stage: Stage) -> Outcome:
        return run(stage, logs, patience=1 if cores >= 16 else 8)

    # For the visible card alone, whatever list a container has set.
    forced = {} if rehearse else {"TORCHCLOSE_CUDA": "1", "TORCH_CUDA_ARCH_LIST": "native"}
    # Nothing is installed, so egg_info supplies the version and the pytest plugin.
    build = [sys.executable, "setup.py", "egg_info", "build_ext", "--inplace"]
    benchmark = [sys.executable, "benchmarks/gpu.py", *(["cpu"] if rehearse else [])]
    outcomes, listing = [run_stage(Stage("build", build, SECONDS["build"], forced))], ""
    if outcomes[0].passed:
        outcomes.append(run_stage(collection(rehearse)))
        listing = outcomes[-1].output
        info = Stage("info", [sys.executable, "-m", "torchclose", "info"], SECONDS["tests"])
        stages = [info, *checks(rehearse, collected(listing))]
        # All at once where the time limits are tight, so that none waits for another.
        with ThreadPoolExecutor(len(stages) if cores >= 16 else cores) as pool:
            outcomes += pool.map(run_stage, stages)
        # Alone on the GPU.
        outcomes.append(run_stage(Stage("benchmark", benchmark, SECONDS["benchmark"])))

    text = "\n".join(summary(outcomes, listing, rehearse))
    (logs / "summary.log").write_text(text + "\n")
    with tarfile.open(logs / "logs.tar.gz", "w:gz") as archive:
        for name in ("summary", *(outcome.name for outcome in outcomes)):
            archive.add(logs / f"{name}.log", f"gpu-check/{name}.log")
    print(text, f"The logs are in {archive.name}", sep="\n")
    return 0 if all(outcome.passed for outcome in outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
