"""Loads the adapter for this torch, and through it the kernels. Compiles one if there is none."""

import contextlib
import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path

import torch

from .compiler import BINDING, KERNELS, OPERATORS, BuildError, Torch

_BUILT = Path(__file__).parents[1] / "_lib"
KERNELS_PATH = _BUILT / KERNELS

if not KERNELS_PATH.exists():
    raise ImportError(
        f"torchclose is not built: {KERNELS_PATH} is missing. In a checkout, run `make build`, or "
        "run `pip install .` and start Python in another folder."
    )

# The facts that setup.py recorded.
BUILD = importlib.import_module(".._build", __package__)


def _load(folder: Path) -> Path:
    """The binding links the operators, so either both load, or nothing is registered."""
    name = "torchclose._native"
    loader = importlib.machinery.ExtensionFileLoader(name, str(folder / BINDING))
    spec = importlib.machinery.ModuleSpec(name, loader, origin=loader.path)
    module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    sys.modules[name] = vars(sys.modules["torchclose"])["_native"] = module
    return folder / OPERATORS


def _load_adapter() -> Path:
    this = Torch(Path(torch.__file__).parent, str(torch.__version__))
    if tuple(map(int, this.version.split(".")[:2])) < (2, 11):
        raise ImportError(f"torchclose needs torch 2.11 or newer, but this is torch {this.version}")
    # It is missing, or this torch was built in a way that the releases are not.
    with contextlib.suppress(ImportError):
        return _load(_BUILT / this.adapter_name)

    from .adapter_cache import adapter_for

    shipped = ", ".join(sorted(path.name for path in _BUILT.glob("torch*"))) or "no torch"
    problem = (
        f"torchclose has no adapter that loads under torch {this.version} (it came with adapters "
        f"for {shipped.replace('torch2', 'torch 2')}), and cannot compile one."
    )
    try:
        return _load(adapter_for(this, _BUILT, bool(BUILD.CUDA_ARCHITECTURES)))
    except BuildError as error:
        raise ImportError(f"{problem} {error}") from None
    except OSError as error:
        raise ImportError(
            f"{problem} {error}. Set XDG_CACHE_HOME to a folder that you can write to."
        ) from None


PATH = _load_adapter()
