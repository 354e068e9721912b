"""The operators on DTensors: a local call, then one small collective for each mesh dimension."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from ..._core.dtypes import both_integer
from ..._core.fold import relocate
from ..._core.indexing import unravel
from ..._core.records import MISMATCHES, NONFINITE_MISMATCHES, TOLERANCE_USED, WORST_INDEX
from ..._core.tolerance import Tolerance
from .layout import Layout
from .placement import Aligned, align
from .transfer import all_gather, all_true, from_shard

_ops = torch.ops.torchclose

# The dispatcher leaves out the last arguments where they have their defaults.
_DEFAULTS = [argument.default_value for argument in _ops.allclose.default._schema.arguments[2:]]


def _localize(a: torch.Tensor, b: torch.Tensor, *given: Any) -> tuple[Aligned, Tolerance]:
    tolerance = Tolerance(*given, *_DEFAULTS[len(given) :])
    aligned = align(a, b, tolerance.mask, tolerance.atol_tensor)
    return aligned, aligned.local(tolerance)


def _replicated(tensor: torch.Tensor, aligned: Aligned) -> DTensor:
    return DTensor.from_local(tensor, aligned.mesh, [Replicate()] * aligned.mesh.ndim)


def allclose(*arguments: Any) -> DTensor:
    """Returns a replicated verdict, which is True only if the shards pass on every rank."""
    aligned, tolerance = _localize(*arguments)
    # Over replicas too: one that is wrong on one rank must fail on all.
    verdict = all_true(_ops.allclose(aligned.a, aligned.b, *tolerance), aligned.mesh)
    return _replicated(verdict, aligned)


def isclose(*arguments: Any) -> DTensor:
    """Returns each element's verdict, placed as the aligned operands are. Replicas may differ."""
    aligned, tolerance = _localize(*arguments)
    verdicts = _ops.isclose(aligned.a, aligned.b, *tolerance)
    return from_shard(verdicts, aligned.mesh, aligned.placements, aligned.shape)


def _gather_records(aligned: Aligned, tolerance: Tolerance) -> torch.Tensor:
    return all_gather(_ops._record(aligned.a, aligned.b, *tolerance)[0], aligned.mesh)


def _worst_replicas(layout: Layout, records: torch.Tensor) -> list[int]:
    """Returns for each shard the position in the mesh of its worst replica, which alone counts."""
    # As integers, the bits of a float that is not negative keep its order.
    badness = records[:, [NONFINITE_MISMATCHES, MISMATCHES, TOLERANCE_USED]].tolist()
    replicas: dict[tuple[int, ...], list[int]] = {}
    for position in range(len(records)):
        shard = layout.shard_of(unravel(position, layout.ranks))
        replicas.setdefault(shard, []).append(position)
    return [max(positions, key=badness.__getitem__) for positions in replicas.values()]


def counted_positions(aligned: Aligned, tolerance: Tolerance) -> list[int]:
    """Returns the ranks whose shards `compare` counts, as rows of `all_gather`.

    Every rank must call it.
    """
    return _worst_replicas(aligned.layout, _gather_records(aligned, aligned.local(tolerance)))


# An operator, because what it does depends on the records' values, and torch.compile has none.
@torch.library.custom_op("torchclose::_summarize_ranks", mutates_args=())
def _summarize_ranks(
    records: torch.Tensor,
    both_integers: bool,
    shape: Sequence[int],
    ranks: Sequence[int],
    dims: Sequence[int],
    groups: Sequence[int],
) -> tuple[torch.Tensor, torch.Tensor]:
    layout = Layout(shape, ranks, dims, groups)
    positions = _worst_replicas(layout, records)
    counted = records[positions]
    for worst, position in zip(counted[:, WORST_INDEX, None], positions, strict=True):
        relocate(worst, layout.runs(unravel(position, ranks)), shape)
    return _ops._summarize(counted, torch.Size(shape).numel(), both_integers)  # type: ignore[no-any-return]


@_summarize_ranks.register_fake
def _(records: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return _ops.compare(records, records)  # type: ignore[no-any-return]


def compare(*arguments: Any) -> tuple[DTensor, ...]:
    """Returns the whole tensors' statistics, replicated. Each shard counts by its worst replica."""
    aligned, tolerance = _localize(*arguments)
    records = _gather_records(aligned, tolerance)
    statistics = _summarize_ranks(records, both_integer(aligned.a, aligned.b), *aligned.layout)
    return tuple(_replicated(x, aligned) for x in statistics)
