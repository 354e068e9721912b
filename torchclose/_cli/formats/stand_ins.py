"""Reads a pickle without importing or calling anything that it names.

Each class or function becomes an inert stand-in, which records what the pickle does with it.
PyTorch's `weights_only` would do for plain files, but it refuses subclasses of dict and list, newer
pickle protocols, and the format from before PyTorch 1.6.
"""

import functools
import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

# All are built in, so a pickle cannot change their attributes.
_HARMLESS: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "torch.Size": tuple,
    "_codecs.encode": str.encode,  # how protocol 2 spells bytes
    **{
        f"{module}.{kind.__name__}": kind
        for module in ("builtins", "__builtin__")
        for kind in (set, frozenset, complex)
    },
}


class Named(type):
    """A class, a function or a constant such as torch.float32, of which only the name is known."""

    name: str

    def __repr__(cls) -> str:
        return cls.name


class StandIn(metaclass=Named):
    """An instance of a class, or the result of a call."""

    name = ""
    args: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]
    elements: list[Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> "StandIn":
        self = super().__new__(cls)
        self.args, self.state, self.items, self.elements = (*args, *kwargs.items()), None, {}, []
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, element: Any) -> None:
        self.elements.append(element)

    def extend(self, elements: Iterable[Any]) -> None:
        self.elements.extend(elements)

    def __call__(self, *args: Any) -> Any:
        return _named("call")(self, *args)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(repr, self.args))})"


@functools.lru_cache(maxsize=1024)
def _named(name: str) -> Named:
    return Named("StandIn", (StandIn,), {"name": name})


# The version in Python, because the one in C allocates whatever a damaged memo index asks for.
class _Unpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _HARMLESS.get(f"{module}.{name}") or _named(f"{module}.{name}")


def unpickle(file: Any, persistent_load: Callable[[Any], Any] | None = None) -> Any:
    unpickler = _Unpickler(file, encoding="latin1")  # Python 2's strings may be NumPy's bytes
    if persistent_load is not None:
        unpickler.persistent_load = persistent_load  # type: ignore[method-assign, assignment]
    return unpickler.load()
