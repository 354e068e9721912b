"""The tensors whose gradients are checked: those among `inputs`, and those that `fn` finds itself.

`fn` may reach one through a closure, a module or a view as well as through its arguments. So steps
are written to the tensor's own memory, and gradients are taken of the tensor itself.
"""

from collections.abc import Iterable
from typing import Any

import torch

from ..._core.dtypes import is_integer
from ..._core.memory import overlaps_itself, share_memory
from ..._core.trees import Path, Walk, path_name
from ..._running.arguments import CallArguments, leaf_name, overlaps_among
from ..._running.state import State
from ..._torch.graph import Edge, edge_of, leaves_under
from ..._torch.stored import COMPRESSED, stored_values

__tracebackhide__ = True


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor gains a last dimension, of its two parts."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def flattened(stack: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A float64 matrix on `device`, with a row for each tensor in `stack`. It may be a view."""
    real = as_real(stack)
    return real.to(device).double().reshape(len(stack), real.shape[1:].numel())


def unflattened(flat: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Undoes `flattened`, for one row or several. It casts first, for a device with no float64."""
    values = torch.complex(flat[..., 0::2], flat[..., 1::2]) if like.is_complex() else flat
    return values.view(flat.shape[:-1] + like.shape).to(like.dtype).to(like.device)


def held_name(path: Path) -> str:
    """Returns the name, in messages, of a tensor that the code of `fn` reaches by this path."""
    return f"`{path_name(path).removeprefix('.')}`"


def _require_steppable(tensor: torch.Tensor, name: str) -> None:
    expected = f"torchclose: expected {name} to"
    if tensor.dtype.to_real().itemsize < 2:
        raise TypeError(f"{expected} have 16 bits or more, but got {tensor.dtype}")
    is_special = tensor.is_nested or tensor.is_meta or tensor.is_quantized
    if is_special or tensor.layout not in (torch.strided, torch.sparse_coo, *COMPRESSED):
        kind = "nested" if tensor.is_nested else "meta" if tensor.is_meta else tensor.layout
        raise TypeError(f"{expected} be strided or sparse, with data, but got a {kind} tensor")


class Input:
    """A tensor that is checked.

    Attributes:
        path: Its place among the arguments, or None if `fn` finds it elsewhere.
        original: The user's tensor, for which `tensor` may stand in.
    """

    def __init__(
        self,
        name: str,
        tensor: torch.Tensor,
        path: Path | None = None,
        original: torch.Tensor | None = None,
    ) -> None:
        self.name, self.tensor, self.path = name, tensor, path
        self.original = tensor if original is None else original
        self.memory = stored_values(tensor)
        self.shape = as_real(self.memory).shape


def _chosen(inputs: list[Any], tensors: Iterable[torch.Tensor]) -> set[int]:
    """Returns the ids of the tensors to check, which are those that require grad.

    If only those of a module or another object do, the floating-point ones outside are chosen too.
    """
    inexact = [x for x in tensors if not is_integer(x.dtype)]
    outside = Walk(inputs, is_leaf=lambda x: isinstance(x, torch.nn.Module)).tensors()
    loose = [x.value for x in outside if not (x.is_held or is_integer(x.value.dtype))]
    chosen = [x for x in inexact if x.requires_grad]
    chosen += [] if any(x.requires_grad for x in loose) else loose
    return set(map(id, chosen or inexact))


def _stand_ins(given: CallArguments, chosen: set[int]) -> dict[Path, torch.Tensor]:
    """Returns a copy of each tensor that autograd cannot follow, or that cannot take a step."""

    def needs_copy(tensor: torch.Tensor) -> bool:
        if tensor.is_inference() or id(tensor) not in chosen:
            return tensor.is_inference()
        values = stored_values(tensor)
        is_borrowed = not values.untyped_storage().resizable()  # and so perhaps read-only
        return overlaps_itself(values) or (is_borrowed and not tensor.requires_grad)

    copied = {path for path, x in given.tensors.items() if needs_copy(x)}
    detached = set()
    for overlap in given.overlaps:
        copied.update(overlap.members if copied.intersection(overlap.members) else ())
        # Marking one as requiring grad would mark its views too.
        detached |= {path for path, x in overlap.members.items() if not x.requires_grad}
    if not (copied or detached):
        return {}
    copies = given.copies(lambda path, data: data.clone() if path in copied else data)
    return {path: copies[path].detach() for path in copied | detached}


def given_inputs(state: State, inputs: list[Any]) -> tuple[CallArguments, list[Input]]:
    """Returns the arguments for `fn`, and the tensors among them that are to be checked.

    Those require grad until `state` is restored.
    """
    given = CallArguments(dict(enumerate(inputs)), "`inputs`")
    chosen = _chosen(inputs, given.tensors.values())
    originals = {path: x for path, x in given.tensors.items() if id(x) in chosen}
    for path, tensor in originals.items():
        _require_steppable(tensor, f"`inputs{path_name(path)}`")
    stand_ins, checked = _stand_ins(given, chosen), []
    for path, stand_in in stand_ins.items():
        vars(stand_in).update(vars(given.tensors[path]))
    for path, original in originals.items():
        tensor = stand_ins.get(path, original)
        state.save_tensor(tensor, values=False)
        checked.append(Input(leaf_name("input", path), tensor.requires_grad_(), path, original))
    return CallArguments(given.with_tensors(stand_ins), given.name) if stand_ins else given, checked


def found_inputs(
    sources: Iterable[Edge],
    parameters: Iterable[torch.Tensor],
    checked: list[Input],
    named: dict[Path, torch.Tensor],
    unnamed: Iterable[torch.Tensor],
) -> list[Input] | None:
    """Returns what else gets a gradient from `fn`, or should, or None if one cannot be found.

    Args:
        sources: The edges on which the graph of a call leaves that call.
        parameters: To be checked even if the graph has lost them.
        checked: What is known already.
        named: The tensors that the code of `fn` names.
        unnamed: Others that it was seen to use.
    """
    known = [*(x.tensor for x in checked), *named.values(), *unnamed]
    with_history = {edge_of(x): x for x in known if x.grad_fn}
    tensors, given = [], {id(x.tensor) for x in checked}
    for node, number in sources:
        tensor = getattr(node, "variable", with_history.get((node, number)))
        if tensor is None:
            return None
        # A view that was taken beforehand moves with its leaf.
        leaves = () if id(tensor) in given else leaves_under([tensor])
        tensors.append(next((x for x in leaves if share_memory(x, tensor)), tensor))
    others = {id(x): x for x in (*tensors, *parameters) if id(x) not in given}
    found = []
    for path, tensor in named.items():
        if path and others.pop(id(tensor), None) is not None:
            found.append((held_name(path), tensor))
    found += [(f"a tensor of shape {tuple(x.shape)} that `fn` uses", x) for x in others.values()]
    for name, tensor in found:
        _require_steppable(tensor, name)
    return [Input(name, tensor) for name, tensor in found]


class SharedMemory:
    """A step in one of several inputs that overlap moves them all, so their gradients add up."""

    def __init__(self, checked: list[Input]) -> None:
        self._groups: list[tuple[int, dict[Path, torch.Tensor]]] = []
        tensors: dict[Path, torch.Tensor] = {(i,): x.tensor for i, x in enumerate(checked)}
        for overlap in overlaps_among(tensors, "`inputs`"):
            places = torch.arange(len(overlap.whole), device=overlap.whole.device)
            self._groups.append((len(places), overlap.views_of(places)))

    def totals(self, jacobians: list[torch.Tensor]) -> list[torch.Tensor]:
        """Takes rows of flat gradients for each input, and sums them where the inputs overlap."""
        totals = list(jacobians)
        for size, members in self._groups:
            places = {path[0]: x.flatten().to(totals[0].device) for path, x in members.items()}
            # A complex element has two parts.
            parts = {i: jacobians[i].view(len(totals[0]), len(at), -1) for i, at in places.items()}
            rows, _, width = next(iter(parts.values())).shape
            total = totals[0].new_zeros(rows, size, width)
            for i, at in places.items():
                total.index_add_(1, at, parts[i])
            for i, at in places.items():
                totals[i] = total[:, at].flatten(1)
        return totals
