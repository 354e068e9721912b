"""Builds a manylinux wheel for this Python, with an adapter for each minor version of torch.

The compilers come from conda-forge, and torch's headers from its wheels. Both are kept in
~/.cache/torchclose.
"""

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torchclose")
MACHINE = platform.machine()
SUBDIR = {"x86_64": "linux-64"}.get(MACHINE, f"linux-{MACHINE}")

OLDEST_TORCH = (2, 11)
# The smallest list that covers Turing to Blackwell: code runs on later cards of its major version.
ARCHITECTURES = "7.5;8.0;9.0;10.0;12.0+PTX"
MAX_MEGABYTES = 60
# As torch's own wheels. A CUDA 12 runtime works under the drivers of CUDA 12 and 13.
PLATFORM = f"manylinux_2_28_{MACHINE}"
TOOLCHAIN = [f"gxx_{SUBDIR}=13", f"sysroot_{SUBDIR}=2.28", "patchelf"]
TOOLCHAIN += ["cuda-nvcc-impl=12.9", "cuda-cudart-static=12.9"]
OLD_LIBSTDCXX = ["libstdcxx-ng=8.5"]
OF_TORCH = ["libc10.so", "libtorch_cpu.so", "libtorch_python.so"]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]


def conda_environment(name: str, packages: list[str]) -> Path:
    prefix = CACHE / name
    stamp = prefix / "packages.txt"
    if not stamp.exists() or stamp.read_text().split() != packages:
        program = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
        if program is None:
            sys.exit("make wheel: install micromamba, mamba or conda, to fetch the compilers")
        shutil.rmtree(prefix, ignore_errors=True)
        options = ["--yes", "--quiet", "--prefix", prefix, "--override-channels"]
        subprocess.check_call([program, "create", *options, "-c", "conda-forge", *packages])
        stamp.write_text("\n".join(packages))
    return prefix


def released_minors() -> list[str]:
    listing = subprocess.check_output([*PIP, "index", "versions", "torch"], text=True)
    found = {(int(major), int(minor)) for major, minor in re.findall(r" (\d+)\.(\d+)", listing)}
    return [f"{major}.{minor}" for major, minor in sorted(found) if (major, minor) >= OLDEST_TORCH]


def torch_folder(minor: str) -> Path:
    """Of the first release of that version, so that the adapter needs nothing that came later."""
    folder = CACHE / "torch" / f"{minor}-{sys.implementation.cache_tag}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            options = ["--quiet", "--no-deps", "--only-binary=:all:", "--dest", scratch]
            subprocess.check_call([*PIP, "download", *options, f"torch=={minor}.0"])
            wanted = ("torch/include/", "torch/version.py", *(f"torch/lib/{x}" for x in OF_TORCH))
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                wheel.extractall(scratch, [x for x in wheel.namelist() if x.startswith(wanted)])
            Path(scratch, "torch").rename(folder)
    return folder


def build_environment(minors: list[str], architectures: str, scratch: Path) -> dict[str, str]:
    toolchain = conda_environment("toolchain", TOOLCHAIN)
    cxx = toolchain / f"bin/{MACHINE}-conda-linux-gnu-g++"
    # The system's libstdc++ may be as old as GCC 8's. Only what that lacks is linked statically:
    # a whole second copy would crash on the streams that we share with torch.
    old = conda_environment("old-libstdcxx", OLD_LIBSTDCXX) / "lib/libstdc++.so.6"
    # GCC 13's <iostream> names this function and never calls it. It would bring a second cout.
    marker = scratch / "marker.cpp"
    marker.write_text("namespace std { void ios_base_library_init() {} }")
    runtime = f"-nostdlib++ -fvisibility=hidden {marker} {old} -l:libstdc++.a -lm"
    # conda's compiler would otherwise write its own folder into each library's search path.
    specs = scratch / "specs"
    specs.write_bytes(subprocess.check_output([cxx, "-dumpspecs"]))
    return {
        **os.environ,
        "PATH": f"{os.environ['PATH']}:{toolchain / 'bin'}",
        "CXX": str(cxx),
        "CXXFLAGS": "",
        "LDFLAGS": f"-specs={specs} -Wl,--gc-sections {runtime}",
        "CUDA_HOME": str(toolchain),
        "TORCH_CUDA_ARCH_LIST": architectures,
        "TORCHCLOSE_CUDA": "1",
        "TORCHCLOSE_TORCH_FOLDERS": os.pathsep.join(str(torch_folder(x)) for x in minors),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", nargs="+", metavar="2.N", help="default: 2.11 to the newest")
    parser.add_argument("--architectures", default=ARCHITECTURES, help="default: %(default)s")
    parser.add_argument("--output", type=Path, default=ROOT / "dist", help="default: dist")
    options = parser.parse_args()
    # setuptools would pack the files that an earlier build left there.
    for stale in ROOT.glob("build/lib.*"):
        shutil.rmtree(stale)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        env = build_environment(options.torch or released_minors(), options.architectures, scratch)
        subprocess.check_call([*PIP, "wheel", "-v", "--no-deps", "-w", scratch, ROOT], env=env)
        repair = [sys.executable, "-m", "auditwheel", "repair", "--only-plat", "--plat", PLATFORM]
        repair += [f"--exclude={library}" for library in OF_TORCH]
        subprocess.check_call([*repair, "-w", scratch / "out", *scratch.glob("*.whl")], env=env)
        (built,) = scratch.glob("out/*.whl")
        options.output.mkdir(parents=True, exist_ok=True)
        wheel = Path(shutil.move(built, options.output / built.name))
    megabytes = wheel.stat().st_size / 1e6
    print(f"{wheel}: {megabytes:.1f} MB")
    if megabytes >= MAX_MEGABYTES:
        sys.exit(f"make wheel: expected a wheel under {MAX_MEGABYTES} MB")


if __name__ == "__main__":
    main()
