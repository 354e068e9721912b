"""The tensors among `inputs`.

`fn` may reach one through a closure, a module or a view as well as through its arguments. So steps
are written to the tensor's own memory, and gradients are taken of the tensor itself.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_unflatten

from ..._core.text import printable
from ..._torch.precision import is_inexact
from ..._torch.stored import COMPRESSED, stored_values

__tracebackhide__ = True


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor gains a last dimension, of its two parts."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def shaped_like(tensor: torch.Tensor, flat: torch.Tensor) -> torch.Tensor:
    """Undoes `as_real` and flattening."""
    if not tensor.is_complex():
        return flat.view(tensor.shape)
    return torch.complex(flat[0::2], flat[1::2]).view(tensor.shape)


def is_differentiable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_inexact(value.dtype)


def _has_plain_memory(value: Any) -> bool:
    layouts = (torch.strided, torch.sparse_coo, *COMPRESSED)
    return (
        isinstance(value, torch.Tensor)
        and value.layout in layouts
        and not (value.is_nested or value.is_meta or value.is_quantized)
    )


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return tensor.numel() > 0
        reach += stride * (size - 1)
    return False


def share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether the ranges of their addresses meet."""

    def end(tensor: torch.Tensor) -> int:
        last = sum(s * (n - 1) for s, n in zip(tensor.stride(), tensor.shape, strict=True))
        return tensor.data_ptr() + (last + 1) * tensor.itemsize if tensor.numel() else 0

    a, b = stored_values(a), stored_values(b)
    return a.device == b.device and a.data_ptr() < end(b) and b.data_ptr() < end(a)


class _Alias(torch.autograd.Function):
    """Lets `fn` work in place without moving the version counter of the user's tensor."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, make: Callable[[torch.Tensor], Any]) -> Any:
        ctx.set_materialize_grads(False)
        return make(tensor.data)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


@dataclass(eq=False)
class Input:
    position: int
    item: str  # the way to it, inside a list or a dict
    given: torch.Tensor
    tensor: torch.Tensor  # `given`, or a copy where that cannot be stepped

    def __post_init__(self) -> None:
        self.memory = stored_values(self.tensor)
        self.saved = self.memory.clone()

    @property
    def name(self) -> str:
        return f"input {self.position}{self.item}"

    @property
    def shape(self) -> torch.Size:
        return as_real(self.saved).shape

    def restore(self) -> None:
        # Memory that was not changed may be read-only.
        if not torch.equal(self.memory, self.saved):
            self.memory.copy_(self.saved)


class Inputs:
    def __init__(self, inputs: torch.Tensor | Sequence[Any]) -> None:
        inputs = [inputs] if isinstance(inputs, torch.Tensor) else list(inputs)
        found, self._structure = tree_flatten_with_path(inputs)
        self._leaves = [leaf for _, leaf in found]
        candidates = [leaf for leaf in self._leaves if is_differentiable(leaf)]
        chosen = {id(x) for x in [x for x in candidates if x.requires_grad] or candidates}
        if not chosen:
            raise ValueError(
                "torchclose: expected a floating-point tensor among `inputs`, but got none"
            )
        self.tensors: dict[int, Input] = {}
        self.checked: list[Input] = []
        for path, leaf in found:
            if id(leaf) in chosen:
                _require_steppable(leaf, printable(keystr(path)))
            if _has_plain_memory(leaf) and id(leaf) not in self.tensors:
                copied = leaf.is_inference() or (id(leaf) in chosen and self._needs_copy(leaf))
                tensor = leaf.detach().clone() if copied else leaf
                entry = Input(path[0].idx, printable(keystr(path[1:])), leaf, tensor)  # type: ignore[attr-defined]
                self.tensors[id(leaf)] = entry
                if id(leaf) in chosen:
                    self.checked.append(entry)

    def _needs_copy(self, tensor: torch.Tensor) -> bool:
        values = stored_values(tensor)
        if _overlaps_itself(values):
            return True
        # Autograd knows of no tie between these and others, and borrowed memory may be read-only.
        return not tensor.requires_grad and (
            not values.untyped_storage().resizable()
            or any(share_memory(tensor, other.tensor) for other in self.checked)
        )

    def arguments(self, make: Callable[[torch.Tensor], torch.Tensor]) -> list[Any]:
        """With `make` applied to the data of each tensor."""
        aliases = {}
        for key, entry in self.tensors.items():
            tensor = entry.tensor
            aliases[key] = _Alias.apply(tensor, make) if tensor.requires_grad else make(tensor.data)
            if type(aliases[key]) is torch.Tensor:
                vars(aliases[key]).update(vars(entry.given))
        leaves = [aliases.get(id(leaf), leaf) for leaf in self._leaves]
        return list(tree_unflatten(leaves, self._structure))

    def restore(self) -> None:
        for entry in self.tensors.values():
            entry.restore()

    @contextmanager
    def requiring_grad(self) -> Iterator[None]:
        frozen = [entry.tensor for entry in self.checked if not entry.tensor.requires_grad]
        # Even autograd.grad adds to the .grad of these.
        retained = [(x.tensor, x.tensor.grad) for x in self.checked if x.tensor.retains_grad]
        try:
            for tensor in frozen:
                tensor.requires_grad_()
            for tensor, _ in retained:
                tensor.grad = None
            yield
        finally:
            for tensor in frozen:
                tensor.requires_grad_(False)
            for tensor, grad in retained:
                tensor.grad = grad


def _require_steppable(tensor: torch.Tensor, path: str) -> None:
    if tensor.dtype.to_real().itemsize < 2:
        raise TypeError(
            f"torchclose: expected `inputs{path}` to have 16 bits or more, but got {tensor.dtype}"
        )
    if not _has_plain_memory(tensor):
        kind = "nested" if tensor.is_nested else "meta" if tensor.is_meta else tensor.layout
        raise TypeError(
            f"torchclose: expected `inputs{path}` to be a strided or sparse tensor with data, "
            f"but got a {kind} tensor"
        )
