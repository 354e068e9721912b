"""`fn` as a map between flat float64 vectors, run as it is or in more precision."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch

from ..._core.devices import device_for, device_with_float64
from ..._core.dtypes import is_integer
from ..._core.indexing import unravel
from ..._core.memory import strided
from ..._core.precision import computing_precision, precision_of
from ..._running.arguments import CallArguments, leaf_name, outputs_of
from ..._running.state import State
from ..._running.subject import Subject
from ..._running.wider import Widened, Widening, record_draws
from ..._torch.graph import convolves, dtypes_into, nodes_under
from ..._torch.modes import Handler
from ..._torch.stored import values_at
from .inputs import Input, Inputs, as_real

__tracebackhide__ = True


def _same(value: Any) -> Any:
    return value


def _like(tensor: torch.Tensor, flat: torch.Tensor) -> torch.Tensor:
    """Undoes `Function.flat`. The cast comes first, for a device that has no float64."""
    values = torch.complex(flat[0::2], flat[1::2]) if tensor.is_complex() else flat
    return values.view(tensor.shape).to(tensor.dtype, copy=True).to(tensor.device)


class Function:
    """Each call starts from the same inputs, buffers and random numbers, which `state` holds."""

    def __init__(self, state: State, fn: Callable[..., Any], inputs: Inputs) -> None:
        self._fn, self.inputs = fn, inputs
        self._state = State()
        state.on_restore(self._state.restore)
        inputs.save(self._state)
        self._subject = Subject(state, fn, CallArguments({}))
        outputs = self._call(None, _same)
        if not outputs:
            raise ValueError(
                "torchclose: expected `fn` to return a floating-point tensor, but got none"
            )
        # Statistics beside a result are left out. Without any gradient, all must be constant.
        self.has_graph = any(x.requires_grad for x in outputs.values())
        self._outputs = {
            name: x.detach() for name, x in outputs.items() if x.requires_grad == self.has_graph
        }
        self.sizes = [as_real(output).numel() for output in self._outputs.values()]
        tensors = [*(x.tensor for x in inputs.checked), *self._outputs.values()]
        self.own_device = device_for(*tensors)
        self.device = device_with_float64(self.own_device)
        self.centre = torch.cat([self.flat(x) for x in self._outputs.values()])
        nodes = nodes_under(outputs.values())
        self._rewind()
        self.points = {entry: self.flat(entry.memory) for entry in inputs.checked}
        # What two calls share is the user's, and not ours to free. Compiled code may forbid
        # keeping a graph, so it is kept only then.
        self.shared_nodes = set(nodes).intersection(nodes_under(self._call(None, _same).values()))
        self._keeps_graph = any(node.next_functions for node in self.shared_nodes)
        self.precision = precision_of(*{x.dtype for x in tensors} | dtypes_into(nodes))
        # What rounding to expect, which TF32 makes coarser.
        self.rounding = computing_precision(self.precision.dtype, self.own_device, convolves(nodes))

    def _rewind(self) -> None:
        self._subject.rewind()
        self._state.rewind()

    def flat(self, tensor: torch.Tensor) -> torch.Tensor:
        return as_real(tensor.detach()).to(self.device).to(torch.float64, copy=True).reshape(-1)

    def _call(self, handler: Handler | None, make: Callable[[Any], Any]) -> dict[str, torch.Tensor]:
        arguments = self.inputs.arguments(make)

        def run() -> dict[str, torch.Tensor]:
            leaves = outputs_of(self._fn(*arguments), "fn").tensors()
            inexact = (leaf for leaf in leaves if not is_integer(leaf.value.dtype))
            return {leaf_name("output", x.path): strided(x.value) for x in inexact}

        return self._subject.watched(run, handler, eager=True)

    @cached_property
    def _draws(self) -> list[torch.Tensor]:
        draws: list[torch.Tensor] = []
        self._rewind()
        self._call(partial(record_draws, draws), _same)
        return draws

    def _start(self, widening: Widening | None) -> Widened | None:
        mode = Widened(widening.dtype, self._draws, widening.grid) if widening else None
        self._rewind()
        return mode

    def _run(self, widening: Widening | None, mode: Widened | None) -> list[torch.Tensor]:
        outputs = self._call(
            mode, mode.widen if mode and widening and widening.of_arguments else _same
        )
        return [outputs[name] for name in self._outputs]

    def values(
        self,
        widening: Widening | None,
        moved: tuple[Input, torch.Tensor] | None = None,
        spoils: bool = False,
    ) -> torch.Tensor:
        """The outputs, with other values in one input if `moved` has them.

        `spoils` puts NaN in the narrow inputs, which shows if `fn` reads past their wide copies.
        """
        mode = self._start(widening)
        widen = mode.widen if mode else _same
        if moved:
            memory = widen(moved[0].memory)
            memory.copy_(_like(memory, moved[1]))
        for entry in self.inputs.checked if spoils else ():
            if widen(entry.memory) is not entry.memory:
                entry.memory.fill_(torch.nan)
        return torch.cat([self.flat(widen(x.detach())) for x in self._run(widening, mode)])

    def gradients(
        self, widening: Widening | None, weights: torch.Tensor, of: list[torch.Tensor]
    ) -> list[torch.Tensor | None]:
        """Autograd's, of the weighted sum of the outputs.

        Each has a forward pass of its own, because a backward may overwrite what that saved.
        """
        mode = self._start(widening)
        pairs = zip(self._run(widening, mode), weights.split(self.sizes), strict=True)
        used = [(x, _like(x, part)) for x, part in pairs if x.requires_grad and part.any()]
        if not used:
            return [None] * len(of)
        if mode:
            mode.keeps_casts = True
        roots, incoming = zip(*used, strict=True)
        backward = partial(torch.autograd.grad, retain_graph=self._keeps_graph, allow_unused=True)
        found = self._subject.watched(lambda: backward(roots, of, incoming), mode, eager=True)
        return [
            None if x is None else self.flat(values_at(mode.widen(x) if mode else x, tensor))
            for x, tensor in zip(found, of, strict=True)
        ]

    def representable(self, weights: torch.Tensor) -> torch.Tensor:
        """Rounded to the dtypes of their outputs."""
        parts = zip(weights.split(self.sizes), self._outputs.values(), strict=True)
        return torch.cat([part.to(output.dtype.to_real()).double() for part, output in parts])

    def name_output(self, flat: int) -> str:
        for (name, output), size in zip(self._outputs.items(), self.sizes, strict=True):
            if flat < size:
                shape = as_real(output).shape
                return f"element {unravel(flat, shape)} of {name}" if shape else name
            flat -= size
        raise IndexError(flat)
