"""Which calls of the reference a call of the port stands for."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch

from ..._core.judge.layers import coarsest
from ..._weights.layouts import Rotary
from ..trace.leaves import TensorLeaf
from ..trace.run import CallRecord, Key, Run

How = Literal["name", "weights", "order"]


class RotarySpan(NamedTuple):
    """A run of features that the port has permuted for the other convention of RoPE."""

    start: int
    length: int
    rotary: Rotary


class Link(NamedTuple):
    """The calls of the reference that one call of the port stands for, and how they were found.

    A port's `qkv_proj` has three `records`. A port's `q_proj`, against a fused reference, has one
    record and a `piece`.
    """

    records: tuple[CallRecord, ...]  # several if the port fused them, in the order of their pieces
    how: How
    piece: tuple[int, int] | None = None  # start and length, if the port split the call
    folded: CallRecord | None = None  # a batch norm that follows, and that the port folded in
    rotary_spans: tuple[RotarySpan, ...] = ()

    @property
    def all_records(self) -> tuple[CallRecord, ...]:
        return (*self.records, self.folded) if self.folded else self.records

    @property
    def results(self) -> tuple[CallRecord, ...]:
        """The calls whose outputs make up the port's output."""
        return (self.folded,) if self.folded else self.records

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(record.module.name for record in self.all_records)

    @property
    def is_plain(self) -> bool:
        """Whether the port's output is that of one call, not joined, cut or permuted."""
        return len(self.records) == 1 and not self.piece and not self.rotary_spans

    def inputs(self, run: Run) -> list[TensorLeaf]:
        """Reads the inputs of the first of its calls from the reference's run."""
        return run.leaves(self.records[0].inputs)

    def outputs(self, run: Run) -> list[TensorLeaf]:
        """Reads what the port's call should return. A link that is not plain gives one tensor."""
        if self.is_plain:
            return run.leaves(self.results[0].outputs)
        firsts = [run.leaves(record.outputs[:1])[0] for record in self.records]
        return [firsts[0]._replace(tensor=self.joined([x.tensor for x in firsts]))]

    def can_join(self, tensors: list[torch.Tensor], dim: int) -> bool:
        """Tells whether these weights, one for each call, have the calls' features along `dim`."""
        rests = {x.shape[:dim] + x.shape[dim + 1 :] for x in tensors}
        widths = [x.shape[dim : dim + 1] for x in tensors]
        return self.is_plain or (len(rests) == 1 and widths == [(x.width,) for x in self.records])

    def joined(self, tensors: list[torch.Tensor], dim: int | None = None) -> torch.Tensor:
        """Makes the port's output, gradient or weight from one tensor for each of `results`.

        It concatenates, cuts and permutes along `dim`, which by default is that of the features.
        """
        dim = self.records[0].feature_dim if dim is None else dim
        whole = tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)
        whole = whole.narrow(dim, *self.piece) if self.piece else whole
        for start, length, rotary in self.rotary_spans:
            parts = list(whole.tensor_split([start, start + length], dim))
            whole = torch.cat([parts[0], rotary.apply(parts[1], dim), parts[2]], dim)
        return whole


Links = dict[Key, Link]


def linked(mine: list[CallRecord], theirs: list[CallRecord], how: How) -> Links:
    """Links calls of which one side has one, and the other that call's pieces in their order."""
    links, start = {}, 0
    for record in mine:
        links[record.key] = Link(tuple(theirs), how, (start, record.width) if mine[1:] else None)
        start += record.width
    return links


def can_be_joined(whole: CallRecord, pieces: list[CallRecord]) -> bool:
    """Tells whether the first outputs of `pieces`, side by side, could be that of `whole`."""
    if not all(x.width and x.outputs[0].tensor is not None for x in (whole, *pieces)):
        return False
    others = {
        (x.feature_dim, x.outputs[0].numel // x.width, len(x.outputs[0].shape)) for x in pieces
    }
    rests = {x.outputs[0].shape[: x.feature_dim] for x in pieces}
    return len(others) == len(rests) == 1 and sum(x.width for x in pieces) == whole.width


@dataclass(frozen=True)
class Plan:
    """Two runs, and for each paired call of the port its `Link`. It never changes once made."""

    port: Run
    reference: Run
    links: Mapping[Key, Link]
    namesakes: Mapping[str, str] = field(default_factory=dict)  # also of modules that never ran
    declined: frozenset[str] = frozenset()  # modules that `rename` gives no counterpart
    omitted: Mapping[Key, str] = field(default_factory=dict)  # despite a link, with the reason
    restated: frozenset[str] = frozenset()  # modules that do another share of the work

    def link(self, key: Key) -> Link | None:
        """Gives the link of a call that is to be compared, or None if it is unpaired or omitted."""
        return None if key in self.omitted else self.links.get(key)

    def adding(self, links: Links) -> "Plan":
        return replace(self, links={**self.links, **links})

    def omitting(self, keys: Iterable[Key], reason: str) -> "Plan":
        return replace(self, omitted={**self.omitted, **dict.fromkeys(keys, reason)})

    @functools.cached_property
    def rotary(self) -> Rotary | None:
        """The permutation for RoPE that the port applies to its queries and keys, if any."""
        return next(
            (span.rotary for link in self.links.values() for span in link.rotary_spans), None
        )

    @functools.cached_property
    def taken(self) -> dict[CallRecord, Key]:
        """For each paired call of the reference, the key of its counterpart in the port."""
        keys = (x.key for x in self.port.records if x.key in self.links)
        return {record: key for key in keys for record in self.links[key].all_records}

    @functools.cached_property
    def precision(self) -> torch.dtype:
        """The coarsest precision of any call in either model."""
        return coarsest(*{x.precision for x in (*self.port.records, *self.reference.records)})

    @functools.cached_property
    def precisions(self) -> dict[CallRecord, torch.dtype]:
        """For each call of the reference, the coarsest precision of it and its unpaired calls."""
        found = {x: x.precision for x in self.reference.records}
        for record in reversed(self.reference.records):
            if record.parent and record not in self.taken:
                found[record.parent] = coarsest(found[record.parent], found[record])
        return found

    def against(self, run: Run) -> "Plan":
        """Returns the plan for another run of the same reference, less the links that it lacks."""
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
