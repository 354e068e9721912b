"""Runs the tests that depend on Python's version, under the oldest Python and the newest.

Each comes from conda-forge and is kept in ~/.cache/torchclose. It uses the kernels that
`make build` left in the checkout, and its first import compiles an adapter.
"""

import importlib.metadata
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from build_wheel import CACHE, ROOT, conda_environment
from wheel_check import packages_of_oldest_torch

OLDEST, NEWEST = "3.10", "3.14"
# What leans on the interpreter: walks over objects, frames and syntax trees, pickles and zip
# archives, and interrupts.
TESTS = ["core", "plugin", "*/test_*pickles.py", "*/test_*_state.py"]
TESTS += ["*/test_*_process.py", "*/test_*_coverage.py"]
NEEDS_INSTALL = "--deselect=tests/cli/test_cli_process.py::test_a_missing_build_is_trouble[script]"
NOT_NEEDED = re.compile("torch|triton|nvidia|cuda")


def python_with_torch_of(packages: Path, version: str) -> Path:
    """It borrows NVIDIA's libraries from `packages`: they are 3 GB, and suit every Python."""
    prefix = conda_environment(f"python{version}", [f"python={version}", "pip"])
    python, link = prefix / "bin/python", prefix / f"lib/python{version}/site-packages/nvidia"
    link.unlink(missing_ok=True)
    link.symlink_to(packages / "nvidia")
    (torch,) = importlib.metadata.distributions(name="torch", path=[str(packages)])
    wanted = [*(torch.requires or []), *(ROOT / "requirements-dev.txt").read_text().splitlines()]
    install = [python, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
    subprocess.check_call([*install, "--no-deps", f"torch=={torch.version}"])
    subprocess.check_call([*install, *(x for x in wanted if not NOT_NEEDED.match(x))])
    return python


def passes(packages: Path, version: str) -> bool:
    python = python_with_torch_of(packages, version)
    tests = sorted({path for pattern in TESTS for path in (ROOT / "tests").glob(pattern)})
    with tempfile.TemporaryDirectory() as folder:
        # The entry point of the plugin. An install would replace the checkout's build.
        describe = [sys.executable, "setup.py", "--quiet", "egg_info", "--egg-base", folder]
        subprocess.check_call(describe, cwd=ROOT)
        # Some tests move HOME, and would each compile an adapter of their own.
        paths = {"PYTHONPATH": f"{ROOT}{os.pathsep}{folder}", "XDG_CACHE_HOME": str(CACHE.parent)}
        # Bytecode is written for what gets imported, which is quicker than pip's for all.
        env = {**os.environ, **paths, "PYTHONDONTWRITEBYTECODE": ""}
        done = subprocess.run(
            [
                python,
                "-m",
                "pytest",
                "-p",
                "no:cacheprovider",
                NEEDS_INSTALL,
                *(sys.argv[1:] or tests),
            ],
            cwd=ROOT,
            env=env,
            stdout=subprocess.PIPE,
            text=True,
        )
    print(f"python-check: Python {version}\n{done.stdout}", flush=True)
    return done.returncode == 0


if __name__ == "__main__":
    torches = packages_of_oldest_torch(), Path(sysconfig.get_path("purelib"))
    with ThreadPoolExecutor() as pool:
        sys.exit(not all(list(pool.map(passes, torches, (OLDEST, NEWEST)))))
