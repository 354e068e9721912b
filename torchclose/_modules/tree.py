"""The tensors in what modules take and return."""

import copy
import dataclasses
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch

MAX_DEPTH = 100


class Leaf(NamedTuple):
    path: str
    tensor: torch.Tensor
    is_held: bool = False  # by something that cannot be rebuilt around another tensor, as a cache


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its values lie in one strided storage."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta or is_wrapper
    return tensor.layout == torch.strided and not is_special


def _items(value: Any) -> list[tuple[Any, Any]] | None:
    """The contents of a container that `replaced` can rebuild."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not callable(value):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return None


def _attributes(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if callable(value) or isinstance(value, ModuleType):
        return []
    return list(getattr(value, "__dict__", {}).items())


def _walk(
    value: Any, path: str, is_held: bool, above: tuple[int, ...], opened: set[int] | None
) -> Iterator[tuple[str, Any, bool]]:
    """Looks into objects too, each once, if there is a set for those `opened`."""
    if isinstance(value, torch.Tensor | int | float | torch.nn.Module):
        yield path, value, is_held
        return
    if len(above) > MAX_DEPTH:
        raise ValueError(
            f"torchclose: expected inputs and outputs nested at most {MAX_DEPTH} deep, "
            f"but got more at {path[:40]}..."
        )
    if (items := _items(value)) is None:
        if opened is None or id(value) in opened:
            return
        opened.add(id(value))
        items, is_held = _attributes(value), True
    if id(value) not in above:
        for key, item in items:
            step = f".{key}" if isinstance(key, str) else f"[{key!r}]"
            yield from _walk(item, path + step, is_held, (*above, id(value)), opened)


def contents(value: Any) -> list[Any]:
    """Every tensor, number and module that can be reached from `value`."""
    return [item for _, item, _ in _walk(value, "", False, (), set())]


def input_leaves(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Leaf]:
    """Not those in caches, which every layer is handed whole."""
    return [
        Leaf(path, item)
        for path, item, _ in _walk({**dict(enumerate(args)), **kwargs}, "", False, (), None)
        if isinstance(item, torch.Tensor) and is_plain(item)
    ]


def output_leaves(output: Any) -> list[Leaf]:
    """With Python's numbers, but for those that objects keep for themselves."""
    leaves = []
    for path, item, is_held in _walk(output, "", False, (), set()):
        if isinstance(item, torch.Tensor):
            leaves.append(Leaf(path, item, is_held))
        elif isinstance(item, int | float) and not is_held:
            dtype = torch.float64 if isinstance(item, float) else None
            leaves.append(Leaf(path, torch.tensor(item, dtype=dtype, device="cpu"), True))
    return leaves


def replaced(value: Any, tensors: Mapping[int, torch.Tensor], above: tuple[int, ...] = ()) -> Any:
    """`value` with other tensors, given by the id of the old ones. It is not changed itself."""
    if id(value) in tensors:
        return tensors[id(value)]
    if id(value) in above or not (old := _items(value)):
        return value
    new = {key: replaced(item, tensors, (*above, id(value))) for key, item in old}
    changed = {key: new[key] for key, item in old if new[key] is not item}
    if not changed:
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(list(new.values()))
    twin = copy.copy(value)
    for key, item in changed.items():
        if isinstance(twin, dict | list):
            twin[key] = item
        else:
            object.__setattr__(twin, key, item)  # also if it is frozen
    return twin


def paired(mine: Sequence[Leaf], theirs: Sequence[Leaf]) -> list[tuple[Leaf, Leaf]]:
    """By path. If they have none in common, as a tuple and a dict, by shape and order."""
    mine, theirs = ([leaf for leaf in side if is_plain(leaf.tensor)] for side in (mine, theirs))
    by_path = {leaf.path: leaf for leaf in theirs}
    if pairs := [(leaf, by_path[leaf.path]) for leaf in mine if leaf.path in by_path]:
        return pairs
    by_shape: dict[torch.Size, deque[Leaf]] = defaultdict(deque)
    for leaf in theirs:
        by_shape[leaf.tensor.shape].append(leaf)
    pairs = [(x, by_shape[x.tensor.shape].popleft()) for x in mine if by_shape[x.tensor.shape]]
    return pairs or list(zip(mine[:1], theirs[:1], strict=False))
