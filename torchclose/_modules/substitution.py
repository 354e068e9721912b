"""A run in which modules' outputs give way to other values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .error import cast, is_same
from .leaves import TensorLeaf, with_tensors
from .overwriter import Overwriter, shares_memory
from .tracer import Call, Tracer


class Change(NamedTuple):
    leaf: TensorLeaf
    values: torch.Tensor
    is_wrong: bool = False  # the leaf's own values


def _was_written(tensor: torch.Tensor, call: Call) -> bool:
    inputs = zip(call.inputs, call.originals, strict=True)
    return any(
        shares_memory(tensor, [now]) and not is_same(now.tensor, before.tensor)
        for now, before in inputs
    )


class Substitution(Tracer):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.overwriter = Overwriter(model)

    def on_start(self, call: Call) -> None:
        call.originals = [x._replace(tensor=x.tensor.detach().clone()) for x in call.inputs]

    def substituted(self, call: Call, output: Any, changes: Sequence[Change]) -> Any:
        if not self.stack:
            return output
        copies = {}
        for (_, tensor, kind), values, is_wrong in changes:
            if tensor.is_complex() != values.is_complex() or kind not in ("item", "held"):
                continue
            is_view = shares_memory(tensor, call.inputs)
            # The caller may go on with the input of an in-place module.
            in_place = is_view and _was_written(tensor, call)
            if (kind == "held" or in_place) and self.overwriter.write(tensor, values):
                continue
            # A view stays one if it can: the caller may write to it.
            if kind == "item" and (is_wrong or not is_view):
                copies[id(tensor)] = _copy_like(tensor, values)
        try:
            return with_tensors(output, copies, call.is_cache)
        except TypeError:  # a container that cannot be copied
            for leaf, values, _ in changes:
                if id(leaf.tensor) in copies:
                    self.overwriter.write(leaf.tensor, values)
            return output

    def close(self) -> None:
        super().close()
        self.overwriter.undo()


def _copy_like(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """With the layout of `tensor`, and its place in autograd's graph."""
    copy = tensor.clone()
    copy.detach().copy_(cast(values, tensor.dtype))
    return copy
