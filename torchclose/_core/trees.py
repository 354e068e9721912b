"""The one walk over containers. It gives every leaf a path, and names what it could not enter."""

import copy
import dataclasses
import enum
import functools
import inspect
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence, Set, ValuesView
from types import MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import torch

from .arrays import is_array, is_object_array
from .text import printable

MAX_DEPTH = 100
# Containers that hold one another twice over make exponentially many paths.
MAX_REPEATS = 200_000

Path = tuple[Any, ...]
Items = list[tuple[Any, Any]]

# Each gives the items of the containers that it knows, and None for anything else.
OTHER_CONTAINERS: list[Callable[[Any], Items | None]] = []

_BUILT_IN = frozenset((dict, list, tuple))
_ATOMS = (
    *(type(None), type(...), numbers.Number, str, bytes, bytearray, memoryview, range, enum.Enum),
    *(type, ModuleType, torch.dtype, torch.device, torch.layout, torch.memory_format),
    *(torch.Generator, torch.fx.Graph),  # the code of an exported model
)


class Attribute(str):
    """A step of a path that names an attribute.

    It equals the key of the same name, so a dataclass pairs with a dict.
    """


class Leaf(NamedTuple):
    """A value that the walk does not enter, with the keys that lead to it from the root."""

    path: Path
    value: Any
    is_held: bool = False  # by an object's attribute, as in a cache, and not only by containers


class Closed(NamedTuple):
    """An object that may hold tensors which the walk cannot reach, and the reason why not."""

    path: Path
    value: Any
    reason: str

    def describe(self, root: str = "") -> str:
        kind = printable(type(self.value).__name__)
        return f"{root}{path_name(self.path)} (a {kind}: {self.reason})".lstrip()


def path_name(path: Path) -> str:
    """Writes a path as Python would follow it, as in `[0].cache['k']`."""
    steps = (f".{key}" if isinstance(key, Attribute) else f"[{key!r}]" for key in path)
    return printable("".join(steps))


def is_tensor_like(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or is_array(value)


def is_container(node: Any) -> bool:
    """Whether a node is a mapping, a sequence or a dataclass, whose items have their own keys."""
    is_keyed = isinstance(node, Mapping | Sequence) or dataclasses.is_dataclass(node)
    return is_keyed and not isinstance(node, _ATOMS)


def items_of(node: Any) -> Items | None:
    """Returns the keys and values of a container or a module, or None for any other node."""
    if isinstance(node, _ATOMS) or is_tensor_like(node):
        return None
    if isinstance(node, Mapping):
        return list(node.items())
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return list(zip(map(Attribute, node._fields), node, strict=True))
    if isinstance(node, Sequence | ValuesView) or is_object_array(node):
        return list(enumerate(node.flat if is_object_array(node) else node))
    if isinstance(node, torch.nn.Module):
        own = *node.named_parameters(recurse=False), *node.named_buffers(recurse=False)
        named = [*own, *node.named_children()]
        return [(int(name) if name.isdecimal() else Attribute(name), x) for name, x in named]
    if dataclasses.is_dataclass(node):
        return [(Attribute(f.name), getattr(node, f.name, None)) for f in dataclasses.fields(node)]
    return next((x for find in OTHER_CONTAINERS if (x := find(node)) is not None), None)


@functools.lru_cache(maxsize=256)
def _slots_in(kind: Any) -> list[tuple[str, Any]]:
    members = (member for base in kind.__mro__ for member in vars(base).items())
    return [
        (name, slot)
        for name, slot in members
        if isinstance(slot, MemberDescriptorType) and not name.startswith("__")
    ]


def slots_of(node: Any) -> list[tuple[str, Any]]:
    """Returns the name and the descriptor of each slot that a node's classes declare."""
    kind: Any = type(node)
    return _slots_in(kind)


def _attributes_of(node: Any) -> Items | None:
    slots = [name for name, _ in slots_of(node)]
    if not slots and not hasattr(node, "__dict__"):
        return None
    named = {name: getattr(node, name, None) for name in slots} | getattr(node, "__dict__", {})
    return [(Attribute(name), value) for name, value in named.items()]


class Walk:
    """The leaves of a tree, in order, and an account of what could not be entered.

    It enters mappings, sequences, dataclasses, modules, registered pytree nodes, and any object
    whose attributes lead to a tensor or an array. All else is a leaf, as is whatever `is_leaf`
    accepts. `name` stands for the tree in errors.
    """

    def __init__(
        self, tree: Any, name: str = "the tree", is_leaf: Callable[[Any], bool] | None = None
    ) -> None:
        self.leaves: list[Leaf] = []
        self.closed: list[Closed] = []
        # By id: all that was met, but for the insides of objects that own a lock or a stream.
        self.met: dict[int, Any] = {}
        self._name, self._is_leaf = name, is_leaf
        self._above: set[int] = set()
        self._tensorless: set[int] = set()
        self._repeats = 0
        self._visit(tree, (), False)

    def tensors(self) -> list[Leaf]:
        return [leaf for leaf in self.leaves if isinstance(leaf.value, torch.Tensor)]

    def _is_atom(self, value: Any) -> bool:
        if self._is_leaf and self._is_leaf(value):
            return True
        if type(value) in _BUILT_IN:
            return False
        if isinstance(value, Set):
            return all(isinstance(item, _ATOMS) for item in value)
        if isinstance(value, functools.partial):  # which is a routine from Python 3.14 on
            return id(value) in self._tensorless
        is_plain = isinstance(value, _ATOMS) or type(value) is object or inspect.isroutine(value)
        is_plain |= str(type(value).__module__).startswith("numpy.random")
        return is_tensor_like(value) or is_plain or id(value) in self._tensorless

    def _visit(self, value: Any, path: Path, is_held: bool) -> None:
        if id(value) in self._above:
            return
        is_repeat = id(value) in self.met
        self.met[id(value)] = value
        if self._is_atom(value):
            self.leaves.append(Leaf(path, value, is_held))
        elif len(path) >= MAX_DEPTH and is_held:
            self.closed.append(Closed(path, value, f"it lies more than {MAX_DEPTH} deep"))
        else:
            self._repeats += is_repeat
            self._check_limits(path)
            self._above.add(id(value))
            self._enter(value, path, is_held)
            self._above.remove(id(value))

    def _check_limits(self, path: Path) -> None:
        if len(path) >= MAX_DEPTH:
            wanted = f"nested at most {MAX_DEPTH} deep"
        elif self._repeats > MAX_REPEATS:
            wanted = f"with at most {MAX_REPEATS:,} repeats of its containers"
        else:
            return
        raise ValueError(
            f"torchclose: expected {self._name} {wanted}, but got more at {path_name(path):.40}..."
        )

    def _enter(self, node: Any, path: Path, is_held: bool) -> None:
        if (items := items_of(node)) is not None:
            for key, item in items:
                self.met.setdefault(id(key), key)
                self._visit(item, (*path, key), is_held)
            if type(node) not in _BUILT_IN:
                self._enter_rest(node, items, path)
        elif isinstance(node, Set):
            self.closed.append(Closed(path, node, "its items have no order"))
        elif isinstance(node, Iterator):
            self.closed.append(Closed(path, node, "reading it would use it up"))
        elif (attributes := _attributes_of(node)) is None:
            self.closed.append(Closed(path, node, "it shows no attributes"))
        else:
            self._enter_object(node, attributes, path, is_held)

    def _enter_rest(self, node: Any, items: Items, path: Path) -> None:
        """A container's own class may keep tensors beside its items, and the items once more."""
        start, closed = len(self.leaves), len(self.closed)
        known = {id(item) for _, item in items} - self._above
        self._above |= known
        for key, value in _attributes_of(node) or ():
            self._visit(value, (*path, key), True)
        self._above -= known
        self.leaves[start:] = [leaf for leaf in self.leaves[start:] if is_tensor_like(leaf.value)]
        del self.closed[closed:]

    def _enter_object(self, node: Any, attributes: Items, path: Path, is_held: bool) -> None:
        start, closed, met = len(self.leaves), len(self.closed), len(self.met)
        for key, value in attributes:
            self._visit(value, (*path, key), True)
        if any(is_tensor_like(leaf.value) for leaf in self.leaves[start:]):
            return
        self.leaves[start:] = [Leaf(path, node, is_held)]
        self._tensorless.add(id(node))
        if len(self.closed) > closed:  # such as a logger, of which one mention is enough
            del self.closed[closed + 1 :]
            while len(self.met) > met:
                self.met.popitem()


class _Replacement(Walk):
    """Finds the containers that lie above any of some values."""

    def __init__(self, tree: Any, name: str, new: Mapping[int, Any], is_leaf: Any) -> None:
        self.holders: set[int] = set()
        self._new, self._hits = new, 0
        super().__init__(tree, name, lambda x: id(x) in new or bool(is_leaf and is_leaf(x)))

    def _visit(self, value: Any, path: Path, is_held: bool) -> None:
        self._hits += id(value) in self._new or id(value) in self.holders
        hits = self._hits
        super()._visit(value, path, is_held)
        if self._hits > hits:
            self.holders.add(id(value))


def replaced(
    tree: Any,
    new: Mapping[int, Any],
    name: str = "the tree",
    is_leaf: Callable[[Any], bool] | None = None,
) -> Any:
    """Returns a copy of `tree` with other leaves, which `new` gives by the id of the old ones.

    Only the containers above those leaves are copied, and `tree` is not changed. It raises
    TypeError if one of those containers cannot be copied.
    """
    old = _Replacement(tree, name, new, is_leaf)
    kept = {key: value for key, value in old.met.items() if key not in old.holders}
    wanted = [leaf for leaf in old.leaves if id(leaf.value) in new]
    try:
        twin = copy.deepcopy(tree, {**kept, **new})
    except Exception as error:
        raise TypeError(
            f"torchclose: expected {name} in containers that can be copied, but got {error!r}"
        ) from error
    # A class with a __deepcopy__ of its own may have gone its own way.
    present = Walk(twin, name, is_leaf).met
    for leaf in wanted:
        if id(new[id(leaf.value)]) not in present:
            raise TypeError(
                f"torchclose: expected {name} in containers that can be copied, but a copy does "
                f"not keep the item {path_name(leaf.path)}"
            )
    return twin
