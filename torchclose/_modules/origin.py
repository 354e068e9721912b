"""Where the error of a wrong call came from, if the call was given a wrong input."""

from collections import defaultdict
from typing import NamedTuple

import torch

from .._core.precision import precision_of
from .error import coarsest, computes, is_same, unit_of
from .finding import CallFinding
from .leaves import TensorLeaf
from .links import Link
from .overwriter import address, shares_memory
from .readings import Matched, input_matches
from .rules import Rules
from .runs import Key, Record
from .tracer import Call

_SAMPLED_ROWS = 8


class Sibling(NamedTuple):
    """A call that has returned."""

    key: Key
    is_compared: bool
    takes_previous: bool  # all its inputs are outputs of the compared call before it
    outputs: set[int]  # their addresses


class Origin(NamedTuple):
    heir: Key | None = None  # the call that must answer for the error
    repair: tuple[torch.Tensor, torch.Tensor] | None = None  # an input, and its right values


class Origins:
    def __init__(self, rules: Rules, stack: list[Call]) -> None:
        self._rules, self._stack = rules, stack
        self._children = defaultdict[Key, list[Sibling]](list)
        self.compared: set[Record] = set()  # the reference's calls, so far

    def add(self, call: Call, outputs: list[torch.Tensor]) -> None:
        self._children.pop(call.key, None)
        if call.is_compared and (link := self._rules.link(call.key)):
            self.compared.update(link.all_records)
        if self._stack and not self._rules.plan.port.modules[call.name].is_idle:
            siblings = self._children[self._stack[-1].key]
            right = siblings[-1].outputs if siblings and siblings[-1].is_compared else set()
            inputs = {address(x.tensor) for x in call.inputs}
            takes_previous = bool(inputs) and inputs <= right
            siblings.append(
                Sibling(call.key, call.is_compared, takes_previous, {*map(address, outputs)})
            )

    def _input_errors(self, call: Call, *dtypes: torch.dtype) -> list[tuple[float, Matched]]:
        """For the inputs as they came, in roundings of the call's precision or of `dtypes`."""
        rules = self._rules
        if not (link := rules.link(call.key)):
            return []
        errors = []
        for x in input_matches(call.originals, link.inputs(rules.plan.reference), rules.positions):
            unit = unit_of(coarsest(call.precision, link.records[0].precision, x.dtype, *dtypes))
            exact = not (x.expected.is_floating_point() or x.expected.is_complex())
            error = x.operands(rules.positions).error()
            errors.append((error.roundings(unit.times(0) if exact else unit), x))
        return errors

    def precision_given(self, call: Call, link: Link) -> torch.dtype:
        """The coarsest of the code around a call, if its inputs show the rounding of that code."""
        around, record = [x.precision for x in self._stack], link.records[0]
        while record.parent:
            around.append((record := record.parent).precision)
        is_coarser = coarsest(call.precision, *around) != call.precision
        if is_coarser and any(size > 1 for size, _ in self._input_errors(call)):
            return coarsest(*around)
        return call.precision

    def takes_other_order(self, call: Call) -> bool:
        """Whether its wrong input has the reference's rows in other places, as an expert's may."""
        size, match = max(self._input_errors(call), key=lambda x: x[0], default=(0.0, None))
        if not (match and size > self._rules.limit and computes(match.leaf.tensor)):
            return False
        pair = match.operands(self._rules.positions)
        mine, theirs = (torch.atleast_2d(x).flatten(0, -2).float() for x in pair[:2])
        near = 4 * precision_of(torch.float32, call.precision, match.dtype).eps
        worst = (mine - theirs).norm(dim=1).topk(min(_SAMPLED_ROWS, len(mine))).indices
        return mine.shape[1] > 1 and all(
            row.any() and (theirs - row).norm(dim=1).min() <= near * row.norm()
            for row in mine[worst]
        )

    def _was_right(self, tensor: torch.Tensor, call: Call, limit: float) -> bool:
        """Whether `call` took it as an input, and it was right as that."""
        paths = {leaf.path for leaf in call.inputs if shares_memory(tensor, [leaf])}
        errors = self._input_errors(call) if paths else []
        return any(size <= limit for size, x in errors if len(x.mine) == 1 and x.leaf.path in paths)

    def _came_through(self, tensor: torch.Tensor, call: Call, limit: float) -> bool:
        """Whether `call` took a wrong input that it is, or that a residual sum passed on to it."""
        errors = [
            (size, x) for size, x in self._input_errors(call) if x.expected.shape == tensor.shape
        ]
        if any(len(x.mine) > 1 and size <= limit for size, x in errors):
            return False
        return shares_memory(tensor, call.inputs) or any(size > limit for size, _ in errors)

    def _follows_unpaired(self, caller: Call, call: Call) -> bool:
        link = self._rules.link(call.key)
        record = link.records[0] if link else None
        siblings = record.parent.children if record and record.parent else []
        own = link.all_records if link else ()
        earlier = (x for x in siblings if record and x.index < record.index and x not in own)
        return (
            not self._rules.link(caller.key)
            or not all(x.is_compared for x in self._children[caller.key])
            or not all(x in self.compared or x.module.is_idle for x in earlier)
        )

    def _maker(self, caller: Call, tensor: torch.Tensor) -> Key | None:
        """An unpaired call that made the tensor out of right ones, and so made the error."""
        for child in self._children[caller.key][-1:]:
            is_declined = child.key[0] in self._rules.plan.declined
            is_suspect = child.takes_previous and not (child.is_compared or is_declined)
            if is_suspect and address(tensor) in child.outputs:
                return child.key
        return None

    def trace(self, call: Call, finding: CallFinding) -> Origin:
        """Notes in the finding of a wrong call whether its input was wrong."""
        given = self.precision_given(call, self._rules.plan.links[call.key])
        if not self._stack or not (errors := self._input_errors(call, given)):
            return Origin()
        finding.input_roundings, match = max(errors, key=lambda error: error[0])
        limit = min(self._rules.limit, finding.roundings / 2)
        if finding.input_roundings <= limit:
            return Origin()
        tensor = _now(call, match.leaf)
        # Go out to the caller that computed it, or that passed on a right tensor in a wrong place.
        callers, receiver = list(self._stack), call
        while not (is_misplaced := self._was_right(tensor, callers[-1], limit)):
            if len(callers) == 1 or not self._came_through(tensor, callers[-1], limit):
                break
            receiver = callers.pop()
        finding.arose_in, finding.is_indirect = callers[-1].name, True
        # Others may read the input, as a residual sum does.
        is_intact = len(match.mine) == 1 and is_same(tensor, match.leaf.tensor)
        can_repair = is_intact and not is_misplaced and not self._children[call.key]
        repair = (tensor, match.expected) if can_repair else None
        if not self._follows_unpaired(callers[-1], receiver):
            return Origin(None, repair)
        around = next(x.key for x in reversed(callers) if self._rules.link(x.key))
        return Origin(self._maker(callers[-1], tensor) or around, repair)


def _now(call: Call, original: TensorLeaf) -> torch.Tensor:
    return next(leaf.tensor for leaf in call.inputs if leaf.path == original.path)
