"""Judges trees that hold DTensors, so that every rank raises the same error or none does.

A rank first does all that it can alone, and keeps any error to itself. One poll then tells whether
anything is left to do, and whether all ranks are about to make the same collectives.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .._core.sharding import is_sharded
from .._torch import adapter
from .._torch.adapter import ItemId
from .._torch.context import isolated
from .._torch.ranks import MeshKey, Ranks
from ._check import EVERY_ELEMENT, Check
from ._criteria import Measurement, judge, measure
from ._message import Message, Wording, message, worded
from ._pipeline import failures, walk
from ._prepare import Item, prepare
from ._readings import read
from ._request import Keywords

__tracebackhide__ = True

_KINDS = AssertionError, TypeError, ValueError, NotImplementedError
_DIFFERENT_CALLS = Message(
    ValueError,
    "torchclose: expected every rank to give assert_close the same DTensors and criteria, but "
    "their items, shapes, dtypes, placements or keywords differ between the ranks",
)


def _order(id: ItemId) -> tuple[tuple[int, Any], ...]:
    """Returns a key that sorts paths alike on all ranks.

    Where a mapping's keys cannot be sorted, PyTorch goes by their hashes, which differ by rank.
    """
    return tuple(
        (0, key) if isinstance(key, int) else (1, key if isinstance(key, str) else "") for key in id
    )


def _message_of(error: Exception) -> Message:
    if isinstance(error, adapter.Rejection):
        return Message.of_structure(error)
    return Message(
        next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError), str(error)
    )


def _plan(item: Item, check: Check) -> str:
    """Describes all that decides which collectives a check makes, for the ranks to compare."""
    tensors = check.actual, check.expected, *item.options
    described = [
        None if x is None else (tuple(x.shape), x.dtype, getattr(x, "placements", None))
        for x in tensors
    ]
    return repr((_order(item.id), check.criteria, described))


def _on_shards(item: Item, check: Check) -> Check | None:
    """Returns a check of this rank's shards, or None unless all of those amount to `check`."""
    actual: Any = check.actual
    expected: Any = check.expected
    if (
        check.criteria != EVERY_ELEMENT
        or item.options.given()
        or actual.device_mesh != expected.device_mesh
        or actual.placements != expected.placements
        or any(placement.is_partial() for placement in actual.placements)
    ):
        return None
    with isolated():
        actual, expected = actual.to_local(), expected.to_local()
    if actual.shape != expected.shape:
        text = f"The shapes of the shards differ: {actual.shape} != {expected.shape}."
        raise adapter.Rejection(AssertionError, text, id=item.id)
    return replace(check, actual=actual, expected=expected)


@dataclass
class _RankWork:
    """What this rank has found so far, and which items it must still judge with other ranks."""

    error: Message | None = None
    found: list[Wording] = field(default_factory=list)
    sharded: dict[MeshKey, list[Item]] = field(default_factory=lambda: defaultdict(list))
    plans: dict[MeshKey, list[str]] = field(default_factory=lambda: defaultdict(list))
    shards_pass: bool = True

    def _add_sharded(self, item: Item, ranks: Ranks) -> list[Measurement]:
        """Notes what the item needs from other ranks, and measures what this one can alone."""
        try:
            checks = prepare(item)
            local = [_on_shards(item, check) for check in checks]
        except adapter.Rejection as rejection:
            self.found.append(Wording(item.id, rejection.type, rejection.msg, rejection.msg))
            return []
        if checks:
            key = ranks.key(item.pair.actual.device_mesh)
            self.sharded[key].append(item)
            self.plans[key] += [_plan(item, check) for check in checks]
            self.shards_pass &= key in ranks.keys and all(local)
        with isolated():
            return [measure(check) for check in local if check]

    def work_alone(self, items: list[Item], ranks: Ranks) -> None:
        """Judges the plain items and this rank's shards, without any collective."""
        items = sorted(items, key=lambda item: _order(item.id))
        sharded = (item for item in items if is_sharded(item.pair.actual))
        measured = [x for item in sharded for x in self._add_sharded(item, ranks)]
        with isolated():
            read(measured)
        self.shards_pass &= all(map(judge, measured))
        self.found += worded(failures([x for x in items if not is_sharded(x.pair.actual)]))

    def work_together(self) -> None:
        """Judges and words the DTensors as wholes. Every rank must call it, with the same plans."""
        # The ranks of one mesh get the same figures, so they also stop at the same point.
        for key in sorted(self.sharded):
            try:
                self.found += worded(failures(self.sharded[key]))
            except (ValueError, RuntimeError) as error:
                self.error = self.error or _message_of(error)

    def outcome(self) -> tuple[Any, Message] | None:
        """Returns this rank's message, if any, with a key. All ranks raise that of the least."""
        if self.error:
            return (), self.error
        self.found.sort(key=lambda wording: _order(wording.id))
        return (_order(self.found[0].id), message(self.found)) if self.found else None


def judge_across_ranks(
    actual: Any, expected: Any, request: Keywords, meshes: Sequence[Any]
) -> Message | None:
    """Judges two trees that hold DTensors of `meshes`, and returns a failure's message or None.

    Every rank of those meshes must call it, and all get the same result.
    """
    with isolated():
        ranks = Ranks(meshes)
    work = _RankWork()
    try:
        work.work_alone(walk(actual, expected, request), ranks)
    except Exception as error:
        work = _RankWork(_message_of(error))
        work.plans = {key: ["stopped"] for key in ranks.keys}
    with isolated():
        unfinished = bool(work.error or work.found or not work.shards_pass)
        plans = {key: "\n".join(lines) for key, lines in work.plans.items()}
        unfinished, differ = ranks.poll(unfinished, plans)
    if not unfinished and not differ:
        return None
    if not differ:
        work.work_together()
    with isolated():
        outcomes = ranks.gather(work.outcome())
    failed = {rank: outcome for rank, outcome in sorted(outcomes.items()) if outcome}
    if not failed:
        return _DIFFERENT_CALLS if differ else None
    rank = min(failed, key=lambda rank: failed[rank][0])
    chosen = failed[rank][1]
    if all(outcome == failed[rank] for outcome in outcomes.values()):
        return chosen
    return chosen._replace(opening=chosen.text, details=f"This is what rank {rank} found.")
