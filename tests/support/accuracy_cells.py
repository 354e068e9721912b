"""The operator _accuracy, on any of the fixture `backend`."""

import math

import torch

from torchclose._core.tolerance import Tolerance

from .backends import moved
from .cuda_host import CudaOnHost, Memory, optional

_FIELDS_OF_CELL, _FIELDS_OF_DIM = 7, 10
_TASKS = "errors", "sample", "units"
_NO_FILL = torch.full((3,), math.inf, dtype=torch.float64)


def cells(backend, inputs, fold, origin=()):
    if not isinstance(backend, CudaOnHost):
        there = (x if x is None else moved(x, backend.device) for x in (*inputs, fold.fill))
        return torch.ops.torchclose._accuracy(*there, *fold[1:], origin).cpu()
    layouts = (x if x is None else torch.empty_strided(x.shape, x.stride()) for x in inputs)
    count, *dims = torch.ops.torchclose._accuracy_dims(*layouts, fold.shape, origin)
    fill = (_NO_FILL if fold.fill is None else fold.fill).view(torch.int64).tolist()
    numbers = [count, _TASKS.index(fold.task), *fill, math.prod(fold.shape)]
    numbers += [len(dims) // _FIELDS_OF_DIM, *dims]
    operands = optional(x if x is None else Memory.of(x) for x in inputs)
    reply = backend.send("accuracy", Tolerance(fold.nearness, 0, fold.equal_nan), numbers, operands)
    return torch.frombuffer(bytearray(reply), dtype=torch.float64).view(-1, _FIELDS_OF_CELL)
