"""`fn` as a map between flat float64 vectors, run as it is or in more precision."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from ..._core.devices import device_for, device_with_float64
from ..._core.dtypes import is_integer
from ..._core.indexing import unravel
from ..._core.memory import has_plain_memory, overlaps_itself, same_bits, strided
from ..._core.precision import computing_precision, precision_of
from ..._core.trees import Path
from ..._running.arguments import Alias, leaf_name, outputs_of
from ..._running.state import State
from ..._running.subject import Subject, SubjectCall
from ..._running.watch import storage_of
from ..._running.wider import Widened, Widening, record_draws
from ..._torch.compiled import Recompilations
from ..._torch.graph import (
    convolves,
    cut_history,
    dtypes_into,
    nodes_under,
    shared_edges,
)
from ..._torch.modes import Handler
from . import refusals
from .backward import BackwardPasses, Gradients
from .inputs import (
    Input,
    SharedMemory,
    as_real,
    flattened,
    found_inputs,
    given_inputs,
    held_name,
    unflattened,
)
from .replay import BatchedReplay, require_agreement

__tracebackhide__ = True


def _same(value: Any) -> Any:
    return value


def _side_by_side(parts: list[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _returned(result: Any) -> dict[str, torch.Tensor]:
    """Returns the floating-point tensors in a call's result, by their names in messages."""
    if isinstance(result, torch.Tensor) and not vars(result):  # most calls, and quicker
        tensors = {"output 0": result}
    else:
        tensors = {leaf_name("output", x.path): x.value for x in outputs_of(result, "fn").tensors()}
    return {name: strided(x) for name, x in tensors.items() if not is_integer(x.dtype)}


def _with_history(named: Iterable[tuple[str, Any]]) -> dict[str, torch.Tensor]:
    """Keeps the tensors that have a history, but for the arguments as they were passed."""
    return {
        f"{name} after the call": x
        for name, x in named
        if isinstance(x, torch.Tensor) and x.grad_fn
        if x.grad_fn.name() != f"{Alias.__name__}Backward"
    }


class Function:
    """The user's function as a map from the checked tensors to one flat float64 vector.

    Each call starts from the same inputs, buffers and random numbers, which `state` restores at the
    end. Making a Function calls `fn` twice, to find its outputs and the other tensors that get a
    gradient. A `widening` of None runs `fn` as it is.

    Attributes:
        checked: The tensors whose gradients are checked, those among the arguments first.
        points: The flat values of each of those.
        centre: The outputs where no input has moved.
        sizes: The number of real elements in each output tensor.
        written: The names of the outputs that `fn` leaves in its arguments or elsewhere.
        keeps_state: Whether `fn` keeps a tensor from one call to the next.
        device: Where the flat vectors lie, which is the host if `own_device` has no float64.
        precision: That of the coarsest dtype among the inputs, the outputs and the graph.
    """

    def __init__(self, state: State, fn: Callable[..., Any], inputs: list[Any]) -> None:
        self.arguments, self.checked = given_inputs(state, inputs)
        self._compilations = Recompilations(state.on_restore)
        self._subject = Subject(state, fn, self.arguments)
        self._checked_values = State()  # of the checked tensors that the subject may not know
        state.on_restore(self._checked_values.restore)
        for entry in (x for x in self.checked if not has_plain_memory(x.tensor)):
            self._checked_values.save_tensor(entry.memory)
        call = self._first_calls(state)
        self._shared_memory = SharedMemory(self.checked)
        # A backward may touch more than the forward did.
        self._backward(call, None, keeps_graph=False).gradients(torch.ones_like(self.centre)[None])
        watch = self._subject.watch
        held = watch.used.union(map(storage_of, self.arguments.tensors.values()))
        is_rebound = any(
            x is not self._subject.named.get(k) for k, x in self._subject.named_now().items()
        )
        self._subject.settle()
        self._rewind()
        named = {id(x) for x in self._subject.named.values() if has_plain_memory(x)}
        for entry in (x for x in self.checked if x.path is None and id(x.tensor) not in named):
            self._checked_values.save_tensor(entry.memory)
        self.points = {entry: self.flat(entry.memory) for entry in self.checked}
        self._writes = bool(self.written or watch.written & held)
        self.keeps_state = self._writes or is_rebound

    def _first_calls(self, state: State, may_start_over: bool = True) -> SubjectCall:
        """Two calls show the outputs and the other inputs. Returns the second."""
        before = *self._subject.named.values(), *self.arguments.tensors.values()
        old_histories = {x.grad_fn for x in before}
        call = self._call()
        # A rewind takes the history from a buffer that was written to, but not from its clone.
        earlier = {
            k: x.clone() for k, x in (_returned(call.result) | self._left_behind(call)).items()
        }
        self._rewind()
        if may_start_over and self._subject.named_now().keys() != self._subject.named.keys():
            # A lazy module has made its parameters. Only now can its model be saved.
            self._subject = Subject(state, self._subject.function, self.arguments)
            return self._first_calls(state, may_start_over=False)
        call = self._call()
        self.written: list[str] = []
        known = set(map(id, _returned(call.result).values()))
        for name, x in self._left_behind(call).items():
            # No later call would write to a place that changes from call to call.
            if name in earlier and id(x) not in known and x.grad_fn not in old_histories:
                known.add(id(x))
                self.written.append(name)
        results = self._results(call)
        self._find_other_inputs(state, list(results.values()), list(earlier.values()))
        self._describe(results)
        return call

    def _find_other_inputs(
        self, state: State, results: list[torch.Tensor], earlier: list[torch.Tensor]
    ) -> None:
        """Adds to `checked` the parameters in use, and all that two calls' graphs share."""
        subject, fn = self._subject, self._subject.function
        named = subject.named_now() | subject.named
        # A gradient that is lost altogether leaves no trace in the graph.
        parameters = [x for x in named.values() if storage_of(x) in subject.watch.used]
        parameters += [*subject.watch.outside]
        parameters += fn.parameters() if isinstance(fn, torch.nn.Module) else ()
        parameters = [
            x
            for x in parameters
            if isinstance(x, torch.nn.Parameter) and x.requires_grad and x.numel()
        ]
        sources = shared_edges(results, earlier)
        found = found_inputs(sources, parameters, self.checked, named, subject.watch.outside)
        if found is None:
            raise refusals.refusal("a tensor that `fn` uses", refusals.NOT_FOUND)
        # Steps in a stand-in may reach `fn` through its argument alone.
        used = {id(getattr(node, "variable", None)) for node, _ in sources}
        self.unused_stand_ins = [
            x
            for x in self.checked
            if x.shape.numel() and not (x.original.requires_grad or id(x.tensor) in used)
        ]
        self.checked += found
        if not self.checked:
            raise ValueError(
                "torchclose: expected a floating-point tensor among `inputs`, but got none"
            )
        self._keeps_graph = any(node.next_functions for node, _ in sources)
        for entry in self.checked:
            if overlaps_itself(entry.memory):
                raise refusals.refusal(entry.name, refusals.EXPANDED)
            if entry.tensor.grad_fn:  # a step in what it was computed from does not move it
                cut_history(entry.tensor, state.on_restore)

    def _describe(self, results: dict[str, torch.Tensor]) -> None:
        """Chooses the outputs among a call's results, and notes their sizes and precision."""
        if not results:
            raise ValueError(
                "torchclose: expected `fn` to return a floating-point tensor, but got none"
            )
        # Statistics beside a result are left out. Without any gradient, all must be constant.
        # What `fn` keeps on the side, such as a normalized weight, excuses no detached result.
        returned = [x for name, x in results.items() if name not in self.written]
        self.has_graph = any(x.requires_grad for x in returned or results.values())
        self._outputs = {
            name: x.detach() for name, x in results.items() if x.requires_grad or not self.has_graph
        }
        self.sizes = [as_real(output).numel() for output in self._outputs.values()]
        tensors = [*(x.tensor for x in self.checked), *self._outputs.values()]
        self.own_device = device_for(*tensors)
        self.device = device_with_float64(self.own_device)
        self.centre = self._joined(self._outputs.values())
        nodes = nodes_under(results.values())
        self.precision = precision_of(*{x.dtype for x in tensors} | dtypes_into(nodes))
        # What rounding to expect, which TF32 makes coarser.
        self.rounding = computing_precision(self.precision.dtype, self.own_device, convolves(nodes))

    def _rewind(self) -> None:
        self._subject.rewind()
        self._checked_values.rewind()

    def flat(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a copy of the tensor's real elements, as a float64 vector on `device`."""
        return as_real(tensor.detach()).to(self.device).to(torch.float64, copy=True).reshape(-1)

    def _joined(self, tensors: Iterable[torch.Tensor]) -> torch.Tensor:
        return _side_by_side([self.flat(x) for x in tensors])

    def _call(self, handler: Handler | None = None, make: Any = None) -> SubjectCall:
        """Calls `fn` with `make` applied to each argument's data, and eagerly under a handler."""
        tensors: dict[Path, torch.Tensor] = {
            path: x if has_plain_memory(x) and not make else Alias.apply(x, make or _same)
            for path, x in self.arguments.tensors.items()
            if has_plain_memory(x) or x.requires_grad
        }
        self._compilations.allow()
        return self._subject.call(tensors, handler, eager=handler is not None)

    def _left_behind(self, call: SubjectCall) -> dict[str, torch.Tensor]:
        """Returns the tensors with a history that a call left in its arguments or surroundings."""
        given = ((leaf_name("input", path), x) for path, x in call.arguments_now().items())
        held = ((held_name(path), x) for path, x in self._subject.named_now().items())
        return _with_history([*given, *held])

    def _results(self, call: SubjectCall) -> dict[str, torch.Tensor]:
        left = self._left_behind(call) if self.written else {}
        return _returned(call.result) | {name: strided(left[name]) for name in self.written}

    @cached_property
    def _draws(self) -> list[torch.Tensor]:
        draws: list[torch.Tensor] = []
        self._rewind()
        self._call(partial(record_draws, draws))
        return draws

    def _start(self, widening: Widening | None) -> Widened | None:
        """Rewinds, and returns the mode in which the next call is to run."""
        mode = Widened(widening.dtype, self._draws, widening.grid) if widening else None
        self._rewind()
        return mode

    def _run(
        self, widening: Widening | None, mode: Widened | None, replay: BatchedReplay | None = None
    ) -> SubjectCall:
        widen = mode.widen if mode and widening and widening.of_arguments else None
        return self._call(replay or mode, widen)

    def _values_in(self, results: dict[str, torch.Tensor], mode: Widened | None) -> torch.Tensor:
        outputs = (results[name] for name in self._outputs)
        return self._joined((mode.widen(x.detach()) for x in outputs) if mode else outputs)

    def values(
        self,
        widening: Widening | None,
        moved: tuple[Input, torch.Tensor] | None = None,
        narrow_are_nan: bool = False,
    ) -> torch.Tensor:
        """Rewinds, calls `fn` and returns the outputs.

        `moved` gives one input other values. `narrow_are_nan` puts NaN in the narrow inputs, which
        shows if `fn` reads past their wide copies.
        """
        mode = self._start(widening)
        widen = mode.widen if mode else _same
        if moved:
            memory = widen(moved[0].memory)
            memory.copy_(unflattened(moved[1], memory))
        for entry in self.checked if narrow_are_nan else ():
            if widen(entry.memory) is not entry.memory:
                entry.memory.fill_(torch.nan)
        return self._values_in(self._results(self._run(widening, mode)), mode)

    def replayed(
        self, widening: Widening | None, entry: Input, probes: Sequence[torch.Tensor]
    ) -> tuple[Callable[[torch.Tensor], torch.Tensor], int]:
        """Returns a map from rows of an input's values to rows of outputs, and its most rows.

        The map makes all its calls at once, and has given the outputs of plain calls for the rows
        of each of the `probes`. If that cannot be, it raises, as the map may.
        """
        mode = self._start(widening)
        memory = mode.widen(entry.memory) if mode else entry.memory
        replay = BatchedReplay(entry.memory, mode)
        results = self._results(replay.record(partial(self._run, widening, mode, replay)))
        outputs = [results[name] for name in self._outputs]

        def values(points: torch.Tensor) -> torch.Tensor:
            stacks = replay.run(outputs, unflattened(points, memory))
            return _side_by_side([flattened(x, self.device) for x in stacks])

        replays = values(torch.cat(list(probes))).split([len(points) for points in probes])
        for points, replayed in zip(probes, replays, strict=True):
            plain = torch.stack([self.values(widening, (entry, point)) for point in points])
            for parts in zip(
                replayed.split(self.sizes, 1), plain.split(self.sizes, 1), strict=True
            ):
                require_agreement(*parts)
        return values, replay.batch_size

    def repeated(
        self, widening: Widening | None, entry: Input, probe: torch.Tensor
    ) -> Callable[[slice, torch.Tensor], torch.Tensor]:
        """Returns a function that steps an input's elements with no rewind between the calls.

        It takes a slice of the elements and a row of new values for each, and gives the outputs
        in a row for each value. No other call may come before its last use. This raises unless a
        call at `probe` gives the same bits after another call as after a rewind.
        """
        if self._writes or not has_plain_memory(entry.tensor) or entry.memory.is_conj():
            raise RuntimeError("a call needs a rewind")
        after_rewind = self.values(widening, (entry, probe))
        mode = self._start(widening)
        call, widen = self._run(widening, mode), mode.widen if mode else _same
        memory = widen(entry.memory)

        def repeat() -> list[torch.Tensor]:
            torch.clear_autocast_cache()
            result = self._subject.watched(call.repeat, mode, eager=True) if mode else call.repeat()
            results = _returned(result)
            return [widen(results[name].detach()).clone() for name in self._outputs]

        def values(elements: slice, moved: torch.Tensor) -> torch.Tensor:
            real, outputs = as_real(memory), []
            centres = self.points[entry][elements].tolist()
            for i, (row, centre) in enumerate(zip(moved.tolist(), centres, strict=True)):
                index = unravel(elements.start + i, entry.shape)
                for value in row:
                    real[index] = value
                    outputs.append(repeat())
                real[index] = centre
            stacks = (torch.stack(x) for x in zip(*outputs, strict=True))
            return _side_by_side([flattened(x, self.device) for x in stacks])

        memory.copy_(unflattened(probe, memory))
        if not same_bits(self._joined(repeat()), after_rewind):
            raise RuntimeError("a call depends on the one before")
        memory.copy_(unflattened(self.points[entry], memory))
        return values

    def _backward(
        self, call: SubjectCall, mode: Widened | None, keeps_graph: bool
    ) -> BackwardPasses:
        results = self._results(call)
        outputs = [results[name] for name in self._outputs]
        keeps_graph = keeps_graph or self._keeps_graph
        return BackwardPasses(call, mode, outputs, self.checked, self._shared_memory, keeps_graph)

    def backward(self, widening: Widening | None, keeps_graph: bool = False) -> BackwardPasses:
        """Calls `fn`, and returns its backward, which makes only one pass unless `keeps_graph`."""
        mode = self._start(widening)
        return self._backward(self._run(widening, mode), mode, keeps_graph)

    def gradients_of_two_calls(self, weights: torch.Tensor) -> list[Gradients]:
        """Returns the gradients of two calls and their backward passes, with no rewind between.

        The list is empty if what `fn` keeps changes the outputs too, so that the gradient may well
        change.
        """
        self._rewind()
        outputs, gradients = [], []
        for _ in range(2):
            call = self._call()
            outputs.append(self._values_in(self._results(call), None))
            gradients.append(self._backward(call, None, keeps_graph=False).gradients(weights))
        return gradients if same_bits(*outputs) else []

    def representable(self, weights: torch.Tensor) -> torch.Tensor:
        """Returns a weight for each output element, rounded to that output's dtype."""
        parts = zip(weights.split_with_sizes(self.sizes), self._outputs.values(), strict=True)
        return _side_by_side([part.to(output.dtype.to_real()).double() for part, output in parts])

    def name_output(self, flat: int) -> str:
        """Returns a name such as `element (0, 2) of output 1` for an index into the outputs."""
        for (name, output), size in zip(self._outputs.items(), self.sizes, strict=True):
            if flat < size:
                shape = as_real(output).shape
                return f"element {unravel(flat, shape)} of {name}" if shape else name
            flat -= size
        raise IndexError(flat)
