"""The port's backward pass: measures each gradient, and replaces it so that no error travels."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from ..._core.judge.layers import coarsest
from ..._torch.context import isolated
from ..pairing.plan import Link
from ..tensors import Comparands, cast, onto
from ..trace.leaves import TensorLeaf, path_text
from ..trace.run import ROOT, Key
from ..trace.tracer import Call, Tracer
from .blame import miscounted
from .gradients import GradientHooks, Place, Receivers, ReferenceGradients
from .matches import input_matches
from .measured import Gap, gap_of
from .retries import ReplayResult

# Puts together, from a backward pass of the reference, what a gradient of the port should be.
Source = Callable[[ReferenceGradients], torch.Tensor]


class SuspectGradient(NamedTuple):
    """A gradient with an error above the limit, which amplified rounding may yet explain."""

    keys: list[Key]  # the call to blame, and others that share the parameter
    gap: Gap
    source: Source


def _summed(places: list[Place], hooks: ReferenceGradients) -> torch.Tensor:
    """Adds up the gradients at these places. A tensor that a call takes twice counts once."""
    parts = {id(hooks.gradients[place]): hooks.gradients[place] for place in places}
    return functools.reduce(torch.add, parts.values())


def _joined(link: Link, places: list[Place], hooks: ReferenceGradients) -> torch.Tensor:
    return link.joined([hooks.gradients[place] for place in places])


class PortGradients(GradientHooks):
    """Measures the port's gradients against `reference`, and passes the reference's on instead.

    The calls pair as they did in `forward`. After the run, `count` gradients have been measured,
    and `suspects` has those that seem wrong.
    """

    def __init__(
        self, forward: ReplayResult, replay: Tracer, reference: ReferenceGradients
    ) -> None:
        super().__init__()
        self._forward, self._context, self._replay = forward, forward.context, replay
        self.reference = reference
        odd = miscounted(forward.calls, forward.context.plan) - {""}
        self._compared = {
            key: x.matches
            for key, x in forward.calls.items()
            if x.is_compared and key[0] not in odd
        }
        self.restated: set[Key] = set()  # right calls that take an input in another form
        self._carried: dict[Key, torch.Tensor] = {}  # the gradient of a sum that a call returns too
        self._has_more: set[Key] = set()  # calls with a gradient at an output that has no pair
        self.precisions: dict[Key, torch.dtype] = {}  # of the calls that were hooked
        self.suspects: list[SuspectGradient] = []
        self.count = 0

    def measure(self, keys: list[Key], subject: str, pair: Comparands, source: Source) -> None:
        """Measures one gradient, and keeps it among the suspects if it seems wrong."""
        self.count += 1
        dtypes = [
            pair.actual.dtype,
            pair.expected.dtype,
            *(self.precisions.get(x, torch.int64) for x in keys),
        ]
        if (wide := self._replay.wide) and wide.is_rounded(pair.actual):
            dtypes.append(wide.narrow)
        gap = gap_of(pair, coarsest(*dtypes), coarsest(*dtypes), self._context.limit)
        if gap.seems_wrong(self._context):
            gap = gap._replace(
                subject=f"its backward, in {subject}",
                pair=pair._replace(actual=pair.actual.clone()),
            )
            self.suspects.append(SuspectGradient(keys, gap, source))

    def _replace(
        self, key: Key, subject: str | None, source: Source, gradient: torch.Tensor
    ) -> torch.Tensor:
        """Returns the reference's gradient in place of the port's, if their shapes fit.

        With a `subject`, it first measures the port's, for which the call `key` answers.
        """
        with isolated():  # these operators are no part of the model's run
            positions = self._context.positions.at(key)
            expected = positions.aligned(source(self.reference), gradient)
            if expected.shape != gradient.shape or expected.is_complex() != gradient.is_complex():
                return gradient
            if subject:
                self.measure([key], subject, positions.operands(gradient, expected), source)
            return onto(gradient.device, cast(expected, gradient.dtype)).clone()

    def _lacks_outputs(self, call: Call, link: Link) -> bool:
        """Tells whether outputs that only the reference's call has add to its inputs' gradients."""
        known = {path for x in self._compared[call.key] if not x.is_carried for path in x.theirs}
        record, stored = link.results[0], self.reference.gradients
        places = [(record.key, "output", x.path) for x in record.outputs if x.path not in known]
        return any(place in stored and stored[place].any() for place in places)

    def on_inputs(self, call: Call) -> Receivers:
        """Hooks the inputs whose gradients the reference's call has as well.

        It hooks none if the two calls take different shares of their inputs' gradients, as a piece
        of a fused call does.
        """
        link, stored = self._context.plan.link(call.key), self.reference.gradients
        if not link or call.key not in self._compared:
            return {}
        if link.piece or self._lacks_outputs(call, link):
            return {}
        theirs = link.inputs(self._context.plan.reference)
        wanted: dict[int, tuple[TensorLeaf, list[Place]]] = {}
        users = Counter[int]()  # the port's tensors for each gradient of the reference
        positions, finding = self._context.positions.at(call.key), self._forward.own.get(call.key)
        for match in input_matches(call.inputs, theirs, positions):
            if finding and not finding.is_wrong:
                unit = finding.grade.unit._replace(part=math.inf)
                if match.operands(positions).error().roundings(unit) > self._context.limit:
                    self.restated.add(call.key)
                    continue
            places: list[Place] = [(x.key, "input", match.theirs[0].path) for x in link.records]
            if all(place in stored for place in places):
                users[id(stored[places[0]])] += id(match.leaf.tensor) not in wanted
                for leaf in match.mine:
                    wanted.setdefault(id(leaf.tensor), (leaf, []))[1].extend(places)
        return {
            key: (leaf.tensor, partial(self._at_input, call.key, path_text(leaf.path), places))
            for key, (leaf, places) in wanted.items()
            if users[id(stored[places[0]])] <= 1
        }

    def _at_input(
        self, key: Key, name: str, places: list[Place], gradient: torch.Tensor
    ) -> torch.Tensor:
        def source(hooks: ReferenceGradients) -> torch.Tensor:
            expected = _summed(places, hooks)
            if (carried := self._carried.get(key)) is None or carried.numel() != expected.numel():
                return expected
            return onto(carried.device, expected).reshape(carried.shape) + carried

        if key in self._has_more:
            return gradient
        return self._replace(key, f"the gradient of its input{name}", source, gradient)

    def on_outputs(self, call: Call, leaves: list[TensorLeaf]) -> Receivers:
        """Hooks the outputs. The caller answers for the gradients that arrive there."""
        if not (link := self._context.plan.link(call.key)) or call.key not in self._compared:
            return {}
        gaps = self._forward.calls[call.key].gaps
        self.precisions[call.key] = coarsest(call.precision, *(x.precision for x in gaps))
        caller = next(
            (x.key for x in reversed(self._replay.stack) if x.key in self._compared), ROOT
        )
        subject = None if call.key == ROOT else f"the gradient that it passes back to {call.name}"
        matches = {path: x for x in self._compared[call.key] for path in x.mine}
        receivers: Receivers = {}
        for path, tensor, _ in leaves:
            if (match := matches.get(path)) and match.is_reordered:
                continue
            places: list[Place] = [
                (x.key, "output", x.outputs[0].path if len(link.results) > 1 else match.theirs[0])
                for x in link.results
                if match and not match.is_carried
            ]
            if places and all(place in self.reference.gradients for place in places):
                source = partial(_joined, link, places)
                receivers[id(tensor)] = tensor, partial(self._replace, caller, subject, source)
            elif tensor.requires_grad and not places:
                keep = partial(self._at_other_output, call.key, match is not None)
                receivers.setdefault(id(tensor), (tensor, keep))
        return receivers

    def _at_other_output(self, key: Key, is_carried: bool, gradient: torch.Tensor) -> torch.Tensor:
        """Notes the gradient at an output that matches no output of the reference."""
        if is_carried:
            self._carried[key] = gradient.clone()
        elif gradient.any():
            self._has_more.add(key)
        return gradient
