"""What a bug report needs."""

import importlib.metadata
import platform

import torch

from .. import _native
from .._core import library


def info_lines() -> list[str]:
    gpus = map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
    facts = {
        "torchclose": importlib.metadata.version("torchclose"),
        "torch": f"{torch.__version__} (built against {library.BUILD.TORCH})",
        "python": platform.python_version(),
        "platform": platform.platform(),
        "compiler": _native.compiler,
        "instruction set": f"{_native.instruction_set()} "
        f"(supported: {', '.join(_native.instruction_sets())})",
        "threads": torch.get_num_threads(),
        "CUDA architectures": library.BUILD.CUDA_ARCHITECTURES or "none (CPU-only build)",
        "GPUs": ", ".join(gpus) or "none",
        "library": library.PATH,
    }
    return [f"{name + ':':20}{value}" for name, value in facts.items()]
