"""The port's run: measures each call's own error, and replaces its output so that none travels."""

import weakref
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from .._core.dtypes import both_integer
from .error import Error, coarsest, unit_of
from .finding import MAX_DIAGNOSED, CallFinding, judged, shape_line
from .leaves import Path, TensorLeaf, output_leaves, path_text
from .links import Link
from .names import shown
from .origin import Origins
from .reader import OutputReader
from .readings import Matched, Paths, left_over
from .rules import Rules
from .runs import ROOT, Key
from .substitution import Change, Substitution
from .tracer import Call

_Tensors = weakref.WeakValueDictionary[int, torch.Tensor]


class Excess(NamedTuple):
    """An error above the limit, which amplified rounding may yet explain."""

    link: Link
    path: Path
    precision: torch.dtype  # of the arithmetic
    dtype: torch.dtype  # the coarsest, with the tensors' own; an integer one for integers
    error: Error

    def unit(self, rules: Rules) -> Error:
        return unit_of(self.dtype, rules.noise_of(self.link, self.path, self.precision))

    def is_allowed(self, rules: Rules) -> bool:
        return self.error.roundings(self.unit(rules)) <= rules.limit


class Replay(Substitution):
    def __init__(self, model: torch.nn.Module, rules: Rules, diagnoses: bool = True) -> None:
        super().__init__(model)
        self.rules, self.reader = rules, OutputReader(rules)
        self.origins = Origins(rules, self.stack)
        self.findings: dict[Key, CallFinding] = {}
        self.wrong: list[CallFinding] = []
        self.compared: dict[Key, list[Paths]] = {}
        self.returns: dict[Key, int] = {}  # the order in which calls returned
        self.outcomes: dict[Key, CallFinding] = {}  # before any blame was handed on
        self.suspects: set[Key] = set()  # the calls that seemed wrong, and those around them
        self.excesses: list[Excess] = []
        self.amplifying: list[str] = []  # right, but only by the noise
        self.uncompared: dict[str, list[str]] = defaultdict(list)  # names, by the reason
        self.withheld: set[Key] = set()  # calls whose wrong outputs were left to the caller
        self._diagnoses, self._precisions = diagnoses, rules.plan.precisions()
        self._inherited: dict[Key, CallFinding] = {}
        self._blamed, self._left_wrong = _Tensors(), _Tensors()

    def counterparts(self, key: Key) -> tuple[str, ...]:
        return self.rules.plan.links[key].names if key in self.compared else ()

    def judged_names(self) -> tuple[set[str], set[str]]:
        """Of each model's modules that were compared."""
        return {name for name, _ in self.compared}, {x.module.name for x in self.origins.compared}

    def on_start(self, call: Call) -> None:
        call.is_compared = self.rules.link(call.key) is not None
        if call.is_compared:
            super().on_start(call)

    def on_return(self, call: Call, output: Any, leaves: list[TensorLeaf]) -> Any:
        if link := self.rules.link(call.key):
            output = self._compare(call, link, output, leaves)
        elif reason := self.rules.unpaired.get(call.key):
            self.uncompared[reason].append(call.name)
        self.returns[call.key] = len(self.returns)
        if not call.is_compared and (inherited := self._inherited.pop(call.key, None)):
            self._conclude(inherited)
        returned = output_leaves(output, call.is_cache) if self.stack else []
        self.origins.add(call, [x.tensor for x in returned if x.is_readable])
        return output

    def _compare(self, call: Call, link: Link, output: Any, leaves: list[TensorLeaf]) -> Any:
        matches = self._matches(call, link, leaves)
        # Caches and Python's numbers gather the errors that were already found further in.
        has_extras = any(x.leaf.kind == "item" or x.leaf.tensor.dim() == 0 for x in matches)
        is_tainted = has_extras and call.key in self.suspects
        findings, is_wrong = [], []
        for match in matches:
            is_known = id(match.leaf.tensor) in self._blamed
            if is_known or (match.leaf.kind != "item" and is_tainted):
                is_wrong.append(True)
            else:
                findings.append(self._judge(call, link, match))
                is_wrong.append(findings[-1].roundings > self.rules.limit)
        worst = max(findings, key=lambda finding: finding.roundings, default=None)
        is_bad = worst is not None and worst.roundings > self.rules.limit
        if is_bad and self._takes_other_shapes(call, link):
            self.uncompared["given inputs of other shapes"].append(call.name)
            matches = []
        elif is_bad and self.stack and self.origins.takes_other_order(call):
            self.uncompared["given its rows in another order"].append(call.name)
            matches = []
        call.is_compared = bool(matches)
        if not matches:
            return output
        self.compared[call.key] = [x.paths for x in matches if x.fits]
        if is_bad and (call.key in self.rules.withheld or self._passes_on(call, matches)):
            self.withheld.add(call.key)
        self._settle(call, worst)
        return self.substituted(call, output, self._changes(call, matches, is_wrong))

    def _passes_on(self, call: Call, matches: list[Matched]) -> bool:
        """Whether it returns an output that was withheld, or takes one and has no weights."""
        has_weights = self.rules.plan.port.modules[call.name].weights
        leaves = [*(x.leaf for x in matches), *([] if has_weights else call.inputs)]
        return any(id(leaf.tensor) in self._left_wrong for leaf in leaves)

    def _changes(self, call: Call, matches: list[Matched], is_wrong: list[bool]) -> list[Change]:
        changes = []
        for match, is_bad in zip(matches, is_wrong, strict=True):
            tensor = match.leaf.tensor
            if is_bad and call.key in self.withheld:
                self._left_wrong[id(tensor)] = tensor
                continue
            if match.fits:
                changes += match.changes(self.rules.positions, is_bad)
            is_own = match.leaf.kind == "item" and all(x.tensor is not tensor for x in call.inputs)
            if is_bad and is_own:  # a hook may have kept it, and the model may return that
                self._blamed[id(tensor)] = tensor
        return changes

    def _takes_other_shapes(self, call: Call, link: Link) -> bool:
        """Then it is another function, as a fused activation and product is."""
        mine, theirs = [x.tensor for x in call.inputs], link.inputs(self.rules.plan.reference)
        aligned = self.rules.positions.aligned
        fitting = (aligned(b.tensor, a).numel() == a.numel() for a in mine for b in theirs)
        return call.key != ROOT and bool(mine and theirs) and not any(fitting)

    def _matches(self, call: Call, link: Link, leaves: list[TensorLeaf]) -> list[Matched]:
        """Those that can be judged. The others are listed."""
        theirs = link.outputs(self.rules.plan.reference)
        found, name = self.reader.matches(call, link, leaves, theirs), shown(call.name)
        lone = left_over(leaves, [x for match in found for x in match.mine])
        lone += left_over(
            theirs, [x for match in found if not match.is_carried for x in match.theirs]
        )
        self.uncompared["on one side only or not dense"] += (
            f"{name} output{path_text(x.path)}" for x in lone
        )
        if not leaves and not theirs:
            self.uncompared["with no tensor to return"].append(call.name)
        matches = []
        for match in found:
            is_turned = match.leaf.tensor.numel() == match.expected.numel()
            if match.fits or call.key == ROOT or (link.how == "name" and not is_turned):
                matches.append(match)
            else:
                self.uncompared["in another layout"].append(
                    f"{name} output{path_text(match.leaf.path)}"
                )
        return matches

    def _judge(self, call: Call, link: Link, match: Matched) -> CallFinding:
        rules, actual = self.rules, match.leaf.tensor
        subject = " + ".join(f"output{path_text(x.path)}" for x in match.mine if x.path)
        if not match.fits:
            lines = [f"What: {shape_line(actual, match.expected)}."]
            return CallFinding(call.key, subject=subject, lines=lines)
        precision = coarsest(call.precision, *(self._precisions[x] for x in link.all_records))
        is_exact = both_integer(actual, match.expected)
        dtype = actual.dtype if is_exact else coarsest(precision, match.dtype)
        pair = match.operands(rules.positions)
        error, unit = pair.error(), unit_of(dtype)
        if error.roundings(unit) > rules.limit:
            precision = coarsest(precision, self.origins.precision_given(call, link))
            excess = Excess(link, match.theirs[0].path, precision, dtype, error)
            if excess.is_allowed(rules):
                unit = excess.unit(rules)
                self.amplifying.append(call.name)
            else:
                self.excesses.append(excess)
        diagnoses = self._diagnoses and len(self.wrong) < MAX_DIAGNOSED
        return replace(judged(call.key, pair, error, unit, rules.limit, diagnoses), subject=subject)

    def _settle(self, call: Call, worst: CallFinding | None) -> None:
        if worst:
            self.outcomes[call.key] = worst
        if worst and worst.roundings > self.rules.limit:
            self.suspects.update(x.key for x in (*self.stack, call))
            heir, repair = self.origins.trace(call, worst)
            if repair and call.key not in self.withheld:
                self.overwriter.write(*repair)
            if heir:
                self._hand_over(worst, heir)
                worst = None
        inherited = self._inherited.pop(call.key, None)
        if inherited and (worst is None or worst.roundings <= self.rules.limit):
            worst = inherited
        if worst:
            self._conclude(worst)

    def _conclude(self, finding: CallFinding) -> None:
        self.findings[finding.key] = finding
        if finding.roundings > self.rules.limit:
            self.wrong.append(finding)

    def _hand_over(self, finding: CallFinding, heir: Key) -> None:
        self.uncompared["given a wrong input"].append(finding.name)
        own = CallFinding(heir, finding.roundings, finding.comparison, is_indirect=True)
        if any(x.key == heir for x in self.stack):
            seen = f"It shows first at {finding.name}, after modules with no counterpart."
            self._inherited.setdefault(heir, replace(own, lines=[seen, *finding.lines]))
        elif heir not in self.findings:
            seen = f"It took right inputs, and its output is the wrong input of {finding.name}."
            self._conclude(replace(own, lines=[seen]))
