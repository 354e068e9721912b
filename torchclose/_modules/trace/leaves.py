"""The tensors in what modules take and return, and which of two models' belong together."""

import dataclasses
import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from enum import Enum
from numbers import Number
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from ..._core import trees
from ..._core.arrays import as_tensor, is_array
from ..._core.devices import HOST
from ..._core.memory import has_plain_memory
from ..._core.sharding import is_sharded

# A longer list among a module's arguments is taken for the cache of all layers.
_MAX_ITEMS = 8
_CACHE_NAMES = re.compile(r"cache|^(past|presents?|kv|mems)(_|$)")

Path = tuple[str | int, ...]
# An item lies in containers, which can be rebuilt around another tensor. A held tensor lies in an
# object, such as a cache. A value is a copy of an array or a number. A detail is a text, or an
# object's own number: it is compared if both models have it under one path.
Kind = Literal["item", "held", "value", "detail"]


class TensorLeaf(NamedTuple):
    """A tensor among what a call takes or returns, with the path that leads to it."""

    path: Path
    tensor: torch.Tensor
    kind: Kind = "item"

    @property
    def is_readable(self) -> bool:
        return has_plain_memory(self.tensor)

    @property
    def is_cache(self) -> bool:
        """Whether this output of a model is part of a cache, by its name or its place.

        A cache lies deep in an object, or in a tuple for each layer.
        """
        steps = self.path
        is_by_layer = len(steps) > 2 and all(isinstance(x, int) for x in steps[-2:])
        is_named = any(_CACHE_NAMES.search(str(x)) for x in steps)
        return is_named or is_by_layer or (self.kind == "held" and len(steps) > 1)


def unreadable() -> torch.Tensor:
    """Gives the tensor that stands for something whose values cannot be compared."""
    return torch.empty(0, device="meta")


def plain_path(path: trees.Path) -> Path:
    """Gives the path in a form that JSON can hold, where a key equals an attribute of its name."""
    return tuple(x if type(x) is int else str(x) if isinstance(x, str) else repr(x) for x in path)


def path_text(path: Path) -> str:
    return trees.path_name(tuple(trees.Attribute(x) if isinstance(x, str) else x for x in path))


def own_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])


def is_long(value: Any) -> bool:
    """Tells whether the value is a container with so many items that it is taken for a cache."""
    return isinstance(value, dict | list | tuple | deque) and len(value) > _MAX_ITEMS


def input_leaves(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[TensorLeaf], list[Any]]:
    """Returns the dense tensors among the arguments, and the other values, which are not entered.

    Every layer may be handed the whole cache, so entering objects would take quadratic time.
    """
    arguments = dict[int | str, Any]([*enumerate(args), *kwargs.items()])

    def is_closed(value: Any) -> bool:
        is_open = isinstance(value, dict | list | tuple) or dataclasses.is_dataclass(value)
        return value is not arguments and (is_long(value) or not is_open)

    leaves, closed = [], []
    for path, value, _ in trees.Walk(arguments, "inputs", is_closed).leaves:
        if not isinstance(value, torch.Tensor):
            closed.append(value)
        elif has_plain_memory(value):
            leaves.append(TensorLeaf(plain_path(path), value))
    return leaves, closed


def _digest(value: Any) -> torch.Tensor:
    """Hashes a text or an enum to an integer tensor, so that it compares like any other leaf."""
    text = value.name if isinstance(value, Enum) else repr(value)
    digest = hashlib.sha256(text.encode(errors="replace")).digest()
    return torch.tensor(int.from_bytes(digest[:7], "little"), device=HOST)


def _as_values(value: Any) -> torch.Tensor:
    """Copies an array or a number into a tensor, or gives `unreadable()`."""
    try:
        if is_array(value):
            return as_tensor(value).clone()
        if isinstance(value, int):
            return torch.tensor(value, device=HOST)
        dtype = torch.complex128 if isinstance(value, complex) else torch.float64
        return torch.tensor(value, dtype=dtype, device=HOST)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return unreadable()


def own_numbers(value: Any) -> dict[str, Number]:
    """Gives the attributes of an object that are numbers."""
    attributes = {} if callable(value) else getattr(value, "__dict__", {})
    return {name: x for name, x in attributes.items() if isinstance(x, Number)}


def _dense(tensor: Any) -> torch.Tensor:
    if is_sharded(tensor):
        tensor = tensor.full_tensor()
    elif tensor.is_nested:
        tensor = torch.cat([part.flatten() for part in tensor.unbind()])
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return tensor  # type: ignore[no-any-return]


def output_leaves(output: Any, is_cache: Callable[[Any], bool]) -> list[TensorLeaf]:
    """Lists the tensors, arrays and numbers that an inner module returns, but for its caches."""
    leaves = []
    for path, value, is_held in trees.Walk(output, "outputs", is_cache).leaves:
        if isinstance(value, torch.Tensor) and not is_cache(value):
            leaves.append(TensorLeaf(plain_path(path), value, "held" if is_held else "item"))
        elif is_array(value) or (isinstance(value, Number) and not is_held):
            leaves.append(TensorLeaf(plain_path(path), _as_values(value), "value"))
    return leaves


def model_leaves(output: Any) -> list[TensorLeaf]:
    """Lists all that a model returns. What cannot be read is there too, so that it can be named."""
    walk, leaves = trees.Walk(output, "outputs"), []
    for steps, value, is_held in walk.leaves:
        path = plain_path(steps)
        if isinstance(value, torch.Tensor):
            leaves.append(TensorLeaf(path, _dense(value), "held" if is_held else "item"))
        elif is_array(value):
            leaves.append(TensorLeaf(path, _as_values(value), "value"))
        elif isinstance(value, Number):
            leaves.append(TensorLeaf(path, _as_values(value), "detail" if is_held else "value"))
        elif isinstance(value, str | bytes | Enum):
            leaves.append(TensorLeaf(path, _digest(value), "detail"))
        elif isinstance(value, set | frozenset):
            leaves.append(TensorLeaf(path, _digest(sorted(map(repr, value))), "detail"))
        elif callable(value) or getattr(value, "__dict__", None):  # an object with no tensor
            numbers = own_numbers(value)
            leaves += [TensorLeaf((*path, x), _as_values(numbers[x]), "detail") for x in numbers]
            if not numbers or len(numbers) < len(vars(value)):
                leaves.append(TensorLeaf(path, unreadable(), "detail"))
    return leaves + [TensorLeaf(plain_path(x.path), unreadable(), "value") for x in walk.closed]


def paired(
    mine: Sequence[TensorLeaf], theirs: Sequence[TensorLeaf]
) -> list[tuple[TensorLeaf, TensorLeaf]]:
    """Pairs the readable leaves of the port and the reference by their paths.

    If they have no path in common, as a tuple and a dict have none, they pair by shape and order.
    Failing that too, the first of each side pair.
    """
    mine, theirs = ([x for x in side if x.is_readable] for side in (mine, theirs))
    by_path = {leaf.path: leaf for leaf in theirs}
    common = [(leaf, by_path[leaf.path]) for leaf in mine if leaf.path in by_path]
    if any(leaf.kind != "detail" for leaf, _ in common):
        return common
    mine, theirs = ([x for x in side if x.kind != "detail"] for side in (mine, theirs))
    by_shape: dict[torch.Size, deque[TensorLeaf]] = defaultdict(deque)
    for leaf in theirs:
        by_shape[leaf.tensor.shape].append(leaf)
    pairs = [(x, by_shape[x.tensor.shape].popleft()) for x in mine if by_shape[x.tensor.shape]]
    return (pairs or list(zip(mine[:1], theirs[:1], strict=False))) + common


def with_tensors(tree: Any, new: dict[int, torch.Tensor], is_cache: Callable[[Any], bool]) -> Any:
    """Rebuilds `tree` with the `new` tensors, which are given by the id of those they replace.

    Only containers are rebuilt. Objects, modules and caches stay the same ones.
    """

    def is_object(value: Any) -> bool:
        return isinstance(value, nn.Module) or is_cache(value) or trees.items_of(value) is None

    if not new or isinstance(tree, torch.Tensor):
        return new.get(id(tree), tree)
    return trees.replaced(tree, new, "a module's tensors", is_object)
