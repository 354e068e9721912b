"""Names each tensor and each other value within the description that a pickle gives."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

from ..entries import Contents, Entry, Refused, UncountedValue
from .pickled_arrays import Storage, is_array, read_array, unwrapped
from .pickles import (
    DICT,
    SET,
    TEXT_PER_ITEM,
    Node,
    Pickled,
    check_depth,
    fields_of,
    is_node,
    parts_of,
)

# A pickle can refer to one list many times, and so be far smaller than what it spells.
_MAX_REPEATS = 300_000
_MODULE_FIELDS = ("_parameters", "_buffers", "_modules")


class _Child(NamedTuple):
    name: object
    value: Any
    is_extra: bool = False  # held by a module, but not in its state_dict()


def _is_nested(value: Any) -> bool:
    return isinstance(value, Node | list | tuple) or is_array(value)


def _flat_items(value: Any) -> Any:
    """Gives the items of what is reported as one value, such as a pair of betas or a path.

    It returns None for a container whose items each need a key.
    """
    items = value if isinstance(value, list | tuple) else [value]
    if isinstance(value, Node):
        is_set = value.name == SET
        if value.name == DICT or value.state is not None or value.items or is_array(value):
            return None
        if value.args if is_set else value.elements:
            return None
        items = value.elements if is_set else value.args
    return None if any(map(_is_nested, items)) else items


def _is_module(state: Any) -> bool:
    fields = fields_of(state) if is_node(state, DICT) else {}
    return all(is_node(fields.get(name), DICT) for name in _MODULE_FIELDS)


class _KeyWalk:
    """Walks a pickle's description once, and leaves its tensors and values in `contents`.

    Its work is bounded by the size of the pickle plus `_MAX_REPEATS`. Beyond that it raises
    `Refused`.
    """

    def __init__(self, pickled: Pickled, path: Path, key: str) -> None:
        self.contents, self._path = Contents([]), path
        self._allowance = pickled.size + _MAX_REPEATS
        self._above: set[int] = set()
        self._unnamed = 0  # how many sets are above
        self._in_state_dict: set[int] = set()
        self._modules: list[str] = []  # the keys of those above
        self._reached: set[int] = set()
        self._visit(pickled.root, key, False)
        # The rest belongs to a class that dill or cloudpickle saved, and so has no key.
        rest = {id(x): x for x in pickled.storages if isinstance(x, Storage)}
        for at, storage in enumerate(x for x in rest.values() if id(x) not in self._reached):
            self._add_array(storage, f"{key}.__code__.{at}".removeprefix("."), True)

    def _spend(self, items: int) -> None:
        """Counts work against the bound."""
        self._allowance -= items
        if self._allowance < 0:
            raise Refused(f"its containers repeat more than {_MAX_REPEATS:,} items")

    def _is_flat(self, value: Any) -> bool:
        if (items := _flat_items(value)) is None:
            return False
        text = sum(len(item) for item in items if isinstance(item, str | bytes | bytearray))
        self._spend(max(len(items) - 1, 0) + text // TEXT_PER_ITEM)
        return True

    def _items(self, pairs: list[Any]) -> list[_Child]:
        """Names the items of a dict by their keys, or by their order if a key is no plain value."""
        self._spend(len(pairs))
        if all(self._is_flat(key) for key, _ in pairs):
            return [_Child(*pair) for pair in pairs]
        return [_Child(*pair) for pair in enumerate(pairs)]  # an optimizer's keys are parameters

    def _attributes(self, state: Any) -> list[_Child]:
        """Names the attributes in an object's pickled state, which may include slots."""
        is_with_slots = isinstance(state, tuple) and len(state) == 2
        tables = [table for table in (state if is_with_slots else (state,)) if table is not None]
        if not all(is_node(table, DICT) for table in tables):
            return [_Child("__state__", state)]
        return [child for table in tables for child in self._items(table.items)]

    def _module_children(self, state: Node) -> list[_Child]:
        """Names what a module holds, as its state_dict() does, and marks all else as extra."""
        fields = {str(name): value for name, value, _ in self._items(state.items)}
        transient = getattr(fields.pop("_non_persistent_buffers_set", None), "elements", ())
        self._spend(len(transient))
        left_out = {name for name in transient if isinstance(name, str)}
        registered = [
            _Child(name, value, kind == "_buffers" and str(name) in left_out)
            for kind in _MODULE_FIELDS
            for name, value, _ in self._items(fields.pop(kind).items)
        ]
        self._in_state_dict.update(id(x.value) for x in registered if not x.is_extra)
        return registered + [_Child(name, value, True) for name, value in fields.items()]

    def _children(self, value: Any) -> list[_Child]:
        """Names all that a container or an object holds: items, attributes and arguments."""
        if not isinstance(value, Node):
            return [_Child(*pair) for pair in enumerate(value)]
        children = self._items(value.items)
        items = {name: item for name, item, _ in children if isinstance(name, str)}
        attributes = self._module_children if _is_module(value.state) else self._attributes
        for child in attributes(value.state):
            if not isinstance(child.name, str) or child.name not in items:
                if (value.name, child.name) != (DICT, "_metadata"):  # a state_dict's versions
                    children.append(child)
            elif items[child.name] is not child.value:  # some dicts hold every item twice
                children.append(child._replace(name=f"__dict__.{child.name}"))
        children += [_Child(*pair) for pair in enumerate(value.elements)]
        if not children:
            return self._children(value.args)  # a named tuple
        return [*children, _Child("__args__", value.args)] if value.args else children

    def _add_array(self, value: Any, key: str, is_extra: bool) -> None:
        if self._unnamed:
            raise Refused(f"{key} is a tensor in a set, so it has no name to be matched by")
        parts = parts_of(value)
        self._spend(len(parts) // TEXT_PER_ITEM)
        self._reached.update(id(x) for x in parts if isinstance(x, Storage))
        read = functools.partial(read_array, value)
        module = self._modules[0] if self._modules else None
        self.contents.entries.append(Entry(key, self._path, read, module=module, is_extra=is_extra))

    def _visit(self, wrapped: Any, key: str, is_extra: bool) -> None:
        """Adds the value under `key`, and all within it. It skips a container inside itself."""
        self._spend(1 + len(key) // TEXT_PER_ITEM)
        is_alias = is_extra and id(wrapped) in self._in_state_dict and _is_nested(wrapped)
        if is_alias or id(wrapped) in self._above:
            return
        check_depth(len(self._above))
        value, attributes = unwrapped(wrapped)
        children = self._attributes(attributes)  # quantized layers keep their scales there
        if is_array(value):
            self._add_array(value, key, is_extra)
            if id(wrapped) in self._in_state_dict:  # state_dict() drops a parameter's attributes
                children = [child._replace(is_extra=True) for child in children]
        elif self._is_flat(value):
            is_mode = bool(self._modules) and key.rpartition(".")[2] in ("training", "inplace")
            self.contents.values.append((key, UncountedValue(value) if is_mode else value))
        else:
            children += self._children(value)
        self._above.add(id(wrapped))
        self._unnamed += is_node(value, SET)
        depth = len(self._modules)
        if isinstance(value, Node) and _is_module(value.state):
            self._modules.append(key)
            if "." in value.name:  # a class that was saved by value has no name
                kind = value.name.rpartition(".")[2]
                self.contents.values.append((f"{key}.__class__".removeprefix("."), kind))
        for name, item, is_left_out in children:
            self._visit(item, f"{key}.{name}" if key else str(name), is_extra or is_left_out)
        del self._modules[depth:]
        self._unnamed -= is_node(value, SET)
        self._above.remove(id(wrapped))


def contents_of(pickled: Pickled, path: Path, key: str = "") -> Contents:
    """Lists the tensors and values of a pickle under dotted keys, which start with `key`.

    `{"model": {"w": tensor}, "step": 3}` gives the entry `model.w` and the value `step`.
    """
    return _KeyWalk(pickled, path, key).contents
