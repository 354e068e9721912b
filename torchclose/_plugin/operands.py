"""What each kind of call compared, as the call to our assert_close that would compare the same.

Each `of_` function takes the arguments of the comparison that it is named after.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._core.arrays import as_tensor
from .._core.tolerance import Tolerance
from .._torch import adapter
from .._torch.adapter import ItemId
from .._torch.context import is_transformed
from .._torch.listening import as_the_kernel_saw
from ..testing._almost_equal import operands_and_tolerances
from ..testing._check import EVERY_ELEMENT, Check
from ..testing._message import Message, Wording, message, worded
from ..testing._pipeline import failures, walk
from ..testing._prepare import Item, readable_dtype
from ..testing._request import ONLY_VALUES, PYTORCH_KEYWORDS, Keywords

_PLAIN_KEYWORDS = set(PYTORCH_KEYWORDS)


def _is_plain(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested or value.is_quantized or is_transformed(value))
        and readable_dtype(value.dtype) == value.dtype
    )


class AssertCall(NamedTuple):
    """The arguments of one call to our assert_close. `id` is its path within a larger tree."""

    actual: Any
    expected: Any
    keywords: dict[str, Any]
    id: ItemId = ()
    broadcasts: bool = False  # the shapes differed, and neither side was a scalar
    has_own_message: bool = False  # the call's exception opens with PyTorch's lines

    def items(self) -> list[Item]:
        """Pairs the leaves of the two trees, as assert_close does."""
        return walk(self.actual, self.expected, Keywords(**self.keywords))

    def plain_check(self) -> Check | None:
        """Gives the check of two plain, alike tensors without walking a tree, or else None."""
        a, b, keywords = self.actual, self.expected, self.keywords
        if not (_is_plain(a) and _is_plain(b) and keywords.keys() <= _PLAIN_KEYWORDS):
            return None
        if a.shape != b.shape or a.dtype != b.dtype or a.device != b.device:
            return None
        rtol, atol = keywords.get("rtol"), keywords.get("atol")
        if rtol is None and atol is None:
            rtol, atol = adapter.DEFAULT_TOLERANCES.get(a.dtype, (0.0, 0.0))
        if not isinstance(rtol, float | int) or not isinstance(atol, float | int):
            return None
        tolerance = Tolerance(rtol, atol, bool(keywords.get("equal_nan")))
        return Check(a, b, tolerance, EVERY_ELEMENT, a.dtype)


# Nothing is worked out until it is needed.
LazyOperands = Callable[[], list[AssertCall]]


def of_assert_close(
    actual: Any, expected: Any, msg: Any = None, **keywords: Any
) -> list[AssertCall]:
    return [AssertCall(actual, expected, keywords, has_own_message=msg is None)]


def of_equal(a: torch.Tensor, b: torch.Tensor) -> list[AssertCall]:
    return [AssertCall(a, b, {**ONLY_VALUES, "rtol": 0, "atol": 0})]


def of_operator(
    a: torch.Tensor, b: torch.Tensor, rtol: float = 1e-5, atol: float = 1e-8, *rest: Any
) -> list[AssertCall]:
    """Describes a call of one of our operators, or of torch.allclose."""
    tolerance = Tolerance(rtol, atol, *rest)
    keywords: dict[str, Any] = {**ONLY_VALUES, "rtol": rtol, "atol": atol}
    keywords["equal_nan"] = tolerance.equal_nan
    if tolerance.symmetric:
        keywords["symmetric"] = True
    if tolerance.mask is not None:
        keywords["mask"] = tolerance.mask
    if tolerance.atol_tensor is not None:
        keywords["atol"] = tolerance.atol_tensor
    broadcasts = a.shape != b.shape and a.dim() > 0 and b.dim() > 0
    if a.shape != b.shape:
        with contextlib.suppress(RuntimeError):  # then the shapes are what there is to report
            a, b = torch.broadcast_tensors(a, b)
    return [AssertCall(a, b, keywords, broadcasts=broadcasts)]


def of_almost_equal(
    a: Any, b: Any, rtol: Any = None, atol: Any = None, names: Any = None, equal_nan: bool = False
) -> list[AssertCall]:
    return of_operator(*operands_and_tolerances(a, b, rtol, atol), equal_nan)


def of_numpy(
    actual: Any,
    desired: Any,
    rtol: float = 1e-7,
    atol: float = 0,
    equal_nan: bool = True,
    *_: Any,
    **__: Any,
) -> list[AssertCall]:
    """Describes a call of numpy.testing.assert_allclose."""
    import numpy

    arrays = numpy.asanyarray(actual), numpy.asanyarray(desired)
    a, b = (as_tensor(numpy.asarray(x)) for x in arrays)
    if a.dim() and b.dim() and a.shape != b.shape:  # it broadcasts only scalars
        return of_equal(a, b)
    mask = None
    if any(isinstance(x, numpy.ma.MaskedArray) for x in arrays if type(x) is not numpy.ndarray):
        mask = as_tensor(~numpy.logical_or(*map(numpy.ma.getmaskarray, arrays)))
    return of_operator(a, b, float(rtol), float(atol), bool(equal_nan), False, mask)


def of_pairs(pairs: list[Any]) -> list[AssertCall]:
    """Describes a call of PyTorch's TestCase.assertEqual, by the pairs that it made."""
    return [
        AssertCall(
            pair.actual,
            pair.expected,
            {**ONLY_VALUES, "rtol": pair.rtol, "atol": pair.atol, "equal_nan": pair.equal_nan},
            pair.id,
            has_own_message=True,
        )
        for pair in pairs
    ]


def of_kernel(describe: Callable[..., list[AssertCall]], *args: Any) -> LazyOperands:
    """Defers `describe` of arguments that were heard at the dispatcher, until they are needed."""
    return lambda: describe(*as_the_kernel_saw(args))


def message_for(compared: list[AssertCall]) -> Message | None:
    """Returns the message that our assert_close would raise for these calls, if it fails."""
    found: list[Wording] = []
    for operands in compared:
        for wording in worded(failures(operands.items()), explained=not found):
            found.append(wording._replace(id=(*operands.id, *wording.id)))
    return message(found) if found else None
