"""Installs the wheel in a new environment outside the checkout, and runs the README's example."""

import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import venv
import zipfile
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))
from support.manual import examples_in  # noqa: E402


def require(condition: bool, expectation: str) -> None:
    if not condition:
        sys.exit(f"wheel-check: expected {expectation}")


def build(kind: str, folder: Path) -> Path:
    code = f"from setuptools import build_meta; build_meta.build_{kind}({str(folder)!r})"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    require(done.returncode == 0, f"the {kind} to build, but got\n{done.stdout}{done.stderr}")
    return next(folder.glob("*.whl" if kind == "wheel" else "*.tar.gz"))


def check_sdist(path: Path) -> None:
    with tarfile.open(path) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    sources = {str(file.relative_to(ROOT)) for file in ROOT.glob("csrc/**/*")}
    sources.add("tools/architectures.py")
    require(sources <= packed, f"the sdist to hold {sorted(sources - packed)}")


def check_wheel(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("/METADATA")))
    pin = f"Requires-Dist: torch=={'.'.join(torch.__version__.split('.')[:2])}.*"
    require(pin.encode() in metadata, f"the wheel to say {pin}")
    require("torchclose/py.typed" in names, "the wheel to ship py.typed")


def check_installed(wheel: Path, folder: Path) -> None:
    def run(program: str, *arguments: object) -> str:
        command = [folder / "env/bin" / program, *map(str, arguments)]
        return subprocess.check_output(command, cwd=folder, text=True)

    venv.create(folder / "env", with_pip=True)
    run("pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps", wheel)
    # torch is borrowed, to save 3 GB. An editable install beside it does not come along.
    packages = next(folder.glob("env/lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    require(
        str(packages) in run("torchclose", "info"), "the installed library to be the one loaded"
    )
    example = examples_in(ROOT / "README.md")[0]
    output = run("python", "-c", example.source)
    require(example.matches(output), f"the README's output, but got\n{output}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        check_sdist(build("sdist", Path(name)))
        wheel = build("wheel", Path(name))
        check_wheel(wheel)
        check_installed(wheel, Path(name))
        print(f"wheel-check: {wheel.name} installs, and runs the README's example")
