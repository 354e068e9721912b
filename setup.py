"""Builds libtorchclose.so (the operators, free of Python) and the small binding module."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

PACKAGE = "torchclose"
LIBRARY = f"{PACKAGE}.libtorchclose"
SOURCES = Path("csrc")
TORCH_MINOR = ".".join(torch.__version__.split(".")[:2])

FLAGS = dict(re.findall(r"^(\w+) = (.*)$", (SOURCES / "flags.mk").read_text(), re.MULTILINE))
CXX_FLAGS = [*FLAGS["CXX_FLAGS"].split(), "-g0", "-fvisibility=hidden"]
NVCC_FLAGS = [*FLAGS["NVCC_FLAGS"].split(), "-Xcompiler=-g0,-fvisibility=hidden"]
NVCC = Path(cpp_extension.CUDA_HOME or "", "bin", "nvcc")

if sys.platform == "darwin":
    ORIGIN, NAME_FLAG = "@loader_path", "-install_name,@rpath/libtorchclose.so"
    # Python's default is a bundle, which the binding could not link against.
    for variable in ("LDSHARED", "LDCXXSHARED"):
        os.environ.setdefault(variable, "c++ -dynamiclib -undefined dynamic_lookup")
else:
    ORIGIN, NAME_FLAG = "$ORIGIN", "-soname,libtorchclose.so"


def why_no_cuda() -> str | None:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is not a CUDA build"
    if not NVCC.is_file():
        return "nvcc was not found; put it on PATH or set CUDA_HOME"
    major = re.findall(r"release (\d+)", subprocess.check_output([NVCC, "--version"], text=True))[0]
    if major != torch.version.cuda.split(".")[0]:
        return f"{NVCC} is CUDA {major}, but torch was built with CUDA {torch.version.cuda}"
    return None


def cuda_architectures() -> str:
    """The value for TORCH_CUDA_ARCH_LIST, or "" for a CPU-only build."""
    forced = os.environ.get("TORCHCLOSE_CUDA", "")
    if forced not in ("", "0", "1"):
        sys.exit(f"torchclose: expected TORCHCLOSE_CUDA to be 0 or 1, but got {forced!r}")
    reason = "TORCHCLOSE_CUDA is 0" if forced == "0" else why_no_cuda()
    if reason and forced == "1":
        sys.exit(f"torchclose: TORCHCLOSE_CUDA is 1, but {reason}")
    if reason:
        print(f"torchclose: building for the CPU only, because {reason}", file=sys.stderr)
        return ""
    # Not imported, since pip leaves this folder off the path.
    choose = runpy.run_path("tools/architectures.py")["choose"]
    return choose(
        os.environ,
        subprocess.check_output([NVCC, "--list-gpu-arch"], text=True),
        torch._C._cuda_getArchFlags() or "",  # torch.cuda.get_arch_list() may need a GPU
        lambda: map(torch.cuda.get_device_capability, range(torch.cuda.device_count())),
    )


ARCHITECTURES = cuda_architectures()


def files(*patterns: str) -> list[str]:
    return [str(path) for pattern in patterns for path in sorted(SOURCES.glob(pattern))]


def operator_library() -> Extension:
    sources = files("ops.cpp", "prepare*.cpp", "cpu/*.cpp")
    if ARCHITECTURES:
        os.environ["TORCH_CUDA_ARCH_LIST"] = ARCHITECTURES
        sources += files("cuda/*.cpp", "cuda/*.cu")
    extension: Extension = (
        cpp_extension.CUDAExtension if ARCHITECTURES else cpp_extension.CppExtension
    )(
        LIBRARY,
        sources,
        include_dirs=[str(SOURCES.resolve())],
        depends=files("**/*.h", "**/*.cuh"),
        extra_compile_args={"cxx": CXX_FLAGS, "nvcc": NVCC_FLAGS},
        extra_link_args=[f"-Wl,{NAME_FLAG},-rpath,{ORIGIN}/../torch/lib"],
    )
    extension.libraries.remove("torch_python")
    return extension


class Build(cpp_extension.BuildExtension):
    def finalize_options(self) -> None:
        super().finalize_options()
        # Fixed, where pip would choose a temporary folder, so that every rebuild is incremental.
        variant = f"{sys.implementation.cache_tag}-torch{torch.__version__}"
        self.build_temp = str(Path("build", variant))
        # ninja sees changed flags and torch versions; setuptools' check of dates does not.
        self.force = True

    def get_ext_filename(self, name: str) -> str:
        if name.endswith("libtorchclose"):
            return str(Path(*name.split("."))) + ".so"
        return str(super().get_ext_filename(name))

    def build_extension(self, extension: Extension) -> None:
        extension.library_dirs.append(str(Path(self.get_ext_fullpath(LIBRARY)).parent))
        shared_temp = self.build_temp
        self.build_temp = str(Path(shared_temp, extension.name))
        super().build_extension(extension)
        self.build_temp = shared_temp

    def run(self) -> None:
        super().run()
        # Plain Python, because it is read before any library that could fail to load.
        Path(self.get_ext_fullpath(LIBRARY)).with_name("_build.py").write_text(
            f'TORCH = "{torch.__version__}"\nCUDA_ARCHITECTURES = "{ARCHITECTURES}"\n'
        )


setup(
    license="BSD-3-Clause",
    install_requires=[f"torch=={TORCH_MINOR}.*"],
    ext_modules=[
        operator_library(),
        cpp_extension.CppExtension(
            f"{PACKAGE}._native",
            files("binding.cpp"),
            include_dirs=[str(SOURCES.resolve())],
            libraries=["torchclose"],
            extra_compile_args=CXX_FLAGS,
            extra_link_args=[f"-Wl,-rpath,{ORIGIN}"],
        ),
    ],
    cmdclass={"build_ext": Build},
)
