"""A run in which each module's output gives way to a recorded one, so that no error travels."""

from collections.abc import Sequence
from typing import Any

import torch

from .error import cast, is_same
from .recording import Recording
from .state import Overwriter, address
from .tracer import Call, Tracer
from .tree import Leaf, replaced


def shares_memory(tensor: torch.Tensor, leaves: Sequence[Leaf]) -> bool:
    return any(address(tensor) == address(leaf.tensor) for leaf in leaves)


class Substitution(Tracer):
    def __init__(self, model: torch.nn.Module, recording: Recording) -> None:
        super().__init__()
        self.recording = recording
        self.overwriter = Overwriter(model)

    def on_start(self, call: Call) -> None:
        if call.site.is_matched:
            call.originals = [x._replace(tensor=x.tensor.detach().clone()) for x in call.inputs]

    def substituted(
        self, call: Call, output: Any, changes: Sequence[tuple[Leaf, torch.Tensor, bool]]
    ) -> Any:
        """`changes` has leaves of `output`, their new values, and whether the old were wrong."""
        if not self.stack:
            return output
        inputs = zip(call.inputs, call.originals, strict=True)
        written = [now for now, before in inputs if not is_same(now.tensor, before.tensor)]
        copies = {}
        for (_, tensor, is_held), values, is_wrong in changes:
            if tensor.is_complex() != values.is_complex():
                continue
            is_view = shares_memory(tensor, call.inputs)
            # The caller may go on with the input of an in-place module, or with autograd's graph.
            in_place = shares_memory(tensor, written) if is_view else tensor.grad_fn is not None
            if (is_held or in_place) and self.overwriter.write(tensor, values):
                continue
            if is_wrong or not is_view:  # a view stays one if it can: the caller may write to it
                copies[id(tensor)] = torch.empty_like(tensor).copy_(cast(values, tensor.dtype))
        return replaced(output, copies)

    def close(self) -> None:
        super().close()
        self.overwriter.undo()
