"""The text of a comparison."""

import math
from collections.abc import Iterator

from .._core.text import counted, printable, table
from .finding import MAX_DIAGNOSED, CallFinding
from .investigation import OTHER_COUNT, miscounted
from .names import listed, shown
from .replay import Replay
from .runs import Run
from .weights import Weights, compare_weights


def _number(value: float) -> str:
    return f"{value:.0f}" if 100 <= value < 1e5 else f"{value:.3g}"


def _share(run: Run, called: set[str], judged: set[str]) -> str:
    """Of the modules that ran, and of the parameters that they hold."""
    working = {x for x in called if x in judged or not run.modules[x].is_idle}
    sizes = {
        name: sum(x.numel for x in run.modules[name].weights.values() if x.is_parameter)
        for name in working
    }
    text = f"{len(working & judged)} of {counted(len(working), 'module')}"
    if total := sum(sizes.values()):
        text += f" ({100 * sum(sizes[x] for x in working & judged) // total}% of the parameters)"
    return text


class Report:
    def __init__(self, replay: Replay, findings: list[CallFinding], notes: list[str]) -> None:
        self._replay, self._findings, self._last_notes = replay, findings, notes
        self._plan, self._limit = replay.rules.plan, replay.rules.limit
        self._wrong = [x for x in findings if x.roundings > self._limit]
        self._judged = replay.judged_names()

    def text(self) -> str:
        lines = [self._headline(), *self._table(), *self._notes(), *self._last_notes]
        return "\n".join(map(printable, lines))

    def _label(self, finding: CallFinding) -> str:
        is_repeated = self._replay.numbers[finding.name] > 1
        return shown(finding.name) + f" (call {finding.key[1]})" * is_repeated

    def _headline(self) -> str:
        findings, wrong = self._findings, len(self._wrong)
        if wrong:
            layers, verb = counted(len(findings), "layer"), "is" if wrong == 1 else "are"
            return f"{wrong} of {layers} {verb} wrong, by more than {self._limit:g} roundings:"
        worst = max(findings, key=lambda finding: finding.roundings)
        largest = (
            f"The largest error is {_number(worst.roundings)} roundings, at {self._label(worst)}."
        )
        return f"No layer is wrong, of {len(findings)}. " + (
            largest if worst.roundings else "All equal the reference's."
        )

    def _weights(self, name: str, number: int = 0) -> Weights:
        if not (link := self._replay.rules.link((name, number))) or name not in self._judged[0]:
            return Weights("-", [])
        return compare_weights((self._plan.port, self._plan.reference), name, link, self._judged)

    def _table(self) -> Iterator[str]:
        rows = [["layer", "roundings", "input", "parameters"]]
        details: list[list[str]] = [[]]
        for finding in self._wrong[:MAX_DIAGNOSED]:
            weights = self._weights(*finding.key)
            state = "-" if finding.input_roundings is None else "right"
            state = state if finding.arose_in is None else "wrong"
            rows.append([self._label(finding), _number(finding.roundings), state, weights.verdict])
            details.append([*self._pairing(finding), *self._details(finding), *weights.lines])
        for row, lines in zip(table(rows) if self._wrong else [], details, strict=False):
            yield row
            yield from (f"    {line}" for line in lines)
        if rest := self._wrong[MAX_DIAGNOSED:]:
            yield f"And {len(rest)} more: {listed(finding.name for finding in rest)}."

    def _pairing(self, finding: CallFinding) -> Iterator[str]:
        link = self._replay.rules.link(finding.key)
        if not link or finding.name not in self._judged[0]:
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

    def _details(self, finding: CallFinding) -> Iterator[str]:
        if finding.arose_in is not None:
            text = f"The error arose before it, between modules, in {shown(finding.arose_in)}"
            size = finding.input_roundings or math.inf
            yield (
                text + f": its input is off by {_number(size)} roundings" * (size < math.inf) + "."
            )
            if (weights := self._weights(finding.arose_in)).verdict == "differ":
                yield from weights.lines
        if finding.subject:
            yield f"In {finding.subject}:"
        yield from finding.lines

    def _notes(self) -> Iterator[str]:
        replay, plan = self._replay, self._plan
        if replay.amplifying:
            yield f"Allowed more, since they amplify rounding: {listed(replay.amplifying)}."
        links = [x for key, x in plan.links.items() if key[1] < replay.numbers[key[0]]]
        linked = {name for name, _ in plan.links}, {name for x in links for name in x.names}
        called = list(replay.numbers), list(plan.reference.calls)
        runs, odd = (plan.port, plan.reference), miscounted(replay)
        lone = [
            [x for x in names if x not in paired and not run.modules[x].is_idle]
            for names, paired, run in zip(called, linked, runs, strict=True)
        ]
        groups = {
            "only in the port": lone[0],
            "only in the reference": lone[1],
            **replay.uncompared,
            OTHER_COUNT: [x for x in replay.numbers if x in odd],
        }
        for reason, names in groups.items():
            if names:
                yield f"Not compared, {reason}: {listed(names)}."
        mine, theirs = map(_share, runs, map(set, called), self._judged)
        yield f"Compared: {mine} of the port, and {theirs} of the reference."
