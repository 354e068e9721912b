"""The backward passes through one call of `fn`."""

from collections.abc import Callable, Sequence

import torch

from ..._running.subject import SubjectCall
from ..._running.wider import Widened
from ..._torch.modes import Handler
from ..._torch.stored import values_at
from .inputs import Input, SharedMemory, as_real, flattened, unflattened
from .replay import BatchedReplay, require_agreement

__tracebackhide__ = True

# For each input, a float64 matrix with a flat gradient in each row.
Gradients = list[torch.Tensor]


class BackwardPasses:
    """Gives autograd's gradients of weighted sums of a call's outputs.

    The weights are a float64 matrix, with a row for each sum and a column for each real element
    of the outputs. A gradient that autograd does not give is zero.

    Args:
        call: The forward pass, which must be the latest since a rewind.
        mode: The more precise mode that the call ran in, if any.
        outputs: Those of the call's results that are checked.
        inputs: The tensors whose gradients are taken.
        shared_memory: Tells which of the inputs overlap.
        keeps_graph: Whether the graph outlives a pass, as it must for more than one.
    """

    def __init__(
        self,
        call: SubjectCall,
        mode: Widened | None,
        outputs: list[torch.Tensor],
        inputs: list[Input],
        shared_memory: SharedMemory,
        keeps_graph: bool,
    ) -> None:
        self._call, self._mode, self._outputs, self._inputs = call, mode, outputs, inputs
        self._shared_memory, self._keeps_graph = shared_memory, keeps_graph
        self._leaves = [x.tensor for x in inputs]

    def _one_pass(
        self,
        outputs: Sequence[torch.Tensor],
        incoming: Sequence[torch.Tensor],
        handler: Handler | None = None,
    ) -> Sequence[torch.Tensor | None]:
        if self._mode:
            self._mode.keeps_casts = True
        gradients = self._call.gradients(
            outputs, incoming, self._leaves, self._keeps_graph, handler
        )
        if self._mode:
            self._mode.keeps_casts = False
        return gradients

    def gradients(self, weights: torch.Tensor) -> Gradients:
        """Makes one pass for each row. An output whose weights are zero takes no part in it."""
        parts = weights.split_with_sizes([as_real(x).numel() for x in self._outputs], 1)
        outputs = [
            (output, unflattened(part, output).unbind(), part.any(1).tolist())
            for output, part in zip(self._outputs, parts, strict=True)
            if output.requires_grad
        ]
        stacks = [weights.new_zeros(len(weights), *x.shape) for x in self._inputs]
        for row in range(len(weights)):
            used = [(x, incoming[row].clone()) for x, incoming, is_used in outputs if is_used[row]]
            if not used:
                continue
            roots, incoming = zip(*used, strict=True)
            found = self._one_pass(roots, incoming)
            for stack, gradient, leaf in zip(stacks, found, self._leaves, strict=True):
                if gradient is not None:
                    wide = self._mode.widen(gradient) if self._mode else gradient
                    stack[row] = as_real(values_at(wide, leaf).detach()).to(stack.device)
        return self._shared_memory.totals([flattened(x, weights.device) for x in stacks])

    def replayed(
        self, recorded: torch.Tensor, probes: torch.Tensor
    ) -> Callable[[torch.Tensor], Gradients]:
        """Returns a stand-in for `gradients` that makes many passes at once.

        It repeats the pass for the `recorded` row of weights, and has given the gradients of plain
        passes for that row and the `probes`. If that cannot be, it raises, as the stand-in may.
        """
        if len(self._outputs) > 1:
            raise RuntimeError("other operators run for each output")
        (output,) = self._outputs
        incoming = unflattened(recorded[0], output).clone()
        replay = BatchedReplay(incoming, self._mode)
        recording = replay.record(lambda: self._one_pass([output], [incoming], replay))
        found = zip(recording, self._inputs, strict=True)
        results = [torch.zeros_like(entry.memory) if x is None else x for x, entry in found]

        def gradients(weights: torch.Tensor) -> Gradients:
            batches = unflattened(weights, output).split(max(replay.batch_size, 1))
            parts = zip(*(replay.run(results, batch) for batch in batches), strict=True)
            stacks = [flattened(torch.cat(of_input), weights.device) for of_input in parts]
            return self._shared_memory.totals(stacks)

        probes = torch.cat([recorded, probes])
        for replayed, plain in zip(gradients(probes), self.gradients(probes), strict=True):
            if plain.numel():
                require_agreement(replayed, plain)
        return gradients
