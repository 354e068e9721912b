"""The reference's run: what each module took and returned."""

from typing import Any, NamedTuple

import torch

from .error import is_same
from .names import Site
from .tracer import Call, Key, Tracer
from .tree import Leaf, is_plain


class Record(NamedTuple):
    site: Site
    inputs: list[Leaf]
    outputs: list[Leaf]
    epsilon: float
    siblings: list[Key]  # all the calls that its caller made,
    position: int  # and how many of them came before it


class Recording(Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.records: dict[Key, Record] = {}
        self._latest: dict[tuple[Any, ...], torch.Tensor] = {}

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """One module's output is the input of the next and its caller's output: it is kept once."""
        if not is_plain(tensor):
            return torch.empty(0, device="meta")
        tensor = tensor.detach()
        place = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.numel()
        known = self._latest.get(place)
        if known is not None and known.is_contiguous():
            known = known.view(tensor.shape)
        # By value, since kernels can write to a tensor without counting up its version.
        if known is None or not is_same(known, tensor):
            known = self._latest[place] = tensor.clone()
        return known

    def _copies(self, call: Call, leaves: list[Leaf]) -> list[Leaf]:
        return [x._replace(tensor=self._copy(x.tensor)) for x in leaves if call.site.is_matched]

    def on_start(self, call: Call) -> None:
        call.originals = self._copies(call, call.inputs)

    def on_return(self, call: Call, output: Any, leaves: list[Leaf]) -> Any:
        siblings = self.stack[-1].children if self.stack else []
        outputs = self._copies(call, leaves)
        self.records[call.key] = Record(
            call.site, call.originals, outputs, call.epsilon, siblings, len(siblings)
        )
        return output
