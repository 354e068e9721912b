"""Brings the operators' small results to the host, with one wait for each device."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable

import torch

from .._core.sharding import is_sharded


class Readings:
    """Its attributes that are tensors become flat lists of numbers once it is `read`."""


def local(result: torch.Tensor) -> torch.Tensor:
    return result.to_local() if is_sharded(result) else result  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=16, typed=True)
def scalar(value: bool | float) -> torch.Tensor:
    """The operators read it beside a tensor of any device. It must not be written to."""
    dtype = torch.bool if isinstance(value, bool) else torch.float64
    return torch.full((), value, dtype=dtype, device="cpu")


def read(pending: Iterable[Readings]) -> None:
    on_device = defaultdict(list)
    for readings in pending:
        for name, value in vars(readings).items():
            if isinstance(value, torch.Tensor):
                result = local(value).view(-1)
                on_device[result.device].append((readings, name, result))
    for entries in on_device.values():
        numbers = iter(torch.cat([result for _, _, result in entries]).tolist())
        for readings, name, result in entries:
            setattr(readings, name, list(itertools.islice(numbers, len(result))))
