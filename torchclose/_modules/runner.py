"""Runs a model on its own copy of the inputs, with or without hooks, and leaves no trace."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from .._running.arguments import CallArguments
from .._running.state import State, restoring
from .._running.subject import Subject
from .._torch.compiled import run_uncompiled
from .inputs import Arguments, Inputs
from .leaves import TensorLeaf, model_leaves
from .names import named_modules
from .progress import Progress
from .tracer import Call, Tracer


class Backward(Protocol):
    """Follows a run with autograd on, and then makes the backward pass."""

    def prepared(self, inputs: Inputs) -> Inputs: ...
    def entered(self, call: Call, inputs: Inputs) -> Inputs: ...
    def left(self, call: Call, output: Any) -> Any: ...
    def run(self, model: nn.Module) -> None: ...


class _Hooks:
    def __init__(self, tracer: Tracer, backward: Backward | None, show: Callable[[], None]) -> None:
        self._tracer, self._backward, self._show = tracer, backward, show
        # Other threads may use the model meanwhile, and their calls are no part of this run.
        self.thread: int | None = threading.get_ident()

    def before(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self.thread:
            return None
        call = self._tracer.enter(name, module, args, kwargs)
        return self._backward.entered(call, (args, kwargs)) if self._backward else (args, kwargs)

    def after(self, module: nn.Module, _args: Any, output: Any) -> Any:
        if threading.get_ident() != self.thread:
            return None
        self._show()
        call, output = self._tracer.leave(module, output)
        return self._backward.left(call, output) if self._backward else output

    def attach(self, model: nn.Module) -> None:
        """They go when the model's state is restored."""
        modules = named_modules(model)
        done = {id(model), id(modules[""])}
        for name, module in modules.items():
            if id(module) not in done and not isinstance(module, torch.jit.ScriptModule):
                done.add(id(module))
                # Outside the module's own hooks, which are part of what it computes.
                before = partial(self.before, name)
                module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
                module.register_forward_hook(self.after)


class Runner:
    def __init__(self, state: State, model: nn.Module, inputs: Inputs, progress: Progress) -> None:
        """Each run starts from the model as it is now. It can run until `state` is restored."""
        self.model, self._progress = model, progress
        self._arguments = Arguments(model, inputs)
        self._on_host: set[int] = set()
        self._subject = Subject(state, model, CallArguments({}), parameters=False)
        self._generators = State()
        state.on_restore(self._generators.restore)
        self._generators.save_generators(self._arguments.devices)

    def _call(self, args: Any, kwargs: Any) -> Any:
        return self._subject.watched(lambda: self.model(*args, **kwargs), None)

    def _start(self, state: State) -> Inputs:
        state.on_restore(self._generators.rewind)
        state.on_restore(self._subject.rewind)
        torch.set_grad_enabled(False)
        return self._arguments.copied(self._on_host)

    def _run_alone(self, state: State) -> list[TensorLeaf]:
        args, kwargs = self._start(state)
        leaves = model_leaves(self._call(args, kwargs))
        # The output may lie in buffers that are about to be restored.
        return [x._replace(tensor=x.tensor.detach().clone()) for x in leaves]

    def alone(self, label: str) -> list[TensorLeaf]:
        """The first run: the model as its users run it."""
        self._progress.text = label
        errors = []
        for on_host in self._arguments.choices():
            self._on_host = on_host
            try:
                return restoring(self._run_alone)
            except (RuntimeError, TypeError) as error:
                errors.append(error)
        raise errors[0]

    def _run_traced(self, state: State, tracer: Tracer, hooks: _Hooks, backward: Any) -> None:
        inputs = self._start(state)
        state.on_restore(tracer.close)
        # Compiled code and nn.Transformer's fast path do not call modules one by one.
        run_uncompiled(state.on_restore)
        torch.backends.mha.set_fastpath_enabled(False)
        hooks.attach(self.model)
        if backward:
            torch.set_grad_enabled(True)
            inputs = backward.prepared(inputs)
        root = named_modules(self.model)[""]
        args, kwargs = hooks.before("", root, *inputs)
        hooks.after(root, args, self._call(args, kwargs))
        hooks.thread = None  # checkpointing calls modules again
        if backward:
            backward.run(self.model)

    def trace(
        self, tracer: Tracer, label: str, total: int = 0, backward: Backward | None = None
    ) -> None:
        def show() -> None:
            self._progress.text = f"{label}, layer {tracer.started}" + f" of {total}" * bool(total)

        self._progress.text = label
        restoring(self._run_traced, tracer, _Hooks(tracer, backward, show), backward)
