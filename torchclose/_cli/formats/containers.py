"""Names each tensor and each other value within the containers and objects of a pickle."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..entries import Contents, Entry
from .pickled_arrays import is_array, read_array, unwrapped
from .stand_ins import StandIn

_MAX_DEPTH = 100
_MAX_ITEMS = 10_000_000
_TOO_MANY = f"its containers hold more than {_MAX_ITEMS:,} items"
_SEQUENCES = (list, tuple, set, frozenset)
_NESTED = (StandIn, dict, *_SEQUENCES)
# Left out of keys, so that a pickled module has those of its state_dict.
_MODULE_FIELDS = ("_modules", "_parameters", "_buffers")

_Children = list[tuple[object, Any]]


def _check_depth(depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise ValueError(f"its containers nest more than {_MAX_DEPTH} deep")


def _count_items(value: Any, depth: int, known: dict[int, int]) -> int:
    """A pickle can refer to one list many times, and so be far smaller than what it spells."""
    if not isinstance(value, _NESTED):
        return 1
    _check_depth(depth)
    if id(value) not in known:
        known[id(value)] = 1  # for those that hold themselves
        parts = vars(value).values() if isinstance(value, StandIn) else value
        for part in [*parts, *value.values()] if isinstance(value, dict) else parts:
            known[id(value)] += _count_items(part, depth + 1, known)
    return known[id(value)]


def _is_flat(value: Any) -> bool:
    """Whether it is reported as one value, such as a pair of betas, a path or an enum's member."""
    if isinstance(value, dict) or is_array(value):
        return False
    if isinstance(value, StandIn):
        is_bare = value.state is None and not value.items and not value.elements
        return is_bare and _is_flat(value.args)
    return not isinstance(value, _SEQUENCES) or not any(isinstance(x, _NESTED) for x in value)


def _items(mapping: dict[Any, Any]) -> _Children:
    if all(map(_is_flat, mapping)):
        return list(dict.items(mapping))
    return list(enumerate(dict.items(mapping)))  # an optimizer's keys are its parameters


def _attributes(state: Any) -> _Children:
    is_with_slots = isinstance(state, tuple) and len(state) == 2
    tables = state if is_with_slots else (state,)
    if not all(isinstance(table, dict | None) for table in tables):
        return [("__state__", state)]
    return [
        (None if name in _MODULE_FIELDS else name, item)
        for table in tables
        for name, item in _items(table or {})
    ]


def _children(value: Any) -> _Children:
    if not isinstance(value, StandIn | dict):
        return list(enumerate(value))
    if isinstance(value, dict):
        items, state = value, dict(getattr(value, "__dict__", {}))
        state.pop("_metadata", None)  # the versions of a state_dict's modules
    else:
        items, state = value.items, value.state
    children = _items(items)
    for name, item in _attributes(state):
        if name not in items:
            children.append((name, item))
        elif items[name] is not item:  # a dict with attribute access holds everything twice
            children.append((f"__dict__.{name}", item))
    if isinstance(value, dict):
        return children
    children += enumerate(value.elements)
    if not children:
        return list(enumerate(value.args))  # a named tuple
    return [*children, ("__args__", value.args)] if value.args else children


def _leaves(
    wrapped: Any, key: str, ancestors: tuple[int, ...], is_named: bool
) -> Iterator[tuple[str, Any]]:
    if id(wrapped) in ancestors:
        yield key, f"what holds it, {len(ancestors) - ancestors.index(id(wrapped))} up"
        return
    _check_depth(len(ancestors))
    value, attributes = unwrapped(wrapped)
    children = _attributes(attributes)  # quantized layers keep their scales there
    if is_array(value) and not is_named:
        raise ValueError(f"{key} is a tensor in a set, so it has no name to be matched by")
    if is_array(value) or _is_flat(value):
        yield key, value
    else:
        children += _children(value)
    is_named = is_named and not isinstance(value, set | frozenset)
    for name, item in children:
        inner = key if name is None else f"{key}.{name}" if key else str(name)
        yield from _leaves(item, inner, (*ancestors, id(wrapped)), is_named)


def contents_of(pickled: Any, path: Path, key: str = "") -> Contents:
    if _count_items(pickled, 0, {}) > _MAX_ITEMS:
        raise ValueError(_TOO_MANY)
    contents = Contents([])
    for count, (name, value) in enumerate(_leaves(pickled, key, (), True)):
        if count > _MAX_ITEMS:  # objects that refer to one another spell more than was counted
            raise ValueError(_TOO_MANY)
        if is_array(value):
            contents.entries.append(Entry(name, path, functools.partial(read_array, value)))
        else:
            contents.values.append((name, value))
    return contents
