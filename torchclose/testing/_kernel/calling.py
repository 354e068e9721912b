"""One call of the kernel or the reference, forward and backward, with all its results by name."""

import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from ..._core.arrays import as_tensor, is_array
from ..._core.dtypes import is_integer
from ..._core.judge.noise import for_arithmetic
from ..._core.memory import has_plain_memory, overlaps_itself, share_memory, strided, write
from ..._core.trees import Path
from ..._running.arguments import CallArguments, is_several, leaf_name, outputs_of
from ..._running.subject import Subject, SubjectCall, has_same_values
from ..._running.wider import Widened
from ..._torch.compiled import Recompilations, is_recompile_limit
from ..._torch.modes import Handler
from .errors import DeviceFailed, is_of_the_device
from .terms import KernelRun, OtherCall, Raised, SlotKind, Stage, Tensors, TensorSlot, Variation

__tracebackhide__ = True

_R = TypeVar("_R")
# Makes the copy of an input that a call gets.
Placer = Callable[[TensorSlot, torch.Tensor], torch.Tensor]


def parameter_names(function: Any) -> list[str]:
    """Returns the names of a function's positional parameters, as far as its signature tells."""
    owner = getattr(function, "__self__", None)
    is_apply = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
    if is_apply or isinstance(function, torch.nn.Module):
        function = (owner if is_apply else function).forward  # type: ignore[union-attr]
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    names = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
    takes_context = is_apply and owner.setup_context is torch.autograd.Function.setup_context  # type: ignore[union-attr]
    return names[takes_context:]


def _once(tensor: torch.Tensor) -> tuple[slice, ...]:
    """Returns the index that leaves out what an expanded tensor repeats."""
    return tuple(slice(None if step else 1) for step in tensor.stride())


class KernelInputs:
    """The tensors that both functions get: the arguments, and the incoming gradients."""

    def __init__(self, arguments: CallArguments, names: Sequence[str]) -> None:
        self.arguments, self._names = arguments, dict(enumerate(names))
        self.given: Tensors = {self.slot(path): x for path, x in arguments.tensors.items()}
        self.incoming: Tensors = {}  # there is no backward pass without any
        for slot, tensor in self.given.items():
            if tensor.is_meta:
                raise TypeError(f"torchclose: expected {slot} to have data, but got a meta tensor")

    def slot(self, path: Path) -> TensorSlot:
        named = (self._names.get(path[0], path[0]), *path[1:])
        return TensorSlot(SlotKind.ARGUMENT, path, leaf_name("argument", named))

    def all(self) -> Tensors:
        return self.given | self.incoming

    def variable(self) -> Tensors:
        """Returns the inputs that can get other values or strides with no effect on the rest."""
        tied = {path for overlap in self.arguments.overlaps for path in overlap.members}
        return {
            slot: x.detach()
            for slot, x in self.all().items()
            if has_plain_memory(x) and x.numel() and slot.path not in tied
            if not overlaps_itself(x.detach()[_once(x)])
        }

    def values_in(self, variation: Variation) -> Tensors:
        """Returns the values of all inputs under a variation. Expanded inputs stay expanded."""
        values = {slot: x.detach() for slot, x in self.all().items()}
        for slot, new in variation.values.items():
            values[slot] = new[_once(values[slot])].expand(new.shape)
        return values

    def other_values(self) -> Tensors:
        """Returns inputs for another call: in the same domain, but different in every sum."""
        others = {}
        for slot, tensor in self.variable().items():
            if not is_integer(tensor.dtype):
                wide = for_arithmetic(tensor)
                others[slot] = (wide.flip(list(range(wide.dim()))) / 2).to(tensor.dtype)
        # Beside real numbers, integers are likely to be indices and offsets, which have rules.
        matrices = {slot: x for slot, x in self.variable().items() if x.dim() > 1}
        return others or {slot: x.flip(0, 1) for slot, x in matrices.items()}

    def make_incoming(self, results: Tensors) -> None:
        """Gives each of these results a random incoming gradient, which is the same every time."""
        generator = torch.Generator().manual_seed(0)
        for slot, result in results.items():
            dtype = torch.complex128 if result.is_complex() else torch.float64
            values = torch.randn(result.shape, generator=generator, dtype=dtype, device="cpu")
            self.incoming[slot.incoming()] = values.to(result.dtype).to(result.device)


class HeldPlace(NamedTuple):
    """Where one function keeps a tensor that is no argument."""

    path: Path  # empty if its code has no name for it
    tensor: torch.Tensor | None  # before the calls; None if a call makes it
    # To the shape of the reference's counterpart.
    aligned: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor


def _as_tensor(value: Any) -> Any:
    if isinstance(value, numbers.Complex):
        return torch.tensor(value, device="cpu")
    return as_tensor(value) if is_array(value) else value


def _form(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        shape = "nested" if value.is_nested else f"of shape {list(value.shape)}"
        return f"{str(value.dtype).removeprefix('torch.')} {shape} on {value.device}"
    is_plain = value is None or isinstance(value, str | torch.dtype | torch.device)
    return repr(value) if is_plain else f"a {type(value).__name__}"


def _at(stage: Stage, work: Callable[[], _R]) -> _R:
    try:
        return work()
    except Exception as error:
        if is_of_the_device(error) or is_recompile_limit(error):
            raise
        raise Raised(error.error if isinstance(error, Raised) else error, stage) from None


@dataclass
class Callee:
    """The kernel or the reference. Each run starts from the state that the user gave.

    Beside its outputs and the gradients of its arguments, a run reports the arguments in `left`
    and `left_by_backward`, the tensors in `held`, and the gradients of `leaves`.
    """

    name: str
    subject: Subject
    inputs: KernelInputs
    recompilations: Recompilations
    left: list[TensorSlot] = field(default_factory=list)
    left_by_backward: list[TensorSlot] = field(default_factory=list)
    held: dict[TensorSlot, HeldPlace] = field(default_factory=dict)
    leaves: dict[TensorSlot, HeldPlace] = field(default_factory=dict)

    def run(
        self,
        variation: Variation,
        place: Placer,
        handler: Handler | None = None,
        eager: bool = False,
        observe: Callable[[SubjectCall, Tensors], None] | None = None,
    ) -> KernelRun:
        """Runs the forward and the backward under a variation, and undoes their effects.

        `place` makes the copy of each input, and `handler` sees each operator. With `eager`, a
        compiled function runs uncompiled. `observe` gets the call and its outputs before the
        effects are undone. An error of the function is raised as `Raised`, and one of the device as
        `DeviceFailed`.
        """
        self.recompilations.allow()
        try:
            run = _Running(self, variation, place, handler, eager).complete(observe)
        except Exception as error:
            if is_of_the_device(error):
                raise DeviceFailed(error, variation) from error
            self.subject.rewind()
            if not (is_recompile_limit(error) and self.recompilations.forget_new()):
                raise
            return self.run(variation, place, handler, eager, observe)
        self.subject.rewind()
        return run


class _Forward(NamedTuple):
    """One forward pass, with the copies of the inputs that it got and what it returned."""

    call: SubjectCall
    copies: Tensors  # of the arguments and the incoming gradients
    values: Tensors  # that the copies had
    outputs: dict[TensorSlot, Any]

    def tensors(self) -> Tensors:
        return {slot: x for slot, x in self.outputs.items() if isinstance(x, torch.Tensor)}


class _Running:
    """The steps of `Callee.run`."""

    def __init__(
        self,
        side: Callee,
        variation: Variation,
        place: Placer,
        handler: Handler | None,
        eager: bool,
    ) -> None:
        self._side, self._inputs, self._variation = side, side.inputs, variation
        self._place, self._handler, self._eager = place, handler, eager
        self._widened = handler if isinstance(handler, Widened) else None

    def _kept(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = strided(tensor.detach())
        return (self._widened.widen(tensor) if self._widened else tensor).clone()  # type: ignore[no-any-return]

    def _forward(self, new: Mapping[TensorSlot, torch.Tensor]) -> _Forward:
        inputs = self._inputs
        by_path = inputs.arguments.copies(lambda path, x: self._place(inputs.slot(path), x))
        copies = {slot: by_path[slot.path] for slot in inputs.given}
        copies |= {slot: self._place(slot, x) for slot, x in inputs.incoming.items()}
        values = inputs.values_in(Variation(values=new))
        for slot in new:
            write(copies[slot], values[slot])
        for slot, given in inputs.given.items():
            copies[slot].requires_grad_(given.requires_grad and slot != self._variation.frozen)
        if self._widened:
            self._widened.keeps_casts = False
        subject = self._side.subject
        call = _at(Stage.FORWARD, lambda: subject.call(by_path, self._handler, self._eager))
        outputs = {
            TensorSlot(SlotKind.OUTPUT, path, leaf_name("output", path)): _as_tensor(value)
            for path, value, _ in outputs_of(call.result, self._side.name).leaves
        }
        if any(isinstance(x, torch.Tensor) and x.is_cpu for x in outputs.values()):
            _wait_for_copies(copies)
        return _Forward(call, copies, values, outputs)

    def _left(self, forward: _Forward, by_backward: bool = False) -> dict[TensorSlot, Any]:
        slots = self._side.left_by_backward if by_backward else self._side.left
        now = forward.call.arguments_now() if slots else {}
        return {x: _as_tensor(now[x.path]) for x in slots if x.path in now}

    def _backward(self, forward: _Forward) -> Tensors:
        """Runs the backward, and returns each leaf's gradient. One that autograd lacks is zeros."""
        roots, copies = forward.outputs | self._left(forward) | self._held(), forward.copies
        pairs = [
            (root, copies[slot])
            for slot in self._inputs.incoming
            if isinstance(root := roots.get(slot.path[0]), torch.Tensor) and root.requires_grad
        ]
        places = {slot: HeldPlace((), copies[slot]) for slot in self._inputs.given}
        places |= self._side.leaves
        leaves = {
            slot: x.tensor
            for slot, x in places.items()
            if self._inputs.incoming and x.tensor is not None and x.tensor.requires_grad
        }
        found: Sequence[torch.Tensor | None] = [None] * len(leaves)
        if pairs and leaves:
            if self._widened:
                self._widened.keeps_casts = True
            ends, incoming = [strided(x) for x, _ in pairs], [g for _, g in pairs]
            starts = list(leaves.values())
            found = _at(Stage.BACKWARD, lambda: forward.call.gradients(ends, incoming, starts))
        return {
            slot.gradient(): places[slot].aligned(torch.zeros_like(x) if g is None else g)
            for (slot, x), g in zip(leaves.items(), found, strict=True)
        }

    def _note(self, run: KernelRun, values: dict[TensorSlot, Any]) -> None:
        run.forms |= {slot: _form(x) for slot, x in values.items()}
        for slot, value in values.items():
            if isinstance(value, torch.Tensor):
                run.results[slot] = self._kept(value)
                run.differentiable += [slot] if value.requires_grad else []

    def _held(self) -> Tensors:
        named = self._side.subject.named_now() if self._side.held else {}
        now = {slot: named.get(x.path, x.tensor) for slot, x in self._side.held.items()}
        return {slot: self._side.held[slot].aligned(x) for slot, x in now.items() if x is not None}

    def _note_effects(self, run: KernelRun, forward: _Forward) -> None:
        call, inputs = forward.call, self._inputs
        before = {slot.path: forward.values[slot] for slot in inputs.given}
        changed = call.changed_arguments(before)
        run.changed = [inputs.slot(path) for path in sorted(changed, key=str)]
        leaves = call.arguments_now() if changed else {}
        run.replaced = [
            x for x in run.changed if leaves.get(x.path) is not call.passed.get(x.path, x)
        ]
        watch = self._side.subject.watch
        run.written = [slot for slot in inputs.given if watch.has_written(call.passed[slot.path])]
        now = {slot: (forward.copies[slot], forward.values[slot]) for slot in inputs.incoming}
        earlier = {slot: forward.copies[slot] for slot in inputs.given}
        kept = {x: y for x, y in self._left(forward).items() if x in run.replaced} | self._held()
        for slot, output in forward.tensors().items():
            run.aliases[slot] = [other for other, x in earlier.items() if share_memory(output, x)]
            earlier[slot] = output
            if inputs.incoming and not run.aliases[slot]:
                now[slot] = output, run.results[slot]
        for slot, value in kept.items():  # a cache may keep a tensor, or a copy of it
            if isinstance(value, torch.Tensor):
                others = ((other, x) for other, x in earlier.items() if other != slot)
                run.aliases[slot] = [other for other, x in others if share_memory(value, x)]
        run.changed += [slot for slot, pair in now.items() if not has_same_values(*pair)]

    def complete(self, observe: Callable[[SubjectCall, Tensors], None] | None) -> KernelRun:
        variation, other = self._variation, None
        if variation.frozen and (leaf := self._side.leaves.get(variation.frozen)):
            self._side.subject.freeze(leaf.tensor)
        if variation.other_call is OtherCall.BEFORE:
            others = self._inputs.other_values()
            _at(Stage.OTHER_CALL, lambda: self._backward(self._forward(others)))
        forward = self._forward(variation.values)
        run = KernelRun(is_several=is_several(forward.call.result))
        if variation.other_call is OtherCall.BETWEEN and not _is_from_a_graph(forward.tensors()):
            other = _at(Stage.OTHER_CALL, lambda: self._forward(self._inputs.other_values()))
        self._note(run, forward.outputs | self._left(forward))
        gradients = self._backward(forward)
        if other:
            _at(Stage.OTHER_CALL, lambda: self._backward(other))
        run.results |= {slot: self._kept(x) for slot, x in gradients.items()}
        self._note(run, self._held() | self._left(forward, by_backward=True))
        if not self._eager:  # no wider or noisy run is asked what it changed
            self._note_effects(run, forward)
        if observe:
            observe(forward.call, forward.tensors())
        return run


def _is_from_a_graph(outputs: Tensors) -> bool:
    """An output in the pool of a CUDA graph lasts until the next call, as PyTorch documents."""
    places = [x.data_ptr() for x in outputs.values() if x.is_cuda and has_plain_memory(x)]
    return any(
        0 <= place - segment["address"] < segment["total_size"]
        for segment in (torch.cuda.memory_snapshot() if places else ())
        if any(segment["segment_pool_id"])
        for place in places
    )


def _wait_for_copies(inputs: Tensors) -> None:
    """An output on the host may be a non-blocking copy that has not arrived."""
    for device in {x.device for x in inputs.values() if x.is_cuda}:
        torch.cuda.synchronize(device)
