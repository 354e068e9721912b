"""Turns the stand-ins for tensors and NumPy arrays into the real thing, when it is needed."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
import torch

from ..entries import Opaque
from .numpy_files import from_array
from .stand_ins import Named, StandIn

_REBUILD = "torch._utils._rebuild_"
_BY_PYTORCH = {"tensor", "tensor_v2", "tensor_v3", "qtensor", "sparse_tensor"}
_FROM_DEVICES = {"device_tensor_from_cpu_tensor", "device_tensor_from_numpy", "xla_tensor"}
_META = "meta_tensor_no_storage"


class Storage(NamedTuple):
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]  # its bytes


def _rebuilder(value: StandIn) -> str:
    return value.name.removeprefix(_REBUILD) if value.name.startswith(_REBUILD) else ""


def _numpy_function(value: Any) -> str:
    is_numpy = isinstance(value, StandIn) and value.name.startswith("numpy.")
    return value.name.rpartition(".")[2] if is_numpy else ""


def _raw(data: Any) -> Any:
    if isinstance(data, StandIn) and data.name.endswith(".bytes") and not data.args:
        return b""
    return data.encode("latin1") if isinstance(data, str) else data


def _numpy_dtype(dtype: StandIn) -> Any:
    """None for records, dates and dtypes from other packages, which one code does not describe."""
    code = dtype.args[0]
    if not isinstance(code, str) or code[0] not in "biufcSU":
        return None
    return numpy.dtype(code).newbyteorder(dtype.state[1])


def unwrapped(value: Any) -> tuple[Any, Any]:
    """Without the wrapping of a Parameter, a subclass or a NumPy scalar; then its attributes."""
    if not isinstance(value, StandIn):
        return value, None
    if _rebuilder(value) in ("parameter", "parameter_with_state"):
        return value.args[0], value.args[3] if len(value.args) > 3 else None
    if value.name.startswith("torch._tensor._rebuild_from_type"):
        rebuild, _, args, attributes = value.args
        if isinstance(rebuild, Named):
            return rebuild(*args), attributes
    if _numpy_function(value) == "scalar" and (dtype := _numpy_dtype(value.args[0])) is not None:
        data = _raw(value.args[1])
        return numpy.frombuffer(data, dtype).item() if data else "", None
    if _numpy_function(value) == "_reconstruct" and isinstance(value.state[-1], list):
        return value.state[-1], None  # an array of objects
    return value, None


def is_array(value: Any) -> bool:
    if not isinstance(value, StandIn):
        return isinstance(value, Storage)
    rebuilder = _rebuilder(value)
    return (
        rebuilder in {*_BY_PYTORCH, *_FROM_DEVICES, _META}
        or (bool(rebuilder) and any(isinstance(arg, Storage) for arg in value.args))
        or _numpy_function(value) in ("_reconstruct", "_frombuffer")
    )


def _numpy_array(value: StandIn) -> torch.Tensor | Opaque:
    if _numpy_function(value) == "_reconstruct":
        shape, described, is_fortran, data = value.state[-4:]
        order = "F" if is_fortran else "C"
    else:
        data, described, shape, order = value.args
    if (dtype := _numpy_dtype(described)) is None:
        stored = torch.from_numpy(numpy.frombuffer(_raw(data), "u1").copy())
        name = f"{described.args[0]} {described.state} in {order} order"
        return Opaque(name, shape, stored, False, "a pickled array of that dtype is not decoded")
    array = numpy.frombuffer(_raw(data), dtype).reshape(shape, order=order)  # type: ignore[call-overload]
    return from_array(array if dtype.isnative else array.copy())


def _argument(value: Any) -> Any:
    if isinstance(value, Storage):
        untyped = value.read().untyped_storage()
        return torch.TypedStorage(wrap_storage=untyped, dtype=value.dtype, _internal=True)
    if isinstance(value, tuple | list):
        return type(value)(map(_argument, value))
    if isinstance(value, StandIn) and value.name != "torch.serialization._get_layout":
        return read_array(unwrapped(value)[0])
    if isinstance(value, Named | StandIn):
        name = value.name if isinstance(value, Named) else value.args[0]
        constant = vars(torch).get(name.removeprefix("torch."))
        if not isinstance(constant, torch.dtype | torch.layout | torch.qscheme):
            raise ValueError(f"it needs {name}, which this PyTorch lacks")
        return constant
    return value


def read_array(value: Storage | StandIn) -> Any:
    if isinstance(value, Storage):
        return torch.empty(0, dtype=value.dtype).set_(value.read().untyped_storage())
    if _numpy_function(value):
        return _numpy_array(value)
    rebuilder = _rebuilder(value)
    if rebuilder == _META:
        raise ValueError("it was saved from the meta device, without values")
    if rebuilder in _FROM_DEVICES:
        return _argument(value.args[0]).to(_argument(value.args[1]))
    if rebuilder not in _BY_PYTORCH:
        raise ValueError(f"it is made by {value.name}, which diff does not call")
    with warnings.catch_warnings(), torch.sparse.check_sparse_tensor_invariants():
        warnings.simplefilter("ignore")  # about deprecated and experimental kinds of tensor
        tensor = getattr(torch._utils, f"_rebuild_{rebuilder}")(*_argument(value.args))
        torch._utils._validate_loaded_sparse_tensors()
    return tensor.detach()
