"""The tensors that go with a leaf: its mask, its atol and its baseline."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from .._core.arrays import as_tensor
from .._core.sharding import is_sharded
from .._core.trees import is_container, path_name
from .._torch.adapter import ItemId
from .._torch.context import isolated
from ._request import Keywords

__tracebackhide__ = True


def refuse(kind: type[Exception], id: ItemId, name: str, wanted: str, got: object) -> NoReturn:
    """Raises `kind` for the entry of the keyword `name` at the path `id`."""
    raise kind(f"torchclose: expected `{name}`{path_name(id)} {wanted}, but got {got}")


def is_wider(dtype: torch.dtype, other: torch.dtype) -> bool:
    """Whether `dtype` is of the same kind as `other`, and has more bytes."""
    kinds = {(each.is_floating_point, each.is_complex) for each in (dtype, other)}
    return len(kinds) == 1 and dtype.itemsize > other.itemsize


def _child(node: Any, key: Any) -> Any:
    return node[key] if isinstance(node, Mapping | Sequence) else getattr(node, key)


def _at(name: str, tree: Any, actual: Any, id: ItemId, may_stop_short: bool) -> Any:
    """Returns the entry of the keyword's `tree` for the leaf of `actual` at the path `id`.

    If `may_stop_short`, an entry higher up serves all the leaves below it.
    """
    for depth, key in enumerate(id):
        if not is_container(tree):
            if may_stop_short:
                break
            refuse(ValueError, id[:depth], name, "to be nested like `actual`", type(tree).__name__)
        if hasattr(tree, "__len__") and hasattr(actual, "__len__") and len(tree) != len(actual):
            refuse(ValueError, id[:depth], name, f"to have {len(actual)} items", len(tree))
        try:
            tree, actual = _child(tree, key), _child(actual, key)
        except (LookupError, AttributeError, TypeError):
            wanted = f"to have the item {path_name((key,))} like `actual`"
            refuse(ValueError, id[:depth], name, wanted, f"a {type(tree).__name__} without it")
    return tree


def _tensor(name: str, value: Any, id: ItemId) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if not isinstance(value, numbers.Number) and not hasattr(value, "__array__"):
        refuse(TypeError, id, name, "to be a tensor or an array", type(value).__name__)
    with isolated():
        if type(value) in (float, complex):
            wide = torch.float64 if type(value) is float else torch.complex128
            return torch.tensor(value, dtype=wide, device="cpu")
        try:
            return as_tensor(value)
        except (TypeError, ValueError, RuntimeError) as error:
            refuse(TypeError, id, name, "to be a tensor or an array", f"this error: {error}")


def _broadcasts(shape: torch.Size, to: torch.Size) -> bool:
    sizes = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, whole) for size, whole in sizes)


class LeafOptions(NamedTuple):
    """The mask, the tensor atol and the baseline for one leaf. Each is None if not given."""

    mask: torch.Tensor | None = None
    atol: torch.Tensor | None = None
    baseline: torch.Tensor | None = None

    @staticmethod
    def of(request: Keywords, actual: Any, id: ItemId) -> "LeafOptions":
        """Looks up the options for the leaf of `actual` at `id`. Without any, it is NO_OPTIONS."""
        mask = atol = baseline = None
        if (entry := _at("mask", request.mask, actual, id, True)) is not None:
            mask = _tensor("mask", entry, id)
        if request.has_atol_tensors:
            entry = _at("atol", request.atol, actual, id, True)
            atol = _tensor("atol", float(entry) if isinstance(entry, int) else entry, id)
        if request.baseline is not None:
            baseline = _tensor("baseline", _at("baseline", request.baseline, actual, id, False), id)
        return NO_OPTIONS if mask is atol is baseline is None else LeafOptions(mask, atol, baseline)

    def given(self) -> dict[str, torch.Tensor]:
        return {name: x for name, x in zip(self._fields, self, strict=True) if x is not None}

    def validate(self, actual: torch.Tensor, request: Keywords, id: ItemId) -> None:
        """Raises ValueError or TypeError unless each option fits `actual`. All must be strided."""
        shape = tuple(actual.shape)
        for name, tensor in self.given().items():
            if name == "baseline":
                self._validate_baseline(tensor, actual, request, id)
            elif not _broadcasts(tensor.shape, actual.shape):
                refuse(ValueError, id, name, f"to broadcast to {shape}", tuple(tensor.shape))
            is_cpu_scalar = tensor.is_cpu and tensor.dim() == 0
            if request.check_device and tensor.device != actual.device and not is_cpu_scalar:
                refuse(ValueError, id, name, f"on {actual.device}", f"one on {tensor.device}")
            if is_sharded(tensor) and not is_sharded(actual):
                refuse(TypeError, id, name, "to be a plain tensor like `actual`", "a DTensor")
        if self.mask is not None and self.mask.dtype != torch.bool:
            refuse(TypeError, id, "mask", "to have the dtype bool", self.mask.dtype)
        if self.atol is not None and not self.atol.is_floating_point():
            refuse(TypeError, id, "atol", "to have a floating-point dtype", self.atol.dtype)

    @staticmethod
    def _validate_baseline(
        baseline: torch.Tensor, actual: torch.Tensor, request: Keywords, id: ItemId
    ) -> None:
        if baseline.shape != actual.shape:
            wanted = f"to have the shape {tuple(actual.shape)}"
            refuse(ValueError, id, "baseline", wanted, tuple(baseline.shape))
        # A coarser baseline would excuse errors that actual's dtype does not.
        fits = baseline.dtype == actual.dtype or is_wider(baseline.dtype, actual.dtype)
        if request.check_dtype and not fits:
            wanted = f"to have the dtype {actual.dtype} or a wider one"
            refuse(ValueError, id, "baseline", wanted, baseline.dtype)
        if is_sharded(actual) and not is_sharded(baseline):
            refuse(TypeError, id, "baseline", "to be a DTensor like `actual`", "a plain tensor")


NO_OPTIONS = LeafOptions()
