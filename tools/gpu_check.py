"""Builds, tests, sanitizes and benchmarks on a GPU, offline. `--rehearse` does it all on the CPU.

Each stage's log goes to build/gpu-check. The summary and an archive of them all go there too, or
to the folder that `--logs` names.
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
LOGS = ROOT / "build/gpu-check"
# The tests that need one of these are left out where it is missing.
OPTIONAL = {
    name.replace("-", "_")
    for name in re.findall(r"^[\w-]+", (ROOT / "requirements-dev.txt").read_text(), re.MULTILINE)
} - {"hypothesis", "pytest", "torch"}
# When each phase must have ended, in seconds from the start, so that on 16 cores all of them take
# under 10 minutes. What a phase does not use is left to the next.
DEADLINES = {"build": 240, "collect": 300, "tests": 450, "benchmark": 570}
NO_TESTS = 5  # pytest's exit status


@dataclass(frozen=True)
class Stage:
    name: str
    command: list[str]
    phase: str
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


def run(stage: Stage, seconds: int) -> Outcome:
    log, start = LOGS / f"{stage.name}.log", time.monotonic()
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1", **stage.env}
    limited = ["timeout", "--verbose", "--kill-after=5", str(max(seconds, 1))]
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
    """It only saves time: if it fails, every file is run, and that shows the cause."""
    command = pytest(rehearse, "--collect-only", "--quiet", "--color=no")
    return Stage("collect", command, "collect", judge=lambda *_: True)


def files_to_run(listing: str) -> list[str]:
    if SANITIZED in collected(listing) and "timeout: sending" not in listing:
        broken = [file for file, module in uncollected(listing).items() if module not in OPTIONAL]
        return collected(listing) + broken
    return sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("tests/**/test_*.py"))


def has_passed_or_is_excused(status: int, output: str) -> bool:
    missing = set(uncollected(output).values())
    return status in (0, NO_TESTS) or (bool(missing) and missing <= OPTIONAL)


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
    stages = []
    in_toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin/compute-sanitizer")
    sanitizer = shutil.which(in_toolkit.name) or str(in_toolkit)
    for tool in ("memcheck", "racecheck"):
        # PyTorch's kernels would take most of the time, and its probes of the driver may fail.
        options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=torchclose"]
        options += ["--report-api-errors", "no"]
        command = [*([] if rehearse else [sanitizer, *options]), *pytest(rehearse, SANITIZED)]
        # With the caching allocator, a read past a tensor would land in valid memory.
        env = {**strict, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        stages.append(Stage(tool, command, "tests", env))
    for file in files:
        command = pytest(rehearse, "--color=no", file)
        stages.append(Stage(Path(file).stem, command, "tests", strict, has_passed_or_is_excused))
    return stages


def summary(outcomes: list[Outcome], rehearse: bool) -> list[str]:
    lines = []
    for outcome in outcomes:
        if not outcome.passed:
            lines += ["", f"--- {outcome.name}", *outcome.output.splitlines()[-25:]]
    lines += ["", *re.findall(r"^[#|].*", outcomes[-1].output, re.MULTILINE), ""]
    lines += [outcome.line() for outcome in outcomes]
    missing = uncollected("\n".join(outcome.output for outcome in outcomes))
    for module in sorted(OPTIONAL.intersection(missing.values())):
        files = ", ".join(Path(file).stem for file in missing if missing[file] == module)
        lines.append(f"Not run, for want of {module}: {files}")
    if rehearse:
        lines.append("A rehearsal: nothing ran on a GPU, on NCCL or under compute-sanitizer.")
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--logs", type=Path, default=LOGS)
    options = parser.parse_args()
    results, rehearse = options.logs, options.rehearse
    for folder in (LOGS, results):
        folder.mkdir(parents=True, exist_ok=True)
    cores, start = len(os.sched_getaffinity(0)), time.monotonic()
    patience = 1 if cores >= 16 else 8

    def run_stage(stage: Stage) -> Outcome:
        return run(stage, int(start + DEADLINES[stage.phase] * patience - time.monotonic()))

    # For the visible card alone, whatever list a container has set.
    forced = {} if rehearse else {"TORCHCLOSE_CUDA": "1", "TORCH_CUDA_ARCH_LIST": "native"}
    # So that the sanitizers name lines of the source. It leaves the machine code as it is.
    forced["NVCC_APPEND_FLAGS"] = f"{os.environ.get('NVCC_APPEND_FLAGS', '')} -lineinfo"
    # Nothing is installed, so egg_info supplies the pytest plugin.
    build = [sys.executable, "setup.py", "egg_info", "build_ext", "--inplace"]
    benchmark = [sys.executable, "benchmarks/gpu.py", *(["cpu"] if rehearse else [])]
    outcomes = [run_stage(Stage("build", build, "build", forced))]
    if outcomes[0].passed:
        outcomes.append(run_stage(collection(rehearse)))
        info = Stage("info", [sys.executable, "-m", "torchclose", "info"], "tests")
        stages = [info, *checks(rehearse, files_to_run(outcomes[-1].output))]
        with ThreadPoolExecutor(cores) as pool:
            outcomes += pool.map(run_stage, stages)
        # Alone on the GPU.
        outcomes.append(run_stage(Stage("benchmark", benchmark, "benchmark")))

    text = "\n".join(summary(outcomes, rehearse))
    (results / "summary.log").write_text(text + "\n")
    with tarfile.open(results / "logs.tar.gz", "w:gz") as archive:
        archive.add(results / "summary.log", "gpu-check/summary.log")
        for outcome in outcomes:
            archive.add(LOGS / f"{outcome.name}.log", f"gpu-check/{outcome.name}.log")
    print(text, f"The logs are in {archive.name}", sep="\n")
    return 0 if all(outcome.passed for outcome in outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
