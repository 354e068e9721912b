"""Which tensors belong to another sequence than `mask=` does, though they have its shape."""

from typing import Any

import torch

from ..._core.judge.layers import CHANGED_BY_TOKENS
from ..._core.memory import has_plain_memory, write
from ..tensors import has_floats
from ..trace.leaves import Path, TensorLeaf, plain_path
from ..trace.run import Key
from ..trace.runner import Runner
from ..trace.tracer import Call, Tracer
from .positions import Positions

_SAMPLES = 256


class _PaddingProbe(Tracer):
    """Puts other values at the masked positions of one input, and samples all outputs there."""

    def __init__(self, positions: Positions, changed: Path | None) -> None:
        super().__init__()
        self._positions, self._changed = positions, changed
        self.samples: dict[tuple[Key, Path], torch.Tensor] = {}

    def on_start(self, call: Call) -> None:
        for path, x, _ in () if self.stack else call.inputs:
            if path == self._changed and (mask := self._positions.mask_for(x.shape)) is not None:
                write(x, x.where(mask.to(x.device), torch.where(x == x.max(), x.min(), x.max())))

    def on_return(self, call: Call, output: Any, leaves: list[TensorLeaf]) -> Any:
        for path, x, _ in (leaf for leaf in leaves if leaf.is_readable and has_floats(leaf.tensor)):
            if (mask := self._positions.mask_for(x.shape)) is not None:
                hidden = x.masked_select(~mask.to(x.device))
                self.samples[call.key, path] = hidden[:: len(hidden) // _SAMPLES | 1].float().cpu()
        return output


def foreign_outputs(port: Runner, positions: Positions) -> dict[Key, set[Path]]:
    """Returns, for each call, the paths of the outputs to which the mask does not apply.

    They change with the padding of another input, and not with that of the mask's own input. The
    mask's own is the input that the model reads first, as it does an encoder's tokens. If two or
    more inputs fit the mask, this takes one run of the port, and one more for each of them.
    """
    inputs = [
        plain_path(path)
        for path, x in port.arguments.tensors.items()
        if has_plain_memory(x) and not x.is_complex() and positions.mask_for(x.shape) is not None
        if ((x != x.min()) & (x != x.max())).any()  # or it is a mask itself
    ]
    if len(inputs) < 2:
        return {}
    probes = [_PaddingProbe(positions, path) for path in (None, *inputs)]
    for probe in probes:
        port.trace(probe, "following the padding")
    plain = probes[0].samples

    def reached(probe: _PaddingProbe) -> list[bool]:
        samples = ((probe.samples.get(output), before) for output, before in plain.items())
        return [
            now is not None
            and now.shape == before.shape
            and bool(now.dist(before) > CHANGED_BY_TOKENS * before.norm())
            for now, before in samples
        ]

    foreign, is_foreign = dict[Key, set[Path]](), False
    by_input = sorted(map(reached, probes[1:]), reverse=True)  # the mask's own comes first
    for (key, path), own, *others in zip(plain, *by_input, strict=True):
        # One that no padding reaches, since it is filled there, goes with the one before it.
        if is_foreign := not own and (any(others) or is_foreign):
            foreign.setdefault(key, set()).add(path)
    return foreign
