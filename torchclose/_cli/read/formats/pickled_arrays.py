"""Turns the description of a tensor or of a NumPy array into the real thing, when it is needed."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from ...._torch.rebuild import PREFIX, SUBCLASS, rebuilt, typed_storage
from ..entries import Opaque, Refused, called_damaged
from .numpy_files import as_bytes, from_array
from .pickles import DICT, Global, Node, checked_small, is_node
from .signatures import is_read, starts_as

_BY_PYTORCH = {"tensor", "tensor_v2", "tensor_v3", "qtensor", "sparse_tensor"}
_FROM_DEVICES = {"device_tensor_from_cpu_tensor", "device_tensor_from_numpy", "xla_tensor"}
_META = "meta_tensor_no_storage"
_OLD_WRAPPERS = ("torch.nn.parameter.Parameter", "torch.autograd.variable.Variable")
_SIMPLE_DTYPE = re.compile(r"[biufcSU]\d{1,12}")
_PICKLED_ARRAY = rb"\x80[\x02-\x05].*(torch\._utils|numpy\._?core)"
_NUMPY = "numpy._reconstruct"


@dataclass(frozen=True)
class Storage:
    """The memory that a pickled tensor refers to, and that is stored outside the pickle."""

    dtype: torch.dtype
    read: Callable[[], torch.Tensor]  # its bytes


def _rebuilder(value: Node) -> str:
    """Gives the kind of PyTorch's function that rebuilds the node, such as "tensor_v2", or ""."""
    return value.name.removeprefix(PREFIX) if value.name.startswith(PREFIX) else ""


def _numpy_function(value: Any) -> str:
    is_numpy = isinstance(value, Node) and value.name.startswith("numpy.")
    return value.name.rpartition(".")[2] if is_numpy else ""


def _raw(data: Any) -> Any:
    return data.encode("latin1") if isinstance(data, str) else data  # Python 2's bytes


def _numpy_dtype(dtype: Node) -> Any:
    """Gives the dtype that the node describes, if one simple code does.

    It returns None for records, dates and dtypes from other packages.
    """
    code = dtype.args[0]
    if not isinstance(code, str) or not _SIMPLE_DTYPE.fullmatch(code):
        return None
    return numpy.dtype(code).newbyteorder(dtype.state[1])


def _from_numpy_state(state: Any) -> tuple[Any, Any] | None:
    """Returns the array and the attributes in the state that NumPy pickles, or None for others.

    Subclasses, masked arrays and JAX's arrays all hold that state.
    """
    if not (isinstance(state, tuple) and len(state) >= 5 and _numpy_function(state[2]) == "dtype"):
        return None
    version, shape, _, is_fortran, data, *more = state
    if not isinstance(shape, tuple) or not isinstance(is_fortran, int):
        return None
    if isinstance(data, list):  # of objects
        return data, Node(DICT, items=[("__state__", more)]) if more else None
    if len(more) == 2 and isinstance(more[0], bytes | str):
        flags = Node("numpy.dtype", ("b1",), (3, "|"))
        mask = Node(_NUMPY, state=(version, shape, flags, is_fortran, more[0]))
        attributes = Node(DICT, items=[("mask", mask), ("fill_value", more[1])])
        return Node(_NUMPY, state=state[:5], elements=[mask]), attributes
    return Node(_NUMPY, state=state[:5]), Node(DICT, items=[("__state__", more)]) if more else None


def unwrapped(value: Any) -> tuple[Any, Any]:
    """Returns what a Parameter, a subclass or a NumPy scalar wraps, and the wrapper's attributes.

    Any other value is returned as it is, with None.
    """
    if found := _from_numpy_state(value.state if _numpy_function(value) else value):
        return found
    if not isinstance(value, Node):
        return value, None
    if _rebuilder(value) in ("parameter", "parameter_with_state"):
        inner, attributes = unwrapped(value.args[0])
        return inner, (attributes, value.args[3]) if len(value.args) > 3 else attributes
    if value.name == "dill._dill._create_array" and (found := _from_numpy_state(value.args[2])):
        return found[0], (found[1], value.args[3])
    if value.name in _OLD_WRAPPERS:  # from before PyTorch 0.4
        return (value.args or value.state)[0], None
    if value.name.startswith(SUBCLASS):
        rebuild, _, args, attributes = value.args
        if isinstance(rebuild, Global):
            return Node(rebuild.name, args), attributes
    if _numpy_function(value) == "scalar" and (dtype := _numpy_dtype(value.args[0])) is not None:
        data = _raw(value.args[1])
        return numpy.frombuffer(data, dtype).item() if data else "", None
    return value, None


def is_array(value: Any) -> bool:
    """Tells whether an unwrapped value becomes an entry, which `read_array` can be asked for."""
    if isinstance(value, bytes | bytearray):  # a whole file, saved within this one
        return is_read(head := bytes(value[:4096])) or starts_as(head, _PICKLED_ARRAY)
    if not isinstance(value, Node):
        return isinstance(value, Storage)
    rebuilder = _rebuilder(value)
    return (
        rebuilder in {*_BY_PYTORCH, *_FROM_DEVICES, _META}
        or (bool(rebuilder) and any(isinstance(arg, Storage) for arg in value.args[:8]))
        or _numpy_function(value) in ("_reconstruct", "_frombuffer")
    )


def _numpy_array(value: Node) -> torch.Tensor | Opaque:
    if _numpy_function(value) == "_reconstruct":
        shape, described, is_fortran, data = value.state[-4:]
        order, axes = "F" if is_fortran else "C", []
    else:
        data, described, shape, order, *axes = value.args
    if (dtype := _numpy_dtype(described)) is None:
        name = f"{described.args[0]} {described.state} in {order} order {axes or ''}".strip()
        caveat = "a pickled array of that dtype is not decoded"
        return Opaque(name, tuple(shape), as_bytes(_raw(data)), caveat)
    array: Any = numpy.frombuffer(_raw(data), dtype)
    if order == "K":  # the shape is in the order of memory
        array = array.reshape(shape).transpose(*axes)
    else:
        array = array.reshape(shape, order=order)
    for mask in value.elements:  # what lies under a mask is no value
        array = numpy.where(read_array(mask).numpy(), numpy.zeros((), dtype), array)
    return from_array(array if dtype.isnative else array.copy())


def _argument(value: Any) -> Any:
    """Makes the real argument of one of PyTorch's rebuilding functions from its description."""
    if isinstance(value, Storage):
        return typed_storage(value.read(), value.dtype)
    if isinstance(value, tuple | list):
        return type(value)(map(_argument, value))
    if is_node(value, DICT):
        return dict(value.items)
    if isinstance(value, Node) and value.name != "torch.serialization._get_layout":
        return read_array(unwrapped(value)[0])
    if isinstance(value, Global | Node):
        name = value.name if isinstance(value, Global) else value.args[0]
        constant = vars(torch).get(name.removeprefix("torch."))
        if not isinstance(constant, torch.dtype | torch.layout | torch.qscheme):
            raise Refused(f"it needs {name}, which this PyTorch lacks")
        return constant
    return value


def read_array(value: Storage | Node | bytes) -> Any:
    """Makes the tensor or the opaque array that a value describes.

    It calls only a fixed set of PyTorch's functions, and raises `Refused` for any other.
    """
    if isinstance(value, Storage):
        return torch.empty(0, dtype=value.dtype).set_(value.read().untyped_storage())
    if not isinstance(value, Node):
        return Opaque("bytes", (), as_bytes(value), "a file within a file is not opened")
    if _numpy_function(checked_small(value)):
        return _numpy_array(value)
    rebuilder = _rebuilder(value)
    if rebuilder == _META:
        raise Refused("it was saved from the meta device, without values")
    if rebuilder in _FROM_DEVICES:
        return _argument(value.args[0]).to(dtype=_argument(value.args[1]))
    if rebuilder not in _BY_PYTORCH:
        raise Refused(f"it is made by {value.name}, which diff does not call")
    with called_damaged("tensor"):
        return rebuilt(rebuilder, lambda: _argument(value.args))
