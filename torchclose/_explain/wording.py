"""Short words for places and numbers."""

import itertools
import math
from collections.abc import Sequence

from .._core.text import counted, printable
from . import thresholds
from .boxes import Box, along, gaps, runs_along, volume, whole
from .regions import Place

Names = tuple[str, str]

_LISTED = 8
_PAIRS_LISTED = 6
_GROUPS_LISTED = 3


def dimension_names(dims: object) -> tuple[str, ...]:
    """Returns a caller's `dims` as printable names, or raises TypeError or ValueError."""
    is_sequence = isinstance(dims, Sequence) and not isinstance(dims, str)
    if not is_sequence or not all(isinstance(name, str) for name in dims):  # type: ignore[attr-defined]
        raise TypeError(
            f"torchclose: expected `dims` to be a sequence of strings, but got {dims!r:.80}"
        )
    names: list[str] = list(dims)  # type: ignore[call-overload]
    if len(set(names)) < len(names) or not all(names):
        raise ValueError(
            f"torchclose: expected `dims` to be distinct, non-empty names, but got {dims!r:.80}"
        )
    return tuple(map(printable, names))


def check_rank(dims: Sequence[str], rank: int) -> None:
    if len(dims) != rank:
        raise ValueError(
            f"torchclose: expected `dims` to name {counted(rank, 'dimension')}, "
            f"but got {tuple(dims)!r:.80}"
        )


def percent(part: float, total: float) -> str:
    """Writes a share in percent, and never as 0% or 100% unless it is exactly that."""
    share = 100 * part / total
    if part in (0, total) or 1 <= share <= 99:
        return f"{share:.0f}%"
    return "over 99%" if share > 99 else "under 1%"


def excess(used: float) -> str:
    """Writes how many times its tolerance an error is."""
    return f"{used:.3g}x the tolerance" if used < math.inf else "beyond all tolerance"


def some_of(part: int, total: int) -> str:
    return f"all {total}" if part == total else f"{part} of the {total}"


def span(low: float, high: float) -> str:
    """Writes a range of numbers with enough digits to tell its ends apart."""
    digits = next((n for n in range(3, 17) if f"{low:.{n}g}" != f"{high:.{n}g}"), 17)
    return f"from {low:.{digits}g} to {high:.{digits}g}"


def but_for(exceptions: int) -> str:
    return f", but for {counted(exceptions, 'element')}" if exceptions else ""


def _listed(items: Sequence[str], limit: int, separator: str = ", ") -> str:
    if len(items) <= limit:
        return separator.join(items)
    return f"{separator.join(items[: limit - 1])} and {len(items) - limit + 1} more"


def _slice_text(run: range) -> str:
    step = f":{run.step}" if run.step > 1 else ""
    return str(run[0]) if len(run) == 1 else f"{run[0]}:{run[-1] + 1}{step}"


class PlaceNamer:
    """Words dimensions, positions and boxes of one shape, by the caller's names if it gave any."""

    def __init__(self, shape: Sequence[int], dims: Sequence[str] | None) -> None:
        self._box = whole(shape)
        self._given = dims

    def dimension(self, dim: int) -> str:
        return self._given[dim] if self._given else f"dimension {dim}"

    def dimensions(self, dims: Sequence[int]) -> str:
        *others, last = (self._given[dim] if self._given else str(dim) for dim in dims)
        names = f"{', '.join(others)} and {last}" if others else last
        return names if self._given else f"dimension{'s' * bool(others)} {names}"

    def order(self, order: Sequence[int]) -> str:
        """Words an order of the dimensions, as in "with dimensions 0 and 1 swapped"."""
        moved = [at for at, dim in enumerate(order) if dim != at]
        if len(moved) == 2:
            return f"with {self.dimensions(moved)} swapped"
        names = (self._given[dim] if self._given else str(dim) for dim in order)
        return f"with its dimensions in the order ({', '.join(names)})"

    def label(self, dim: int, text: str, several: bool) -> str:
        """Puts a dimension's name before positions, as in "heads 1, 3" for the text "1, 3"."""
        rank = len(self._box)
        usual = {rank - 1: "column", rank - 2: "row"} if rank > 1 else {0: "position"}
        name = self._given[dim] if self._given else usual.get(dim)
        if name is None:
            return f"{'indices' if several else 'index'} {text} of dimension {dim}"
        # "seq" and "d" are no nouns.
        if several and name.isalpha() and (len(name) > 3 or name == "row") and name[-1] not in "sy":
            name += "es" if name.endswith(("ch", "sh", "x")) else "s"
        return f"{name} {text}"

    def positions(self, dim: int, runs: Sequence[range]) -> str:
        """Words runs of positions along one dimension, as in "rows 0:4, 8:12"."""
        count, size, step = sum(map(len, runs)), len(self._box[dim]), runs[0].step
        if count <= _LISTED and (count <= 2 * len(runs) or step > 1):
            text = ", ".join(map(str, sorted(at for run in runs for at in run)))
        elif step > 1 and all(run == range(run.start % step, size, step) for run in runs):
            text = f"{_listed([str(run.start) for run in runs], _LISTED)} mod {step}"
        else:
            text = _listed(list(map(_slice_text, runs)), _LISTED)
        return self.label(dim, text, count > 1)

    def pairs(self, dim: int, pairs: Sequence[tuple[int, int]]) -> tuple[list[str], str]:
        """Words some slices and the slices that they came from, and a remark on any left out."""
        steps = itertools.groupby(enumerate(pairs), lambda e: (e[1][0] - e[0], e[1][1] - e[0]))
        runs = [[pair for _, pair in run] for _, run in steps]
        if len(pairs) <= _PAIRS_LISTED or len(runs) > _GROUPS_LISTED:
            runs = [[pair] for pair in pairs[:_PAIRS_LISTED]]
        sides = ([range(run[0][side], run[-1][side] + 1) for run in runs] for side in (0, 1))
        texts = [self.label(dim, ", ".join(map(_slice_text, x)), len(pairs) > 1) for x in sides]
        more = len(pairs) - sum(map(len, runs))
        return texts, f", and likewise {more} more" * bool(more)

    def _group(self, rest: Box, dim: int, runs: Sequence[range]) -> str:
        box = along(rest, dim, runs[0])
        cut = [
            d for d, run in enumerate(box) if run != self._box[d] or (d == dim and len(runs) > 1)
        ]
        if not self._given and len(runs) == 1 and len(cut) > 1:
            texts = (_slice_text(run) if d in cut else ":" for d, run in enumerate(box))
            return f"[{', '.join(texts)}]"
        return ", ".join(self.positions(d, runs if d == dim else [box[d]]) for d in cut)

    def _tiles(self, boxes: Sequence[Box]) -> str | None:
        if len(boxes) <= _GROUPS_LISTED or len(self._box) < 2:
            return None
        first, last = (self._group(box, 0, box[:1]) for box in (boxes[0], boxes[-1]))
        sizes = {tuple(map(len, box[-2:])) for box in boxes[:-1]}
        if all(box[-1] == box[-2] for box in boxes):
            return f"{len(boxes)} tiles on the diagonal, from {first} to {last}"
        if len(sizes) == 1 and min(sizes.pop()) > 1:
            return f"{len(boxes)} tiles like {first}, the last at {last}"
        return None

    def boxes(self, boxes: Sequence[Box]) -> str:
        """Words some boxes, which must leave out a part of the shape."""
        groupings = [(dim, runs_along(boxes, dim)) for dim in range(len(self._box))]
        dim, groups = min(
            groupings, key=lambda entry: (len(entry[1]), boxes[0][entry[0]] == self._box[entry[0]])
        )
        if len(groups) == 1 and sum(map(volume, boxes)) > thresholds.SPARSE * volume(self._box):
            ((rest, runs),) = groups.items()
            if along(rest, dim, self._box[dim]) == self._box and runs[0].step == 1:
                return f"everything but {self.positions(dim, gaps(runs, len(self._box[dim])))}"
        if len(groups) > 1 and (tiles := self._tiles(boxes)):
            return tiles
        texts = [self._group(rest, dim, runs) for rest, runs in groups.items()]
        return _listed(texts, _GROUPS_LISTED, " and " if len(texts) == 2 else "; ")

    def place(self, place: Place) -> str:
        """Words a place, as its diagonals if it is a band, and otherwise as its boxes."""
        if place.band and place.band.diagonals:
            return self._band(place.band.box, place.band.diagonals)
        return self.boxes(place.boxes) + ", at the edge" * self._is_edge(place.boxes)

    def _is_edge(self, boxes: Sequence[Box]) -> bool:
        """Whether each box is a thin strip at the end of a dimension, as a ragged tile is."""
        return all(
            any(
                run.step == 1 and run.stop == full.stop and len(run) <= thresholds.EDGE * len(full)
                for run, full in zip(box[-2:], self._box[-2:], strict=True)
            )
            for box in boxes
        )

    def _band(self, box: Box, diagonals: range) -> str:
        """Words the diagonals of a box, which are values of column - row."""
        rows, columns = len(box[-2]), len(box[-1])
        low, high = diagonals[0], diagonals[-1]
        if low == high:
            text = f"diagonal {low:+}" if low else "the diagonal"
        elif high == columns - 1:
            text = (
                "the triangle above the diagonal"
                if low == 1
                else f"the triangle from diagonal {low} up"
            )
        elif low == 1 - rows:
            text = (
                "the triangle below the diagonal"
                if high == -1
                else f"the triangle from diagonal {high} down"
            )
        else:
            text = f"diagonals {low} to {high}"
        if len(box) > 2 or self._given:
            text += f" of {self.dimensions(range(len(box))[-2:])}"
        return text if box == self._box else f"{text}, in {self.boxes([box])}"
