"""Runs a model on its own copy of the inputs, with or without hooks, and leaves no trace."""

import copy
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from .error import cast
from .names import Site
from .progress import Progress
from .state import preserved
from .tracer import Tracer
from .tree import Leaf, contents, is_plain, output_leaves

Inputs = tuple[Sequence[Any], dict[str, Any]]


def _inputs_for(model: nn.Module, inputs: Inputs) -> Inputs:
    """A deep copy, since models write to their inputs and append to caches."""
    weights = [*model.parameters(), *model.buffers()]
    dtype = next((x.dtype for x in weights if x.is_floating_point() and x.itemsize > 1), None)
    found = contents(inputs)
    copies: dict[int, Any] = {id(x): x for x in found if isinstance(x, nn.Module)}
    tensors = [x for x in found if isinstance(x, torch.Tensor)]
    for tensor in tensors:
        twin = tensor.detach().clone()
        # One that is kept apart from the first, as lengths on the CPU are, stays there.
        if weights and tensor.device == tensors[0].device:
            twin = twin.to(weights[0].device)
        if dtype and twin.is_floating_point():
            twin = cast(twin, dtype) if is_plain(twin) else twin.to(dtype)
        copies[id(tensor)] = twin.requires_grad_(tensor.requires_grad)
    try:
        return copy.deepcopy(inputs, copies)
    except TypeError as error:
        raise TypeError(
            f"torchclose: expected `args` and `kwargs` that can be copied for each run: {error}"
        ) from error


def _expose_layers(undo: ExitStack) -> None:
    """Compiled code and nn.Transformer's fast path do not call modules one by one."""
    undo.callback(
        torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
    )
    torch.backends.mha.set_fastpath_enabled(False)
    if "torch._dynamo" in sys.modules:  # else nothing is compiled, and the import takes seconds
        undo.enter_context(torch.compiler.set_stance("force_eager"))


class Runner:
    def __init__(
        self, model: nn.Module, sites: list[Site], inputs: Inputs, progress: Progress
    ) -> None:
        self.model, self.sites = model, sites
        self._inputs, self._progress = inputs, progress

    def alone(self, label: str) -> list[Leaf]:
        """A copy of the output, which may lie in buffers that are about to be restored."""
        self._progress.text = label
        with torch.no_grad(), preserved(self.model):
            args, kwargs = _inputs_for(self.model, self._inputs)
            leaves = output_leaves(self.model(*args, **kwargs))
            return [x._replace(tensor=x.tensor.detach().clone()) for x in leaves]

    def trace(self, tracer: Tracer, label: str, total: int | None = None) -> None:
        def leave(site: Site, _module: nn.Module, _args: Any, output: Any) -> Any:
            self._progress.text = f"{label}, layer {tracer.started}" + f" of {total}" * bool(total)
            return tracer.leave(site, output)

        def enter(site: Site, _module: nn.Module, args: Any, kwargs: Any) -> None:
            tracer.enter(site, args, kwargs)

        self._progress.text = label
        root, *inner = self.sites
        with torch.no_grad(), preserved(self.model), ExitStack() as undo:
            _expose_layers(undo)
            undo.callback(tracer.close)
            for site in inner:
                if not isinstance(module := site.module, torch.jit.ScriptModule):
                    # Outside the module's own hooks, which are part of what it computes.
                    before = partial(enter, site)
                    undo.enter_context(
                        module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
                    )
                    undo.enter_context(module.register_forward_hook(partial(leave, site)))
            args, kwargs = _inputs_for(self.model, self._inputs)
            tracer.enter(root, args, kwargs)
            tracer.leave(root, self.model(*args, **kwargs))
