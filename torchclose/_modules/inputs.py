"""A model's own copy of the arguments, in its dtype and on its device."""

import copy
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from .._core.devices import device_for
from .._core.dtypes import is_integer
from .._core.memory import has_plain_memory
from .._core.trees import Walk
from .error import cast, onto

Inputs = tuple[Sequence[Any], dict[str, Any]]


class Arguments:
    """Makes a deep copy for each run, since models write to their inputs and append to caches."""

    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        self._inputs = inputs
        found = Walk(inputs, "`args` and `kwargs`", lambda x: isinstance(x, nn.Module)).met.values()
        self._modules = [x for x in found if isinstance(x, nn.Module)]
        self._tensors = [x for x in found if isinstance(x, torch.Tensor)]
        weights = [*model.parameters(), *model.buffers()]
        floats = (x.dtype for x in weights if x.is_floating_point() and x.itemsize > 1)
        self._dtype = next(floats, None)
        home = device_for(*self._tensors)
        self._device = next((x.device for x in weights if x.dim()), device_for(*weights))
        self._device = self._device if weights else home
        self.devices = {self._device, *(x.device for x in self._tensors)}
        # One that is kept apart from the rest, as lengths on the host are, stays there.
        sizes = {id(x.batch_sizes) for x in found if isinstance(x, PackedSequence)}
        self._moving = [
            x
            for x in self._tensors
            if x.device != self._device
            and id(x) not in sizes
            and (x.device == home or self._device.type == "cpu")
        ]

    def choices(self) -> Iterator[set[int]]:
        """Ids of tensors to leave on the host, to be tried in turn.

        Where all arguments are on the host, nothing tells lengths from tokens but the model.
        """
        small = [
            id(x) for x in self._moving if x.is_cpu and x.dim() <= (1 if is_integer(x.dtype) else 0)
        ]
        yield set()
        yield from ({one} for one in small)
        if len(small) > 1:
            yield set(small)
        if len(small) > 2:
            yield from (set(small) - {one} for one in small)

    def copied(self, on_host: Container[int]) -> Inputs:
        copies: dict[int, Any] = {id(x): x for x in self._modules}
        moving = {id(x) for x in self._moving if id(x) not in on_host}
        for tensor in self._tensors:
            twin = tensor.detach().clone()
            if self._dtype and twin.is_floating_point():
                if self._dtype == torch.float64 and id(tensor) in moving:
                    twin = twin.to(self._device)  # its own device may have no float64
                twin = cast(twin, self._dtype) if has_plain_memory(twin) else twin.to(self._dtype)
            if id(tensor) in moving:
                twin = onto(self._device, twin)
            copies[id(tensor)] = twin.requires_grad_(tensor.requires_grad)
        try:
            return copy.deepcopy(self._inputs, copies)
        except TypeError as error:
            raise TypeError(
                f"torchclose: expected `args` and `kwargs` that can be copied for each run: {error}"
            ) from error
