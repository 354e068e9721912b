"""Are these two tensors close? One pass, at memory speed, and where and why when they are not."""

from . import _startup  # noqa: F401 - before anything that is slow or can fail

# isort: split
from . import testing
from ._core.comparison import Comparison, compare
from ._core.operators import allclose, isclose
from ._explain.explain import explain
from ._explain.explanation import Cause, Explanation
from ._explain.plot import plot
from ._modules.compare import compare_modules
from ._modules.result import Layer, ModuleComparison
from ._torch import pytree as _pytree  # noqa: F401
from ._torch import subclasses as _subclasses  # noqa: F401
from ._torch import vmap as _vmap  # noqa: F401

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
    "testing",
]
