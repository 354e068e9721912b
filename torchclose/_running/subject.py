"""A user's function that is called many times, each time from the same start."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from .._core.memory import has_plain_memory, same_bits, strided
from .._core.trees import Attribute, Path, Walk
from .._torch.compiled import run_uncompiled
from .._torch.graph import leaves_under
from .._torch.modes import Handler, can_intercept, intercepted, run_plainly
from .arguments import Alias, CallArguments, with_plain_paths
from .state import State, restoring
from .surroundings import Surroundings
from .watch import Watch, storage_of

__tracebackhide__ = True

_R = TypeVar("_R")
_GRAD = Attribute("grad")


class Subject:
    """Whatever a call changes comes back at `rewind`, and at the latest when `state` is restored.

    That covers the arguments, the function's surroundings, every tensor that an operator touches,
    the flags and the generators. With `parameters=False`, a parameter is copied only when an
    operator is about to write to it, since a model may fill most of the memory.

    A typical use:

        subject.rewind()
        call = subject.call(subject.arguments.copies(lambda path, data: data.clone()))
        call.result, call.changed_arguments(), call.gradients(outputs, incoming, leaves)
    """

    def __init__(
        self,
        state: State,
        function: Callable[..., Any],
        arguments: CallArguments,
        parameters: bool = True,
    ) -> None:
        self.function, self.arguments, self._parameters = function, arguments, parameters
        self._surroundings = Surroundings(function)
        self._start, self._since_start = State(), State()
        state.on_restore(self._start.restore)
        state.on_restore(self._since_start.restore)
        self._start.save_tree(arguments.tree, arguments.name, parameters)
        self._surroundings.save(self._start, parameters)
        # Autocast would keep its cast of a weight that has changed since.
        self._start.on_restore(torch.clear_autocast_cache)
        # The tensors that the function's code names, as they are before any call.
        self.named = self._surroundings.tensors()
        self._start.save_generators(x.device for x in self.named.values())
        self.watch = self._new_watch()
        self._is_settled = False

    def _new_watch(self) -> Watch:
        saved = [*self.named.values(), *self.arguments.tensors.values()]
        saved = [x for x in saved if self._parameters or not isinstance(x, torch.nn.Parameter)]
        return Watch(self._since_start, filter(storage_of, saved), self._parameters)

    def rewind(self) -> None:
        """Undoes all calls so far. Until `settle`, `watch` then starts a new account."""
        if self._is_settled:
            self._since_start.rewind()
            self._start.rewind()
        else:
            self._since_start.restore()
            self._start.rewind()
            self.watch = self._new_watch()

    def settle(self) -> None:
        """Stops watching, which costs time, where all further calls repeat the last one.

        `watch` keeps its account, and what that call touched comes back at each `rewind`.
        """
        self._is_settled = True

    def freeze(self, tensor: Any) -> None:
        """Keeps a tensor from requiring grad until the next `rewind`."""
        self._since_start.save_tensor(tensor, values=False)
        tensor.requires_grad_(False)

    def named_now(self) -> dict[Path, torch.Tensor]:
        """Returns the tensors that the function's code names, as the calls have left them."""
        return self._surroundings.tensors()

    def note_given(self, tensors: Iterable[torch.Tensor]) -> None:
        """Tells `watch` that these tensors were made for a call, and need not come back."""
        if not self._is_settled:
            self.watch.note_given(tensors)

    def watched(self, work: Callable[[], _R], handler: Handler | None, eager: bool = False) -> _R:
        """Runs some of the user's code. With `eager`, compiled functions show their operators."""

        def run(state: State) -> _R:
            if eager:
                run_uncompiled(state.on_restore)
            if self._is_settled or not (handler or can_intercept()):
                return intercepted(handler, work) if handler else work()  # type: ignore[no-any-return]
            self.watch.inner = handler or run_plainly
            return intercepted(self.watch, work)  # type: ignore[no-any-return]

        return work() if self._is_settled and not (handler or eager) else restoring(run)

    def call(
        self,
        tensors: Mapping[Path, torch.Tensor],
        handler: Handler | None = None,
        eager: bool = False,
    ) -> "SubjectCall":
        """Makes one forward pass, with `tensors` in the place of those among the arguments.

        Its operators go to `handler`. With `eager`, compiled functions run as written.
        """
        return SubjectCall(self, tensors, handler, eager)


class SubjectCall:
    """One forward pass. What it left in the arguments must be read before the next `rewind`.

    Attributes:
        passed: What the function got for each of `tensors`. One that requires grad is an alias of
            it, so that the function may work in place on a leaf.
        tree: The arguments by position and keyword, as the function left them.
        result: What the function returned.
    """

    def __init__(
        self,
        subject: Subject,
        tensors: Mapping[Path, torch.Tensor],
        handler: Handler | None,
        eager: bool,
    ) -> None:
        self._subject, self._handler, self._eager = subject, handler, eager
        self._grads: dict[Path, torch.Tensor] = {}
        self.passed = {path: self._passed(path, x) for path, x in tensors.items()}
        self.tree = subject.arguments.with_tensors(self.passed)
        subject.note_given(self.passed.values())
        args = [x for key, x in self.tree.items() if isinstance(key, int)]
        kwargs = {key: x for key, x in self.tree.items() if isinstance(key, str)}
        # Calls it on the same objects, as they are by then, and returns the result.
        self.repeat = lambda: subject.function(*args, **kwargs)
        self.result = subject.watched(self.repeat, handler, eager)

    def _passed(self, path: Path, tensor: torch.Tensor) -> torch.Tensor:
        if not has_plain_memory(tensor):
            return tensor
        passed: torch.Tensor = Alias.apply(tensor, lambda data: data)  # type: ignore[no-untyped-call]
        given = self._subject.arguments.tensors[path]
        vars(passed).update(vars(given))
        if given.is_leaf and given.grad is not None:  # an optimizer reads it
            passed.grad = given.grad.to(passed.device, passed.dtype, copy=True)
            self._grads[path] = given.grad
        return passed

    def arguments_now(self) -> dict[Path, Any]:
        """Returns every leaf of the arguments by its path, those that the call put there too."""
        leaves = Walk(self.tree, self._subject.arguments.name).leaves
        now = {x.path: x.value for x in with_plain_paths(leaves, self.passed.values())}
        return now | {(*path, _GRAD): self.passed[path].grad for path in self._grads}

    def changed_arguments(self, before: Mapping[Path, torch.Tensor]) -> set[Path]:
        """The leaves that the call added, removed, replaced or changed.

        `before` has the values that the tensors had when they were passed.
        """
        arguments, now = self._subject.arguments, self.arguments_now()
        paths = {id(x): path for path, x in arguments.tensors.items()}
        changed = now.keys() ^ {leaf.path for leaf in arguments.leaves}
        for path, grad in self._grads.items():
            if (left := now[(*path, _GRAD)]) is not None and has_same_values(left, grad.to(left)):
                changed.remove((*path, _GRAD))
        for path, given, _ in (x for x in arguments.leaves if x.path in now):
            if id(given) not in paths:
                is_same = now[path] is given or _is_same_number(now[path], given)
            elif now[path] is not self.passed[paths[id(given)]]:
                is_same = False
            else:  # a tensor that is given twice has changed once
                is_same = path not in before or has_same_values(now[path], before[path])
            changed |= set() if is_same else {path}
        return changed

    def other_leaves(self, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the leaves under these outputs that are no arguments: parameters, mostly."""
        own = {id(leaf) for leaf in leaves_under(self.passed.values())}
        return [leaf for leaf in leaves_under(outputs) if id(leaf) not in own]

    def gradients(
        self,
        outputs: Sequence[torch.Tensor],
        incoming: Sequence[torch.Tensor],
        leaves: Sequence[torch.Tensor],
        keeps_graph: bool = False,
        handler: Handler | None = None,
    ) -> Sequence[torch.Tensor | None]:
        """Returns autograd's gradient of each leaf, or None for an unused one. No `.grad` changes.

        The operators go to `handler` if one is given, and else to that of the forward pass.
        """
        subject = self._subject
        subject.note_given(incoming)
        # The history of a tensor from outside is the user's, and not ours to free. Compiled code
        # may forbid keeping a graph, so it is kept only then.
        keeps = keeps_graph or any(
            x.grad_fn and subject.watch.has_used(x)
            for x in (*subject.named.values(), *subject.watch.outside)
        )
        return subject.watched(
            lambda: torch.autograd.grad(outputs, leaves, incoming, keeps, allow_unused=True),
            handler or self._handler,
            self._eager,
        )


def _is_same_number(a: Any, b: Any) -> bool:
    return type(a) is type(b) and isinstance(a, int | float | str) and bool(a == b)


def has_same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors, in any layouts, hold the same values to the bit."""
    return same_bits(strided(a.detach()), strided(b.detach()))
