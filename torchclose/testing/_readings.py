"""Brings the operators' small results to the host, with one wait for each device."""

import functools
from collections.abc import Iterable

import torch

from .._core.accuracy import Pending
from .._core.readings import on_host
from .._core.sharding import is_sharded


class Readings:
    """An object whose attributes hold results that may still be on a device, until `read`."""


def local(result: torch.Tensor) -> torch.Tensor:
    """Returns the plain tensor of an operator's result, which for DTensors is replicated."""
    return result.to_local() if is_sharded(result) else result  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=16, typed=True)
def scalar(value: bool | float) -> torch.Tensor:
    """Returns a shared 0-d tensor on the host, which the operators read beside any device's.

    It must not be written to.
    """
    dtype = torch.bool if isinstance(value, bool) else torch.float64
    return torch.full((), value, dtype=dtype, device="cpu")


def read(pending: Iterable[Readings]) -> None:
    """Replaces each tensor attribute by a flat list of numbers, and each Pending by an Accuracy."""
    entries = [
        (readings, name, value)
        for readings in pending
        for name, value in vars(readings).items()
        if isinstance(value, torch.Tensor | Pending)
    ]
    results = on_host([x.cells if isinstance(x, Pending) else local(x) for _, _, x in entries])
    for (readings, name, value), result in zip(entries, results, strict=True):
        found = value.judged(result) if isinstance(value, Pending) else result.view(-1).tolist()
        setattr(readings, name, found)
