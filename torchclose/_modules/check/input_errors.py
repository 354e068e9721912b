"""Measures what a call was given: whether that was wrong already, and where it came from."""

import weakref
from typing import NamedTuple

import torch

from ..._core.dtypes import both_integer
from ..._core.judge.layers import SAME_ROW, Error, coarsest, one_rounding
from ..._core.precision import precision_of
from ..._running.watch import storage_of
from ..tensors import has_floats, is_same
from ..trace.run import Key
from ..trace.tracer import Call, Substitution, shares_storage
from .matches import TensorMatch, input_matches
from .measured import CheckContext, Gap, Origin

_SAMPLED_ROWS = 8


class MeasuredInput(NamedTuple):
    """One input of a call, and its error against the reference's when the call began."""

    match: TensorMatch
    tensor: torch.Tensor  # the input itself, which the call may have changed since
    error: Error
    precision: torch.dtype

    def roundings(self, *dtypes: torch.dtype) -> float:
        """Counts the error in roundings of the coarsest of its own precision and `dtypes`."""
        is_exact = both_integer(self.tensor, self.match.expected)
        unit = Error() if is_exact else one_rounding(coarsest(self.precision, *dtypes))
        return self.error.roundings(unit)


class _LastReturn(NamedTuple):
    """The last call that has returned to some caller."""

    key: Key
    is_compared: bool
    takes_right_ones: bool  # all its inputs are outputs of a compared call just before it
    outputs: set[int]  # their storages


class InputErrors:
    """Answers questions about the inputs of a replay's calls, which it measures only when asked."""

    def __init__(self, run: Substitution, context: CheckContext) -> None:
        self._run, self._context = weakref.proxy(run), context
        self._found = weakref.WeakKeyDictionary[Call, list[MeasuredInput]]()
        self.latest: dict[Key, _LastReturn] = {}  # by the caller

    def note_return(self, call: Call, outputs: list[torch.Tensor]) -> None:
        """Notes the tensors that a call hands back, so that `origin` can tell who made one."""
        caller, inputs = self._run.stack[-1].key, {storage_of(x.tensor) for x in call.inputs}
        before = self.latest.get(caller)
        is_fed = bool(before and before.is_compared and inputs and inputs <= before.outputs)
        self.latest[caller] = _LastReturn(
            call.key, call.is_compared, is_fed, {*map(storage_of, outputs)}
        )

    def of(self, call: Call) -> list[MeasuredInput]:
        """Measures the inputs of a call once. The list is empty if the call has no counterpart."""
        if call not in self._found and (link := self._context.plan.link(call.key)):
            positions, now = self._context.positions.at(call.key), {x.path: x for x in call.inputs}
            theirs, self._found[call] = link.inputs(self._context.plan.reference), []
            for match in input_matches(call.originals, theirs, positions):
                own = self._run.precision_in(call, [now[x.path] for x in match.mine])
                precision = coarsest(own, match.dtype, link.records[0].precision)
                error = match.operands(positions).error()
                self._found[call].append(
                    MeasuredInput(match, now[match.leaf.path].tensor, error, precision)
                )
        return self._found.get(call, [])

    def precision_around(self, call: Call, own: torch.dtype) -> torch.dtype:
        """Gives the coarsest precision of the call's callers, if its inputs show their rounding.

        Otherwise it gives `own`.
        """
        around, record = own, self._context.plan.links[call.key].records[0]
        while record.parent:
            around = coarsest(around, (record := record.parent).precision)
        around = coarsest(around, *(x.precision for x in self._run.stack))
        return around if around != own and any(x.roundings() > 1 for x in self.of(call)) else own

    def other_function(self, call: Call) -> str:
        """Says why a call computes something else than its counterpart, or returns "".

        A fused activation and product takes inputs of other shapes, and an expert may take its rows
        in another order.
        """
        plan, positions = self._context.plan, self._context.positions
        mine, theirs = [x.tensor for x in call.inputs], plan.links[call.key].inputs(plan.reference)
        fitting = (
            positions.aligned(b.tensor, a).numel() == a.numel() for a in mine for b in theirs
        )
        if mine and theirs and not any(fitting):
            return "given inputs of other shapes"
        worst = max(self.of(call), key=MeasuredInput.roundings, default=None)
        if not worst or worst.roundings() <= self._context.limit or not has_floats(worst.tensor):
            return ""
        pair = worst.match.operands(positions)
        rows, others = (torch.atleast_2d(x).flatten(0, -2).float() for x in pair[:2])
        near = SAME_ROW * precision_of(torch.float32, worst.precision).eps
        farthest = rows[(rows - others).norm(dim=1).topk(min(_SAMPLED_ROWS, len(rows))).indices]
        is_found = (x.any() and (others - x).norm(dim=1).min() <= near * x.norm() for x in farthest)
        return "given its rows in another order" if rows.shape[1] > 1 and all(is_found) else ""

    def origin(self, call: Call, output: Gap, may_repair: bool) -> Origin | None:
        """Traces the worst input of a call whose `output` seems wrong. None means it has no inputs.

        If that input is wrong too, the search goes out to the caller that made it, or that put a
        right one in a wrong place. With `may_repair`, a wrong input that the caller made before any
        other call is overwritten with the reference's.
        """
        worst = max(self.of(call), key=lambda x: x.roundings(output.precision), default=None)
        if not worst:
            return None
        limit = min(self._context.limit, output.roundings / 2)
        if (size := worst.roundings(output.precision)) <= limit:
            return Origin(size)
        tensor, callers, receiver = worst.tensor, list(self._run.stack), call
        while True:
            given = self.of(caller := callers.pop())
            right = [x for x in given if x.roundings(output.precision) <= limit]
            was_right = any(
                storage_of(x.tensor) == storage_of(tensor) for x in right if not x.match.is_sum
            )
            alike = [x for x in given if x.match.expected.shape == tensor.shape]
            are_right = [x.roundings(output.precision) <= limit for x in alike]
            is_sum_right = any(x.match.is_sum and x.tensor.shape == tensor.shape for x in right)
            # A residual sum hands a wrong input on.
            came_through = shares_storage(tensor, caller.inputs) or not all(are_right)
            if was_right or is_sum_right or not (callers and came_through):
                break
            receiver = caller
        can_repair = may_repair and not (was_right or worst.match.is_sum or call.key in self.latest)
        if can_repair and size > self._context.limit and is_same(tensor, worst.match.leaf.tensor):
            self._run.overwrite(tensor, worst.match.expected)  # a residual sum may read it too
        last = self.latest.get(caller.key)
        is_maker = last and last.takes_right_ones and storage_of(tensor) in last.outputs
        maker = last.key if last and is_maker and not last.is_compared else None
        return Origin(size, caller.key, receiver.key, maker)
