"""Runs a model on its own copy of the inputs, with or without hooks, and leaves no trace."""

import copy
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from ..._core.dtypes import is_integer
from ..._running.arguments import CallArguments
from ..._running.state import State, restoring
from ..._running.subject import Subject, SubjectCall
from ..._torch.compiled import Recompilations
from ..._torch.modes import Handler, run_plainly
from ..names import named_modules
from ..tensors import is_same
from .inputs import InputCopier, Inputs
from .leaves import TensorLeaf, model_leaves, plain_path
from .progress import Progress
from .tracer import Call, Substitution, Tracer
from .widening import ExactWeight, Float32Run


class Backward(Protocol):
    """Follows a run with autograd on, and then makes the backward pass. See `GradientHooks`."""

    def prepared(self, inputs: Inputs) -> Inputs: ...
    def entered(self, call: Call, inputs: Inputs) -> Inputs: ...
    def left(self, call: Call, output: Any) -> Any: ...
    def run(self, model: nn.Module) -> None: ...


class _Hooks:
    """The forward hooks of one run, which report each call of a module to the tracer."""

    def __init__(self, tracer: Tracer, backward: Backward | None, show: Callable[[], None]) -> None:
        self._tracer, self._backward, self._show = tracer, backward, show
        # Other threads may use the model meanwhile, and their calls are no part of this run.
        self.thread: int | None = threading.get_ident()
        self._is_inside = False

    def handle(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs an operator. The tracer's handler gets the model's, and not those of the hooks."""
        handler = None if self._is_inside else self._tracer.wide or self._tracer.handler
        return (handler or run_plainly)(func, args, kwargs)

    def before(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self.thread:
            return None
        self._is_inside = True
        call = self._tracer.enter(name, module, args, kwargs)
        inputs = self._backward.entered(call, (args, kwargs)) if self._backward else (args, kwargs)
        self._is_inside = False
        return inputs

    def after(self, module: nn.Module, _args: Any, output: Any) -> Any:
        if threading.get_ident() != self.thread:
            return None
        self._show()
        self._is_inside = True
        call, output = self._tracer.leave(module, output)
        output = self._backward.left(call, output) if self._backward else output
        self._is_inside = False
        return output

    def attach(self, model: nn.Module) -> None:
        """Hooks each module inside the model, until the model's state is restored.

        A parametrization is part of its weight, and TorchScript takes no hooks, so those get none.
        """
        modules = named_modules(model)
        done = {id(model), id(modules[""])}
        for name, module in modules.items():
            is_hidden = isinstance(module, torch.jit.ScriptModule) or "parametrizations." in name
            if id(module) not in done and not is_hidden:
                done.add(id(module))
                # Outside the module's own hooks, which are part of what it computes.
                before = partial(self.before, name)
                module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
                module.register_forward_hook(self.after)


class OwnResults(NamedTuple):
    """What a model returns and writes in a run without hooks.

    The paths of `written` start with "args", "kwargs" or "state". A `detail` among those is a
    constant that the model has worked out again, which another model need not keep.
    """

    returned: list[TensorLeaf]
    written: list[TensorLeaf]


def _cloned(leaves: list[TensorLeaf]) -> list[TensorLeaf]:
    return [x._replace(tensor=x.tensor.detach().clone()) for x in leaves]


def _argument_leaves(tree: dict[int | str, Any]) -> list[TensorLeaf]:
    return [
        TensorLeaf(("kwargs" if isinstance(x.path[0], str) else "args", *x.path), x.tensor, "held")
        for x in model_leaves(tree)
    ]


class Runner:
    """Runs one model any number of times, until `state` is restored.

    Each run starts from the model as it was when the runner was made, on new copies of the inputs,
    and is undone afterwards. Call `alone` first: it finds the form in which the model takes its
    inputs.
    """

    def __init__(self, state: State, model: nn.Module, inputs: Inputs, progress: Progress) -> None:
        arguments = CallArguments(dict[int | str, Any]([*enumerate(inputs[0]), *inputs[1].items()]))
        self.model, self.copier, self._progress = model, InputCopier(model, arguments), progress
        self.arguments = arguments
        self._subject = Subject(state, model, arguments, parameters=False)
        self._recompilations = Recompilations(state.on_restore)
        self._widening: tuple[list[ExactWeight], torch.dtype] | None = None
        self.used: set[int] = set()  # the storages that the model's operators take, as of weights

    def in_float32(self, weights: list[ExactWeight], narrow: torch.dtype) -> "Runner":
        """Returns a runner of the same model whose traced runs are each a `Float32Run`."""
        widened = copy.copy(self)
        widened._widening = weights, narrow
        return widened

    def _call(
        self, state: State, function: Callable[..., Any], handler: Handler | None = None
    ) -> SubjectCall:
        """Calls `function` on new copies of the inputs.

        Compiled code calls no hooks, so a run with a handler is not compiled.
        """
        self._recompilations.allow()
        torch.set_grad_enabled(True)  # or an input that requires grad would arrive without
        state.set_attribute(self._subject, "function", function)
        return self._subject.call(self.copier.copies(bool(self._widening)), handler, bool(handler))

    def _held(self, call: SubjectCall, wide: Float32Run | None = None) -> list[TensorLeaf]:
        """Copies the tensors of the arguments and the model, but for parameters and new tables."""
        subject, leaves = self._subject, dict[int, TensorLeaf]()
        for path, tensor in subject.named_now().items():
            is_made = not subject.watch.depends_on_arguments(tensor)
            is_new = path not in subject.named or subject.named[path].shape != tensor.shape
            if not (isinstance(tensor, nn.Parameter) or (is_made and is_new)):
                kind: Any = "detail" if is_made and not is_integer(tensor.dtype) else "held"
                leaves.setdefault(
                    id(tensor), TensorLeaf(("state", *plain_path(path)), tensor, kind)
                )
        held = [x for x in (*_argument_leaves(call.tree), *leaves.values()) if x.is_readable]
        if wide:
            held = [x._replace(tensor=wide.values_of(x.tensor)) for x in held]
        return _cloned(held)

    def _run_alone(self, state: State) -> OwnResults:
        state.on_restore(self._subject.rewind)
        call = self._call(state, torch.no_grad()(self.model.__call__))
        self.used = set(self._subject.watch.used)
        return OwnResults(_cloned(model_leaves(call.result)), self._held(call))

    def _results(self) -> OwnResults:
        """Runs the model without hooks, and keeps of what it holds only what has changed."""
        returned, held = restoring(self._run_alone)
        given = self.arguments.with_tensors(self.copier.copies())
        before = {x.path: x.tensor for x in _argument_leaves(given)}
        before |= {("state", *plain_path(path)): x for path, x in self._subject.named.items()}
        written = [x for x in held if not (x.path in before and is_same(x.tensor, before[x.path]))]
        return OwnResults(returned, written)

    def alone(self, label: str) -> OwnResults:
        """Runs the model as its users do, with no hooks, and shows `label` as the progress."""
        self._progress.text = label
        return self.copier.run_in_accepted_form(self._results)

    def trace(
        self, tracer: Tracer, label: str, total: int = 0, backward: Backward | None = None
    ) -> list[TensorLeaf]:
        """Runs the model with hooks that report to `tracer`, and with `backward` differentiates it.

        After a run that substitutes outputs or is in float32, it returns copies of what the
        arguments and the model then hold. After any other it returns an empty list. `label` and
        `total`, the number of calls, are for the line of progress.
        """

        def show() -> None:
            self._progress.text = f"{label}, layer {tracer.started}" + f" of {total}" * bool(total)

        def traced(*args: Any, **kwargs: Any) -> None:
            torch.backends.mha.set_fastpath_enabled(False)  # it does not call modules one by one
            torch.set_grad_enabled(bool(backward))
            hooks.attach(self.model)
            inputs = backward.prepared((args, kwargs)) if backward else (args, kwargs)
            root = named_modules(self.model)[""]
            args, kwargs = hooks.before("", root, *inputs)
            hooks.after(root, args, self.model(*args, **kwargs))
            hooks.thread = None  # checkpointing calls modules again
            if backward:
                backward.run(self.model)

        def run(state: State) -> list[TensorLeaf]:
            state.on_restore(self._subject.rewind)
            if self._widening:
                tracer.wide = Float32Run(*self._widening, tracer.handler or run_plainly)
                tracer.wide.widen_weights(self.model, bool(backward))
            call = self._call(state, traced, hooks.handle)
            is_wanted = tracer.wide or isinstance(tracer, Substitution)
            return self._held(call, tracer.wide) if is_wanted else []

        self._progress.text, hooks = label, _Hooks(tracer, backward, show)
        return restoring(run)
