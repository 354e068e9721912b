"""Installs torchclose as a user does, outside the checkout, and runs the main job.

wheel: under this Python's torch and under the oldest, with no compiler on the path.
source: the sdist, with build isolation, so that the first import compiles the adapter.
"""

import argparse
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
import zipfile
from pathlib import Path

from build_wheel import CACHE, OLDEST_TORCH, ROOT

sys.path.append(str(ROOT / "tests"))
from support.manual import examples_in

OLDEST = ".".join(map(str, OLDEST_TORCH))
TOP_FILES = ["LICENSE", "pyproject.toml", "requirements-dev.txt"]
NOT_INHERITED = {"PYTHONPATH", "CC", "CXX", "CUDA_HOME"}


def require(condition: bool, expectation: str) -> None:
    if not condition:
        sys.exit(f"wheel-check: expected {expectation}")


def packages_of_oldest_torch() -> Path:
    folder = CACHE / "venv-oldest"
    if not (folder / "bin/pip").exists():
        venv.create(folder, with_pip=True)
    wanted = [f"torch=={OLDEST}.*", "--requirement", ROOT / "requirements-dev.txt"]
    subprocess.check_call([folder / "bin/python", "-m", "pip", "install", "--quiet", *wanted])
    return next(folder.glob("lib/*/site-packages"))


class Installation:
    """A new environment, with nothing but its own programs on the path."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        venv.create(folder / "env", with_pip=True)
        self.packages = next(folder.glob("env/lib/*/site-packages"))
        self.env = {name: x for name, x in os.environ.items() if name not in NOT_INHERITED}
        self.env |= {"PATH": str(folder / "env/bin"), "XDG_CACHE_HOME": str(folder / "cache")}

    def borrow(self, packages: Path) -> None:
        """To save 3 GB. An editable install among them does not come along."""
        (self.packages / "borrowed.pth").write_text(str(packages))

    def show_compilers(self) -> None:
        self.env["PATH"] += os.pathsep + os.environ["PATH"]

    def run(self, *command: object) -> subprocess.CompletedProcess[str]:
        words = list(map(str, command))
        done = subprocess.run(words, cwd=self.folder, env=self.env, capture_output=True, text=True)
        require(not done.returncode, f"{words} to succeed, but got\n{done.stdout}{done.stderr}")
        return done

    def run_main_job(self, library_in: Path) -> None:
        facts = self.run("torchclose", "info").stdout
        require(str(library_in) in facts.partition("library:")[2], f"{library_in} in\n{facts}")
        example = examples_in(ROOT / "README.md")[-1]
        output = self.run("python", "-c", example.source).stdout
        require(example.matches(output), f"the README's output, but got\n{output}")
        self.run("python", shutil.copy(ROOT / "examples/attention.py", self.folder))
        print(f"{facts}wheel-check: the main job runs\n", flush=True)

    def run_quick_tests(self, *paths: str) -> None:
        for name in ("tests", "benchmarks", "tools", "docs", "examples", "csrc"):
            shutil.copytree(ROOT / name, self.folder / name)
        for path in [*ROOT.glob("*.md"), *map(ROOT.joinpath, TOP_FILES)]:
            shutil.copy(path, self.folder)
        command = ["python", "-m", "pytest", "-m", "not (slow or large or sweep)"]
        command += ["--numprocesses=auto", "--maxprocesses=8", *paths]
        require(not subprocess.call(command, cwd=self.folder, env=self.env), "the tests to pass")


def check_contents(wheel: Path, scratch: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("/METADATA")))
        libraries = [archive.extract(name, scratch) for name in names if name.endswith(".so")]
    require(f"Requires-Dist: torch>={OLDEST}\n".encode() in metadata, "no upper pin on torch")
    require("torchclose/py.typed" in names, "the wheel to ship py.typed")
    dynamic = subprocess.check_output(["readelf", "--dynamic", *libraries], text=True)
    require(not re.search(r"PATH\).*[\[:]/", dynamic), f"relative search paths in\n{dynamic}")
    # auditwheel judges symbols by their versions, and so overlooks one that has none.
    undefined = subprocess.check_output(["nm", "--dynamic", "-u", *libraries], text=True)
    loose = re.findall(r" U (_ZN?K?St\w+)$", undefined, re.MULTILINE)
    require(not loose, f"a version on each symbol of libstdc++, but {loose} have none")


def check_wheel(folder: Path, wheel: Path | None, with_tests: bool) -> None:
    if wheel is None:
        newest = ".".join(importlib.metadata.version("torch").split(".")[:2])
        small = ["--torch", *sorted({OLDEST, newest}), "--architectures", "7.5", "--output", folder]
        subprocess.check_call([sys.executable, ROOT / "tools/build_wheel.py", *small])
        wheel = next(folder.glob("*.whl"))
    check_contents(wheel, folder / "unpacked")
    installed = Installation(folder)
    installed.run("pip", "install", "--no-deps", wheel.resolve())
    # One installation, whose torch changes under it.
    for packages in (Path(sysconfig.get_path("purelib")), packages_of_oldest_torch()):
        installed.borrow(packages)
        installed.run_main_job(library_in=installed.packages)
    if with_tests:
        installed.show_compilers()  # for torch.compile
        installed.run_quick_tests()


def check_source(folder: Path, with_tests: bool) -> None:
    code = f"from setuptools import build_meta; build_meta.build_sdist({str(folder)!r})"
    subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)
    installed = Installation(folder)
    installed.borrow(packages_of_oldest_torch())
    installed.show_compilers()
    installed.env |= {"CXX": "clang++", "TORCHCLOSE_CUDA": "0"}
    installed.run("pip", "install", next(folder.glob("*.tar.gz")))
    require(not (installed.packages / "torch").exists(), "pip to leave the user's torch alone")
    start = time.monotonic()
    notice = installed.run("python", "-c", "import torchclose").stderr
    require("compiling an adapter" in notice, f"a line about the adapter, but got {notice!r}")
    print(f"wheel-check: the first import took {time.monotonic() - start:.0f} s")
    installed.run_main_job(library_in=folder / "cache")
    if with_tests:
        installed.run_quick_tests("tests/operators/test_rule.py", "tests/operators/test_compare.py")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["wheel", "source"])
    parser.add_argument("--wheel", type=Path, help="default: builds one for one GPU architecture")
    parser.add_argument("--tests", action="store_true", help="also run the quick tests")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.kind == "wheel":
            check_wheel(Path(name), options.wheel, options.tests)
        else:
            check_source(Path(name), options.tests)
