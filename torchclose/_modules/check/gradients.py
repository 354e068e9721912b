"""Reads and replaces the gradients that flow into and out of each call of a module."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from ..._core.devices import HOST
from ..._core.dtypes import is_integer, wide_dtype
from ..._torch.graph import leaves_under
from ..tensors import onto
from ..trace.inputs import Inputs
from ..trace.leaves import Path, TensorLeaf, input_leaves, is_long, output_leaves, with_tensors
from ..trace.run import ROOT, Key
from ..trace.tracer import Call
from .positions import Positions

Receive = Callable[[torch.Tensor], torch.Tensor]  # takes a gradient, and gives the one to pass on
Receivers = dict[int, tuple[torch.Tensor, Receive]]  # by the tensor's id
Place = tuple[Key, Literal["input", "output"], Path]


class _HookNode(torch.autograd.Function):
    """Puts a tensor behind a new node of the graph, whose backward passes through `receive`.

    It also returns a copy of `token`, the anchor. With the token among the inputs and the anchor
    among the roots of the backward pass, every node is reached, also where the model has cut the
    graph. The gradient there is zero.
    """

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, token: torch.Tensor, receive: Receive) -> Any:
        ctx.receive = receive
        return tensor.data, token.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor, _: torch.Tensor) -> Any:
        return ctx.receive(gradient), None, None


class GradientHooks:
    """Hooks the gradients of one run's calls, as the `Backward` that a `Runner` takes.

    A subclass chooses the tensors, in `on_inputs` and `on_outputs`. After `run`, `gradient_of`
    gives the gradient of each parameter.
    """

    def __init__(self) -> None:
        self._of_parameters: dict[int, torch.Tensor | None] = {}
        # What else gets a gradient, as from a closure or in an object: its values, and that.
        self.others: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._inputs: list[torch.Tensor] = []
        self._token = torch.zeros((), device=HOST, requires_grad=True)
        self._anchors: list[torch.Tensor] = []
        self._unreached: list[tuple[torch.Tensor, Receive]] = []
        self._aliases: dict[Call, list[tuple[torch.Tensor, torch.Tensor, Any]]] = {}

    def on_inputs(self, call: Call) -> Receivers:
        """Returns the inputs of the call to hook, each with what receives its gradient."""
        raise NotImplementedError

    def on_outputs(self, call: Call, leaves: list[TensorLeaf]) -> Receivers:
        """Returns the outputs among `leaves` to hook, each with what receives its gradient."""
        raise NotImplementedError

    def gradient_of(self, parameter: torch.Tensor) -> torch.Tensor:
        """Gives a parameter's gradient as a dense tensor, which is zero if none arrived."""
        gradient = self._of_parameters.get(id(parameter))
        return torch.zeros_like(parameter) if gradient is None else gradient.to_dense()

    def _hooked(self, receivers: Receivers) -> dict[int, torch.Tensor]:
        """Returns the hooked alias of each tensor, by the tensor's id.

        Under no_grad there is none.
        """
        if not torch.is_grad_enabled():
            self._unreached += receivers.values()
            return {}
        aliases = {}
        for key, (tensor, receive) in receivers.items():
            aliases[key], anchor = _HookNode.apply(tensor, self._token, receive)
            self._anchors.append(anchor)
        return aliases

    def prepared(self, inputs: Inputs) -> Inputs:
        """Makes the model's first input require grad, unless it holds integers or another does."""
        tensors = [x.tensor for x in input_leaves(*inputs)[0]]
        if tensors and not (is_integer(tensors[0].dtype) or any(x.requires_grad for x in tensors)):
            tensors[0].requires_grad_()
        self._inputs = leaves_under(tensors)
        return inputs

    def entered(self, call: Call, inputs: Inputs) -> Inputs:
        """Returns the inputs of a call, with hooked aliases in place of its tensors."""
        receivers = self.on_inputs(call)
        aliases = self._hooked(receivers)
        self._aliases[call] = [(receivers[key][0], x, x.grad_fn) for key, x in aliases.items()]

        def is_cache(value: Any) -> bool:
            return is_long(value) and all(value is not x for x in inputs)

        hooked: Inputs = with_tensors(inputs, aliases, is_cache)
        return hooked

    def left(self, call: Call, output: Any) -> Any:
        """Returns the output of a call, with hooked aliases in place of its tensors."""
        leaves = [x for x in output_leaves(output, call.is_cache) if x.is_readable]
        items = [x for x in leaves if x.kind == "item"]
        aliases = self._hooked(self.on_outputs(call, items or (leaves if call.key == ROOT else [])))
        if call.key == ROOT:
            return output
        for original, alias, node in self._aliases.pop(call):
            if alias.grad_fn is not node:  # changed in place, and the caller may go on with it
                original.copy_(aliases.get(id(alias), alias))
        return with_tensors(output, aliases, call.is_cache)

    def run(self, model: nn.Module) -> None:
        """Makes the backward pass with `autograd.grad`, which writes to no `.grad`."""
        for tensor, receive in self._unreached:
            receive(torch.zeros_like(tensor))
        parameters = [x for x in model.parameters() if x.requires_grad]
        known = {*map(id, (*parameters, *self._inputs, self._token))}
        others = [x for x in leaves_under(self._anchors) if id(x) not in known]
        if self._anchors:
            leaves = [*others, *parameters, self._token]
            # The way to one of `others` may lead through a graph that is the user's.
            found = torch.autograd.grad(
                self._anchors, leaves, None, bool(others), allow_unused=True
            )
            self._of_parameters = dict(zip(map(id, leaves), found, strict=True))
        self.others = [(x.detach().clone(), self.gradient_of(x)) for x in others]
        self._anchors.clear()


class ReferenceGradients(GradientHooks):
    """Keeps a copy of every gradient, by its place.

    Random ones flow in at the model's `outputs`.
    """

    def __init__(self, outputs: set[Path], positions: Positions) -> None:
        super().__init__()
        self.gradients: dict[Place, torch.Tensor] = {}
        self._outputs, self._positions = outputs, positions
        self._generator = torch.Generator().manual_seed(0)

    def _receivers(self, call: Call, side: Any, leaves: list[TensorLeaf]) -> Receivers:
        places: dict[int, list[Place]] = {}
        for leaf in leaves:
            places.setdefault(id(leaf.tensor), []).append((call.key, side, leaf.path))
        return {
            id(x.tensor): (x.tensor, partial(self._receive, places[id(x.tensor)]))
            for x in leaves
            if x.tensor.requires_grad
        }

    def on_inputs(self, call: Call) -> Receivers:
        return self._receivers(call, "input", call.inputs)

    def on_outputs(self, call: Call, leaves: list[TensorLeaf]) -> Receivers:
        leaves = [x for x in leaves if call.key != ROOT or x.path in self._outputs]
        return self._receivers(call, "output", leaves)

    def _receive(self, places: list[Any], gradient: torch.Tensor) -> torch.Tensor:
        if places[0][:2] == (ROOT, "output"):
            dtype = wide_dtype(gradient.dtype)
            values = torch.randn(
                gradient.shape, generator=self._generator, dtype=dtype, device=HOST
            )
            mask = self._positions.at(ROOT, places[0][2]).mask_for(gradient.shape)
            if mask is not None:
                values *= mask.to(HOST)
            gradient = onto(gradient.device, values).to(gradient.dtype)
        self.gradients.update(dict.fromkeys(places, gradient.clone()))
        return gradient


class NoisyGradients(ReferenceGradients):
    """Keeps each gradient, and passes on that of the `first` pass, moved as by rounding."""

    def __init__(self, first: ReferenceGradients, moved: Receive) -> None:
        super().__init__(first._outputs, first._positions)
        self.gradients, self._first, self._moved = dict(first.gradients), first, moved

    def _receive(self, places: list[Any], gradient: torch.Tensor) -> torch.Tensor:
        before = self._first.gradients.get(places[0])
        if before is None or before.shape != gradient.shape:
            return gradient
        self.gradients.update(dict.fromkeys(places, gradient.clone()))
        return self._moved(before).to(gradient.dtype, copy=True)
