"""The leaves of assert_close's inputs.

PyTorch's own classes walk the containers, check attributes and unpack sparse, quantized and jagged
tensors, so all of that matches the installed version. Only the comparison of values is replaced.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch.testing import _comparison as pytorch

from .._core.arrays import as_tensor
from .._core.comparison import compare_under
from .._core.dtypes import is_float8
from .._core.operators import allclose
from .._core.sharding import is_sharded
from .._core.tolerance import Tolerance
from ._failure import Failure


class Mismatch(pytorch.ErrorMeta):
    """Its message is left to be worked out if it is needed."""

    def __init__(self, failure: Failure, id: tuple[Any, ...]) -> None:
        super().__init__(AssertionError, failure.summary(), id=id)
        self.failure = failure


def has_own_operators(tensor: torch.Tensor) -> bool:
    """Whether this is a subclass that implements operators itself, and so does not know ours."""
    return type(
        tensor
    ).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not is_sharded(tensor)


class TensorPair(pytorch.TensorLikePair):
    def __init__(
        self, *pair: Any, symmetric: bool, max_mismatch_fraction: float, **options: Any
    ) -> None:
        super().__init__(*pair, **options)
        self.symmetric = symmetric
        self.max_mismatch_fraction = max_mismatch_fraction
        if is_sharded(self.actual) != is_sharded(self.expected):
            self._fail(
                TypeError,
                "Comparing a DTensor to a non-DTensor is ambiguous. Distribute the one, or call "
                "full_tensor() or to_local() on the other.",
            )

    def _to_tensor(self, tensor_like: Any) -> torch.Tensor:
        try:
            return as_tensor(tensor_like)
        except Exception:
            self._inputs_not_supported()

    def _equalize_attributes(
        self, actual: torch.Tensor, expected: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Leaves the dtypes alone: promoting them would copy, and can lose values."""
        if has_own_operators(actual) or has_own_operators(expected):
            return super()._equalize_attributes(actual, expected)
        if actual.device != expected.device or not (actual.is_cpu or actual.is_cuda):
            actual, expected = actual.cpu(), expected.cpu()
        if actual.layout != expected.layout:
            actual, expected = actual.to_dense(), expected.to_dense()
        return actual, expected

    def _compare_values(self, actual: torch.Tensor, expected: torch.Tensor) -> None:
        if is_float8(actual.dtype) and actual.layout == torch.strided:  # PyTorch refuses tolerances
            self._compare_regular_values_close(
                actual, expected, rtol=self.rtol, atol=self.atol, equal_nan=self.equal_nan
            )
        else:
            super()._compare_values(actual, expected)

    def _compare_regular_values_equal(
        self, actual: torch.Tensor, expected: torch.Tensor, **options: Any
    ) -> None:
        """The indices of sparse tensors, of which no fraction may differ."""
        self.check(actual, expected, Tolerance(0, 0), 0, options.get("identifier"))

    def _compare_regular_values_close(
        self, actual: torch.Tensor, expected: torch.Tensor, **options: Any
    ) -> None:
        has_extras = self.symmetric or self.max_mismatch_fraction > 0
        if not has_extras and (has_own_operators(actual) or has_own_operators(expected)):
            return super()._compare_regular_values_close(actual, expected, **options)
        tolerance = Tolerance(
            options["rtol"], options["atol"], bool(options["equal_nan"]), self.symmetric
        )
        self.check(
            actual, expected, tolerance, self.max_mismatch_fraction, options.get("identifier")
        )

    def check(
        self,
        actual: torch.Tensor,
        expected: torch.Tensor,
        tolerance: Tolerance,
        fraction: float,
        identifier: Any,
    ) -> None:
        # Jagged tensors of one shape can still hold different numbers of values.
        if actual.shape != expected.shape:
            self._fail(
                AssertionError,
                f"The shapes of the values differ: {actual.shape} != {expected.shape}.",
            )
        if allclose(actual, expected, *tolerance):
            return
        found = compare_under(actual, expected, tolerance)
        if found.nonfinite_mismatches or found.mismatches / found.numel > fraction:
            raise Mismatch(Failure(actual, expected, tolerance, found, identifier), self.id)


class NumberPair(pytorch.NumberPair):
    def __init__(self, *pair: Any, symmetric: bool, **options: Any) -> None:
        super().__init__(*pair, **options)
        self.tolerance = Tolerance(self.rtol, self.atol, self.equal_nan, symmetric)

    def tensors(self) -> list[torch.Tensor]:
        return [
            torch.tensor(number, dtype=self._TYPE_TO_DTYPE[type(number)], device="cpu")
            for number in (self.actual, self.expected)
        ]

    def compare(self) -> None:
        numbers = self.actual, self.expected
        too_large = any(isinstance(x, int) and not -(2**63) <= x < 2**63 for x in numbers)
        wrong_type = self.check_dtype and type(self.actual) is not type(self.expected)
        if too_large or wrong_type or self.actual == self.expected:
            super().compare()
        elif not allclose(*self.tensors(), *self.tolerance):  # type: ignore[arg-type,call-arg]
            self._fail(
                AssertionError,
                pytorch.make_scalar_mismatch_msg(*numbers, rtol=self.rtol, atol=self.atol),
            )


class _DataclassPair(pytorch.ObjectPair):
    """Reached only under versions of PyTorch that do not look into dataclasses themselves."""

    def __init__(self, actual: Any, expected: Any, **options: Any) -> None:
        if type(actual) is not type(expected) or not dataclasses.is_dataclass(type(actual)):
            self._inputs_not_supported()
        super().__init__(actual, expected, **options)


def leaves(
    actual: Any, expected: Any, tensor_pair: type[TensorPair] = TensorPair, **options: Any
) -> Iterator[pytorch.Pair]:
    """Raises ErrorMeta if the two do not have the same structure."""
    kinds = pytorch.NonePair, pytorch.BooleanPair, NumberPair, tensor_pair, _DataclassPair
    for pair in pytorch.originate_pairs(actual, expected, pair_types=kinds, **options):
        if isinstance(pair, _DataclassPair):
            names = [field.name for field in dataclasses.fields(pair.actual) if field.compare]
            for name in names:
                values = getattr(pair.actual, name), getattr(pair.expected, name)
                yield from leaves(*values, tensor_pair, **{**options, "id": (*pair.id, name)})
        else:
            yield pair
