"""The port's own output, with no hook and no substitution, against the reference's."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from .._core.dtypes import both_integer, is_integer
from .._core.text import counted
from .._core.tolerance import Tolerance
from .error import Comparands, Error, coarsest, unit_of
from .finding import CallFinding, judged, shape_line
from .leaves import TensorLeaf, path_text
from .names import listed
from .readings import Matched, left_over, output_matches
from .replay import Replay
from .runner import OwnResults
from .runs import ROOT, ReferenceRun, Slot

# One rounding of the output is this share of its drift. So 8 of them are the drift itself in 16
# bits. In float32 a kernel has no wider accumulator, and each layer may be off by a few roundings.
_DRIFT_SHARE = {2: 1 / 8, 4: 1.0, 8: 1.0}


class FinalOutput(NamedTuple):
    line: str
    finding: CallFinding | None  # if the output is wrong, and no layer is


class _Output(NamedTuple):
    match: Matched
    pair: Comparands | None  # None if the shapes differ
    error: Error

    @property
    def name(self) -> str:
        return " + ".join(path_text(leaf.path) for leaf in self.match.mine)


def check_output(name: str, leaves: list[TensorLeaf] | list[Slot]) -> None:
    if not any(x.is_readable and x.kind != "detail" for x in leaves):
        raise ValueError(f"torchclose: expected `{name}` to return a dense tensor, but got none")


def _outputs(mine: list[TensorLeaf], reference: ReferenceRun, replay: Replay) -> list[_Output]:
    """Each against the nearer of the reference's two runs, which a fast path may set apart."""
    run, found = reference.run, dict[object, _Output]()
    traced = run.records[0].outputs
    for values in [reference.own_output] + [traced] * (traced != reference.own_output):
        for match in output_matches(mine, run.leaves(values), replay.reader.chosen.get(ROOT), None):
            pair = match.operands(replay.rules.positions) if match.fits else None
            output = _Output(match, pair, pair.error() if pair else Error(math.inf))
            if (known := found.get(match.leaf.path)) is None or output.error < known.error:
                found[match.leaf.path] = output
    return list(found.values())


def _counts(pair: Comparands) -> tuple[int, int]:
    """The elements that count, and those among them that are NaN in the reference."""
    mask = pair.expected.new_ones((), dtype=torch.bool) if pair.mask is None else pair.mask
    mask = mask.expand(pair.expected.shape)
    return int(mask.sum()), int(((pair.expected != pair.expected) & mask).sum())


def _check_something_was_compared(outputs: list[_Output]) -> None:
    for x in outputs:
        if x.match.leaf.kind != "detail":
            if x.pair is None or x.error.whole:
                return
            count, nans = _counts(x.pair)
            if count > nans:
                return
    raise ValueError(
        "torchclose: expected the models to return values to compare, but all of their output is "
        "empty, masked or NaN"
    )


def _text(output: _Output) -> str:
    match, pair, _ = output
    if pair is None:
        text = shape_line(match.leaf.tensor, match.expected)
    else:
        found = pair.comparison(Tolerance(0.0, 0.0, True, False, pair.mask))
        text = f"relative L2 error {found.relative_l2:.3g}"
        if both_integer(pair.actual, pair.expected):
            text = f"{found.mismatches} of {counted(found.numel, 'element')} differ"
        elif found.nonfinite_mismatches:
            text = f"{found.nonfinite_mismatches} of {found.numel} differ by a NaN or infinity"
        elif nans := _counts(pair)[1]:
            text += f", but {nans} of {found.numel} are NaN in both models"
    return f" ({output.name.lstrip('.')})" * bool(output.name) + f": {text}"


def _line(outputs: list[_Output]) -> str:
    main = [x for x in outputs if x.match.leaf.kind == "item"] or outputs
    first, worst = main[0], max(main, key=lambda x: x.error.whole)
    line = f"Final output of the port on its own{_text(first)}."
    return line if worst is first else f"{line} Worst{_text(worst)}."


def _places_in_lists(leaf: TensorLeaf) -> set[object]:
    """Alike items of one list have one of these in common."""
    path, form = leaf.path, (leaf.kind, leaf.tensor.shape, leaf.tensor.dtype)
    return {(path[:at], path[at + 1 :], form) for at, x in enumerate(path) if isinstance(x, int)}


def _further_items(lone: list[TensorLeaf], used: list[TensorLeaf]) -> list[TensorLeaf]:
    """Those that make a list longer. A tuple of tensors that a model returns is no such list."""
    places = {place for leaf in used for place in _places_in_lists(leaf)}
    is_tuple = any(len(leaf.path) == 1 and leaf.tensor.dim() for leaf in used)
    return [x for x in lone if places & _places_in_lists(x) and not (is_tuple and len(x.path) == 1)]


def _left_over(
    mine: list[TensorLeaf], theirs: list[TensorLeaf], outputs: list[_Output]
) -> CallFinding | None:
    """An output of one model alone is a note. If each has one, they may be meant as a pair."""

    def named(leaves: list[TensorLeaf]) -> str:
        return listed(f"output{path_text(leaf.path)}" for leaf in leaves)

    used = (
        [leaf for x in outputs for leaf in x.match.mine],
        [leaf for x in outputs for leaf in x.match.theirs],
    )
    lone = [
        [x for x in left_over(side, paired) if x.kind != "detail"]
        for side, paired in zip((mine, theirs), used, strict=True)
    ]
    for side, further in zip(("port", "reference"), map(_further_items, lone, used), strict=True):
        if further:
            line = f"A list in the output is longer in the {side}, which also has {named(further)}."
            return CallFinding(ROOT, lines=[line])
    if not all(lone):
        return None
    lines = [
        f"Each model has output that was not compared: {named(lone[0])} in the port, and "
        f"{named(lone[1])} in the reference.",
        "Return it as tensors under the same keys, or leave it out of one model's output.",
    ]
    return CallFinding(ROOT, lines=lines)


def _finding(output: _Output, reference: ReferenceRun, replay: Replay) -> CallFinding | None:
    (match, pair, error), rules = output, replay.rules
    subject = f"output{output.name}" * bool(output.name)
    if pair is None:
        return CallFinding(
            ROOT, subject=subject, lines=[f"What: {shape_line(match.leaf.tensor, match.expected)}."]
        )
    runs = rules.plan.port, reference.run
    precision = coarsest(*{x.precision for run in runs for x in run.records})
    is_exact = both_integer(pair.actual, pair.expected)
    dtype = pair.actual.dtype if is_exact else coarsest(precision, match.dtype)
    unit = unit_of(dtype)
    if error.roundings(unit) > rules.limit and not is_integer(precision):
        path = match.theirs[0].path
        drift = reference.drift(precision).get((ROOT, path), Error())
        unit = unit_of(dtype, drift := drift.times(_DRIFT_SHARE[precision.itemsize]))
        if error.roundings(unit) > rules.limit:
            rules.noise[precision] = reference.noise(precision)
            unit = unit_of(dtype, drift, rules.noise_of(rules.plan.links[ROOT], path, precision))
    if error.roundings(unit) <= rules.limit:
        return None
    finding = judged(ROOT, pair, error, unit, rules.limit, diagnoses=True)
    cause = (
        "No layer explains this error in the port's own output. Small errors may add up, or it may "
        "come from compiled code or a fast path."
    )
    return replace(finding, subject=subject, lines=[*finding.lines, cause])


def _written(mine: list[TensorLeaf], reference: ReferenceRun, replay: Replay) -> CallFinding | None:
    """By path. State under another name pairs by its shape and order."""
    theirs, own = reference.run.leaves(reference.written), {x.path: x for x in mine}
    spare = [x for x in left_over(mine, theirs) if x.path[0] == "state"]
    for leaf in theirs:
        alike = (
            x for x in spare if leaf.path[0] == "state" and x.tensor.shape == leaf.tensor.shape
        )
        name = path_text(leaf.path).lstrip(".")
        if partner := own.get(leaf.path) or next(alike, None):
            spare = left_over(spare, [partner])
            match = Matched((partner,), (leaf,), leaf.tensor)
            pair = match.operands(replay.rules.positions) if match.fits else None
            output = _Output(match, pair, pair.error() if pair else Error(math.inf))
            if finding := _finding(output, reference, replay):
                return replace(finding, subject=f"what it writes to {name}")
        elif leaf.kind != "detail":
            return CallFinding(ROOT, lines=[f"Only the reference writes to {name}."])
    return None


def judge_output(own: OwnResults, reference: ReferenceRun, replay: Replay) -> FinalOutput:
    mine = own.returned
    outputs = _outputs(mine, reference, replay)
    _check_something_was_compared(outputs)
    if replay.wrong:
        return FinalOutput(_line(outputs), None)
    finding = _left_over(mine, reference.run.leaves(reference.own_output), outputs)
    for output in sorted(outputs, key=lambda x: (x.match.leaf.kind != "item", -x.error.whole)):
        finding = finding or _finding(output, reference, replay)
    return FinalOutput(_line(outputs), finding or _written(own.written, reference, replay))
