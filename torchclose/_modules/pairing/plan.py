"""Which calls of the reference a call of the port stands for."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch

from ..._core.judge.layers import coarsest
from ..._weights.layouts import Rotary
from ..trace.leaves import TensorLeaf
from ..trace.run import Key, Record, Run

How = Literal["name", "weights", "order"]


class Turn(NamedTuple):
    """Features that the port has permuted for the other convention of RoPE."""

    start: int
    length: int
    rotary: Rotary


class Link(NamedTuple):
    records: tuple[Record, ...]  # several if the port fused them, in the order of their pieces
    how: How
    piece: tuple[int, int] | None = None  # start and length, if the port split the call
    folded: Record | None = None  # a batch norm that follows, and that the port folded in
    turns: tuple[Turn, ...] = ()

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

    @property
    def is_plain(self) -> bool:
        return len(self.records) == 1 and not self.piece and not self.turns

    def inputs(self, run: Run) -> list[TensorLeaf]:
        return run.leaves(self.records[0].inputs)

    def outputs(self, run: Run) -> list[TensorLeaf]:
        if self.is_plain:
            return run.leaves(self.results[0].outputs)
        firsts = [run.leaves(record.outputs[:1])[0] for record in self.records]
        return [firsts[0]._replace(tensor=self.joined([x.tensor for x in firsts]))]

    def can_join(self, tensors: list[torch.Tensor], dim: int) -> bool:
        """Whether these weights have the features of the calls along `dim`."""
        rests = {x.shape[:dim] + x.shape[dim + 1 :] for x in tensors}
        widths = [x.shape[dim : dim + 1] for x in tensors]
        return self.is_plain or (len(rests) == 1 and widths == [(x.width,) for x in self.records])

    def joined(self, tensors: list[torch.Tensor], dim: int | None = None) -> torch.Tensor:
        """The port's output, gradient or weight, from one for each of `results`."""
        dim = self.records[0].feature_dim if dim is None else dim
        whole = tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)
        whole = whole.narrow(dim, *self.piece) if self.piece else whole
        for start, length, rotary in self.turns:
            parts = list(whole.tensor_split([start, start + length], dim))
            whole = torch.cat([parts[0], rotary.apply(parts[1], dim), parts[2]], dim)
        return whole


Links = dict[Key, Link]


def linked(mine: list[Record], theirs: list[Record], how: How) -> Links:
    """One side has one call, and the other that call's pieces in their order."""
    links, start = {}, 0
    for record in mine:
        links[record.key] = Link(tuple(theirs), how, (start, record.width) if mine[1:] else None)
        start += record.width
    return links


def can_be_joined(whole: Record, pieces: list[Record]) -> bool:
    """Whether the first outputs of `pieces`, side by side, could be that of `whole`."""
    if not all(x.width and x.outputs[0].tensor is not None for x in (whole, *pieces)):
        return False
    others = {
        (x.feature_dim, x.outputs[0].numel // x.width, len(x.outputs[0].shape)) for x in pieces
    }
    rests = {x.outputs[0].shape[: x.feature_dim] for x in pieces}
    return len(others) == len(rests) == 1 and sum(x.width for x in pieces) == whole.width


@dataclass(frozen=True)
class Plan:
    port: Run
    reference: Run
    links: Mapping[Key, Link]
    namesakes: Mapping[str, str] = field(default_factory=dict)  # also of modules that never ran
    declined: frozenset[str] = frozenset()  # modules that `rename` gives no counterpart
    omitted: Mapping[Key, str] = field(default_factory=dict)  # despite a link, with the reason
    restated: frozenset[str] = frozenset()  # modules that do another share of the work

    def link(self, key: Key) -> Link | None:
        return None if key in self.omitted else self.links.get(key)

    def adding(self, links: Links) -> "Plan":
        return replace(self, links={**self.links, **links})

    def omitting(self, keys: Iterable[Key], reason: str) -> "Plan":
        return replace(self, omitted={**self.omitted, **dict.fromkeys(keys, reason)})

    @functools.cached_property
    def rotary(self) -> Rotary | None:
        return next((turn.rotary for link in self.links.values() for turn in link.turns), None)

    @functools.cached_property
    def taken(self) -> dict[Record, Key]:
        """The reference's calls that have a counterpart, with that."""
        keys = (x.key for x in self.port.records if x.key in self.links)
        return {record: key for key in keys for record in self.links[key].all_records}

    @functools.cached_property
    def precision(self) -> torch.dtype:
        """The coarsest of both models."""
        return coarsest(*{x.precision for x in (*self.port.records, *self.reference.records)})

    @functools.cached_property
    def precisions(self) -> dict[Record, torch.dtype]:
        """Of the reference's calls, each with that of the unpaired calls inside it."""
        found = {x: x.precision for x in self.reference.records}
        for record in reversed(self.reference.records):
            if record.parent and record not in self.taken:
                found[record.parent] = coarsest(found[record.parent], found[record])
        return found

    def against(self, run: Run) -> "Plan":
        """With another run of the same reference."""
        records = {x.key: x for x in run.records}
        links = {
            key: link._replace(
                records=tuple(records[x.key] for x in link.records),
                folded=link.folded and records[link.folded.key],
            )
            for key, link in self.links.items()
            if all(x.key in records for x in link.all_records)
        }
        return replace(self, reference=run, links=links)
