"""The port's run: measures each call's own error, and replaces its output so that none travels.

It blames nothing. To save work, it looks at a call's inputs only if an output seems wrong.
"""

import weakref
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from ..._core.judge.layers import coarsest
from ..names import family, shown
from ..pairing.plan import Link
from ..tensors import has_floats
from ..trace.leaves import TensorLeaf, output_leaves, path_text
from ..trace.run import Key
from ..trace.tracer import Call, Substitution
from .input_errors import InputErrors
from .matches import MappingChooser, TensorMatch, final_matches, inner_matches, left_over
from .measured import CheckContext, Gap, MatchedPaths, MeasuredCall

# Tensors are kept for a diagnosis from so many of the modules that differ only in their numbers.
_MOST_KEPT = 10


class Replay(Substitution):
    """The tracer of one replay, which leaves a `MeasuredCall` in `calls` for each finished call.

    Inside the calls in `scopes`, an output that seems wrong stays as the port made it.
    """

    def __init__(
        self, model: torch.nn.Module, context: CheckContext, scopes: Collection[Key] = ()
    ) -> None:
        super().__init__(model)
        self.calls: dict[Key, MeasuredCall] = {}  # in the order in which they return
        self._context, self._plan, self._scopes = context, context.plan, scopes
        self._chooser, self._kept = MappingChooser(context.mappings, context.limit), Counter[str]()
        self._inputs = InputErrors(self, context)
        # A hook may have kept such an output, and the model may return that.
        self._reported = weakref.WeakValueDictionary[int, torch.Tensor]()

    def on_start(self, call: Call) -> None:
        if self._plan.link(call.key):
            super().on_start(call)

    def on_return(self, call: Call, output: Any, leaves: list[TensorLeaf]) -> Any:
        measured = MeasuredCall(call.key, self.stack[-1].key if self.stack else None)
        if link := self._plan.link(call.key):
            measured, matches = self._matched(call, link, measured, leaves)
            measured, output = self._compared(call, measured, matches, output)
        elif reason := self._plan.omitted.get(call.key):
            measured = replace(measured, left_out=((reason, call.name),))
        self.calls[call.key], call.is_compared = measured, measured.is_compared
        if self.stack and not self._plan.port.modules[call.name].is_idle:
            self._inputs.note_return(call, [x.tensor for x in output_leaves(output, call.is_cache)])
        return output

    def _matched(
        self, call: Call, link: Link, measured: MeasuredCall, mine: list[TensorLeaf]
    ) -> tuple[MeasuredCall, list[TensorMatch]]:
        """Returns `measured` with the outputs that are left out, and the matches to judge."""
        run, positions = self._plan.reference, self._context.positions.at(call.key)
        theirs = link.outputs(run)
        choice = self._chooser.choice(call, link.records[0].module.kind, mine, theirs, positions)
        mapping = choice.mapping if choice else None
        if self.stack:
            found = inner_matches(mine, theirs, lambda: link.inputs(run), mapping, positions)
        else:
            found = final_matches(mine, theirs, mapping, positions)
        lone = left_over(mine, [x for match in found for x in match.mine])
        lone += left_over(theirs, [x for y in found if not y.is_carried for x in y.theirs])
        left_out, matches = [("on one side only or not dense", x) for x in lone], []
        for match in found:
            is_rearranged = match.leaf.tensor.numel() == match.expected.numel()
            if match.fits or not self.stack or (link.how == "name" and not is_rearranged):
                matches.append(match)
            else:
                left_out.append(("in another layout", match.leaf))
        named = [(why, f"{shown(call.name)} output{path_text(x.path)}") for why, x in left_out]
        named += [] if mine or theirs else [("with no tensor to return", call.name)]
        return replace(measured, choice=choice, left_out=tuple(named)), matches

    def _compared(
        self, call: Call, measured: MeasuredCall, matches: list[TensorMatch], output: Any
    ) -> tuple[MeasuredCall, Any]:
        """Measures the matches. Returns the completed `measured`, and the output for the caller."""
        has_main = any(x.leaf.kind == "item" or not x.leaf.tensor.dim() for x in matches)
        gaps = {
            at: self._gap(call, x)._replace(is_extra=has_main and x.leaf.kind != "item")
            for at, x in enumerate(matches)
            if id(x.leaf.tensor) not in self._reported
        }
        found = [*gaps.values(), *self._finer_input(call, gaps.values())]
        suspects = [x for x in found if x.seems_wrong(self._context)]
        is_free, origin = not any(x.key in self._scopes for x in self.stack), None
        if suspects and self.stack:
            worst = max(suspects, key=lambda x: (not x.is_extra, x.roundings))
            is_above_limit = worst.roundings > self._context.limit
            if is_above_limit and (reason := self._inputs.other_function(call)):
                return replace(measured, left_out=(*measured.left_out, (reason, call.name))), output
            origin = self._inputs.origin(call, worst, is_free)
        changes = []
        for at, match in enumerate(matches):
            path, tensor, kind = match.leaf
            seems_wrong = at not in gaps or gaps[at].seems_wrong(self._context)
            if match.fits and (is_free or not seems_wrong):
                changes += match.changes(self._context.positions.at(call.key, path), seems_wrong)
            is_own = kind == "item" and all(x.tensor is not tensor for x in call.inputs)
            if is_free and seems_wrong and is_own:
                self._reported[id(tensor)] = tensor
        paths = tuple(MatchedPaths.of(x) for x in matches if x.fits)
        light = tuple(self._with_few_tensors_kept(family(call.name), x) for x in found)
        measured = replace(measured, gaps=light, origin=origin, matches=paths)
        return measured, self.substituted(call, output, changes)

    def _with_few_tensors_kept(self, group: str, gap: Gap) -> Gap:
        """Drops the gap's tensors, unless it is among the first of its group to seem wrong."""
        if not (gap.pair and gap.seems_wrong(self._context)) or self._kept[group] >= _MOST_KEPT:
            return gap._replace(pair=None)
        self._kept[group] += 1
        return gap._replace(pair=gap.pair._replace(actual=gap.pair.actual.clone()))

    def _gap(self, call: Call, match: TensorMatch) -> Gap:
        """Measures an output in the call's own precision, or in its callers' if that shows."""
        theirs = (self._plan.precisions[x] for x in self._plan.links[call.key].all_records)
        own = coarsest(self.precision_in(call, match.mine), *theirs)
        gap = self._context.gap(call.key, match, own)
        if gap.roundings > 1 and (around := self._inputs.precision_around(call, own)) != own:
            return self._context.gap(call.key, match, around)
        return gap

    def _finer_input(self, call: Call, gaps: Collection[Gap]) -> list[Gap]:
        """Measures the first input of a layer whose output shows 16-bit rounding in a float32 run.

        That output would hide a small error of the code before the layer.
        """
        wide, limit = self.wide, self._context.limit
        if not (wide and gaps and self.stack) or call.key in self._inputs.latest:
            return []
        if any(x.dtype != wide.narrow or x.roundings > limit for x in gaps):
            return []
        context = replace(self._context, positions=self._context.positions.at(call.key))
        return [
            context.gap(call.key, x.match, x.precision)._replace(subject="its input", path=None)
            for x in self._inputs.of(call)[:1]
            # A larger error is another form of the input, since the output is right.
            if has_floats(x.tensor)
            and x.precision != wide.narrow
            and x.roundings(wide.narrow) <= limit
        ]
