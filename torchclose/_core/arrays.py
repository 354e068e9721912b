"""Arrays and numbers as tensors, without importing NumPy for those who do not use it."""

import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

# The dtype in which each of Python's types of number is compared.
NUMBER_DTYPES = {int: torch.int64, float: torch.float64, complex: torch.complex128}


class UnreadableArray(TypeError):
    """An array holds numbers, but no tensor would mean the same."""


def _extension_dtype(dtype: Any) -> torch.dtype | None:
    """Returns PyTorch's dtype for one of ml_dtypes, which gives the same formats the same names."""
    if not dtype.type.__module__.startswith("ml_dtypes"):
        return None
    twin = vars(torch).get(dtype.name)
    # PyTorch's int4 and its like are names without arithmetic.
    if not isinstance(twin, torch.dtype) or not (twin.is_floating_point or twin.is_complex):
        raise UnreadableArray(
            f"PyTorch cannot read an array of {dtype.name}; convert it with astype('float32')"
        )
    return twin


def is_plain_array(value: object) -> bool:
    return "numpy" in sys.modules and type(value) is sys.modules["numpy"].ndarray


def is_object_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray) and value.dtype == object


def is_array(value: object) -> bool:
    """Whether a value is an array of NumPy or another library that holds no Python objects."""
    kind = type(value)
    is_any = hasattr(kind, "__array__") or hasattr(kind, "__dlpack__")
    return is_any and not isinstance(value, torch.Tensor) and not is_object_array(value)


def python_scalar(value: Any) -> Any:
    """Returns a NumPy bool or number as Python's own, and any other value as it is."""
    if type(value) in NUMBER_DTYPES or (numpy := sys.modules.get("numpy")) is None:
        return value
    return (
        value.item() if isinstance(value, numpy.generic) and value.dtype.kind in "biufc" else value
    )


def tensor_of_numbers(numbers: Sequence[complex]) -> torch.Tensor:
    """Returns one or more Python numbers of one type as a vector on the CPU, unrounded.

    PyTorch raises an error for an int that int64 does not hold.
    """
    return torch.tensor(numbers, dtype=NUMBER_DTYPES[type(numbers[0])], device="cpu")


def as_tensor(value: Any) -> torch.Tensor:
    """Returns a tensor, an array, a number or a list of numbers as a tensor.

    The result shares an array's memory if PyTorch can address it, so it must only be read. It
    raises UnreadableArray for a masked array, and for a dtype that PyTorch lacks.
    """
    if isinstance(value, torch.Tensor):
        return value
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(value, numpy.ndarray | numpy.generic):
        # A default device must not move the data, least of all to `meta`, where it is lost.
        return torch.as_tensor(value, device=None if hasattr(value, "__dlpack__") else "cpu")
    if "numpy.ma" in sys.modules and numpy.ma.is_masked(value):
        raise UnreadableArray(
            "a NumPy masked array would lose its mask; compare its filled() values, or give "
            "assert_close its `data` and mask=~array.mask"
        )
    array = numpy.asarray(value)
    extension = _extension_dtype(array.dtype)
    if extension:
        array = array.view(numpy.dtype(f"i{array.itemsize}").newbyteorder(array.dtype.byteorder))
    addressable = all(step >= 0 and step % max(array.itemsize, 1) == 0 for step in array.strides)
    if not (addressable and array.dtype.isnative and array.flags.aligned):
        array = numpy.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    elif not array.flags.writeable:
        # PyTorch warns about read-only memory, so it is shown a writable alias.
        interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
        array = numpy.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    tensor = torch.from_numpy(array)
    return tensor.view(extension) if extension else tensor
