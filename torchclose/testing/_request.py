"""The keywords of a call to assert_close, checked."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._core.judge.baseline import DEFAULT_FACTOR
from .._explain.wording import dimension_names
from .._torch.context import is_transformed, isolated
from ._check import EVERY_ELEMENT, Criteria

__tracebackhide__ = True

PYTORCH_KEYWORDS = (
    *("allow_subclasses", "rtol", "atol", "equal_nan"),
    *("check_device", "check_dtype", "check_layout", "check_stride"),
)
ONLY_VALUES: dict[str, Any] = {"check_device": False, "check_dtype": False, "check_layout": False}


def _unboxed(value: Any) -> Any:
    """Returns a 0-d tensor's number, which PyTorch accepts as in `atol=2 * error.max()`."""
    if type(value) is torch.Tensor and value.dim() == 0 and not is_transformed(value):
        with isolated():
            return value.item()
    return value


def _number(name: str, value: Any, allowed: str, low: float, high: float) -> float:
    value = _unboxed(value)
    if not isinstance(value, numbers.Real):
        raise TypeError(
            f"torchclose: expected `{name}` to be a number, but got {type(value).__name__}"
        )
    if not low <= float(value) <= high:
        raise ValueError(f"torchclose: expected `{name}` to be {allowed}, but got {value}")
    return float(value)


@dataclass(kw_only=True)
class Keywords:
    """The keywords of one call to assert_close, which are checked when this is made.

    That raises TypeError or ValueError for a keyword that is wrong, or that contradicts another.
    `criteria` is what they ask of each pair, and `has_atol_tensors` whether `atol` is a tensor or a
    tree.
    """

    allow_subclasses: bool = True
    rtol: Any = None
    atol: Any = None
    equal_nan: bool = False
    check_device: bool = True
    check_dtype: bool = True
    check_layout: bool = True
    check_stride: bool = False
    symmetric: bool = False
    max_mismatch_fraction: float = 0.0
    dims: Sequence[str] | None = None
    mask: Any = None
    baseline: Any = None
    baseline_factor: float = DEFAULT_FACTOR
    max_relative_l2: float | None = None
    # What the message calls each of the two tensors, and both together.
    names: tuple[str, str] = ("actual", "expected")
    subject: str | None = None

    def __post_init__(self) -> None:
        self.rtol, self.atol = _unboxed(self.rtol), _unboxed(self.atol)
        self.has_atol_tensors = not isinstance(self.atol, numbers.Real | None)
        if isinstance(self.rtol, torch.Tensor) and self.rtol.dim() > 0:
            raise TypeError(
                "torchclose: expected `rtol` to be a number, but got a tensor; only `atol` may "
                "differ between elements"
            )
        self.dims = None if self.dims is None else dimension_names(self.dims)
        self.criteria = self._criteria()

    def _criteria(self) -> Criteria:
        largest = math.nextafter(math.inf, 0)
        fraction = _number("max_mismatch_fraction", self.max_mismatch_fraction, "from 0 to 1", 0, 1)
        factor = _number(
            "baseline_factor", self.baseline_factor, "finite and above 0", math.ulp(0), largest
        )
        l2 = self.max_relative_l2
        if l2 is not None:
            l2 = _number("max_relative_l2", l2, "finite and 0 or more", 0, largest)
        has_baseline = self.baseline is not None
        if not has_baseline and factor != DEFAULT_FACTOR:
            raise ValueError(
                "torchclose: expected a `baseline` with `baseline_factor`, but got none"
            )

        has_tolerances = self.rtol is not None or self.atol is not None
        elementwise = not has_baseline and (has_tolerances or l2 is None)
        given = {
            "rtol": self.rtol is not None,
            "atol": self.atol is not None,
            "symmetric": bool(self.symmetric),
            "max_mismatch_fraction": fraction > 0,
        }
        if not elementwise and (idle := [f"`{name}`" for name in given if given[name]]):
            criterion = "`baseline`" if has_baseline else "`max_relative_l2` alone"
            raise ValueError(
                f"torchclose: expected no {' or '.join(idle)} with {criterion}, which sets no "
                "tolerance for single elements"
            )
        return Criteria(elementwise, fraction, l2, factor if has_baseline else None)

    def check_dims(self, pairs: Sequence[Any]) -> None:
        """Raises ValueError unless `dims` has a name for each dimension of at least one tensor."""
        if self.dims is None:
            return
        ranks = {x.dim() for pair in pairs for x in (pair.actual, pair.expected)}
        if len(self.dims) not in ranks:
            counts = " or ".join(map(str, sorted(ranks))) or "no"
            raise ValueError(
                f"torchclose: expected `dims` to have a name for each dimension, but got "
                f"{len(self.dims)} for tensors with {counts} dimensions"
            )

    def judges_as_pytorch(self) -> bool:
        """Whether PyTorch's assert_close could give the verdict."""
        plain = self.mask is None and not self.has_atol_tensors and not self.symmetric
        return plain and self.criteria == EVERY_ELEMENT

    def pytorch_options(self) -> dict[str, Any]:
        """Returns the keywords for PyTorch's pairing, in which 0 stands in for a tensor atol."""
        options = {name: getattr(self, name) for name in PYTORCH_KEYWORDS}
        return options | {"atol": 0.0} if self.has_atol_tensors else options
