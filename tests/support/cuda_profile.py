"""The operator _profile, on any of the fixture `cuda_kernels`."""

import math

import torch

from .backends import moved
from .cuda_host import CudaOnHost, Memory, bits_of, optional

# Looked up now, so that tests can put something else in its place.
OPERATOR = torch.ops.torchclose._profile.default
_TERMS, _HISTOGRAM_BINS = 13, 60


def profile(kernels, *arguments):
    if isinstance(kernels, CudaOnHost):
        return _on_host(kernels, *arguments)
    there = (moved(x, kernels.device) if isinstance(x, torch.Tensor) else x for x in arguments)
    return [output.cpu() for output in OPERATOR(*there)]


def _narrowed(tensor, dim, start, count, step):
    if tensor is None or tensor.dim() == 0 or tensor.shape[dim] == 1:
        return tensor
    return tensor[(slice(None),) * dim + (slice(start, start + (count - 1) * step + 1, step),)]


def _stride(tensor, dim):
    is_flat = tensor is None or tensor.dim() == 0 or tensor.shape[dim] == 1
    return 0 if is_flat else tensor.stride(dim)


def _on_host(host, a, b, *arguments):
    """Builds the ProfileProblem of csrc/core/profile.h, for a window that is not empty."""
    tolerance, inputs = arguments[:4], [a, b, *arguments[4:8]]
    window, grid, levels, *detail = arguments[8:]
    halves = grid[: len(grid) // 2], grid[len(grid) // 2 :]
    axes = [list(half) or [0, 1, 0] + [0] * a.dim() for half in halves]
    dims, first_index, cells = [], 0, 1
    for dim in range(a.dim()):
        start, count, step, origin, width, bins = window[6 * dim : 6 * dim + 6]
        inputs[:4] = (_narrowed(x, dim, start, count, step) for x in inputs[:4])
        inputs[4:] = (_narrowed(x, dim, origin, count, 1) for x in inputs[4:])
        index_stride = math.prod(a.shape[dim + 1 :])
        first_index += start * index_stride
        for axis in axes:
            axis[0] += origin * axis[3 + dim]
        strides, weights = (_stride(x, dim) for x in inputs), (axis[3 + dim] for axis in axes)
        dims.append([count, *strides, index_stride * step, origin, width, cells, *weights])
        cells += bins
    dims = sorted(dims, key=lambda dim: dim[1] or math.inf) or [[1] + [0] * 12]
    first_tile, cells = cells if grid else 0, cells + axes[0][2] * axes[1][2]
    numbers = [*bits_of(levels), *detail, first_index, *axes[0][:3], *axes[1][:3], first_tile]
    numbers += [cells, len(dims), *(n for dim in dims for n in dim)]
    operands = optional(x if x is None else Memory.of(x) for x in inputs)
    reply = bytearray(host.send("profile", tolerance, numbers, operands))
    pooled, histogram, notable = torch.frombuffer(reply, dtype=torch.float64).tensor_split(
        [_TERMS * cells, _TERMS * cells + _HISTOGRAM_BINS]
    )
    return [pooled.view(_TERMS, cells), notable.view(torch.int64).view(-1, 2), histogram]
