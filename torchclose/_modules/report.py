"""The text of a comparison."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from .._core.precision import precision_of
from .._core.text import counted, printable, table
from .check.blame import miscounted
from .check.measured import CallFinding
from .check.retries import OTHER_COUNT, ReplayResult
from .check.weights import WeightGap
from .names import family, listed, nearest_among, shown
from .pairing.weights import PairedWeights, WeightPair
from .trace.run import Key, Run

_MOST_ROWS, _MOST_LINES = 10, 3


def _number(value: float) -> str:
    return f"{value:.0f}" if 100 <= value < 1e5 else f"{value:.3g}"


def _share(run: Run, called: set[str], judged: set[str]) -> tuple[str, list[str]]:
    """Words how much of a model was compared, and lists the modules with unused parameters."""
    working = {x for x in called if x in judged or not run.modules[x].is_idle}
    compared, total, unused = 0, 0, []
    for module in dict.fromkeys(run.modules.values()):
        for weight in (x for x in module.weights.values() if x.is_parameter):
            total += weight.numel
            if module.name not in called and not weight.is_used:
                unused.append(module.name)
            elif nearest_among(module.name, called) in judged:
                compared += weight.numel
    text = f"{len(working & judged)} of {counted(len(working), 'module')}"
    return f"{text} ({100 * compared // total}% of the parameters)" if total else text, unused


def _difference(weight: WeightPair, gap: WeightGap, is_diagnosed: bool) -> str:
    """Words how a pair of weights differs. With `is_diagnosed` it adds the likeliest cause."""
    if not (gap.tolerance and gap.found is not None):
        shapes = weight.mine.shape, weight.theirs[0].shape
        if shapes[0] == shapes[1]:
            return f"it is {weight.mine.dtype}, and {weight.theirs[0].dtype} in the reference"
        return f"the shape is {shapes[0]}, but {shapes[1]} in the reference"
    if weight.is_sampled:
        return "seen in the recording's sample"
    text = f"{gap.found.mismatches} of {gap.found.numel} elements"
    pair = weight.comparands(may_transpose=False) if is_diagnosed else None
    causes = pair.diagnosis(gap.tolerance, gap.found).explanation.causes if pair else ()
    return f"{text}; {causes[0].text}" if causes else text


class Report:
    """Words the findings of a comparison. It decides nothing, and runs no model."""

    def __init__(
        self,
        forward: ReplayResult,
        findings: list[CallFinding],
        weights: PairedWeights,
        gaps: Mapping[WeightPair, WeightGap],
    ) -> None:
        self._calls = forward.calls
        self._plan, self._limit = forward.context.plan, forward.context.limit
        self._positions = forward.context.positions
        self._findings, self._lone, self._gaps = findings, weights.lone, gaps
        self._wrong = [x for x in findings if x.is_wrong]
        self._told = {key[0] for x in self._wrong for key in (x.key, x.arose_in) if key}
        self._compared = {key[0] for key, x in self._calls.items() if x.is_compared}
        # The weights of a module that is no layer count at the layer around it.
        self._layers = self._compared | {x.name for x in findings}
        self._weights = defaultdict[str, list[WeightPair]](list)
        for weight in weights.pairs:
            self._weights[nearest_among(weight.module, self._layers)].append(weight)

    def text(self, last_notes: list[str]) -> str:
        """Returns the headline, the table of wrong layers, and then the notes."""
        notes = *self._allowances(), *self._left_out(), *self._coverage(), *last_notes
        lines = self._headline(), *self._table(), *notes
        return "\n".join(map(printable, lines))

    def _label(self, key: Key) -> str:
        return shown(key[0]) + (f" (call {key[1]})" if (key[0], 1) in self._calls else "")

    def _headline(self) -> str:
        findings, wrong = self._findings, len(self._wrong)
        if wrong:
            layers, verb = counted(len(findings), "layer"), "is" if wrong == 1 else "are"
            return f"{wrong} of {layers} {verb} wrong, by more than {self._limit:g} roundings:"
        key, size = max(((x.key, x.grade.roundings) for x in findings), key=lambda x: x[1])
        largest = f"The largest error is {_number(size)} roundings, at {self._label(key)}."
        return f"No layer is wrong, of {len(findings)}. " + (
            largest if size else "All equal the reference's."
        )

    def _parameters(self, name: str, is_diagnosed: bool = True) -> tuple[str, list[str]]:
        """Returns a layer's entry in the column "parameters", and the lines below its row."""
        if (link := self._plan.link((name, 0))) and link.folded:
            return "folded", []
        weights = self._weights[name]
        different = [x for x in weights if x in self._gaps]
        lines = [
            f"{x.name} differs: {_difference(x, self._gaps[x], is_diagnosed)}."
            for x in different[:_MOST_LINES]
        ]
        lines += [f"{len(different) - _MOST_LINES} more differ."] if different[_MOST_LINES:] else []
        buffers = [] if different else [x for x in weights if not x.mine.is_parameter]
        for weight in buffers[:_MOST_LINES]:
            mine, theirs = precision_of(weight.mine.dtype), precision_of(weight.theirs[0].dtype)
            if mine.eps > theirs.eps > 0:
                lines.append(
                    f"The buffer {weight.name} is {mine.name}, and {theirs.name} in the reference."
                )
        lone = {side: names for side, names in self._lone[name].items() if names}
        lines += [f"Unpaired in the {side}: {listed(names)}." for side, names in lone.items()]
        if different or lone:
            return "differ" if different else "unpaired", lines
        if not weights:
            return "none" if name in self._compared else "-", lines
        return "alike" if any(x.is_sampled for x in weights) else "equal", lines

    def _settings(self, name: str) -> list[str]:
        """Words each attribute that differs from the counterpart's, if both are of one class."""
        mine, link = self._plan.port.modules[name], self._plan.links.get((name, 0))
        theirs = link.records[0].module if link and link.is_plain else mine
        names = [x for x in mine.settings if x in theirs.settings and mine.kind == theirs.kind]
        values = ((x, mine.settings[x], theirs.settings[x]) for x in names)
        return [f"{x} is {a}, and {b} in the reference" for x, a, b in values if a != b]

    def _groups(self) -> list[list[CallFinding]]:
        """Groups the wrong findings that differ only in their numbers. Each group gets one row."""
        groups = defaultdict[object, list[CallFinding]](list)
        for x in self._wrong:
            state, lines = self._parameters(x.name, is_diagnosed=False)
            facts = [x.gap.subject, x.gap.remark, *x.lines, *lines, *self._settings(x.name)]
            cause = x.arose_in and family(x.arose_in[0]), x.gap.dtype, x.gap.comparison is None
            groups[family(x.name), state, cause, re.sub(r"\d+", "", str(facts))].append(x)
        return list(groups.values())

    def _table(self) -> Iterator[str]:
        groups, rows = self._groups(), [["layer", "roundings", "input", "parameters"]]
        details: list[list[str]] = [[]]
        for group in groups[:_MOST_ROWS]:
            first, label = group[0], self._label(group[0].key)
            state, lines = self._parameters(first.name)
            given = "wrong" if first.arose_in else "right" if first.origin else "-"
            rows.append([label, _number(first.grade.roundings), given, state])
            details.append([*self._pairing(first), *self._details(first), *lines])
            if others := [self._label(x.key) for x in group[1:]]:
                details[-1].append(f"Also wrong, with the same signs: {listed(others)}.")
        for row, lines in zip(table(rows) if groups else [], details, strict=False):
            yield row
            yield from (f"    {line}" for line in lines)
        if rest := [x.name for group in groups[_MOST_ROWS:] for x in group]:
            yield f"And {len(rest)} more: {listed(rest)}."

    def _pairing(self, finding: CallFinding) -> Iterator[str]:
        """Words how a wrong layer was paired, and how it is set up unlike its counterpart."""
        if not (link := self._plan.link(finding.key)) or finding.name not in self._compared:
            return
        if link.names != (finding.name,):
            names = (" followed by " if link.folded else ", ").join(link.names)
            if link.piece:
                names = f"features {link.piece[0]}:{sum(link.piece)} of {names}"
            yield f"Paired by {link.how} with the reference's {names}."
        mine, theirs = self._plan.port.modules[finding.name], link.records[0].module
        if mine.training is not None and mine.training != bool(theirs.training):
            yield f"It is in training mode only in the {'port' if mine.training else 'reference'}."
        elif mine.training:
            yield "It is in training mode in both models."
        yield from (f"Its {x}." for x in self._settings(finding.name)[:_MOST_LINES])

    def _details(self, finding: CallFinding) -> Iterator[str]:
        """Words where a layer's error arose, and what it looks like."""
        gap, (verdict, _, unit, _) = finding.gap, finding.grade
        if finding.origin and finding.arose_in:
            name, size = finding.arose_in[0], finding.origin.roundings
            text = f"The error arose before it, between modules, in {shown(name)}"
            yield (
                f"{text}: its input is off by {_number(size)} roundings."
                if size < math.inf
                else f"{text}."
            )
            yield from (f"There, {x}." for x in self._settings(name)[:_MOST_LINES])
            state, lines = self._parameters(name)
            yield from lines if state == "differ" else ()
        if verdict.reason:
            yield f"{verdict.reason}."
        yield from finding.lines
        if gap.subject:
            yield f"In {gap.subject}:"
        if gap.pair and gap.comparison is not None and not gap.comparison:
            tolerance = gap.pair.tolerance(gap.error, self._limit * unit.whole)
            yield from gap.pair.diagnosis(tolerance, gap.comparison).pattern
        elif gap.comparison is not None:
            yield f"Its relative L2 error is {gap.comparison.relative_l2:.3g}."
        if gap.remark:
            yield gap.remark

    def _allowances(self) -> Iterator[str]:
        """Words what was allowed for: noise, permutations, the mask, and settings that differ."""
        plan, positions = self._plan, self._positions
        if amplifying := [x.name for x in self._findings if x.grade.is_amplified]:
            yield f"Allowed more, since they amplify rounding: {listed(amplifying)}."
        if permuted := [key[0] for key, link in plan.links.items() if link.rotary_spans]:
            yield f"Each is compared with {plan.rotary}: {listed(permuted)}."
        if positions.mask is not None:
            total = positions.mask.numel()
            yield f"The mask leaves out {total - positions.count} of {total} positions."
        if foreign := [name for name, _ in positions.foreign]:
            yield f"Not masked, since they are of another sequence: {listed(foreign)}."
        settings = defaultdict[str, list[str]](list)
        for name in (x for x, number in self._calls if number == 0 and x not in self._told):
            for text in self._settings(name):
                settings[text].append(name)
        for text, names in list(settings.items())[:_MOST_ROWS]:
            yield f"In {listed(names)}, {text}."

    def _left_out(self) -> Iterator[str]:
        """Lists what was not compared, with one line for each reason."""
        plan, calls, groups = self._plan, self._calls, defaultdict[str, list[str]](list)
        taken = {name for key in calls if key in plan.links for name in plan.links[key].names}
        mine = [plan.port.modules[name] for name, _ in calls if (name, 0) not in plan.links]
        theirs = [plan.reference.modules[x] for x in plan.reference.calls if x not in taken]
        groups["only in the port"] = [x.name for x in mine if not x.is_idle]
        groups["only in the reference"] = [x.name for x in theirs if not x.is_idle]
        judged, odd = {x.key for x in self._findings}, miscounted(calls, plan)
        for call in calls.values():
            # The run in float32 may have judged a call that this one left out.
            for reason, name in call.left_out if call.is_compared or call.key not in judged else ():
                groups[reason].append(name)
            if call.origin and call.origin.caller and call.key not in judged:
                groups["given a wrong input"].append(call.key[0])
        groups[OTHER_COUNT] = [name for name, _ in calls if name in odd]
        untold = (x for x in self._gaps if nearest_among(x.module, self._layers) not in self._told)
        groups["weights in another form"] = [x.name for x in untold]
        yield from (f"Not compared, {why}: {listed(x)}." for why, x in groups.items() if x)

    def _coverage(self) -> Iterator[str]:
        """Words which modules never ran, and how much of each model was compared."""
        plan, calls = self._plan, self._calls
        judged = {
            name for key, x in calls.items() if x.is_compared for name in plan.links[key].names
        }
        mine = _share(plan.port, {name for name, _ in calls}, self._compared)
        theirs = _share(plan.reference, set(plan.reference.calls), judged)
        for side, names in ("port", mine[1]), ("reference", theirs[1]):
            if count := len(set(names)):
                modules = counted(count, "module")
                yield f"Never ran in the {side}: {modules} with parameters, {listed(names)}."
        yield f"Compared: {mine[0]} of the port, and {theirs[0]} of the reference."
