"""Compiles the adapter: all the C++ that includes PyTorch, for one version of PyTorch.

setup.py and the first import under an unknown torch both build with this file. setup.py runs it
by its path, so it imports neither torch nor the rest of the package.
"""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import NamedTuple

KERNELS = "libtorchclose_kernels.so"
OPERATORS = "libtorchclose.so"
BINDING = f"_native{sysconfig.get_config_var('EXT_SUFFIX')}"

ORIGIN = "@loader_path" if sys.platform == "darwin" else "$ORIGIN"
PYTHON_HEADERS = Path(sysconfig.get_path("include"))


class BuildError(Exception):
    """A tool is missing or has failed. The message is written for the user."""

    pass


class Torch(NamedTuple):
    """The headers and libraries of one torch."""

    folder: Path
    version: str

    @property
    def adapter_name(self) -> str:
        """The releases of a minor version share an ABI. A nightly or a source build has its own."""
        release = re.fullmatch(r"(\d+\.\d+)\.\d+(\.post\d+)?(\+(?!git).*)?", self.version)
        return f"torch{release[1] if release else self.version}"

    def include_flags(self) -> list[str]:
        # conda keeps pybind11 beside Python's headers, and Debian a part of those headers.
        beside = f"-idirafter{PYTHON_HEADERS.parent}"
        return [f"-isystem{self.folder / 'include'}", f"-isystem{PYTHON_HEADERS}", beside]


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def cxx() -> list[str]:
    """Returns the command that starts the C++ compiler, or raises BuildError if there is none."""
    if requested := shlex.split(os.environ.get("CXX", "")):
        if not shutil.which(requested[0]):
            raise BuildError(f"CXX is set to {requested[0]}, which was not found.")
        return requested
    if found := next(filter(shutil.which, ("c++", "g++", "clang++")), None):
        return [found]
    raise BuildError(
        "No C++ compiler was found. Install GCC 12 or newer (Debian and Ubuntu: apt install g++; "
        "Fedora: dnf install gcc-c++; conda: conda install cxx-compiler), or set CXX to one."
    )


def run(command: Sequence[object], folder: Path | None = None) -> str:
    """Runs a command in `folder` and returns its output, or raises BuildError if it fails."""
    words = list(map(str, command))
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise BuildError(f"This command failed:\n{shlex.join(words)}\n{done.stdout}{done.stderr}")
    return done.stdout


class Builder:
    """Compiles files of `sources` into `scratch`, where it reuses what is up to date."""

    def __init__(self, sources: Path, scratch: Path) -> None:
        self.sources, self.scratch = sources.resolve(), scratch.resolve()
        self.scratch.mkdir(parents=True, exist_ok=True)
        self.cxx = cxx()
        self.cxx_version = run([*self.cxx, "--version"]).partition("\n")[0]

    def flags(self, name: str) -> list[str]:
        text = (self.sources / "flags.mk").read_text()
        return str(re.findall(rf"^{name} = (.*)$", text, re.MULTILINE)[0]).split()

    def files(self, *patterns: str) -> list[str]:
        found = (path for pattern in patterns for path in sorted(self.sources.glob(pattern)))
        return [str(path.relative_to(self.sources)) for path in found]

    def cxx_command(self) -> list[str]:
        asked = shlex.split(os.environ.get("CXXFLAGS", ""))
        return [*self.cxx, *asked, *self.flags("CXX_FLAGS"), "-DNDEBUG", "-fPIC", "-I."]

    def announce(self, source: str) -> None:
        """Called for each file that has to be compiled."""

    def compile(self, command: list[str], source: str, variant: str = "") -> Path:
        """Compiles one source unless its object is up to date, and returns the object's path.

        `variant` is whatever else the result depends on, apart from the files in `sources`.
        """
        key = digest(command, source, variant, self.cxx_version)
        target = self.scratch / f"{Path(source).stem}-{key}.o"
        headers, partial = target.with_suffix(".d"), target.with_suffix(".part")
        if not self._is_current(target, headers):
            self.announce(source)
            target.unlink(missing_ok=True)
            run([*command, "-MMD", "-MF", headers, "-c", source, "-o", partial], self.sources)
            partial.replace(target)
        return target

    def _is_current(self, target: Path, headers: Path) -> bool:
        try:
            names = shlex.split(headers.read_text().partition(": ")[2].replace("\\\n", " "))
            newest = max((self.sources / name).stat().st_mtime_ns for name in names)
            return target.stat().st_mtime_ns > newest
        except (FileNotFoundError, ValueError):
            return False

    def link(
        self,
        target: Path,
        objects: Sequence[Path],
        libraries: Sequence[object],
        search: Sequence[str] = (),
    ) -> None:
        """Links a shared library. The loader will look for `libraries` in the folders `search`."""
        if sys.platform == "darwin":
            options = f"-install_name,@rpath/{target.name},-undefined,dynamic_lookup"
        else:
            # What comes from a static library, such as the CUDA runtime, stays private.
            options = f"-soname,{target.name},--exclude-libs,ALL,-Bsymbolic-functions"
        paths = [word for path in search for word in ("-Xlinker", "-rpath", "-Xlinker", path)]
        asked = shlex.split(os.environ.get("LDFLAGS", ""))
        target.parent.mkdir(parents=True, exist_ok=True)
        # LDFLAGS come first, since torch's libraries happen to export parts of libstdc++.
        inputs = [*objects, *asked, *libraries]
        run([*self.cxx, "-shared", f"-Wl,{options}", *paths, *inputs, "-o", target])

    def adapter_sources(self, with_cuda: bool) -> list[str]:
        return self.files("ops.cpp", "prepare*.cpp", f"{'*' if with_cuda else 'cpu'}/register*.cpp")

    def compile_adapter(self, pool: Executor, torch: Torch, with_cuda: bool) -> list[Future[Path]]:
        """Starts on the objects that `link_adapter` takes."""
        if not (PYTHON_HEADERS / "Python.h").exists():
            raise BuildError(
                f"Python.h is not in {PYTHON_HEADERS}. Install Python's headers (Debian and "
                "Ubuntu: apt install python3-dev; Fedora: dnf install python3-devel)."
            )
        command = [*self.cxx_command(), "-fvisibility=hidden", *torch.include_flags()]
        # As one unit, because PyTorch's headers take longer than all of our code.
        *first, last = self.adapter_sources(with_cuda)
        together = [word for name in first for word in ("-include", name)]
        return [
            pool.submit(self.compile, command + together, last, torch.version),
            pool.submit(self.compile, command, "binding.cpp", torch.version),
        ]

    def link_adapter(
        self, objects: Sequence[Path], torch: Torch, kernels: Path, folder: Path, search: list[str]
    ) -> None:
        """Links the operators and the binding into `folder`, from what `compile_adapter` made."""
        of_torch = [f"-L{torch.folder / 'lib'}", "-ltorch_cpu", "-lc10"]
        operators, binding = objects
        search = [ORIGIN, *search]
        self.link(folder / OPERATORS, [operators], [kernels, *of_torch], search)
        self.link(
            folder / BINDING, [binding], [folder / OPERATORS, *of_torch, "-ltorch_python"], search
        )
