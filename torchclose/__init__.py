"""Are these two tensors close? One pass, at memory speed, and where and why when they are not."""

# The library comes first: the other two add rules to its operators.
from . import _library, _subclasses, _vmap, testing  # noqa: F401
from ._comparison import Comparison, compare
from ._operators import allclose, isclose
from ._plot import plot

__all__ = ["Comparison", "allclose", "compare", "isclose", "plot", "testing"]
