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
from .investigation import Replayed
from .measured import Gap, gap_of
from .readings import input_matches
from .taps import Place, Receivers, ReferenceTaps, Taps

# Puts together, from a backward pass of the reference, what a gradient of the port should be.
Source = Callable[[ReferenceTaps], torch.Tensor]


class Doubt(NamedTuple):
    """A gradient with an error above the limit, which amplified rounding may yet explain."""

    keys: list[Key]  # the call to blame, and others that share the parameter
    gap: Gap
    source: Source


def _summed(places: list[Place], taps: ReferenceTaps) -> torch.Tensor:
    """A tensor that a call takes twice has one gradient."""
    parts = {id(taps.gradients[place]): taps.gradients[place] for place in places}
    return functools.reduce(torch.add, parts.values())


def _joined(link: Link, places: list[Place], taps: ReferenceTaps) -> torch.Tensor:
    return link.joined([taps.gradients[place] for place in places])


class PortTaps(Taps):
    def __init__(self, forward: Replayed, replay: Tracer, reference: ReferenceTaps) -> None:
        """The calls pair as they did in `forward`."""
        super().__init__()
        self._forward, self._terms, self._replay = forward, forward.terms, replay
        self.reference = reference
        odd = miscounted(forward.calls, forward.terms.plan) - {""}
        self._compared = {
            key: x.matches
            for key, x in forward.calls.items()
            if x.is_compared and key[0] not in odd
        }
        self.restated: set[Key] = set()  # right calls that take an input in another form
        self._carried: dict[Key, torch.Tensor] = {}  # the gradient of a sum that a call returns too
        self._has_more: set[Key] = set()  # calls with a gradient at an output that has no pair
        self.precisions: dict[Key, torch.dtype] = {}  # of the calls that were tapped
        self.doubts: list[Doubt] = []
        self.count = 0

    def measure(self, keys: list[Key], subject: str, pair: Comparands, source: Source) -> None:
        self.count += 1
        dtypes = [
            pair.actual.dtype,
            pair.expected.dtype,
            *(self.precisions.get(x, torch.int64) for x in keys),
        ]
        if (wide := self._replay.wide) and wide.is_rounded(pair.actual):
            dtypes.append(wide.narrow)
        gap = gap_of(pair, coarsest(*dtypes), coarsest(*dtypes), self._terms.limit)
        if gap.seems_wrong(self._terms):
            gap = gap._replace(
                subject=f"its backward, in {subject}",
                pair=pair._replace(actual=pair.actual.clone()),
            )
            self.doubts.append(Doubt(keys, gap, source))

    def _replace(
        self, key: Key, subject: str | None, source: Source, gradient: torch.Tensor
    ) -> torch.Tensor:
        with isolated():  # these operators are no part of the model's run
            positions = self._terms.positions.at(key)
            expected = positions.aligned(source(self.reference), gradient)
            if expected.shape != gradient.shape or expected.is_complex() != gradient.is_complex():
                return gradient
            if subject:
                self.measure([key], subject, positions.operands(gradient, expected), source)
            return onto(gradient.device, cast(expected, gradient.dtype)).clone()

    def _lacks_outputs(self, call: Call, link: Link) -> bool:
        """Whether outputs that only the reference's call has add to its inputs' gradients."""
        known = {path for x in self._compared[call.key] if not x.is_carried for path in x.theirs}
        record, stored = link.results[0], self.reference.gradients
        places = [(record.key, "output", x.path) for x in record.outputs if x.path not in known]
        return any(place in stored and stored[place].any() for place in places)

    def on_inputs(self, call: Call) -> Receivers:
        link, stored = self._terms.plan.link(call.key), self.reference.gradients
        if not link or call.key not in self._compared:
            return {}
        if link.piece or self._lacks_outputs(call, link):
            return {}
        theirs = link.inputs(self._terms.plan.reference)
        wanted: dict[int, tuple[TensorLeaf, list[Place]]] = {}
        users = Counter[int]()  # the port's tensors for each gradient of the reference
        positions, finding = self._terms.positions.at(call.key), self._forward.own.get(call.key)
        for match in input_matches(call.inputs, theirs, positions):
            if finding and not finding.is_wrong:
                unit = finding.grade.unit._replace(part=math.inf)
                if match.operands(positions).error().roundings(unit) > self._terms.limit:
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
        def source(taps: ReferenceTaps) -> torch.Tensor:
            expected = _summed(places, taps)
            if (carried := self._carried.get(key)) is None or carried.numel() != expected.numel():
                return expected
            return onto(carried.device, expected).reshape(carried.shape) + carried

        if key in self._has_more:
            return gradient
        return self._replace(key, f"the gradient of its input{name}", source, gradient)

    def on_outputs(self, call: Call, leaves: list[TensorLeaf]) -> Receivers:
        if not (link := self._terms.plan.link(call.key)) or call.key not in self._compared:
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
        if is_carried:
            self._carried[key] = gradient.clone()
        elif gradient.any():
            self._has_more.add(key)
        return gradient
