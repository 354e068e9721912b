"""What goes into a user's function and what comes out, for the checks that call one many times."""

import contextlib
import functools
import gc
import inspect
import io
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from .._core.state import State, has_plain_memory, restoring
from .._core.trees import Attribute, Path, Walk, path_name

__tracebackhide__ = True


def with_gradients(work: Callable[[State], None]) -> None:
    """As `restoring`, with autograd on."""

    def run(state: State) -> None:
        state.save_flags()
        # An interrupt may keep that context from ending, so it is entered only where needed.
        is_inferring = torch.is_inference_mode_enabled()
        with torch.inference_mode(False) if is_inferring else contextlib.nullcontext():
            torch.set_grad_enabled(True)
            restoring(work)

    restoring(run)


def _may_hide_a_tensor(value: Any) -> bool:
    """A lock or a stream cannot be entered either, and holds none."""
    inside = Walk([] if isinstance(value, io.IOBase) else gc.get_referents(value))
    return bool(inside.tensors() or inside.closed)


def whole_walk(tree: Any, name: str) -> Walk:
    """Refuses a tree in which a tensor could go unchecked."""
    walk = Walk(tree, name)
    for closed in walk.closed:
        if _may_hide_a_tensor(closed.value):
            raise TypeError(
                f"torchclose: expected {name} in containers that can be read, such as lists, "
                f"dicts and dataclasses, but got {closed.describe()}"
            )
    leaves = walk.tensors()
    known = {id(leaf.value) for leaf in leaves}
    hidden = [("the key of a dict", x) for x in walk.met.values()]
    for path, tensor, _ in (leaf for leaf in leaves if has_plain_memory(leaf.value)):
        hidden += [
            (f"an attribute of a tensor: {path_name((*path, Attribute(key)))}", x)
            for key, x in vars(tensor).items()
        ]
    for place, value in hidden:
        if isinstance(value, torch.Tensor) and value.requires_grad and id(value) not in known:
            raise TypeError(
                f"torchclose: expected each tensor that requires grad in {name} to be an item, "
                f"but got one as {place}"
            )
    return walk


def is_several(result: Any) -> bool:
    """A tuple or a list, with nothing beside its items."""
    return isinstance(result, tuple | list) and not getattr(result, "__dict__", None)


def outputs_of(result: Any, function: str) -> Walk:
    """A result that is no tuple or list counts as output 0."""
    results = list(result) if is_several(result) else [result]
    return whole_walk(results, f"the outputs of `{function}`")


def leaf_name(kind: str, path: Path) -> str:
    """Such as `output 0['loss']`."""
    return f"{kind} {path[0]!r}{path_name(path[1:])}"


def modules_of(function: Any) -> list[nn.Module]:
    """The modules that a function is, is bound to or names, whose buffers a call may change."""
    held = [function, getattr(function, "__self__", None)]
    if isinstance(function, functools.partial):
        held += [*modules_of(function.func), *function.args, *function.keywords.values()]
    with contextlib.suppress(TypeError, ValueError):  # it is no Python function
        names = inspect.getclosurevars(function)
        held += [*names.nonlocals.values(), *names.globals.values()]
    # A lazy module cannot be made lazy again.
    return [
        x
        for x in held
        if isinstance(x, nn.Module)
        and not any(map(nn.parameter.is_lazy, [*x.parameters(), *x.buffers()]))
    ]


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from a tensor's first in memory to its last."""
    return 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True)) if all(shape) else 0


def overlaps_itself(tensor: torch.Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return tensor.numel() > 0
        reach += stride * (size - 1)
    return False


def share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether the ranges of their addresses meet."""
    a_end, b_end = (x.data_ptr() + span(x.shape, x.stride()) * x.itemsize for x in (a, b))
    return a.device == b.device and max(a.data_ptr(), b.data_ptr()) < min(a_end, b_end)


def convolves(nodes: Iterable[Any]) -> bool:
    """Whether a graph has a node that cuDNN may run in TF32."""
    return any(kind in node.name() for node in nodes for kind in ("Convolution", "Rnn"))


class Alias(torch.autograd.Function):
    """Lets a function work in place on a leaf, and without moving its version counter."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, make: Callable[[torch.Tensor], Any]) -> Any:
        ctx.set_materialize_grads(False)
        return make(tensor.data)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


def strided(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_nested:
        return torch.cat([part.reshape(-1) for part in tensor.unbind()])
    return tensor if tensor.layout == torch.strided else tensor.to_dense()
