"""The leaves of assert_close's inputs, and the checks that each one stands for."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from .._core.indexing import Index
from .._core.sharding import is_sharded
from .._core.tolerance import Tolerance
from .._torch import adapter
from .._torch.adapter import Identifier, Part
from .._torch.context import has_own_operators, isolated, plain_samples
from ._check import Check
from ._companions import Companions, is_wider
from ._criteria import Criteria
from ._foreign import judge_with_pytorch
from ._operands import readable, readable_dtype, strided
from ._request import Request

__tracebackhide__ = True

_NUMBER_DTYPES = {int: torch.int64, float: torch.float64, complex: torch.complex128}


def _in_sample(identifier: Identifier, index: Index) -> Identifier:
    if not index:
        return identifier
    name = identifier if callable(identifier) else lambda default: identifier or default
    return lambda default: f"{name(default)} of vmap's sample {', '.join(map(str, index))}"


def _foreign_trait(*tensors: torch.Tensor) -> str | None:
    for tensor in tensors:
        if has_own_operators(tensor):
            return f"a {type(tensor).__name__}"
        if readable_dtype(tensor.dtype) is None:
            return f"the dtype {tensor.dtype}"
    return None


@dataclass(frozen=True)
class Leaf:
    pair: Any
    request: Request
    companions: Companions

    def checks(self) -> list[Check]:
        """Raises Rejection for a mismatch that it finds on the way. Makes no collective."""
        if isinstance(self.pair, adapter.TensorPair):
            return self._tensor_checks()
        if isinstance(self.pair, adapter.NumberPair) and self._has_plain_numbers():
            return self._number_checks()
        adapter.verdict_of_pytorch(self.pair)
        return []

    def has_equal_numbers(self) -> bool:
        """Those pass any criterion, and long lists of them should cost no operator calls."""
        actual, expected = self.pair.actual, self.pair.expected
        is_number = isinstance(self.pair, adapter.NumberPair) and not self.companions.given()
        return is_number and type(actual) is type(expected) and actual == expected

    def _has_plain_numbers(self) -> bool:
        numbers = self.pair.actual, self.pair.expected
        too_large = any(isinstance(x, int) and not -(2**63) <= x < 2**63 for x in numbers)
        wrong_type = self.request.check_dtype and type(numbers[0]) is not type(numbers[1])
        return not too_large and not wrong_type

    def _number_checks(self) -> list[Check]:
        companions = self.companions
        if companions.mask is not None and companions.mask.dim() > 0:  # it is for the tensors
            companions = companions._replace(mask=None)
        with isolated():
            actual, expected = (
                torch.tensor(number, dtype=_NUMBER_DTYPES[type(number)], device="cpu")
                for number in (self.pair.actual, self.pair.expected)
            )
        request = replace(self.request, check_dtype=False) if companions.given() else self.request
        companions.validate(actual, request, self.pair.id)
        checks = self._checks(Part(actual, expected), companions)
        return [replace(check, diagnosed=False) for check in checks]

    def _tensor_checks(self) -> list[Check]:
        pair, request = self.pair, self.request
        actual, expected, given = pair.actual, pair.expected, self.companions.given()
        pair.check_attributes("baseline" in given and is_wider(expected.dtype, actual.dtype))
        if actual.is_meta or expected.is_meta:
            return []
        # Jagged tensors are a subclass, but one whose values can be taken out.
        trait = None
        if any(x.layout != torch.jagged and has_own_operators(x) for x in (actual, expected)):
            trait = f"a {type(actual if has_own_operators(actual) else expected).__name__}"
        else:
            parts = [Part(strided(actual), strided(expected))] if given else pair.parts()
            companions = Companions(**{name: strided(x) for name, x in given.items()})
            trait = _foreign_trait(*parts[-1][:2], *companions.given().values())
        if trait:
            judge_with_pytorch(self._local_pair(), request, bool(given), trait)
            return []
        for part in parts:
            # Jagged tensors of one shape can still hold different numbers of values.
            if part.actual.shape != part.expected.shape:
                shapes = f"{part.actual.shape} != {part.expected.shape}"
                text = f"The shapes of the values differ: {shapes}."
                raise adapter.Rejection(AssertionError, text, id=pair.id)
        companions.validate(parts[-1].actual, request, pair.id)
        return [check for part in parts for check in self._checks(part, companions)]

    def _local_pair(self) -> Any:
        """On DTensors PyTorch would make collectives of its own, so it gets their shards."""
        actual, expected = self.pair.actual, self.pair.expected
        if not is_sharded(actual):
            return self.pair
        if actual.placements != expected.placements:
            raise TypeError(
                f"torchclose: expected DTensors of {actual.dtype} to have the same placements, "
                f"but got {actual.placements} and {expected.placements}"
            )
        options = self.request.pytorch_options()
        return adapter.TensorPair(
            actual.to_local(), expected.to_local(), id=self.pair.id, **options
        )

    def _checks(self, part: Part, companions: Companions) -> list[Check]:
        pair, request, checks = self.pair, self.request, []
        criteria = Criteria() if part.are_indices else request.criteria
        tolerance = Tolerance(pair.rtol, pair.atol, bool(pair.equal_nan), bool(request.symmetric))
        dims = request.dims
        # The values of a sparse or jagged tensor have dimensions of their own.
        if dims is not None and (len(dims) != part.actual.dim() or not self._has_shape(part)):
            dims = None
        with isolated():
            for index, sample in plain_samples([part.actual, part.expected, *companions]):
                actual, expected, mask, atol, baseline = readable(sample)
                assert actual is not None and expected is not None
                if part.are_indices:
                    tolerance = Tolerance(0, 0)
                elif companions.given():
                    tolerance = tolerance._replace(mask=mask, atol_tensor=atol)
                check = Check(
                    actual,
                    expected,
                    tolerance,
                    criteria,
                    part.actual.dtype,
                    baseline,
                    _in_sample(part.identifier, index),
                    dims,
                    # A diagnosis would take a wider dtype's rounding for that of the given one.
                    diagnosed=(actual.dtype, expected.dtype)
                    == (part.actual.dtype, part.expected.dtype),
                    of_indices=part.are_indices,
                )
                checks.append(check)
        return checks

    def _has_shape(self, part: Part) -> bool:
        is_tensor = isinstance(self.pair, adapter.TensorPair)
        return is_tensor and not part.are_indices and part.actual.shape == self.pair.actual.shape


def leaves(actual: Any, expected: Any, request: Request) -> list[Leaf]:
    """Raises Rejection if the two do not have the same structure."""
    extended = not request.judges_as_pytorch()
    found = []
    for pair in adapter.pairs(actual, expected, extended, **request.pytorch_options()):
        has_values = extended and isinstance(pair, adapter.TensorPair | adapter.NumberPair)
        companions = Companions.of(request, actual, pair.id) if has_values else Companions()
        found.append(Leaf(pair, request, companions))
    if request.dims is not None:
        pairs = [leaf.pair for leaf in found if isinstance(leaf.pair, adapter.TensorPair)]
        ranks = {x.dim() for pair in pairs for x in (pair.actual, pair.expected)}
        if len(request.dims) not in ranks:
            counts = " or ".join(map(str, sorted(ranks))) or "no"
            raise ValueError(
                f"torchclose: expected `dims` to have a name for each dimension, but got "
                f"{len(request.dims)} for tensors with {counts} dimensions"
            )
    return found
