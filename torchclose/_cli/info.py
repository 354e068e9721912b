"""What a bug report needs."""

import platform

import torch

from .. import __version__, _native
from .._core import library


def info_lines() -> list[str]:
    gpus = map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
    facts = {
        "torchclose": __version__,
        "torch": torch.__version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "compiler": f"{library.BUILD.COMPILER} (adapter: {_native.compiler})",
        "instruction set": f"{_native.instruction_set()} "
        f"(supported: {', '.join(_native.instruction_sets())})",
        "threads": torch.get_num_threads(),
        "CUDA architectures": library.BUILD.CUDA_ARCHITECTURES or "none (CPU-only build)",
        "GPUs": ", ".join(gpus) or "none",
        "kernels": library.KERNELS_PATH,
        "library": library.PATH,
    }
    return [f"{name + ':':20}{value}" for name, value in facts.items()]
