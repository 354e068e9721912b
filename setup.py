"""Builds the kernel library, which has no torch in it, and an adapter for each torch at hand."""

import importlib.machinery
import os
import re
import runpy
import shutil
import sys
import sysconfig
import tempfile
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Not imported: pip leaves this folder off the path, and the package would import torch.
compiler = SimpleNamespace(**runpy.run_path("torchclose/_core/compiler.py"))
architectures = SimpleNamespace(**runpy.run_path("tools/architectures.py"))

SOURCES = Path("csrc")
# Fixed, where pip would choose a temporary folder, so that every rebuild is incremental.
OBJECTS = Path("build/objects")
# The adapter calls the kernel library, which therefore cannot hide its functions.
EXPORTING = ["-fvisibility-inlines-hidden", "-fno-semantic-interposition"]


def say(text: str) -> None:
    sys.stderr.write(f"torchclose: {text}\n")  # in one piece, since threads call it


def torch_folders() -> list[Path]:
    """Those that `make wheel` names, or else the user's own torch, if there is one."""
    if named := os.environ.get("TORCHCLOSE_TORCH_FOLDERS"):
        return list(map(Path, named.split(os.pathsep)))
    # pip's build isolation takes the user's packages off the path. Nothing of torch is run.
    path = [*sys.path, sysconfig.get_path("platlib")]
    spec = importlib.machinery.PathFinder.find_spec("torch", path)
    return [Path(spec.origin).parent] if spec and spec.origin else []


# The contents of each one's torch/version.py.
TORCHES = {folder: runpy.run_path(str(folder / "version.py")) for folder in torch_folders()}


def find_nvcc() -> Path:
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return Path(home, "bin/nvcc")
    return Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc")


NVCC = find_nvcc()


def why_no_nvcc() -> str | None:
    if not NVCC.is_file():
        return "nvcc was not found; put it on PATH or set CUDA_HOME"
    major = int(re.findall(r"release (\d+)", compiler.run([NVCC, "--version"]))[0])
    return f"{NVCC} is CUDA {major}, and the kernels need 12 or newer" if major < 12 else None


def cuda_architectures() -> str:
    """In the form of TORCH_CUDA_ARCH_LIST, or "" for a CPU-only build."""
    forced = os.environ.get("TORCHCLOSE_CUDA", "")
    if forced not in ("", "0", "1"):
        sys.exit(f"torchclose: expected TORCHCLOSE_CUDA to be 0 or 1, but got {forced!r}")
    reason = "TORCHCLOSE_CUDA is 0" if forced == "0" else why_no_nvcc()
    if reason and forced == "1":
        sys.exit(f"torchclose: TORCHCLOSE_CUDA is 1, but {reason}")
    if not forced and TORCHES and not any(facts["cuda"] for facts in TORCHES.values()):
        reason = "this torch is not a CUDA build; TORCHCLOSE_CUDA=1 overrides that"
    if reason:
        say(f"building for the CPU only, because {reason}")
        return ""
    of_nvcc = compiler.run([NVCC, "--list-gpu-arch"])
    return architectures.choose(os.environ, of_nvcc, architectures.visible_cards)


class Builder(compiler.Builder):
    def announce(self, source: str) -> None:
        say(f"compiling {source}")

    def compile_kernels(self, pool: Executor, cards: str) -> list[Future[Path]]:
        jobs = []
        if cards:
            command = [str(NVCC), *self.flags("NVCC_FLAGS"), *architectures.nvcc_flags(cards)]
            command += [f"-Xcompiler=-fPIC,{','.join(EXPORTING)}", "-Xfatbin=-compress-all", "-I."]
            command += [f"-ccbin={self.cxx[-1]}"] * bool(os.environ.get("CXX"))
            variant = compiler.run([NVCC, "--version"]) + os.environ.get("NVCC_APPEND_FLAGS", "")
            jobs += [(command, name, variant) for name in self.files("cuda/*.cu")]
        for name in self.files("cpu/*.cpp"):
            if name not in self.adapter_sources(with_cuda=False):
                jobs.append(([*self.cxx_command(), *EXPORTING], name))
        return [pool.submit(self.compile, *job) for job in jobs]


def static_cuda_runtime() -> list[str]:
    """nvcc knows where its toolkit keeps it."""
    steps = compiler.run(["sh", "-c", '"$0" --dryrun any.o 2>&1', NVCC])
    folders = re.findall(r'-L([^"\s]+)', steps)
    return [*(f"-L{x}" for x in dict.fromkeys(folders)), "-lcudart_static", "-ldl", "-lrt"]


def build_libraries(folder: Path, cards: str) -> str:
    """Fills what becomes torchclose/_lib, and returns the compiler's version."""
    builder = Builder(SOURCES, OBJECTS)
    torches = [compiler.Torch(path, facts["__version__"]) for path, facts in TORCHES.items()]
    if not torches:
        say("no torch is installed yet, so the first import will compile the adapter")
    kernels = folder / compiler.KERNELS
    pool = ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1))
    try:
        objects = builder.compile_kernels(pool, cards)
        adapters = [builder.compile_adapter(pool, torch, bool(cards)) for torch in torches]
        runtime = static_cuda_runtime() if cards else []
        builder.link(kernels, [x.result() for x in objects], [*runtime, "-pthread"])
        search = [f"{compiler.ORIGIN}/..", f"{compiler.ORIGIN}/../../../torch/lib"]
        for torch, parts in zip(torches, adapters, strict=True):
            target = folder / torch.adapter_name
            builder.link_adapter([x.result() for x in parts], torch, kernels, target, search)
    finally:
        pool.shutdown(cancel_futures=True)
    # For a torch that comes later. A copy, so that its headers always match the kernel library.
    shutil.copytree(SOURCES, folder / "csrc", ignore=shutil.ignore_patterns("*.cu*", "vector"))
    return builder.cxx_version


def replace_folder(new: Path, old: Path) -> None:
    """File by file, so that a process that imports the package meanwhile misses none."""
    files = {path.relative_to(new) for path in new.rglob("*")}
    for path in sorted(old.rglob("*"), reverse=True):
        if path.relative_to(old) not in files:
            path.rmdir() if path.is_dir() else path.unlink()
    for name in files:
        if (new / name).is_file():
            (old / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(new / name, old / name)


class Build(build_ext):
    def run(self) -> None:
        package = Path("." if self.inplace else self.build_lib, "torchclose")
        OBJECTS.mkdir(parents=True, exist_ok=True)
        try:
            cards = cuda_architectures()
            with tempfile.TemporaryDirectory(dir=OBJECTS.resolve()) as folder:
                version = build_libraries(Path(folder), cards)
                replace_folder(Path(folder), package / "_lib")
        except (compiler.BuildError, ValueError) as error:
            sys.exit(f"torchclose: {error}")
        # Plain Python, because it is read before any library that could fail to load.
        facts = f"COMPILER = {version!r}\nCUDA_ARCHITECTURES = {cards!r}\n"
        (package / "_build.py").write_text(facts)


setup(
    license="BSD-3-Clause",
    # Only tells setuptools that there is something to build, for this Python and this platform.
    ext_modules=[Extension("torchclose._native", [])],
    cmdclass={"build_ext": Build},
)
