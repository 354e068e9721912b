"""Are these two tensors close? One pass, at memory speed, and where and why when they are not."""

from . import _startup  # noqa: F401 - before anything that is slow or can fail

# isort: split
import importlib as _importlib
import typing as _typing

from ._core.comparison import Comparison, compare
from ._core.operators import allclose, isclose

# Each of these registers something with PyTorch.
from ._torch import host as _host  # noqa: F401
from ._torch import pytree as _pytree  # noqa: F401
from ._torch import subclasses as _subclasses  # noqa: F401
from ._torch import vmap as _vmap  # noqa: F401

__version__ = "0.3.0"

# The rest is imported at its first use. Each name here, and its module.
_LATER = {
    "Cause": "._explain.explanation",
    "Explanation": "._explain.explanation",
    "Layer": "._modules.result",
    "ModuleComparison": "._modules.result",
    "compare_modules": "._modules.compare",
    "explain": "._explain.explain",
    "plot": "._explain.plot",
    "record": "._modules.record",
}

if _typing.TYPE_CHECKING:
    from . import testing
    from ._explain.explain import explain
    from ._explain.explanation import Cause, Explanation
    from ._explain.plot import plot
    from ._modules.compare import compare_modules
    from ._modules.record import record
    from ._modules.result import Layer, ModuleComparison
else:

    def __getattr__(name: str) -> object:
        if name == "testing":
            return _importlib.import_module(".testing", __name__)
        if name not in _LATER:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(_importlib.import_module(_LATER[name], __name__), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "Cause",
    "Comparison",
    "Explanation",
    "Layer",
    "ModuleComparison",
    "allclose",
    "compare",
    "compare_modules",
    "explain",
    "isclose",
    "plot",
    "record",
    "testing",
]
