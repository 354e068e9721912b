"""Turns a pair of leaves into checks that the kernels can read."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from .._core import devices
from .._core.arrays import tensor_of_numbers
from .._core.indexing import Index
from .._core.memory import strided
from .._core.sharding import is_sharded
from .._core.tolerance import Tolerance
from .._torch import adapter
from .._torch.adapter import Identifier, ItemId, StridedPair
from .._torch.context import has_own_operators, isolated, plain_samples
from ._by_pytorch import judge_with_pytorch
from ._check import EVERY_ELEMENT, Check
from ._leaf_options import NO_OPTIONS, LeafOptions, is_wider
from ._request import Keywords

__tracebackhide__ = True

_INT64 = range(-(2**63), 2**63)


class Item(NamedTuple):
    """Two leaves at the same place of two trees, with the keywords that apply to them.

    `pair` is one of the adapter's pairs, and holds the leaves, their path and their tolerances.
    """

    pair: Any
    request: Keywords
    options: LeafOptions = NO_OPTIONS

    @property
    def id(self) -> ItemId:
        return tuple(self.pair.id)

    def has_readable_numbers(self) -> bool:
        """Whether the leaves are two numbers that the kernels can read, of types that may meet."""
        if not isinstance(self.pair, adapter.NumberPair):
            return False
        actual, expected = self.pair.actual, self.pair.expected
        return (
            (type(actual) is type(expected) or not self.request.check_dtype)
            and (type(actual) is not int or actual in _INT64)
            and (type(expected) is not int or expected in _INT64)
        )

    def tolerance(self) -> Tolerance:
        """Returns the tolerance for the leaves' values, without the mask and the tensor atol."""
        pair = self.pair
        return Tolerance(pair.rtol, pair.atol, bool(pair.equal_nan), bool(self.request.symmetric))


def prepare(item: Item) -> list[Check]:
    """Returns the checks that must all pass for an item to pass. It makes no collective.

    There are none if PyTorch has judged the pair, or if it has no values. It raises Rejection for a
    mismatch that it finds on the way, as of shapes or dtypes.
    """
    if isinstance(item.pair, adapter.TensorPair):
        return _tensor_checks(item)
    if item.has_readable_numbers():
        return _number_checks(item)
    adapter.verdict_of_pytorch(item.pair)
    return []


def _number_checks(item: Item) -> list[Check]:
    pair, request, options = item
    if options.mask is not None and options.mask.dim() > 0:  # it is for the tensors
        options = options._replace(mask=None)
    with isolated():
        actual, expected = (tensor_of_numbers([x])[0] for x in (pair.actual, pair.expected))
    if options.given():
        options.validate(actual, replace(request, check_dtype=False), item.id)
    return [
        replace(x, diagnosed=False) for x in _checks(item, StridedPair(actual, expected), options)
    ]


def _tensor_checks(item: Item) -> list[Check]:
    pair, request, given = item.pair, item.request, item.options.given()
    actual, expected = pair.actual, pair.expected
    pair.check_attributes("baseline" in given and is_wider(expected.dtype, actual.dtype))
    if actual.is_meta or expected.is_meta:
        return []
    # Jagged tensors are a subclass, but one whose values can be taken out.
    trait = _subclass_among(*(x for x in (actual, expected) if x.layout != torch.jagged))
    if not trait:
        parts = [StridedPair(_strided(actual), _strided(expected))] if given else pair.parts()
        options = LeafOptions(**{name: _strided(x) for name, x in given.items()})
        tensors = *parts[-1][:2], *options.given().values()
        trait = _subclass_among(*tensors) or _packed_among(*tensors)
    if trait:
        judge_with_pytorch(pair, request, bool(given), trait)
        return []
    for part in parts:
        # Jagged tensors of one shape can still hold different numbers of values.
        if part.actual.shape != part.expected.shape:
            text = f"The shapes of the values differ: {part.actual.shape} != {part.expected.shape}."
            raise adapter.Rejection(AssertionError, text, id=item.id)
    options.validate(parts[-1].actual, request, item.id)
    return [check for part in parts for check in _checks(item, part, options)]


def _checks(item: Item, part: StridedPair, options: LeafOptions) -> list[Check]:
    """Returns the one check of a strided pair, or under vmap one for each sample."""
    pair, request, _ = item
    criteria, dims, dtypes = (
        request.criteria,
        request.dims,
        (part.actual.dtype, part.expected.dtype),
    )
    tolerance = item.tolerance()
    if part.are_indices:
        criteria, tolerance = EVERY_ELEMENT, Tolerance(0, 0)
    # The values of a sparse or jagged tensor have dimensions of their own.
    is_whole = not part.are_indices and part.actual.shape == getattr(pair.actual, "shape", None)
    if dims is not None and not (is_whole and len(dims) == part.actual.dim()):
        dims = None
    checks = []
    with isolated():
        for index, sample in plain_samples([part.actual, part.expected, *options]):
            actual, expected, mask, atol, baseline = _readable(sample)
            check = Check(
                actual,
                expected,
                tolerance._replace(mask=mask, atol_tensor=atol),
                criteria,
                dtypes[0],
                baseline,
                _in_sample(part.identifier or request.subject, index),
                request.names,
                dims,
                # A diagnosis would take a wider dtype's rounding for that of the given one.
                diagnosed=(actual.dtype, expected.dtype) == dtypes,
                of_indices=part.are_indices,
            )
            checks.append(check)
    return checks


def _in_sample(identifier: Identifier, index: Index) -> Identifier:
    if not index:
        return identifier
    name = identifier if callable(identifier) else lambda default: identifier or default
    return lambda default: f"{name(default)} of vmap's sample {', '.join(map(str, index))}"


def _subclass_among(*tensors: torch.Tensor) -> str | None:
    return next((f"a {type(x).__name__}" for x in tensors if has_own_operators(x)), None)


def _packed_among(*tensors: torch.Tensor) -> str | None:
    return next((f"the dtype {x.dtype}" for x in tensors if not readable_dtype(x.dtype)), None)


@functools.cache
def readable_dtype(dtype: torch.dtype) -> torch.dtype | None:
    """Returns this dtype if the kernels read it, else one that holds its values, or else None."""
    with isolated():
        try:
            described = torch.empty(1, dtype=dtype, device="meta")
            torch.ops.torchclose.allclose(described, described)
        except RuntimeError:
            wide = torch.complex64 if dtype.is_complex else torch.float32
            try:
                return torch.empty(1, dtype=dtype, device="cpu").to(wide).dtype
            except RuntimeError:
                return None
    return dtype


def _strided(tensor: torch.Tensor) -> torch.Tensor:
    """The values of a jagged tensor keep their dimensions, so that a mask can broadcast."""
    return tensor.values() if tensor.layout == torch.jagged else strided(tensor)


def _readable(tensors: Sequence[Any]) -> list[Any]:
    """Returns the tensors on one device, in dtypes that the kernels read, copied only as needed."""
    tensors = [x if x is None else x.to(readable_dtype(x.dtype)) for x in tensors]
    present = [x for x in tensors if x is not None]
    device = devices.device_for(*present)
    if is_sharded(present[0]) and not devices.has_kernel(device):
        return [x if x is None else x.cpu() for x in tensors]
    if all(x.device == device for x in present):
        return tensors
    if any(x.dtype in (torch.float64, torch.complex128) and any(x.stride()) for x in present):
        device = devices.device_with_float64(device)
    return [x if x is None else _moved(x, device) for x in tensors]


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns the tensor on `device`, still expanded if it was. A mere number stays on the host."""
    if tensor.device == device or is_sharded(tensor) or not tensor.numel():
        return tensor.to(device)
    if tensor.is_cpu and not any(tensor.stride()):
        return tensor[(0,) * tensor.dim()]
    compact = tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
    return devices.sent_to(device, compact).expand(tensor.shape)
