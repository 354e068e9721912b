"""`fn` as a map between flat float64 vectors, run as it is or in more precision."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..._core.indexing import unravel
from ..._torch.precision import (
    Grid,
    RecordedDraws,
    Widened,
    coarsest,
    dtypes_into,
    matmul_dtype,
    nodes_under,
)
from ..._torch.stored import values_at
from .inputs import Input, Inputs, as_real, is_differentiable, shaped_like

__tracebackhide__ = True


@dataclass(frozen=True)
class Widening:
    dtype: torch.dtype
    # Kernels outside PyTorch's dispatcher need wide arguments, and checks of dtypes narrow ones.
    of_arguments: bool
    draws: list[torch.Tensor] = field(default_factory=list)
    grid: Grid | None = None

    def mode(self) -> Widened:
        return Widened(self.dtype, self.draws, self.grid)


def _strided(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_nested:
        return torch.cat([part.reshape(-1) for part in tensor.unbind()])
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return as_real(tensor.detach()).to(torch.float64, copy=True).reshape(-1)


class Function:
    def __init__(self, fn: Callable[..., Any], inputs: Inputs) -> None:
        self._fn, self.inputs = fn, inputs
        with self._isolated():
            outputs = self._call(None, None)
            if not outputs:
                raise ValueError(
                    "torchclose: expected `fn` to return a floating-point tensor, but got none"
                )
            # Statistics beside a result are left out. Without any gradient, all must be constant.
            self.has_graph = any(output.requires_grad for output in outputs)
            self._kept = [i for i, x in enumerate(outputs) if x.requires_grad == self.has_graph]
            self._outputs = [outputs[i].detach() for i in self._kept]
            self.device = self._outputs[0].device
            self.centre = self._joined(outputs, None)
        nodes = nodes_under(outputs)
        with self._isolated():
            # What two calls share is the user's, and not ours to free. Compiled code may forbid
            # keeping a graph, so it is kept only then.
            shared = nodes & nodes_under(self._call(None, None))
            self._keeps_graph = any(node.next_functions for node in shared)
        dtypes = {x.dtype for x in (*self._outputs, *(x.tensor for x in inputs.checked))}
        self.dtype = coarsest(dtypes | dtypes_into(nodes))
        # What rounding to expect, which TF32 makes coarser.
        self.rounding = self.dtype
        if self.dtype == torch.float32:
            self.rounding = matmul_dtype(self.device)
        self._sizes = [as_real(output).numel() for output in self._outputs]

    @contextmanager
    def _isolated(self, traced: bool = False) -> Iterator[None]:
        """Each call sees the same random numbers, and leaves the inputs as they were."""
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(devices=gpus))
            stack.callback(self.inputs.restore)
            # Autocast would keep its cast of a weight from before a step.
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            if traced and "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    def _call(
        self, mode: AbstractContextManager[Any] | None, make: Callable[[Any], Any] | None
    ) -> list[torch.Tensor]:
        arguments = self.inputs.arguments(make or (lambda data: data))
        with mode or nullcontext():
            return [_strided(x) for x in tree_leaves(self._fn(*arguments)) if is_differentiable(x)]

    def _run(self, widening: Widening | None, mode: Widened | None) -> list[torch.Tensor]:
        return self._call(mode, mode.widen if mode and widening and widening.of_arguments else None)

    def _joined(self, outputs: list[torch.Tensor], mode: Widened | None) -> torch.Tensor:
        kept = [outputs[i].detach() for i in self._kept]
        return torch.cat([_flat(mode.widen(x) if mode else x).to(self.device) for x in kept])

    @cached_property
    def draws(self) -> list[torch.Tensor]:
        recorded = RecordedDraws()
        with self._isolated(traced=True):
            self._call(recorded, None)
        return recorded.draws

    def values(
        self, widening: Widening | None, moved: tuple[Input, torch.Tensor] | None = None
    ) -> torch.Tensor:
        """The outputs, with other values in one input if `moved` has them."""
        mode = widening.mode() if widening else None
        with self._isolated(traced=bool(mode)):
            if moved:
                entry, values = moved
                memory = mode.widen(entry.memory) if mode else entry.memory
                memory.copy_(shaped_like(memory, values))
            return self._joined(self._run(widening, mode), mode)

    def values_without_inputs(self, widening: Widening) -> torch.Tensor:
        """With NaN in the narrow inputs, which shows if anything reads past their wide copies."""
        mode = widening.mode()
        with self._isolated(traced=True):
            for entry in self.inputs.checked:
                if mode.widen(entry.memory) is not entry.memory:
                    entry.memory.fill_(torch.nan)
            return self._joined(self._run(widening, mode), mode)

    def gradients(
        self, widening: Widening | None, weights: torch.Tensor, of: list[torch.Tensor]
    ) -> list[torch.Tensor | None]:
        """Autograd's, of the weighted sum of the outputs.

        Each has a forward pass of its own, because a backward may overwrite what that saved.
        """
        mode = widening.mode() if widening else None
        with self._isolated(traced=bool(mode)):
            outputs = self._run(widening, mode)
            used, cotangents = [], []
            for i, part in zip(self._kept, weights.split(self._sizes), strict=True):
                if outputs[i].requires_grad and part.any():
                    used.append(outputs[i])
                    cotangents.append(shaped_like(outputs[i], part).to(outputs[i], copy=True))
            if not used:
                return [None] * len(of)
            if mode:
                mode.keeps_casts = True
            with mode or nullcontext():
                found = torch.autograd.grad(
                    used, of, cotangents, retain_graph=self._keeps_graph, allow_unused=True
                )
            return [
                None if x is None else _flat(values_at(mode.widen(x) if mode else x, tensor))
                for x, tensor in zip(found, of, strict=True)
            ]

    def representable(self, weights: torch.Tensor) -> torch.Tensor:
        """Rounded to the dtypes of their outputs."""
        parts = zip(weights.split(self._sizes), self._outputs, strict=True)
        return torch.cat([part.to(output.dtype.to_real()).double() for part, output in parts])

    def name_output(self, flat: int) -> str:
        position = 0
        while flat >= self._sizes[position]:
            flat -= self._sizes[position]
            position += 1
        shape = as_real(self._outputs[position]).shape
        name = f"output {self._kept[position]}"
        return f"element {unravel(flat, shape)} of {name}" if shape else name
