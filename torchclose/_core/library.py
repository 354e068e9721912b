"""Loads the operator library, or says how to get one that loads."""

import importlib
from pathlib import Path
from types import ModuleType

import torch

PATH = Path(__file__).parents[1] / "libtorchclose.so"

_REBUILD = (
    "Build it for this torch, in a checkout of torchclose:\n"
    "    pip install --no-build-isolation --no-deps --force-reinstall ."
)


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def load() -> ModuleType:
    """Registers the operators, and returns the facts that setup.py recorded about the build."""
    if not PATH.exists():
        raise ImportError(f"torchclose is not built: {PATH} is missing. {_REBUILD}")
    build = importlib.import_module(".._build", __package__)
    if _minor(build.TORCH) != _minor(torch.__version__):
        raise ImportError(
            f"torchclose was built for torch {_minor(build.TORCH)}, but this is torch "
            f"{torch.__version__}. {_REBUILD}"
        )
    try:
        torch.ops.load_library(str(PATH))
    except OSError as error:
        raise ImportError(
            f"torchclose was built with torch {build.TORCH} and does not load under torch "
            f"{torch.__version__}. One of the two may be CPU-only, or use another CUDA version. "
            f"{_REBUILD}"
        ) from error
    return build


BUILD = load()
