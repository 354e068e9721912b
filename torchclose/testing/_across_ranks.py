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
from ._check import Check
from ._leaves import Leaf, leaves
from ._request import Request
from ._tree import Finding, Report, findings, hold, report, suspects

__tracebackhide__ = True

_KINDS = AssertionError, TypeError, ValueError, NotImplementedError
_DIFFERENT_CALLS = Report(
    ValueError,
    "torchclose: expected every rank to give assert_close the same DTensors and criteria, but "
    "their items, shapes, dtypes, placements or keywords differ between the ranks",
)


def _order(id: ItemId) -> tuple[tuple[int, Any], ...]:
    """Where keys cannot be sorted, PyTorch goes by their hashes, which differ between ranks."""
    return tuple(
        (0, key) if isinstance(key, int) else (1, key if isinstance(key, str) else "") for key in id
    )


def _report_of(error: Exception) -> Report:
    if isinstance(error, adapter.Rejection):
        return Report.of_structure(error)
    return Report(
        next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError), str(error)
    )


def _plan(leaf: Leaf, check: Check) -> str:
    """All that decides which collectives a check makes."""
    tensors = check.actual, check.expected, *leaf.companions
    described = [
        None if x is None else (tuple(x.shape), x.dtype, getattr(x, "placements", None))
        for x in tensors
    ]
    return repr((_order(leaf.pair.id), check.criteria, described))


def _on_shards(leaf: Leaf, check: Check) -> Check | None:
    """A check of this rank's shards, if all of those together amount to the given one."""
    actual: Any = check.actual
    expected: Any = check.expected
    if (
        check.criteria.needs_statistics()
        or leaf.companions.given()
        or actual.device_mesh != expected.device_mesh
        or actual.placements != expected.placements
        or any(placement.is_partial() for placement in actual.placements)
    ):
        return None
    with isolated():
        actual, expected = actual.to_local(), expected.to_local()
    if actual.shape != expected.shape:
        text = f"The shapes of the shards differ: {actual.shape} != {expected.shape}."
        raise adapter.Rejection(AssertionError, text, id=leaf.pair.id)
    return replace(check, actual=actual, expected=expected)


@dataclass
class _Progress:
    error: Report | None = None
    found: list[Finding] = field(default_factory=list)
    sharded: dict[MeshKey, list[Leaf]] = field(default_factory=lambda: defaultdict(list))
    plans: dict[MeshKey, list[str]] = field(default_factory=lambda: defaultdict(list))
    shards_pass: bool = True

    def _enrol(self, leaf: Leaf, ranks: Ranks) -> list[Check]:
        """Notes what the leaf needs from other ranks, and returns what this one can check alone."""
        try:
            checks = leaf.checks()
            local = [_on_shards(leaf, check) for check in checks]
        except adapter.Rejection as rejection:
            self.found.append(Finding.of(rejection))
            return []
        if checks:
            key = ranks.key(leaf.pair.actual.device_mesh)
            self.sharded[key].append(leaf)
            self.plans[key] += [_plan(leaf, check) for check in checks]
            self.shards_pass &= key in ranks.keys and all(local)
        return [check for check in local if check]

    def work_alone(self, all_leaves: list[Leaf], ranks: Ranks) -> None:
        all_leaves = sorted(all_leaves, key=lambda leaf: _order(leaf.pair.id))
        plain = [leaf for leaf in all_leaves if not is_sharded(leaf.pair.actual)]
        sharded = (leaf for leaf in all_leaves if is_sharded(leaf.pair.actual))
        verdicts = hold(self._enrol(leaf, ranks) for leaf in sharded)
        self.shards_pass &= all(verdicts)
        self.found += findings(suspects(plain))

    def work_together(self) -> None:
        # The ranks of one mesh get the same figures, so they also stop at the same point.
        for key in sorted(self.sharded):
            try:
                self.found += findings(suspects(self.sharded[key]))
            except (ValueError, RuntimeError) as error:
                self.error = self.error or _report_of(error)

    def outcome(self) -> tuple[Any, Report] | None:
        """With a key that puts first the one that all ranks should raise."""
        if self.error:
            return (), self.error
        self.found.sort(key=lambda finding: _order(finding.id))
        return (_order(self.found[0].id), report(self.found)) if self.found else None


def judge_across_ranks(
    actual: Any, expected: Any, request: Request, meshes: Sequence[Any]
) -> Report | None:
    with isolated():
        ranks = Ranks(meshes)
    progress = _Progress()
    try:
        progress.work_alone(leaves(actual, expected, request), ranks)
    except Exception as error:
        progress = _Progress(_report_of(error))
        progress.plans = {key: ["stopped"] for key in ranks.keys}
    with isolated():
        unfinished = bool(progress.error or progress.found or not progress.shards_pass)
        plans = {key: "\n".join(lines) for key, lines in progress.plans.items()}
        unfinished, differ = ranks.poll(unfinished, plans)
    if not unfinished and not differ:
        return None
    if not differ:
        progress.work_together()
    with isolated():
        outcomes = ranks.gather(progress.outcome())
    failed = {rank: outcome for rank, outcome in sorted(outcomes.items()) if outcome}
    if not failed:
        return _DIFFERENT_CALLS if differ else None
    rank = min(failed, key=lambda rank: failed[rank][0])
    chosen = failed[rank][1]
    if all(outcome == failed[rank] for outcome in outcomes.values()):
        return chosen
    return chosen._replace(text=f"{chosen.text}\n\nThis is what rank {rank} found.")
