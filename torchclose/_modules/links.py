"""Which calls of the reference a call of the port stands for."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from .error import coarsest
from .leaves import TensorLeaf
from .runs import Key, Record, Run

How = Literal["name", "weights", "order"]


class Link(NamedTuple):
    records: tuple[Record, ...]  # several if the port fused them, in the order of their pieces
    how: How
    piece: tuple[int, int] | None = None  # start and length, if the port split the call
    folded: Record | None = None  # a batch norm that follows, and that the port folded in

    @property
    def all_records(self) -> tuple[Record, ...]:
        return (*self.records, self.folded) if self.folded else self.records

    @property
    def results(self) -> tuple[Record, ...]:
        """The calls whose outputs make up the port's."""
        return (self.folded,) if self.folded else self.records

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(record.module.name for record in self.all_records)

    def inputs(self, run: Run) -> list[TensorLeaf]:
        return run.leaves(self.records[0].inputs)

    def outputs(self, run: Run) -> list[TensorLeaf]:
        if len(self.records) == 1 and not self.piece:
            return run.leaves(self.results[0].outputs)
        firsts = [run.leaves(record.outputs[:1])[0] for record in self.records]
        return [firsts[0]._replace(tensor=self.joined([x.tensor for x in firsts]))]

    def joined(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        """The port's output or its gradient, from one for each of `results`."""
        dim = self.records[0].feature_dim
        if self.piece:
            return tensors[0].narrow(dim, *self.piece)
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


def can_be_joined(whole: Record, pieces: list[Record]) -> bool:
    """Whether the first outputs of `pieces`, side by side, could be that of `whole`."""
    if not all(x.width and x.outputs[0].tensor is not None for x in (whole, *pieces)):
        return False
    others = {
        (x.feature_dim, x.outputs[0].numel // x.width, len(x.outputs[0].shape)) for x in pieces
    }
    rests = {x.outputs[0].shape[: x.feature_dim] for x in pieces}
    return len(others) == len(rests) == 1 and sum(x.width for x in pieces) == whole.width


@dataclass
class Plan:
    port: Run
    reference: Run
    links: dict[Key, Link] = field(default_factory=dict)
    declined: set[str] = field(default_factory=set)  # modules that `rename` gives no counterpart

    def link(self, mine: list[Record], theirs: list[Record], how: How) -> None:
        """One side has one call, and the other that call's pieces in their order."""
        start = 0
        for record in mine:
            piece = (start, record.width) if len(mine) > 1 else None
            self.links[record.key] = Link(tuple(theirs), how, piece)
            start += record.width

    def taken(self) -> set[Record]:
        """The reference's calls that have a counterpart."""
        links = (self.links[x.key] for x in self.port.records if x.key in self.links)
        return {record for link in links for record in link.all_records}

    def precisions(self) -> dict[Record, torch.dtype]:
        """Of the reference's calls, each with that of the unpaired calls inside it."""
        found, taken = {x: x.precision for x in self.reference.records}, self.taken()
        for record in reversed(self.reference.records):
            if record.parent and record not in taken:
                found[record.parent] = coarsest(found[record.parent], found[record])
        return found
