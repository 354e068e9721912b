"""All use of `torch.testing._comparison`, which is private to PyTorch.

Its classes walk the containers, check attributes, unpack sparse, quantized and jagged tensors and
word the first lines of a failure, so all of that matches the installed version. If `MISSING` names
something, this module still imports, and nothing else in it may be called.
"""

import dataclasses
import importlib
from collections.abc import Callable, Iterator
from operator import attrgetter
from types import CodeType
from typing import Any, NamedTuple

import torch

from .._core.arrays import NUMBER_DTYPES, UnreadableArray, as_tensor, python_scalar
from .._core.indexing import Index
from .._core.sharding import is_sharded

Identifier = str | Callable[[str], str] | None
ItemId = tuple[Any, ...]

_MODULE = "torch.testing._comparison"
_OVERRIDDEN = ("_to_tensor", "_compare_regular_values_equal", "_compare_regular_values_close")
_CALLED = ("_compare_attributes", "_compare_values", "_inputs_not_supported")
_NAMES = (
    *("originate_pairs", "_DTYPE_PRECISIONS", "ErrorMeta.to_error"),
    *("NonePair", "BooleanPair", "NumberPair", "ObjectPair"),
    *("make_scalar_mismatch_msg", "_make_mismatch_msg", "_make_bitwise_mismatch_msg"),
    *(f"TensorLikePair.{method}" for method in (*_OVERRIDDEN, *_CALLED)),
)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _load() -> tuple[Any, str | None]:
    name = ""
    try:
        module = importlib.import_module(_MODULE)
        for name in _NAMES:
            attrgetter(name)(module)
    except (ImportError, AttributeError):
        return None, f"{_MODULE}.{name}".rstrip(".")
    # An override that PyTorch no longer calls would be passed over without any error.
    methods = [each for each in vars(module.TensorLikePair).values() if hasattr(each, "__code__")]
    called = {name for method in methods for name in _names_in(method.__code__)}
    for hook in _OVERRIDDEN:
        if hook not in called:
            return None, f"{_MODULE}.TensorLikePair.{hook}"
    return module, None


_pytorch, MISSING = _load()

_TensorLikePair: Any = object if MISSING else _pytorch.TensorLikePair
_ObjectPair: Any = object if MISSING else _pytorch.ObjectPair
NumberPair: Any = object if MISSING else _pytorch.NumberPair
# Why a pair does not match: an exception with a `type`, a `msg` and an `id`.
Rejection: Any = Exception if MISSING else _pytorch.ErrorMeta
DEFAULT_TOLERANCES: dict[torch.dtype, tuple[float, float]] = (
    {} if MISSING else _pytorch._DTYPE_PRECISIONS
)


def pytorch_tolerances(dtype: Any) -> tuple[float, float]:
    """Returns the rtol and atol that the installed PyTorch's assert_close gives a dtype."""
    return DEFAULT_TOLERANCES.get(dtype, (0.0, 0.0))


class StridedPair(NamedTuple):
    """Two strided tensors to compare: a whole pair, or its indices or values."""

    actual: torch.Tensor
    expected: torch.Tensor
    identifier: Identifier = None
    are_indices: bool = False


class TensorPair(_TensorLikePair):  # type: ignore[misc]
    """PyTorch's pair of two tensors or arrays, which can also hand over their strided values.

    `compare()` gives PyTorch's own verdict, and `parts()` gives what our kernels need for theirs.
    Making one raises Rejection for a DTensor beside a plain tensor, or for an unreadable array.
    """

    _parts: list[StridedPair] | None = None

    def __init__(self, actual: Any, expected: Any, *, id: ItemId = (), **options: Any) -> None:
        self.id = id
        super().__init__(actual, expected, id=id, **options)
        if is_sharded(self.actual) != is_sharded(self.expected):
            raise Rejection(
                TypeError,
                "Comparing a DTensor to a non-DTensor is ambiguous. Distribute the one, or call "
                "full_tensor() or to_local() on the other.",
                id=id,
            )

    def check_attributes(self, dtypes_may_differ: bool) -> None:
        """Raises Rejection if the shapes differ, or any attribute that the call wants checked."""
        if dtypes_may_differ:
            self.check_dtype = False
        self._compare_attributes(self.actual, self.expected)

    def parts(self) -> list[StridedPair]:
        """Returns the strided pairs that must all match: any indices first, and the values last.

        Dtypes and devices stay as they are, since promoting would copy, and can lose values.
        """
        actual, expected = self.actual, self.expected
        if actual.layout != expected.layout:
            actual, expected = actual.to_dense(), expected.to_dense()
        if actual.layout == torch.strided and not actual.is_quantized:
            return [StridedPair(actual, expected)]
        parts: list[StridedPair] = []
        self._parts = parts
        try:
            self._compare_values(actual, expected)
        finally:
            self._parts = None
        if all(part.are_indices for part in parts):
            raise RuntimeError(
                f"torchclose: torch {torch.__version__} did not hand over the values of a "
                f"{actual.layout} tensor; use torch.testing.assert_close for it"
            )
        return parts

    def _to_tensor(self, tensor_like: Any) -> Any:
        try:
            return as_tensor(tensor_like)
        except UnreadableArray as error:
            raise Rejection(TypeError, f"torchclose: {error}", id=self.id) from None
        except Exception:
            self._inputs_not_supported()

    def _compare_regular_values_equal(self, actual: Any, expected: Any, **options: Any) -> None:
        if self._parts is None:
            super()._compare_regular_values_equal(actual, expected, **options)
        else:
            self._parts.append(
                StridedPair(actual, expected, options.get("identifier"), are_indices=True)
            )

    def _compare_regular_values_close(self, actual: Any, expected: Any, **options: Any) -> None:
        if self._parts is None:
            super()._compare_regular_values_close(actual, expected, **options)
        else:
            self._parts.append(StridedPair(actual, expected, options.get("identifier")))


class UnrelatedPair(TensorPair):
    """Two tensors of any classes, where PyTorch wants one class to inherit from the other."""

    def _process_inputs(self, actual: Any, expected: Any, **_: Any) -> tuple[Any, Any]:
        return actual, expected


class _QuickNumberPair(NumberPair):  # type: ignore[misc]
    """PyTorch's pair of two numbers, made in a fraction of its time and memory.

    It is tried before the other kinds of pair, so it leaves two bools to theirs. PyTorch's own
    constructor gets all that is unusual, and declines it or words the error.
    """

    def __init__(self, actual: Any, expected: Any, *, id: ItemId = (), **options: Any) -> None:
        a, b = python_scalar(actual), python_scalar(expected)
        dtypes = NUMBER_DTYPES.get(type(a)), NUMBER_DTYPES.get(type(b))
        rtol, atol = options["rtol"], options["atol"]
        if type(a) is type(b) is bool:
            self._inputs_not_supported()
        if None in dtypes or (rtol is None) != (atol is None):
            super().__init__(actual, expected, id=id, **options)
            return
        if rtol is None and dtypes[0] is dtypes[1]:
            rtol, atol = pytorch_tolerances(dtypes[0])
        elif rtol is None:
            rtol, atol = map(max, *map(pytorch_tolerances, dtypes))
        self.actual, self.expected, self.id = a, b, id
        self.rtol, self.atol = rtol, atol
        self.equal_nan, self.check_dtype = options["equal_nan"], options["check_dtype"]


class _DataclassPair(_ObjectPair):  # type: ignore[misc]
    """Two dataclasses of one type, under a version of PyTorch that does not look into them."""

    def __init__(self, actual: Any, expected: Any, **options: Any) -> None:
        if type(actual) is not type(expected) or not dataclasses.is_dataclass(type(actual)):
            self._inputs_not_supported()
        super().__init__(actual, expected, **options)


def pairs(actual: Any, expected: Any, open_dataclasses: bool, **options: Any) -> Iterator[Any]:
    """Yields a pair for each leaf of two trees. Raises Rejection if their structures differ.

    `options` are the keywords of PyTorch's assert_close, of which all must be given. PyTorch
    compares a dataclass with `==` where that works, unless `open_dataclasses` is set.
    """
    kinds = _QuickNumberPair, _pytorch.NonePair, _pytorch.BooleanPair, TensorPair, _DataclassPair
    for pair in _pytorch.originate_pairs(actual, expected, pair_types=kinds, **options):
        if isinstance(pair, _ObjectPair if open_dataclasses else _DataclassPair):
            for name in (field.name for field in dataclasses.fields(pair.actual) if field.compare):
                values = getattr(pair.actual, name), getattr(pair.expected, name)
                yield from pairs(*values, open_dataclasses, **{**options, "id": (*pair.id, name)})
        else:
            yield pair


def pairs_with_values(actual: Any, expected: Any, **options: Any) -> list[Any]:
    """Pairs two trees by a caller's own `pair_types`, and keeps tensors and inexact numbers."""
    return [
        pair
        for pair in _pytorch.originate_pairs(actual, expected, **options)
        if isinstance(pair, _TensorLikePair | NumberPair)
        and not (isinstance(pair.actual, int) and isinstance(pair.expected, int))
    ]


def verdict_of_pytorch(pair: Any) -> None:
    """Has PyTorch compare a pair. A mismatch raises Rejection, and any other fault RuntimeError."""
    try:
        pair.compare()
    except (Rejection, RuntimeError):
        raise
    except Exception as error:
        raise RuntimeError(f"torchclose: PyTorch could not compare the pair: {error!r}") from error


def with_item(text: str, id: ItemId) -> str:
    """Returns the text with PyTorch's line that says where in a tree the failure is."""
    return str(Rejection(AssertionError, text, id=id).to_error())


def scalar_lines(
    actual: complex, expected: complex, rtol: float, atol: object, identifier: Identifier
) -> str:
    """Returns PyTorch's message for two numbers that are not close."""
    return str(
        _pytorch.make_scalar_mismatch_msg(
            actual, expected, rtol=rtol, atol=atol, identifier=identifier
        )
    )


def bitwise_lines(count: str, first: Index, identifier: Identifier) -> str:
    """Returns PyTorch's message for float8 tensors that must be equal, around the line `count`."""
    return str(
        _pytorch._make_bitwise_mismatch_msg(
            default_identifier="Tensor-likes",
            identifier=identifier,
            extra=count,
            first_mismatch_idx=first,
        )
    )


def tensor_lines(
    count: str,
    absolute: tuple[float, Index],
    relative: tuple[float, Index],
    rtol: float,
    atol: object,
    identifier: Identifier,
) -> str:
    """Returns PyTorch's message for tensors that are not close, around the line `count`.

    `absolute` and `relative` each have the greatest difference of their kind, and its index.
    """
    return str(
        _pytorch._make_mismatch_msg(
            default_identifier="Tensor-likes",
            identifier=identifier,
            extra=count,
            abs_diff=absolute[0],
            abs_diff_idx=absolute[1],
            atol=atol,
            rel_diff=relative[0],
            rel_diff_idx=relative[1],
            rtol=rtol,
        )
    )
