"""The operator _accuracy on any of the fixture `backend`, and the parts that its cells hold."""

import math

import torch

from torchclose._core.accuracy_cells import sample_in
from torchclose._core.tolerance import Tolerance

from .backends import moved
from .cuda_host import CudaOnHost, Memory, optional

_FIELDS_OF_CELL, _FIELDS_OF_DIM, _FIELDS_OF_FAMILY = 7, 10, 5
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


def _families(found):
    numbers = torch.tensor(torch.ops.torchclose._accuracy_families(found.shape))
    return numbers.view(-1, _FIELDS_OF_FAMILY).tolist()


def sample_of(found):
    """A row for each quantity, in order, without the elements that have no size."""
    sample = sample_in(found.tensor[: _families(found)[0][2]])
    return sample[:, sample[0] > 0].sort().values


def slices_of(found):
    """For each dimension: each slice's start, stop and count, and its means and maxima in turn."""
    for _, size, first, count, shift in _families(found):
        own, starts = found.tensor[first : first + count], torch.arange(count) << shift
        places = torch.stack([starts, (starts + (1 << shift)).clamp(max=size), own[:, 0]], 1)
        means = (own[:, 1:4] / own[:, :1]).minimum(own[:, 4:])
        figures = torch.stack([means, own[:, 4:]], 2).flatten(1)
        yield torch.cat([places, figures], 1)[own[:, 0] > 0]
