"""What a function holds without being given it: its module, its closure, its globals.

Watching a call's operators finds the tensors that they touch. But code outside the dispatcher
writes unseen, as does `self.cache = ...`, and a message needs names. So the names in the
function's code are followed too.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Container, Iterator
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from .._core.trees import Attribute, Leaf, Path, Walk, items_of
from .._torch.compiled import WRAPPED
from .arguments import with_plain_paths
from .state import State, is_generator

_LIBRARIES = {"torch", "torchclose", "triton", "numpy", "_pytest", *sys.stdlib_module_names}
_CODE = (BuiltinFunctionType, FunctionType, MethodType, ModuleType, type)
_TENSORLESS = (*_CODE, int, float, str, type(None))


def _is_end_of_walk(value: Any) -> bool:
    """An object such as a test case leads to most of the process, so it is followed by name."""
    return isinstance(value, nn.Module) or items_of(value) is None


def _is_lazy(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and nn.parameter.is_lazy(value)


def _save_module(state: State, module: nn.Module, parameters: bool) -> None:
    """A lazy layer cannot be made lazy again, but the layers beside it come back."""
    if not any(map(_is_lazy, [*module.parameters(), *module.buffers()])):
        state.save_tree(module, "the model", parameters)
        return
    for tensor in *module.parameters(recurse=False), *module.buffers(recurse=False):
        if not _is_lazy(tensor):
            state.save_tensor(tensor)
    for child in module.children():
        _save_module(state, child, parameters)


class _Holder:
    """Variables of one owner: the attributes of an object, a cell of a closure, or a global.

    They come back only if they hold a tensor, before a call or after it. A counter or a log that
    the user keeps of the calls is theirs, as is a compiler's cache.
    """

    def __init__(self, path: Path, owner: Any, names: Container[str]) -> None:
        self.path, self._owner, self._names = path, owner, names

    def _read(self) -> dict[str, Any]:
        if isinstance(self._owner, CellType):
            with contextlib.suppress(ValueError):  # the cell is empty
                return {"": self._owner.cell_contents}
            return {}
        variables = self._owner if isinstance(self._owner, dict) else vars(self._owner)
        return {name: x for name, x in list(variables.items()) if name in self._names}

    def _write(self, values: dict[str, Any]) -> None:
        owner, now = self._owner, self._read()
        for name in now.keys() - values.keys():
            owner.pop(name) if isinstance(owner, dict) else delattr(owner, name or "cell_contents")
        for name, value in values.items():
            if isinstance(owner, dict):
                owner[name] = value
            elif name not in now or now[name] is not value:
                setattr(owner, name or "cell_contents", value)

    def _walk(self) -> Walk:
        try:
            return Walk({Attribute(k): x for k, x in self._read().items()}, "", _is_end_of_walk)
        except ValueError:  # beyond the walk's limits, only the operators are watched
            return Walk({})

    def leaves(self) -> list[Leaf]:
        """Returns the tensors, modules and other leaves in the variables' containers."""
        return [x._replace(path=(*self.path, *x.path)) for x in self._walk().leaves]

    def may_hold_tensors(self) -> bool:
        """Whether any variable is more than code or a number. It is quicker than a walk."""
        return not all(isinstance(x, _TENSORLESS) for x in self._read().values())

    def holds_only_code(self) -> bool:
        """Most globals are functions and classes, and need not be looked at after each call."""
        values = self._read().values()
        is_variable = isinstance(self._owner, dict | CellType) and bool(values)
        return is_variable and all(isinstance(x, _CODE) for x in values)

    def save(self, state: State, parameters: bool) -> None:
        walk, structure = self._walk(), State()
        structure.on_restore(self._write, self._read())
        for value in walk.met.values():
            if isinstance(value, nn.Module):
                _save_module(state, value, parameters)
            elif isinstance(value, torch.Tensor):
                state.save_tensor(value, parameters or not isinstance(value, nn.Parameter))
            elif is_generator(value):
                state.save_object(value)
            elif not _is_end_of_walk(value):
                structure.save_object(value)
        had_tensors = bool(walk.tensors())

        def restore() -> None:
            if had_tensors or (self.may_hold_tensors() and self._walk().tensors()):
                structure.rewind()

        state.on_restore(restore)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_of_a_library(value: Any) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return str(name).partition(".")[0] in _LIBRARIES


def _with_names_of_methods(kind: type, names: frozenset[str]) -> frozenset[str]:
    """`optimizer.step()` leads to `optimizer.state`, in whatever file its class is."""
    if str(kind.__module__).partition(".")[0] in _LIBRARIES - {"torch"}:
        return names
    found, pending = set(names), list(names)
    while pending:
        name = pending.pop()
        for method in (inspect.unwrap(vars(x)[name]) for x in kind.__mro__ if _has_method(x, name)):
            new = set(_names_in(method.__code__)) - found if hasattr(method, "__code__") else set()
            found |= new
            pending += new
    return frozenset(found)


def _has_method(kind: type, name: str) -> bool:
    return isinstance(vars(kind).get(name), FunctionType)


class _Search:
    """Follows a function into the others of its file, and into the attributes that they name."""

    def __init__(self, function: Callable[..., Any], names: set[str]) -> None:
        self.holders: list[_Holder] = []
        self.names = set(names)
        self._followed = frozenset(names)
        self._seen: set[object] = set()
        self._file: str | None = None
        self._hold((), {"": function}, "")

    def _hold(self, path: Path, owner: Any, name: str | None = None) -> None:
        """Adds a holder of the variable `name`, or of all that are followed, and visits them."""
        holder = _Holder(path, owner, self._followed if name is None else (name,))
        self.holders.append(holder)
        for leaf in holder.leaves():
            if id(leaf.value) not in self._seen and not isinstance(leaf.value, torch.Tensor):
                self._seen.add(id(leaf.value))
                self._visit(leaf.value, leaf.path)

    def _visit(self, value: Any, path: Path) -> None:
        if isinstance(value, functools.partial):
            self._hold(path, {"": value.func}, "")
            self._hold(path, {"args": value.args, "keywords": value.keywords}, None)
        elif isinstance(value, MethodType):
            self._hold(path, {"": value.__func__}, "")
            self._hold(path, {"": value.__self__}, "")
        elif isinstance(value, staticmethod | classmethod):
            self._visit(value.__func__, path)
        elif isinstance(value, FunctionType):
            self._enter(value, path)
        elif isinstance(value, nn.Module):
            for kind in dict.fromkeys(map(type, value.modules())):
                self._hold(path, {"": inspect.getattr_static(kind, "forward")}, "")
            for hook in (x for x in Walk(value).met.values() if isinstance(x, FunctionType)):
                self._hold(path, {"": hook}, "")
        elif isinstance(value, type | ModuleType):
            if not _is_of_a_library(value):
                self._hold(path, value)
        elif type(getattr(value, "__dict__", None)) is dict:
            outer = self._followed
            self._followed = _with_names_of_methods(type(value), outer)
            self._hold(path, value)
            self._followed = outer
            self._hold(path, {"": type(value)}, "")

    def _enter(self, function: FunctionType, path: Path) -> None:
        code = function.__code__
        if wrapped := vars(function).get("__wrapped__"):  # by torch.compile, or any decorator
            self._hold(path, {"": wrapped}, "")
        if _is_of_a_library(function) or wrapped or self._file not in (None, code.co_filename):
            return
        self._file = code.co_filename
        names = list(dict.fromkeys(_names_in(code)))
        self.names.update(names)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._seen:
                self._seen.add(id(cell))
                self._hold((Attribute(name),), cell)
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.default is not parameter.empty:
                self._hold((), {name: parameter.default}, name)
        for name in names:
            if name in function.__globals__ and (code.co_filename, name) not in self._seen:
                self._seen.add((code.co_filename, name))
                self._hold((), function.__globals__, name)


class Surroundings:
    """The modules, tensors and containers that a function can reach by the names in its code."""

    def __init__(self, function: Callable[..., Any]) -> None:
        names = {"__call__", "forward", "backward", "args", "keywords"}
        # The methods that one search finds use further names.
        while not (search := _Search(function, names)).names <= names:
            names = search.names
        self._holders = [x for x in search.holders if not x.holds_only_code()]

    def save(self, state: State, parameters: bool) -> None:
        """Saves all of it in `state`. The values of parameters are copied only on request."""
        for holder in self._holders:
            holder.save(state, parameters)

    def tensors(self) -> dict[Path, torch.Tensor]:
        """Returns the tensors as they are now, under each path such as `self.norm.running_mean`."""
        leaves = [
            leaf._replace(path=(*root, *leaf.path))
            for holder in self._holders
            if holder.may_hold_tensors()
            for root, value, _ in holder.leaves()
            if isinstance(value, torch.Tensor | nn.Module)
            for leaf in Walk(value, "the model").tensors()
        ]
        found = {}
        for path, tensor, _ in with_plain_paths(leaves, ()):
            steps = tuple(x for x in path if x not in ("", WRAPPED))
            found[steps] = tensor
            if tensor.is_leaf and not _is_lazy(tensor) and tensor.grad is not None:
                found[(*steps, Attribute("grad"))] = tensor.grad
        return {path: x for path, x in found.items() if not _is_lazy(x)}
