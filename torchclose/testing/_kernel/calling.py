"""One call of the kernel or the reference, forward and backward, on copies of the arguments."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..._core.arrays import as_tensor, is_array
from ..._core.dtypes import is_integer
from ..._core.memory import has_plain_memory, same_bits, strided
from ..._core.trees import Path, replaced
from ..._running.arguments import Alias, is_several, leaf_name, outputs_of, whole_walk
from ..._running.state import State, restoring
from ..._running.watch import storage_of
from ..._running.wider import Widened
from ..._torch.compiled import run_uncompiled
from ..._torch.modes import Handler, intercepted, run_plainly, written_by

__tracebackhide__ = True


class TensorSlot(NamedTuple):
    """A tensor that goes into a call or comes out of it."""

    kind: str  # "argument", "parameter", "output", or "incoming" for an output's gradient
    path: Path
    is_gradient: bool = False

    def __str__(self) -> str:
        if self.kind == "incoming":
            return f"the incoming gradient of {self.path[0]}"
        name = leaf_name(self.kind, self.path)
        return f"the gradient of {name}" if self.is_gradient else name


Tensors = dict[TensorSlot, torch.Tensor]
# Makes the copy of a tensor that a call gets.
Placer = Callable[[TensorSlot, torch.Tensor], torch.Tensor]


class Raised(Exception):
    """Tells the user's errors from ours."""

    def __init__(self, error: Exception, in_backward: bool) -> None:
        self.error, self.in_backward = error, in_backward


@dataclass
class KernelRun:
    results: Tensors = field(default_factory=dict)
    forms: dict[TensorSlot, str] = field(default_factory=dict)  # of every output, tensor or not
    is_several: bool = False
    differentiable: list[TensorSlot] = field(default_factory=list)
    changed: list[TensorSlot] = field(default_factory=list)
    written: list[TensorSlot] = field(default_factory=list)  # perhaps with the same values
    overruns: dict[str, str] = field(default_factory=dict)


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


def _values(tensor: torch.Tensor) -> torch.Tensor:
    return strided(tensor.dequantize() if tensor.is_quantized else tensor)


def _is_unchanged(copy: torch.Tensor, source: torch.Tensor) -> bool:
    return same_bits(_values(copy.detach()), _values(source.detach()))


def _watched(work: Callable[[], Any], in_backward: bool) -> Any:
    try:
        return work()
    except Exception as error:
        raise Raised(error, in_backward) from None


class Caller:
    """Every call starts from the same generators, buffers and flags, which `state` holds."""

    def __init__(
        self, state: State, arguments: dict[int | str, Any], mutates: Sequence[Any]
    ) -> None:
        self._state, self._arguments, self._mutates = state, arguments, mutates
        leaves = whole_walk(arguments, "`args` and `kwargs`").tensors()
        for path, tensor, _ in leaves:
            if tensor.is_meta:
                raise TypeError(
                    f"torchclose: expected {leaf_name('argument', path)} to have data, but got a "
                    "meta tensor"
                )
        # A tensor that is given twice is one tensor in each call too.
        slots = {id(x.value): TensorSlot("argument", x.path) for x in reversed(leaves)}
        self.given: Tensors = {slots[id(x.value)]: x.value for x in leaves}
        self.writable = {slots[id(x.value)] for x in leaves if x.path[0] in mutates}
        self.incoming: Tensors = {}  # there is no backward pass without any

    @property
    def inputs(self) -> Tensors:
        return self.given | self.incoming

    def call(
        self,
        function: Callable[..., Any],
        name: str,
        parameters: Tensors,
        place: Placer,
        values: Mapping[TensorSlot, torch.Tensor],
        handler: Handler | None = None,
    ) -> KernelRun:
        """With `values` in the place of some inputs."""
        self._state.rewind()
        sources = {slot: values.get(slot, x).detach() for slot, x in self.inputs.items()}
        copies = {slot: place(slot, x) for slot, x in sources.items()}
        passed = {slot: self._argument(slot, copies[slot]) for slot in self.given}
        new = {id(self.given[slot]): x for slot, x in passed.items()}
        arguments = replaced(self._arguments, new, "`args` and `kwargs`")
        args = [x for key, x in arguments.items() if isinstance(key, int)]
        kwargs = {key: x for key, x in arguments.items() if isinstance(key, str)}
        widened = handler if isinstance(handler, Widened) else None

        def kept(tensor: torch.Tensor) -> torch.Tensor:
            tensor = _values(tensor.detach())
            return (widened.widen(tensor) if widened else tensor).clone()  # type: ignore[no-any-return]

        written: set[int] = set()

        def noting(func: Any, args: Any, kwargs: Any) -> Any:
            written.update(map(storage_of, written_by(func, args, kwargs)))
            return (handler or run_plainly)(func, args, kwargs)

        def watched(work: Callable[[], Any], in_backward: bool) -> Any:
            def run(state: State) -> Any:
                if widened:
                    run_uncompiled(state.on_restore)
                return intercepted(noting, lambda: _watched(work, in_backward))

            return restoring(run)

        result = watched(lambda: function(*args, **kwargs), False)
        leaves = outputs_of(result, name).leaves
        outputs = {TensorSlot("output", leaf.path): _as_tensor(leaf.value) for leaf in leaves}
        run = KernelRun(
            forms={slot: _form(x) for slot, x in outputs.items()}, is_several=is_several(result)
        )
        roots = {slot: x for slot, x in outputs.items() if isinstance(x, torch.Tensor)}
        roots |= {slot: x for slot, x in passed.items() if slot in self.writable}
        run.results = {slot: kept(x) for slot, x in roots.items()}
        run.differentiable = [slot for slot, x in roots.items() if x.requires_grad]
        pairs = [(roots.get(slot.path[0]), copies[slot]) for slot in self.incoming]
        pairs = [(_values(x), g) for x, g in pairs if x is not None and x.requires_grad]
        if pairs:
            wanted = {slot: copies[slot] for slot in self.given if copies[slot].requires_grad}
            wanted |= parameters
            if widened:
                widened.keeps_casts = True
            ends, incoming = zip(*pairs, strict=True)
            starts = list(wanted.values())
            found = watched(
                lambda: torch.autograd.grad(ends, starts, incoming, allow_unused=True), True
            )
            for (slot, x), gradient in zip(wanted.items(), found, strict=True):
                gradient = torch.zeros_like(x) if gradient is None else gradient
                run.results[slot._replace(is_gradient=True)] = kept(gradient)
        if not widened:
            now = copies | passed | roots
            if pairs and not self.writable:  # the caller still holds what the forward returned
                sources |= {slot: run.results[slot] for slot in roots}
            run.changed = [slot for slot, x in sources.items() if not _is_unchanged(now[slot], x)]
            run.written = [slot for slot in self.writable if storage_of(passed[slot]) in written]
        return run

    def _argument(self, slot: TensorSlot, copy: torch.Tensor) -> torch.Tensor:
        given = self.given[slot]
        copy.requires_grad_(given.requires_grad)
        if has_plain_memory(copy):
            copy = Alias.apply(copy, lambda data: data)  # type: ignore[no-untyped-call]
            vars(copy).update(vars(given))
        return copy


def incoming_gradients(results: Tensors) -> Tensors:
    """Random, of both signs, and with all the bits that their dtypes have."""
    generator, gradients = torch.Generator().manual_seed(0), {}
    for slot, result in results.items():
        if not is_integer(result.dtype):
            parts = torch.randn(
                *result.shape, 2, generator=generator, dtype=torch.float64, device="cpu"
            )
            values = torch.view_as_complex(parts) if result.is_complex() else parts[..., 0]
            gradient = values.to(result.dtype).contiguous().to(result.device)
            gradients[TensorSlot("incoming", (slot,))] = gradient
    return gradients
