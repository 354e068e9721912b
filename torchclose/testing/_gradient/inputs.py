"""The tensors among `inputs`.

`fn` may reach one through a closure, a module or a view as well as through its arguments. So steps
are written to the tensor's own memory, and gradients are taken of the tensor itself.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..._core.dtypes import is_integer
from ..._core.memory import has_plain_memory, overlaps_itself, share_memory, write
from ..._core.trees import Path, Walk, path_name, replaced
from ..._running.arguments import Alias, leaf_name, whole_walk
from ..._running.state import State
from ..._torch.graph import feeds, nodes_under
from ..._torch.stored import COMPRESSED, stored_values

__tracebackhide__ = True


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor gains a last dimension, of its two parts."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _has_values(tensor: torch.Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_meta or tensor.is_quantized
    return tensor.layout in (torch.strided, torch.sparse_coo, *COMPRESSED) and not is_special


def _require_steppable(tensor: torch.Tensor, path: Path) -> None:
    expected = f"torchclose: expected `inputs{path_name(path)}` to"
    if tensor.dtype.to_real().itemsize < 2:
        raise TypeError(f"{expected} have 16 bits or more, but got {tensor.dtype}")
    if not _has_values(tensor):
        kind = "nested" if tensor.is_nested else "meta" if tensor.is_meta else tensor.layout
        raise TypeError(f"{expected} be strided or sparse, with data, but got a {kind} tensor")


def _chosen(inputs: list[Any], tensors: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Those that require grad. If only those of a module or another object do, the others too."""
    outside = Walk(inputs, is_leaf=lambda x: isinstance(x, torch.nn.Module)).tensors()
    loose = [x.value for x in outside if not (x.is_held or is_integer(x.value.dtype))]
    chosen = [x for x in tensors if x.requires_grad]
    chosen += [] if any(x.requires_grad for x in loose) else loose
    return {id(x): x for x in chosen or tensors if not is_integer(x.dtype)}


class Input:
    def __init__(self, path: Path, given: torch.Tensor, is_copied: bool) -> None:
        self.path, self.name, self.given = path, leaf_name("input", path), given
        self.tensor = given.detach().clone() if is_copied else given
        self.memory = stored_values(self.tensor)
        self.shape = as_real(self.memory).shape


class Inputs:
    def __init__(self, inputs: list[Any]) -> None:
        self._inputs, leaves = inputs, whole_walk(inputs, "`inputs`").tensors()
        self._nested = {leaf.path[0] for leaf in leaves if len(leaf.path) > 1}
        self._chosen = _chosen(inputs, [leaf.value for leaf in leaves])
        if not self._chosen:
            raise ValueError(
                "torchclose: expected a floating-point tensor among `inputs`, but got none"
            )
        self.tensors: dict[int, Input] = {}
        self.checked: list[Input] = []
        for path, tensor, _ in leaves:
            if is_chosen := id(tensor) in self._chosen:
                _require_steppable(tensor, path)
            if _has_values(tensor) and id(tensor) not in self.tensors:
                is_copied = tensor.is_inference() or (is_chosen and self._needs_copy(tensor))
                self.tensors[id(tensor)] = Input(path, tensor, is_copied)
                self.checked += [self.tensors[id(tensor)]] * is_chosen

    def _needs_copy(self, tensor: torch.Tensor) -> bool:
        """Whether a step in its own memory would move other things than autograd assumes."""
        values = stored_values(tensor)
        if overlaps_itself(values):
            return True
        if tensor.requires_grad:  # it may have been computed from another input
            history = nodes_under([tensor])
            return any(feeds(other, history) for other in self._chosen.values())
        is_borrowed = not values.untyped_storage().resizable()  # and so perhaps read-only
        return is_borrowed or any(share_memory(values, other.memory) for other in self.checked)

    def require_grad(self, state: State) -> None:
        for entry in self.checked:
            state.save_tensor(entry.tensor, values=False)
            entry.tensor.requires_grad_()
            if entry.tensor.retains_grad:  # even autograd.grad adds to that
                entry.tensor.grad = None

    def save(self, state: State) -> None:
        state.save_tree([self._inputs, [x.tensor for x in self.tensors.values()]], parameters=True)
        for entry in self.checked:
            if not has_plain_memory(entry.tensor):
                state.on_restore(write, entry.memory, entry.memory.clone())

    def arguments(self, make: Callable[[torch.Tensor], torch.Tensor]) -> list[Any]:
        """With `make` applied to the data of each tensor."""
        aliases = {}
        for key, entry in self.tensors.items():
            tensor = entry.tensor
            aliases[key] = Alias.apply(tensor, make) if tensor.requires_grad else make(tensor.data)
            if type(aliases[key]) is torch.Tensor:
                vars(aliases[key]).update(vars(entry.given))
        return [
            replaced(x, aliases, f"`inputs[{i}]`") if i in self._nested else aliases.get(id(x), x)
            for i, x in enumerate(self._inputs)
        ]
