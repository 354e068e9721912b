"""NumPy arrays as tensors, without importing NumPy for those who do not use it."""

import sys
from types import SimpleNamespace
from typing import Any

import torch


def as_tensor(value: Any) -> torch.Tensor:
    """Shares an array's memory if PyTorch can address it; the result must only be read."""
    if isinstance(value, torch.Tensor):
        return value
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(value, numpy.ndarray | numpy.generic):
        return torch.as_tensor(value)
    array = numpy.asarray(value)
    addressable = all(step >= 0 and step % max(array.itemsize, 1) == 0 for step in array.strides)
    if not (addressable and array.dtype.isnative and array.flags.aligned):
        array = numpy.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    elif not array.flags.writeable:
        # PyTorch warns about read-only memory, so it is shown a writable alias.
        interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
        array = numpy.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(array)
