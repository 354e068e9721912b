"""Whether a layer's parameters and buffers are those of its counterparts."""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

import torch

from .._core.precision import precision_of
from .._weights.sketches import across
from .error import coarsest, operands, unit_of
from .finding import diagnosis, shape_line
from .links import Link
from .names import listed
from .runs import OwnWeight, Run

Piece = tuple[int, int] | None
# Makes the port's tensor out of one for each counterpart, or gives None if the shapes do not fit.
Arrangement = Callable[[Sequence[torch.Tensor]], torch.Tensor | None]


class Weights(NamedTuple):
    verdict: str
    lines: list[str]


def _joined(tensors: Sequence[torch.Tensor], dim: int, piece: Piece) -> torch.Tensor | None:
    rests = {x.shape[:dim] + x.shape[dim + 1 :] for x in tensors}
    if len(tensors) == 1 and not piece:
        return tensors[0]
    if len(rests) > 1 or dim >= tensors[0].dim():
        return None
    if piece:
        return tensors[0].narrow(dim, *piece) if sum(piece) <= tensors[0].shape[dim] else None
    return torch.cat(list(tensors), dim)


def arrangement(
    actual: torch.Tensor, theirs: Sequence[torch.Tensor], piece: Piece, may_transpose: bool
) -> Arrangement | None:
    """The one that comes nearest to `actual`."""

    def way(dim: int, is_transposed: bool) -> Arrangement:
        def arranged(tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
            whole = _joined([x.T if is_transposed else x for x in tensors], dim, piece)
            sizes = [[n for n in x.shape if n != 1] for x in (actual, whole) if x is not None]
            return (
                whole.reshape(actual.shape) if whole is not None and sizes[0] == sizes[1] else None
            )

        return arranged

    turns = [False] + [True] * (may_transpose and all(x.dim() == 2 for x in theirs))
    dims = range(2 if piece or len(theirs) > 1 else 1)
    errors = {
        arranged: operands(actual, whole).error().whole
        for arranged in (way(dim, turn) for turn in turns for dim in dims)
        if (whole := arranged(theirs)) is not None
    }
    return min(errors, key=errors.__getitem__, default=None)


def outline_distance(
    mine: OwnWeight | None, theirs: Sequence[OwnWeight | None], piece: Piece
) -> float:
    """The relative L2 error of the sampled elements, in the layout that fits best."""
    outlines = [x.outline for x in (mine, *theirs) if x and x.outline.lines]
    if len(outlines) <= len(theirs):
        return math.inf
    own, *others = outlines

    def distance(lines: torch.Tensor, other: torch.Tensor | None) -> float:
        if other is None or other.shape != lines.shape:
            return math.inf
        gap = float(lines.dist(other))
        return gap and gap / max(float(other.norm()), 1e-30)

    if len(others) == 1 and own.shape == others[0].shape and not piece:
        straight = max(map(distance, own.lines, others[0].lines))
        turned = max(map(distance, own.lines, others[0].lines[::-1]))
        return min(straight, turned) if len(own.shape) == 2 else straight
    return min(
        (
            distance(lines, _joined([x.lines[other] for x in others], 0, piece))
            for dim, lines in enumerate(own.lines)
            for other in range(min(len(x.lines) for x in others))
            if all(across(x.shape, other) == across(own.shape, dim) for x in others)
        ),
        default=math.inf,
    )


def outlines_differ(mine: OwnWeight, theirs: Sequence[OwnWeight], piece: Piece) -> bool:
    step = precision_of(torch.float32, mine.dtype, *(x.dtype for x in theirs)).eps
    return outline_distance(mine, theirs, piece) > step


def weights_of(run: Run, name: str, judged: Container[str]) -> dict[str, OwnWeight]:
    """By their names within the module, with those of the modules inside that were not judged."""
    found = dict(run.modules[name].weights)
    for child in run.children[name]:
        if run.modules[child].name not in judged:
            part = child.rpartition(".")[2]
            found.update({f"{part}.{key}": x for key, x in weights_of(run, child, judged).items()})
    return found


def paired_weights(
    mine: dict[str, OwnWeight], theirs: list[dict[str, OwnWeight]]
) -> Iterator[tuple[str, list[str]]]:
    """Each weight with one of each counterpart: of its name, or else the only one of its rank."""

    def lone(side: dict[str, OwnWeight], other: dict[str, OwnWeight], like: OwnWeight) -> list[str]:
        return [x for x in side if x not in other and side[x].is_matrix == like.is_matrix]

    for name, weight in mine.items():
        found = [[name] if name in side else lone(side, mine, weight) for side in theirs]
        is_sure = all(name in side or lone(mine, side, weight) == [name] for side in theirs)
        if is_sure and all(len(names) == 1 for names in found):
            yield name, [names[0] for names in found]


def _difference(
    mine: OwnWeight, theirs: list[OwnWeight], link: Link, is_same_kind: bool
) -> str | None:
    actual = mine.source
    tensors = [x.source.detach() for x in theirs if isinstance(x.source, torch.Tensor)]
    if not isinstance(actual, torch.Tensor) or not tensors:
        return (
            "seen in the recording's sample" if outlines_differ(mine, theirs, link.piece) else None
        )
    arranged = arrangement(actual, tensors, link.piece, not is_same_kind)
    if arranged is None or (expected := arranged(tensors)) is None:
        return shape_line(actual, tensors[0])
    pair, unit = operands(actual, expected), unit_of(coarsest(actual.dtype, expected.dtype))
    error = pair.error()
    found = pair.comparison(tolerance := pair.tolerance(error, unit.whole))
    if error.roundings(unit) <= 1 or found:
        return None
    causes = diagnosis(pair, tolerance, found).explanation.causes
    count = f"{found.mismatches} of {found.numel} elements"
    return f"{count}; {causes[0].text}" if causes else count


def compare_weights(
    runs: tuple[Run, Run], name: str, link: Link, judged: tuple[Container[str], Container[str]]
) -> Weights:
    """`judged` has the names of each model's modules that were compared as layers."""
    if link.folded:
        return Weights("folded", [])
    mine, prefix = weights_of(runs[0], name, judged[0]), f"{name}." * bool(name)
    theirs = [weights_of(runs[1], other, judged[1]) for other in link.names]
    is_same_kind = runs[0].modules[name].kind == link.records[0].module.kind
    lone, different, coarser, verdict = [dict(mine), *map(dict, theirs)], [], [], "none"
    for own, names in paired_weights(mine, theirs):
        weight, others = mine[own], [side[x] for side, x in zip(theirs, names, strict=True)]
        if any(x.source is None for x in (weight, *others)):
            continue
        for side, key in zip(lone, (own, *names), strict=True):
            del side[key]
        is_whole = isinstance(others[0].source, torch.Tensor)
        if (is_whole or weight.shape) and (text := _difference(weight, others, link, is_same_kind)):
            different.append(f"{prefix}{own} differs: {text}.")
        verdict = "equal" if is_whole else "alike"
        precisions = precision_of(weight.dtype), precision_of(others[0].dtype)
        if not weight.is_parameter and precisions[0].eps > precisions[1].eps > 0:
            coarser.append(
                f"The buffer {prefix}{own} is {precisions[0].name}, and {precisions[1].name} in "
                "the reference."
            )
    lines = different[:3] + [f"{len(different) - 3} more differ."] * (len(different) > 3)
    lines += [] if different else coarser[:3]
    unpaired = {
        "port": [prefix + x for x in lone[0]],
        "reference": [
            f"{owner}.{x}".lstrip(".")
            for owner, side in zip(link.names, lone[1:], strict=True)
            for x in side
        ],
    }
    lines += [f"Unpaired in the {side}: {listed(x)}." for side, x in unpaired.items() if x]
    return Weights("differ" if different else "unpaired" if any(lone) else verdict, lines)
