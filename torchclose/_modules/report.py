"""The text of a comparison."""

import math
from collections.abc import Iterator

from torch import nn

from .._core.dtypes import both_integer
from .._core.text import counted, printable, table
from .error import measure
from .finding import Finding, shape_line
from .names import Rename, Site, listed, shown
from .replay import MAX_DIAGNOSED, Replay
from .tree import Leaf
from .weights import Weights, compare_weights


def _number(value: float) -> str:
    return f"{value:.0f}" if 100 <= value < 1e5 else f"{value:.3g}"


def _has_modes(module: nn.Module) -> bool:
    """Whether it is of a kind that eval() changes."""
    rate = getattr(module, "dropout", None)
    drops = "Drop" in type(module).__name__ or (isinstance(rate, float) and rate > 0)
    return drops or hasattr(module, "running_mean")


def final_line(pairs: list[tuple[Leaf, Leaf]]) -> str:
    """For the outputs of both models when they run on their own."""
    results = []
    for (path, actual, _), (_, expected, _) in [x for x in pairs if not x[0].is_held] or pairs:
        if actual.shape != expected.shape:
            size, text = math.inf, shape_line(actual, expected)
        else:
            size, found, _ = measure(actual, expected)
            text = f"relative L2 error {found.relative_l2:.3g}"
            if both_integer(actual, expected):
                text = f"{found.mismatches} of {counted(found.numel, 'element')} differ"
            elif found.nonfinite_mismatches:
                text = f"{found.nonfinite_mismatches} of {found.numel} differ by a NaN or infinity"
            elif nans := int((expected != expected).sum()):
                text += f", but {nans} of {found.numel} are NaN in both models"
        results.append((size, f" ({path.lstrip('.')})" * bool(path) + f": {text}"))
    first, worst = results[0][1], max(results, key=lambda result: result[0])[1]
    return f"Final output of the port on its own{first}." + f" Worst{worst}." * (worst != first)


class Report:
    def __init__(self, replay: Replay, sites: list[Site], rename: Rename) -> None:
        self._replay, self._rename = replay, rename
        self._sites = {site.name: site for site in sites}
        self._counterparts = {
            finding.name: replay.recording.records[key].site
            for key, finding in replay.findings.items()
        }
        self._judged = {id(site.module) for site in self._counterparts.values()}
        self._judged |= {id(self._sites[name].module) for name in self._counterparts}

    def text(self, final: list[str]) -> str:
        lines = [self._headline(), *self._table(), *self._notes(), *final]
        return "\n".join(map(printable, lines))

    def _label(self, finding: Finding) -> str:
        is_repeated = self._replay.numbers[finding.name] > 1
        return shown(finding.name) + f" (call {finding.number})" * is_repeated

    def _headline(self) -> str:
        findings, wrong = self._replay.findings.values(), len(self._replay.wrong)
        layers, limit = counted(len(findings), "layer"), self._replay.rules.max_roundings
        if wrong:
            verb = "is" if wrong == 1 else "are"
            return f"{wrong} of {layers} {verb} wrong, by more than {limit:g} roundings:"
        worst = max(findings, key=lambda finding: finding.roundings)
        largest = (
            f"The largest error is {_number(worst.roundings)} roundings, at {self._label(worst)}."
        )
        return f"No layer is wrong, of {len(findings)}. " + (
            largest if worst.roundings else "All equal the reference's."
        )

    def _weights(self, name: str) -> Weights:
        if (theirs := self._counterparts.get(name)) is None:
            return Weights("unpaired", [])
        mine = self._sites[name].module, name
        return compare_weights(mine, (theirs.module, theirs.name), self._rename, self._judged)

    def _table(self) -> Iterator[str]:
        wrong = self._replay.wrong
        rows = [["layer", "roundings", "input", "parameters"]]
        details: list[list[str]] = [[]]
        for finding in wrong[:MAX_DIAGNOSED]:
            weights = self._weights(finding.name)
            state = "-" if finding.input_roundings is None else "right"
            state = state if finding.arose_in is None else "wrong"
            rows.append([self._label(finding), _number(finding.roundings), state, weights.verdict])
            details.append([*self._details(finding), *weights.lines])
        for row, lines in zip(table(rows) if wrong else [], details, strict=False):
            yield row
            yield from (f"    {line}" for line in lines)
        if rest := wrong[MAX_DIAGNOSED:]:
            yield f"And {len(rest)} more: {listed(finding.name for finding in rest)}."

    def _details(self, finding: Finding) -> Iterator[str]:
        if finding.arose_in is not None:
            text = f"The error arose before it, between modules, in {shown(finding.arose_in)}"
            size = finding.input_roundings or math.inf
            yield (
                text + f": its input is off by {_number(size)} roundings" * (size < math.inf) + "."
            )
            if (weights := self._weights(finding.arose_in)).verdict == "differ":
                yield from weights.lines
        if finding.path:
            yield f"In output{finding.path}:"
        yield from finding.lines
        mine, theirs = self._sites[finding.name].module, self._counterparts[finding.name].module
        if _has_modes(mine) and mine.training != theirs.training:
            yield f"It is in training mode only in the {'port' if mine.training else 'reference'}."
        elif _has_modes(mine) and mine.training:
            yield "It is in training mode in both models."

    def _notes(self) -> Iterator[str]:
        replay, recording = self._replay, self._replay.recording
        if replay.amplifying:
            yield f"Allowed more, since they amplify rounding: {listed(replay.amplifying)}."
        ran = [self._sites[name] for name in replay.numbers]
        recorded = [record.site for record in recording.records.values()]
        groups = {
            "only in the port": [x.name for x in ran if not recording.counts[x.group]],
            "only in the reference": [x.name for x in recorded if not replay.counts[x.group]],
            "called more or less often than in the reference": [
                x.name for x in ran if recording.counts[x.group] not in (0, replay.counts[x.group])
            ],
            **replay.uncompared,
        }
        for reason, names in groups.items():
            if names:
                yield f"Not compared, {reason}: {listed(names)}."


def is_compiled(model: nn.Module) -> bool:
    return any(
        "_orig_mod" in dict(module.named_children())
        or getattr(module, "_compiled_call_impl", None)
        or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
        for module in model.modules()
    )
