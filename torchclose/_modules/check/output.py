"""The port's own results, with no hook and no substitution, against the reference's."""

import functools
import itertools
import operator
from collections.abc import Iterator
from dataclasses import replace

import torch

from ..._core.dtypes import both_integer
from ..._core.judge import cannot_tell, wrong
from ..._core.judge.layers import Error, allowance_of_output, coarsest, is_16_bit
from ..._core.text import counted
from ..._core.tolerance import Tolerance
from ..names import listed
from ..reference.live import ReferenceRun
from ..tensors import Comparands, has_floats
from ..trace.leaves import Path, TensorLeaf, path_text
from ..trace.run import ROOT, LeafRecord
from ..trace.runner import OwnResults
from .layers import WideRuns
from .matches import OutputMapping, TensorMatch, final_matches, left_over, match_of
from .measured import CallFinding, CheckContext, Gap, failure, judged
from .retries import ReplayResult

_UNEXPLAINED = (
    "No layer explains this error in the port's own results. Small errors may add up, or it may "
    "come from compiled code, a fast path or code between modules."
)


def check_output(name: str, leaves: list[TensorLeaf] | list[LeafRecord]) -> None:
    """Raises ValueError unless the model `name` returned something that can be compared."""
    if not any(x.is_readable and x.kind != "detail" for x in leaves):
        raise ValueError(f"torchclose: expected `{name}` to return a dense tensor, but got none")


def _counts(pair: Comparands) -> tuple[int, int]:
    """Counts the elements that the mask selects, and those of them that are NaN in `expected`."""
    mask = pair.expected.new_ones((), dtype=torch.bool) if pair.mask is None else pair.mask
    mask = mask.expand(pair.expected.shape)
    return int(mask.sum()), int(((pair.expected != pair.expected) & mask).sum())


def _text(match: TensorMatch, pair: Comparands | None) -> str:
    """Words the error of one output, as in " (logits): relative L2 error 0.0123"."""
    if pair is None:
        text = f"the shape {tuple(match.leaf.tensor.shape)}, for {tuple(match.expected.shape)}"
    else:
        found = pair.comparison(Tolerance(0.0, 0.0, True, False, pair.mask))
        text = f"relative L2 error {found.relative_l2:.3g}"
        if both_integer(pair.actual, pair.expected):
            text = f"{found.mismatches} of {counted(found.numel, 'element')} differ"
        elif found.nonfinite_mismatches:
            text = f"{found.nonfinite_mismatches} of {found.numel} differ by a NaN or infinity"
        elif nans := _counts(pair)[1]:
            text += f", but {nans} of {found.numel} are NaN in both models"
    name = " + ".join(path_text(leaf.path) for leaf in match.mine).lstrip(".")
    return f" ({name}): {text}" if name else f": {text}"


def _named(leaves: list[TensorLeaf]) -> str:
    return listed(f"output{path_text(leaf.path)}" for leaf in leaves)


def _further_items(lone: list[TensorLeaf], used: list[TensorLeaf]) -> list[TensorLeaf]:
    """Returns the `lone` leaves that make a list longer, whose other items are among `used`.

    A tuple of tensors that a model returns is no such list.
    """

    def places(leaf: TensorLeaf) -> set[object]:
        path, form = leaf.path, (leaf.kind, leaf.tensor.shape, leaf.tensor.dtype)
        return {
            (path[:at], path[at + 1 :], form) for at, x in enumerate(path) if isinstance(x, int)
        }

    known = {place for leaf in used for place in places(leaf)}
    is_tuple = any(len(leaf.path) == 1 and leaf.tensor.dim() for leaf in used)
    return [x for x in lone if known & places(x) and not (is_tuple and len(x.path) == 1)]


def _judged_with_drift(gap: Gap, reference: ReferenceRun, context: CheckContext) -> CallFinding:
    """Judges a result of the whole model, in which the roundings of all layers have added up."""

    def drift() -> Error:
        found = reference.drift(gap.precision).get((ROOT, gap.path or ()), Error())
        return allowance_of_output(found, gap.precision)

    own_noise = functools.partial(context.allowance, ROOT, gap.path, gap.precision)
    return judged(ROOT, gap, context, [drift, own_noise])


def _written_gap(
    mine: TensorLeaf, theirs: TensorLeaf, context: CheckContext, precision: torch.dtype
) -> Gap:
    """Measures a tensor that both models wrote to, such as a cache."""
    # Nothing says which of two sequences a cache belongs to.
    context = replace(context, positions=context.positions.at(ROOT))
    gap = context.gap(ROOT, match_of([mine], [theirs], context.positions.permuted_like), precision)
    return gap._replace(subject=f"what it writes to {path_text(theirs.path).lstrip('.')}")


def _replayed_writes(
    replay: ReplayResult, reference: ReferenceRun, paths: dict[Path, Path], is_wide: bool
) -> Iterator[CallFinding]:
    """Judges what the port wrote during a replay. No errors add up there, so the limit is tighter.

    `paths` maps the path of each tensor that the reference wrote to the port's.
    """
    context, calls, _, held = replay
    mine = {x.path: x for x in held if has_floats(x.tensor)}
    found = {x.precision for call in calls.values() for x in call.gaps}
    precision = coarsest(torch.float32, *(x for x in found if not (is_wide and is_16_bit(x))))
    for leaf in reference.run.leaves(reference.written):
        if leaf.kind != "detail" and (partner := mine.get(paths.get(leaf.path, ()))):
            dtypes = (x.tensor.dtype for x in (partner, leaf) if has_floats(x.tensor))
            gap = _written_gap(partner, leaf, context, coarsest(precision, *dtypes))
            yield _judged_with_drift(gap, reference, context)


class FinalResults:
    """What the port returns and writes when it runs on its own, matched with the reference's.

    Creating it raises ValueError if all of the output is empty, masked or NaN.
    """

    def __init__(
        self,
        own: OwnResults,
        reference: ReferenceRun,
        context: CheckContext,
        mapping: OutputMapping | None,
    ) -> None:
        """Each output meets the nearer of the reference's runs with and without hooks."""
        self._own, self._reference, self._context = own, reference, replace(context, is_tight=False)
        found, traced = dict[object, tuple[TensorMatch, Gap]](), reference.run.records[0].outputs
        runs = [reference.returned] + ([] if traced == reference.returned else [traced])
        for theirs in map(reference.run.leaves, runs):
            for match in final_matches(own.returned, theirs, mapping, context.positions):
                path, gap = match.leaf.path, context.gap(ROOT, match, context.plan.precision)
                if path not in found or gap.error < found[path][1].error:
                    found[path] = match, gap
        self._outputs = list(found.values())
        gaps = (gap for match, gap in self._outputs if match.leaf.kind != "detail")
        if not any(not x.pair or x.error.whole or operator.gt(*_counts(x.pair)) for x in gaps):
            raise ValueError(
                "torchclose: expected the models to return values to compare, but all of their "
                "output is empty, masked or NaN"
            )

    def line(self) -> str:
        """Words the error of the first output and of the worst, as the report's last line."""
        main = [x for x in self._outputs if x[0].leaf.kind == "item"] or self._outputs
        first, worst = main[0], max(main, key=lambda x: x[1].error.whole)
        line = f"Final output of the port on its own{_text(first[0], first[1].pair)}."
        return line if worst is first else f"{line} Worst{_text(worst[0], worst[1].pair)}."

    def _judged(self, gap: Gap) -> CallFinding:
        finding = _judged_with_drift(gap, self._reference, self._context)
        return replace(finding, lines=(_UNEXPLAINED,)) if gap.pair else finding

    def _unpaired(self) -> Iterator[CallFinding]:
        """Yields the findings for outputs that have no counterpart.

        An output that only the port has is no fault by itself, unless it makes a list longer. Nor
        is a cache that only the reference has.
        """
        sides = self._own.returned, self._reference.run.leaves(self._reference.returned)
        matches = [match for match, _ in self._outputs]
        used = [x for y in matches for x in y.mine], [x for y in matches for x in y.theirs]
        mine, theirs = (
            [x for x in left_over(a, b) if x.kind != "detail"]
            for a, b in zip(sides, used, strict=True)
        )
        for side, lone, paired in ("port", mine, used[0]), ("reference", theirs, used[1]):
            if further := _further_items(lone, paired):
                reason = f"A list in the output is longer in the {side}: {_named(further)}"
                yield failure(ROOT, wrong(reason))
        if mine and theirs:
            reason = (
                f"Each model has output that was not compared: {_named(mine)} in the port, and "
                f"{_named(theirs)} in the reference. Return it as tensors under the same keys"
            )
            yield failure(ROOT, cannot_tell(reason))
        steps = [[type(x) for x in side[0].path[:1]] for side in sides]
        if steps[0] == steps[1] and (missing := [x for x in theirs if not x.is_cache]):
            yield failure(ROOT, cannot_tell(f"Only the reference returns {_named(missing)}"))

    def _written(self, forward: ReplayResult, wide: WideRuns | None) -> Iterator[CallFinding]:
        """Judges each tensor that the reference wrote to, against the port's of the same path.

        State under another name pairs by its shape and order.
        """
        mine, theirs = self._own.written, self._reference.run.leaves(self._reference.written)
        by_path = {x.path: x for x in mine}
        spare = [x for x in left_over(mine, theirs) if x.path[0] == "state"]
        context, paths = self._context, dict[Path, Path]()
        for leaf in theirs:
            alike = (
                x for x in spare if leaf.path[0] == "state" and x.tensor.shape == leaf.tensor.shape
            )
            name = path_text(leaf.path).lstrip(".")
            if partner := by_path.get(leaf.path) or (leaf.kind != "detail" and next(alike, None)):
                spare, paths[leaf.path] = left_over(spare, [partner]), partner.path
                yield self._judged(_written_gap(partner, leaf, context, context.plan.precision))
            elif leaf.kind != "detail":
                yield failure(ROOT, cannot_tell(f"Only the reference writes to {name}"))
        if wide:
            found = _replayed_writes(wide.forward, wide.reference, paths, is_wide=True)
            yield from (x.in_float32() for x in found)
        elif forward.context.is_tight:
            yield from _replayed_writes(forward, self._reference, paths, is_wide=False)

    def failure(self, forward: ReplayResult, wide: WideRuns | None) -> CallFinding | None:
        """Returns a finding for the first result that is wrong or was not compared, or None."""
        ordered = sorted(self._outputs, key=lambda x: (x[0].leaf.kind != "item", -x[1].error.whole))
        findings = itertools.chain(
            self._unpaired(), (self._judged(x) for _, x in ordered), self._written(forward, wide)
        )
        return next((x for x in findings if x.is_wrong), None)
