"""Reads a pickle as a description of objects, without making any of them.

Nothing that the pickle names is imported or called, and no key is hashed, so each instruction takes
constant time. PyTorch's `weights_only` would do for plain files, but it refuses subclasses of dict
and list, newer pickle protocols, and the formats from before PyTorch 1.6.
"""

import functools
import pickletools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...._core.trees import MAX_DEPTH
from ..entries import Refused

DICT, SET = "builtins.dict", "builtins.set"
TEXT_PER_ITEM = 100  # so many characters count as one item
_MAX_INSTRUCTIONS = 50_000_000
_SMALL = 10_000
_SAME_AS = {"collections.OrderedDict": DICT, "builtins.frozenset": SET}
_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {op.name for op in pickletools.opcodes if op.arg and len(op.stack_after) == 1} - {
    *("GET", "BINGET", "LONG_BINGET", "GLOBAL", "INST", "PERSID", "EXT1", "EXT2", "EXT4")
}


@dataclass(frozen=True, repr=False)
class Global:
    """A class, a function or a constant such as torch.float32, of which only the name is known."""

    name: str

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """A dict, a set, an instance of a class, or the result of a call."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)  # of keys and values
    elements: list[Any] = field(default_factory=list)

    def __repr__(self) -> str:
        if self.name == SET:
            return f"{{{', '.join(sorted(map(repr, self.elements)))}}}"
        return f"{self.name}({', '.join(map(repr, self.args))})"


class Pickled(NamedTuple):
    """The description of one pickle, made of plain values, `Node`s and `Global`s."""

    root: Any
    size: int  # at least the number of items in it, each counted once
    storages: list[Any]  # all that it refers to


def is_node(value: Any, *names: str) -> bool:
    return isinstance(value, Node) and value.name in names


def fields_of(value: Any) -> dict[str, Any]:
    """Gives the items of a dict, or the attributes of an object, by their names."""
    table = value.state if isinstance(value, Node) and value.name != DICT else value
    pairs = table.items if is_node(table, DICT) else ()
    return {key: item for key, item in pairs if isinstance(key, str)}


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise Refused(f"its containers nest more than {MAX_DEPTH} deep")


def parts_of(value: Any) -> list[Any]:
    """Lists `value` and all that is within it, or raises `Refused` if that is too much."""
    met = [value]
    for item in met:
        if isinstance(item, Node):
            met += item.args, item.state, item.items, item.elements
        elif isinstance(item, tuple | list):
            met += item
        if len(met) > _SMALL:
            raise Refused(f"the description of one tensor has more than {_SMALL:,} items")
    return met


def checked_small(value: Any) -> Any:
    """Returns `value`, once it is known to be safe to hash, print or search."""
    return parts_of(value)[0]


def _global(module: Any, name: Any) -> Global:
    if not (isinstance(module, str) and isinstance(name, str) and len(module) + len(name) < 1000):
        raise ValueError("a class has no name")
    full = f"{_OLD_MODULES.get(module, module)}.{name}"
    return Global(_SAME_AS.get(full, full))


def _class_name(kind: Any) -> str:
    """Names a class. dill and cloudpickle save one of __main__ as a call, which has no name."""
    return kind.name if isinstance(kind, Global) else "a class that was saved by value"


def _pairs(flat: list[Any]) -> list[Any]:
    return list(zip(flat[::2], flat[1::2], strict=True))


def _reconstructed(kind: Any, _: Any, value: Any) -> Node:
    """Describes an object as protocol 1 makes it, from its `value` as a dict, a list or a tuple."""
    node = Node(_class_name(kind))
    if is_node(value, DICT):
        node.items = value.items
    elif isinstance(value, list):
        node.elements = value
    elif value is not None:
        node.args = value if isinstance(value, tuple) else (value,)
    return node


class _PickleMachine:
    """The stack machine of the pickle format, with a `Node` in place of each object or call."""

    def __init__(self, persistent_load: Callable[[Any], Any] | None) -> None:
        self.stack: list[Any] = []
        self.storages: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._depths: dict[int, int] = {}  # of tuples, by id
        self._persistent_load = persistent_load
        self._encoded = functools.cache(lambda text: str.encode(text, "latin1"))

    def _pop_mark(self) -> list[Any]:
        items, self.stack = self.stack, self._below_marks.pop()
        return items

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _tuple(self, items: list[Any]) -> tuple[Any, ...]:
        inner = [self._depths.get(id(item), 0) for item in items if type(item) is tuple]
        made, depth = tuple(items), 1 + max(inner, default=0)
        self._depths[id(made)] = depth
        check_depth(depth)
        return made

    def _call(self, function: Any, args: Any) -> Any:
        """Describes a call. The few that only spell a plain value give that value."""
        if not isinstance(args, tuple):
            raise ValueError("a call has no arguments")
        if not isinstance(function, Global):
            return Node("call", (function, args))
        match function.name, args:
            case "_codecs.encode", (str(text), "latin1"):  # how protocol 2 spells bytes
                return self._encoded(text)
            case "builtins.bytes", ():
                return b""
            case "torch.Size", (tuple(sizes),):
                return sizes
            case "builtins.set", (list(elements),):
                return Node(SET, elements=elements)
            case "builtins.dict", (list(items),):  # Python 2's OrderedDict
                return Node(DICT, items=items)
            case "copyreg._reconstructor", (_, _, _):
                return _reconstructed(*args)
        return Node(function.name, args)

    def _made(self, name: str, arg: Any) -> Any:
        """Takes an instruction's operands off the stack, and returns what it puts there."""
        match name:
            case "BINGET" | "LONG_BINGET" | "GET":
                return self._memo[arg]
            case "TUPLE":
                return self._tuple(self._pop_mark())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return self._tuple(self._pop(int(name[-1])))
            case "REDUCE":
                return self._call(*self._pop(2))
            case "BINPERSID" if self._persistent_load:
                self.storages.append(self._persistent_load(checked_small(self.stack.pop())))
                return self.storages[-1]
            case "PERSID":
                raise Refused("saved with pickle protocol 0, which torch.load does not read either")
            case "EMPTY_LIST" | "LIST":
                return self._pop_mark() if name == "LIST" else []
            case "EMPTY_DICT" | "DICT":
                return Node(DICT, items=_pairs(self._pop_mark()) if name == "DICT" else [])
            case "EMPTY_SET" | "FROZENSET":
                return Node(SET, elements=self._pop_mark() if name == "FROZENSET" else [])
            case "GLOBAL":
                return _global(*arg.split(" ", 1))
            case "STACK_GLOBAL":
                return _global(*self._pop(2))
            case "NEWOBJ":
                kind, args = self._pop(2)
                return self._call(Global(_class_name(kind)), args)
            case "NEWOBJ_EX":
                kind, args, keywords = self._pop(3)
                return Node(_class_name(kind), (args, keywords))
            case "OBJ" | "INST":
                args = self._pop_mark()
                kind = args.pop(0) if name == "OBJ" else _global(*arg.split(" ", 1))
                return Node(_class_name(kind), tuple(args))
            case "DUP":
                return self.stack[-1]
        raise ValueError(f"unexpected instruction {name}")

    def _discard(self) -> None:
        """Pops an item. A dropped call may set the state of its first argument, which keeps it."""
        dropped = self.stack.pop() if self.stack else self._pop_mark()
        if isinstance(dropped, Node) and dropped.args and isinstance(dropped.args[0], Node):
            dropped.args[0].elements.append(dropped)

    def step(self, name: str, arg: Any) -> None:
        """Runs the instruction of that name, whose argument `pickletools` has decoded."""
        match name:
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                self._memo[len(self._memo) if arg is None else arg] = self.stack[-1]
            case _ if name in _LITERALS or name in _CONSTANTS:
                self.stack.append(_CONSTANTS.get(name, arg))
            case "MARK":
                self._below_marks.append(self.stack)
                self.stack = []
                check_depth(len(self._below_marks))
            case "SETITEM" | "SETITEMS":
                items = _pairs(self._pop(2) if name == "SETITEM" else self._pop_mark())
                self.stack[-1].items.extend(items)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                elements = self._pop(1) if name == "APPEND" else self._pop_mark()
                holder = self.stack[-1]
                (holder if isinstance(holder, list) else holder.elements).extend(elements)
            case "BUILD":
                state = self.stack.pop()
                self.stack[-1].state = state
            case "POP":
                self._discard()
            case "POP_MARK":
                self._pop_mark()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                made = self._made(name, arg)
                self.stack.append(made)


def unpickle(file: Any, persistent_load: Callable[[Any], Any] | None = None) -> Pickled:
    """Describes the next pickle of `file`, and leaves the file at its end.

    `persistent_load` turns each persistent id into what stands for it, such as a `Storage`.
    """
    machine, size = _PickleMachine(persistent_load), 0
    for count, (opcode, arg, _) in enumerate(pickletools.genops(file)):
        if count > _MAX_INSTRUCTIONS:
            raise Refused(f"its pickle has more than {_MAX_INSTRUCTIONS:,} instructions")
        machine.step(opcode.name, arg)
        size += 1 + (len(arg) // TEXT_PER_ITEM if isinstance(arg, str | bytes | bytearray) else 0)
    return Pickled(machine.stack.pop(), size, machine.storages)
