"""Finds where mismatches crowd, by dividing a box along one dimension at a time."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from . import thresholds
from .boxes import Box, along, corner, gaps, hull, join_runs, merged, volume
from .operands import Operands
from .profile import COUNTS, Axis, Profile, Request, Term
from .segments import Division, divide, sum_over

# The terms whose sum is to be located. What they count is called a hit.
HitTerms = Sequence[Term]


class CountedBox(NamedTuple):
    """A box, with the number of its elements that were compared, and of the hits among those."""

    box: Box
    hits: float
    compared: float
    diagonals: range | None = None  # if only these values of column - row belong to it

    @property
    def density(self) -> float:
        return self.hits / self.compared if self.compared else 0.0


class Place(NamedTuple):
    """Where the hits crowd: boxes that do not overlap, with their counts taken together."""

    boxes: list[Box]
    hits: int
    compared: int
    everywhere: int  # the hits in the whole tensor
    band: CountedBox | None = None  # what the boxes stand for, if they are the steps of a diagonal

    @property
    def density(self) -> float:
        return self.hits / self.compared


def _counted(terms: HitTerms, profile: Profile, read: Callable[[Term], list[float]]) -> list[float]:
    rows = [read(term) for term in terms if profile.total(term)] or [read(terms[0])]
    return rows[0] if len(rows) == 1 else [*map(sum, zip(*rows, strict=True))]


def _slice(positions: range, bins: range, width: int) -> range:
    return positions[bins.start * width : bins.stop * width : bins.step]


class _PlaceSearch:
    """Divides the whole tensor into parts of even density, within a budget of folds and reads."""

    def __init__(
        self, operands: Operands, request: Request, terms: HitTerms, root: Profile
    ) -> None:
        self._operands, self._request, self._terms = operands, request, terms
        self._profiles = {root.box: root}
        self._reads_left = thresholds.READS + volume(root.box)
        self.root = self.measure(root.box)

    def _profile(self, box: Box) -> Profile:
        if box not in self._profiles:
            self._reads_left -= volume(box)
            self._profiles[box] = self._operands.profile(box, self._request)
        return self._profiles[box]

    def _hits(self, profile: Profile, dim: int | None) -> list[float]:
        return _counted(self._terms, profile, lambda term: profile.along(term, dim))

    def measure(self, box: Box) -> CountedBox:
        profile = self._profile(box)
        return CountedBox(profile.box, self._hits(profile, None)[0], profile.compared)

    def trimmed(self, part: CountedBox) -> CountedBox:
        """Returns a part without its ends that have no hit, unless chance could spare them."""
        size, box = volume(part.box), part.box
        if part.hits == size or size > thresholds.PROBED:
            return part
        profile = self._profile(box)
        for dim in profile.dims:
            bins = [i for i, hits in enumerate(self._hits(profile, dim)) if hits]
            kept, totals = range(bins[0], bins[-1] + 1), profile.population(dim)
            inside = sum_over(totals, kept)
            luck = len(totals) * (1 - part.hits / inside) ** (part.compared - inside)
            if inside == part.compared or luck < math.exp(-thresholds.LEAST_GAIN):
                box = along(box, dim, _slice(box[dim], kept, profile.widths[dim]))
        return self.measure(box)

    def _divide(self, profile: Profile, dim: int) -> Division | None:
        found = divide(self._hits(profile, dim), profile.population(dim), profile.widths[dim])
        if found and len(found.runs) > thresholds.REGIONS:
            span = range(found.runs[0].start, found.runs[-1].stop)
            is_narrower = len(span) < thresholds.SPARSE * len(profile.population(dim))
            return found._replace(runs=[span]) if is_narrower and found.runs[0].step == 1 else None
        return found

    def _best(self, profile: Profile, dims: Sequence[int]) -> tuple[int, Division] | None:
        found = [(dim, division) for dim in dims if (division := self._divide(profile, dim))]
        return max(
            found,
            key=lambda entry: entry[1].gain * thresholds.INNER_DISCOUNT ** entry[0],
            default=None,
        )

    def _cut(self, profile: Profile, dim: int, runs: Sequence[range]) -> list[CountedBox]:
        hits, totals, box = self._hits(profile, dim), profile.population(dim), profile.box
        boxes = [along(box, dim, _slice(box[dim], run, profile.widths[dim])) for run in runs]
        return [
            CountedBox(box, sum_over(hits, run), sum_over(totals, run))
            for box, run in zip(boxes, runs, strict=True)
        ]

    def _children(self, profile: Profile, dim: int, runs: list[range]) -> list[CountedBox]:
        bins, width = len(profile.population(dim)), profile.widths[dim]
        if runs[0].step > 1:
            return self._cut(profile, dim, runs)
        if width > 1:
            # The bins around each edge become a part of their own, which shows it more sharply.
            margin = -(-thresholds.MANY_ERRORS // width)
            ends = [end for run in runs for end in (run.start, run.stop)]
            runs = join_runs([range(max(end - margin, 0), min(end + margin, bins)) for end in ends])
        return self._cut(profile, dim, [*runs, *gaps(runs, bins)])

    def _long_lanes(self, profile: Profile, part: CountedBox) -> list[CountedBox] | None:
        """Finds lanes along a dimension whose bins are pooled, from a stretch of it that is not."""
        for dim in (dim for dim in profile.dims if profile.widths[dim] > 1):
            hits, positions = self._hits(profile, dim), part.box[dim]
            half = max(hits) / 2
            first = next(i for i, count in enumerate(hits) if count >= half) * profile.widths[dim]
            box = along(part.box, dim, positions[first:][: self._request.max_bins])
            if part.density > thresholds.NEGLIGIBLE:  # then a corner has enough hits
                box = corner(box, thresholds.PROBED, [d for d in profile.dims if d != dim])
            stretch = self._profile(box)
            found = self._divide(stretch, dim) if dim in stretch.dims else None
            if found and (step := found.runs[0].step) > 1:
                starts = sorted((first + run.start) % step for run in found.runs)
                boxes = [along(part.box, dim, positions[start::step]) for start in starts]
                counts = self._operands.profiles(boxes, COUNTS)
                lanes = [CountedBox(x.box, x.total(*self._terms), x.compared) for x in counts]
                if sum(lane.hits for lane in lanes) > thresholds.MOST * part.hits:
                    return lanes
        return None

    def _band(self, box: Box, least_gain: float = 0) -> CountedBox | None:
        """Returns the run of diagonals that holds nearly all of a box's hits, if there is one."""
        rows, columns = len(box[-2]), len(box[-1])
        zeros = [0] * len(box)
        diagonal = Axis(rows - 1, 1, rows + columns - 1, [*zeros[2:], -1, 1])
        request = self._request._replace(along_dims=False, grid=(Axis(0, 1, 1, zeros), diagonal))
        profile = self._operands.profile(box, request)
        hits = _counted(self._terms, profile, profile.tiles)
        matrices = volume(box) // (rows * columns)
        totals: list[float] = [
            matrices * min(i + 1, rows, columns, len(hits) - i) for i in range(len(hits))
        ]
        if profile.total(Term.MASKED_OUT):
            totals = list(map(operator.sub, totals, profile.tiles(Term.MASKED_OUT)))
        found = divide(hits, totals)
        if not found or found.gain < least_gain or len(found.runs) > 1 or found.runs[0].step > 1:
            return None
        run = found.runs[0]
        # The short diagonals in a corner are too weak to show that a triangle ends there.
        start = 0 if run.start < thresholds.FEWEST_HITS else run.start
        run = range(start, len(hits) if len(hits) - run.stop < thresholds.FEWEST_HITS else run.stop)
        diagonals = range(run.start - rows + 1, run.stop - rows + 1)
        band = CountedBox(box, sum_over(hits, run), sum_over(totals, run), diagonals)
        # Tiles on the diagonal thin out away from it.
        edge = max(run[0], run[-1], key=totals.__getitem__)
        is_even = hits[edge] > thresholds.MOSTLY * band.density * totals[edge]
        return band if is_even and band.hits > thresholds.NEARLY_ALL * sum(hits) else None

    def _diagonals(
        self, profile: Profile, part: CountedBox, least_gain: float
    ) -> CountedBox | None:
        matrix = range(len(part.box))[-2:]
        if len(matrix) < 2 or part.box[-2:] != self.root.box[-2:]:
            return None
        sides = [len(part.box[dim]) for dim in matrix]
        if min(sides) < thresholds.SHORTEST_DIAGONAL or max(sides) > thresholds.LONGEST_DIAGONAL:
            return None
        hits = [self._hits(profile, dim) for dim in matrix]
        if min(x.count(0) / len(x) for x in hits) > 1 - thresholds.NEARLY_ALL:
            return None
        side = int(thresholds.PROBED**0.5)
        probe = (*part.box[:-2], part.box[-2][:side], part.box[-1][:side])
        probe = corner(probe, thresholds.PROBED, range(matrix[0]))
        is_likely = probe == part.box or self._band(probe)
        return self._band(part.box, least_gain) if is_likely else None

    def _slabs(self, profile: Profile, part: CountedBox) -> list[CountedBox] | None:
        """Cuts a part into slabs as thick as its first tile, for tiles that no profile shows.

        Tiles on a diagonal are such a case, since every row and column has the same number of hits.
        """
        if len(profile.dims) < 2:
            return None
        longest = max(profile.dims, key=lambda dim: len(part.box[dim]))
        for dim in dict.fromkeys([longest, profile.dims[0]]):
            positions, others = part.box[dim], [other for other in profile.dims if other != dim]
            first = positions[: max(len(positions) // thresholds.SLABS, 1)]
            slab = self._profile(along(part.box, dim, first))
            if not (seen := self._best(slab, others)):
                continue
            across = _slice(part.box[seen[0]], seen[1].runs[0], slab.widths[seen[0]])
            found = self._divide(self._profile(along(part.box, seen[0], across)), dim)
            if found and found.runs[0].step == 1 and found.runs[0].start == 0:
                thickness, bins = found.runs[0].stop, len(profile.population(dim))
                if bins <= thickness * thresholds.SLABS:
                    slabs = [range(bins)[at : at + thickness] for at in range(0, bins, thickness)]
                    return self._cut(profile, dim, slabs)
        return None

    def _refined(self, part: CountedBox) -> list[CountedBox] | None:
        """Returns the parts into which one step divides a part, or None if it has no pattern."""
        profile = self._profile(part.box)
        best = self._best(profile, profile.dims)
        if part.density < thresholds.SPARSE:
            is_in_matrix = best is None or best[0] >= len(part.box) - 2
            gain = best[1].gain if best else 0
            if is_in_matrix and (band := self._diagonals(profile, part, gain)):
                return [band]
            if lanes := self._long_lanes(profile, part):
                return lanes
        if best:
            children = self._children(profile, best[0], best[1].runs)
            return None if children[0].box == part.box else children
        may_be_tiles = part.density < thresholds.NEARLY_ALL and part.hits >= thresholds.MANY_ERRORS
        return self._slabs(profile, part) if may_be_tiles else None

    def leaves(self) -> list[CountedBox]:
        """Returns parts that show no further pattern. It goes breadth first, so all get a turn."""
        pending = [self.root]
        leaves: list[CountedBox] = []
        while pending:
            part = pending.pop(0)
            is_early = len(pending) + len(leaves) < thresholds.FEW_PARTS
            is_weighty = part.hits >= thresholds.NEGLIGIBLE * self.root.hits
            is_costly = part.density > thresholds.NEARLY_ALL and part.compared > thresholds.COSTLY
            is_worth_it = (
                thresholds.FEWEST_HITS <= part.hits < part.compared
                and (is_weighty or (is_early and part.density > thresholds.STRAY_DENSITY))
                and part.diagonals is None
                and len(self._profiles) < thresholds.PROFILES
                and volume(part.box) <= self._reads_left
                and (part.density < thresholds.MOSTLY or is_early)
                and (part is self.root or not is_costly)
            )
            if is_worth_it and (children := self._refined(part)):
                pending += [child for child in children if child.hits]
            else:
                leaves.append(part)
        return leaves


def _dense_parts(leaves: list[CountedBox], root: CountedBox) -> list[CountedBox]:
    """Returns the parts about as dense as that of the usual hit, or far denser than the rest."""
    usual = sum(leaf.hits * leaf.density for leaf in leaves) / root.hits
    dense = [leaf for leaf in leaves if leaf.density > thresholds.STRAY_DENSITY * usual]
    # Even a small region stands out from a thin scatter that holds most of the mismatches.
    widest = max(leaves, key=lambda leaf: leaf.compared)
    hits, compared = sum(leaf.hits for leaf in dense), sum(leaf.compared for leaf in dense)
    if compared > thresholds.ALL_BUT * root.compared and widest.density < thresholds.SCATTER:
        least = thresholds.DENSER * widest.density
        if peaks := [x for x in leaves if x.density > least and x.hits >= thresholds.PEAK_ERRORS]:
            return peaks
    least = thresholds.FAR_DENSER * (root.hits - hits) / max(root.compared - compared, 1)
    return [
        x for x in leaves if x in dense or (x.hits >= thresholds.MANY_ERRORS and x.density > least)
    ]


def steps(band: CountedBox, count: int) -> list[Box]:
    """Returns at most `count` boxes that cover a band of diagonals, like a staircase."""
    assert band.diagonals is not None
    *leading, rows, columns = band.box
    lowest, highest = band.diagonals[0], band.diagonals[-1]
    rows = rows[max(-highest, 0) : len(columns) - lowest]
    height = -(-len(rows) // count)
    steps = [rows[at : at + height] for at in range(0, len(rows), height)]
    return [
        (*leading, step, columns[max(step[0] + lowest, 0) : step[-1] + highest + 1])
        for step in steps
    ]


def _are_slices(boxes: Sequence[Box]) -> bool:
    """Whether the boxes differ along one dimension at most."""
    return sum(len(set(runs)) > 1 for runs in zip(*boxes, strict=True)) <= 1


def locate(operands: Operands, request: Request, terms: HitTerms, root: Profile) -> Place | None:
    """Returns the place where the hits crowd, or None if they are scattered or everywhere.

    A hit is an element that one of `terms` counts. `root` is the whole tensor's profile under
    `request`, with which the parts are profiled too.
    """
    search = _PlaceSearch(operands, request, terms, root)
    whole = search.root
    if whole.hits < thresholds.FEWEST_HITS or not (parts := _dense_parts(search.leaves(), whole)):
        return None
    if bands := [part for part in parts if part.diagonals is not None]:
        band = max(bands, key=lambda part: part.hits)
        if band.hits > thresholds.MOST * whole.hits:
            boxes = steps(band, thresholds.REGIONS)
            return Place(boxes, int(band.hits), int(band.compared), int(whole.hits), band)
        parts = [x if x.diagonals is None else search.measure(x.box) for x in parts]
    if len(parts) <= thresholds.FEW_BOXES and parts != [whole]:
        parts = list(map(search.trimmed, parts))
    if len(merged([part.box for part in parts])) > thresholds.REGIONS:
        parts = sorted(parts, key=lambda part: -part.hits)[: thresholds.REGIONS]
    boxes = merged([part.box for part in parts])
    hits, compared = sum(part.hits for part in parts), sum(part.compared for part in parts)
    around, are_lanes = hull(boxes), any(run.step > 1 for run in boxes[0])
    # Where whole rows go wrong or stay right by luck, the box around them says as much.
    is_most = compared > thresholds.SPARSE * whole.compared
    filled = sum(map(volume, boxes)) / volume(around)
    is_whole = (is_most or filled > thresholds.NEARLY_ALL) and not are_lanes
    is_luck = is_whole or hits < thresholds.SPARSE * compared
    is_all = compared > thresholds.ALL_BUT * whole.compared
    is_ragged = len(boxes) > thresholds.FEW_BOXES or (is_all and not _are_slices(boxes))
    if is_ragged and is_luck and filled > thresholds.MOSTLY:
        (_, hits, compared, _), boxes = search.measure(around), [around]
    outside = whole.compared - compared
    if not outside or hits * outside < thresholds.DENSER * (whole.hits - hits) * compared:
        return None
    # Rare hits follow the size of the values, so a few slices that they spare are no clue.
    is_thin = (
        compared > thresholds.NEARLY_ALL * whole.compared and hits < thresholds.THIN * compared
    )
    return None if is_thin else Place(boxes, int(hits), int(compared), int(whole.hits))
