"""The boxes in which a cause is sought, what is known of them, and how a claim is checked."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch

from ..._core.dtypes import wide_dtype
from ..._core.operators import isclose
from ..._core.tolerance import Tolerance
from .. import thresholds
from ..boxes import Box, hull, row_major_strides, spread, volume
from ..operands import Pairs
from ..overview import Overview
from ..profile import Levels, Profile, Request, Term
from ..regions import steps
from ..sample import Sample, read_wide, usual
from ..wording import Names, PlaceNamer, but_for


class SearchArea:
    """The boxes in which a cause is sought, with what is known of them and how to check a claim.

    Each function that looks for a cause takes one of these, and returns the causes that hold, or an
    empty list. Samples and profiles are read at their first use, and kept. If the boxes are the
    steps of a band of diagonals, a mask singles those diagonals out.
    """

    def __init__(
        self, overview: Overview, boxes: Sequence[Box], namer: PlaceNamer, names: Names
    ) -> None:
        self.overview, self.boxes, self.namer = overview, list(boxes), namer
        self.operands, self.precision = overview.operands, overview.precision
        self.shape = self.operands.shape
        self.names = self.actual_name, self.expected_name = names
        place = overview.place
        self.is_the_place = place is not None and self.boxes == place.boxes
        self.is_everywhere = self.boxes == [self.operands.box]
        self.band = place.band if place and self.is_the_place else None
        if self.band and self.band.diagonals:
            self.boxes = [self.band.box]
            self.operands = overview.operands.on_diagonals(self.band.diagonals)
        self.hull = hull(self.boxes)
        # Reordering leaves some elements in place, but a single tile can be reordered too.
        is_most = 2 * volume(self.hull) > volume(self.operands.box)
        self.reordered = self.operands.box if is_most else self.hull
        self._sums: dict[Box, Profile] = {}

    def whole(self) -> "SearchArea":
        """Returns the area that is the whole tensor."""
        if self.is_everywhere:
            return self
        return SearchArea(self.overview, [self.operands.box], self.namer, self.names)

    def positions(self, count: int) -> torch.Tensor:
        """Returns about `count` row-major positions, spread over the area."""
        boxes = self.boxes
        if self.band:
            rows = steps(self.band, len(self.hull[-2]))
            boxes = rows[:: max(len(rows) // thresholds.REGIONS, 1)]
        return spread(boxes, self.shape, count)

    @cached_property
    def sample(self) -> Sample:
        if self.is_everywhere:
            return self.overview.sample
        return Sample(self.operands, self.positions(thresholds.SAMPLE))

    @cached_property
    def profiles(self) -> list[Profile]:
        """Profiles whose counts of mismatches add up to those of the area."""
        overview, place = self.overview, self.overview.place if self.is_the_place else None
        if place and overview.inside:
            return overview.inside
        if self.is_everywhere or (place and place.hits == place.everywhere):
            return [overview.root]
        return self.operands.profiles(self.boxes, Request(levels=overview.request.levels))

    def total(self, *terms: Term) -> int:
        return int(sum(profile.total(*terms) for profile in self.profiles))

    @cached_property
    def mismatches(self) -> int:
        return self.total(Term.MISMATCHES)

    @cached_property
    def compared(self) -> int:
        if self.is_the_place and self.overview.place:
            return self.overview.place.compared
        return sum(profile.compared for profile in self.profiles)

    @property
    def levels(self) -> Levels:
        return Levels(self.sample.typical, wild=self.sample.stray_level)

    def sums(self, box: Box) -> Profile:
        """Returns the profile with the sums of a box's errors along each dimension, less strays."""
        if box not in self._sums:
            bins = min(self.overview.request.max_bins, thresholds.BINS_OF_SUMS)
            request = Request(along_dims=True, sums=True, levels=self.levels, max_bins=bins)
            self._sums[box] = self.operands.profile(box, request)
        return self._sums[box]

    @cached_property
    def matching(self) -> tuple[float, float]:
        """The rtol and atol within which two values are the same, but for rounding."""
        given, reach = self.operands.tolerance, self.overview.reach
        typical = self.sample.typical + self.precision.tiny
        return max(given.rtol, reach), max(given.atol, reach * typical)

    @cached_property
    def wrong(self) -> torch.Tensor:
        """Which pairs of the sample do not match."""
        return self.sample.beyond(*self.matching)

    @cached_property
    def maybe_moved(self) -> torch.Tensor:
        """The sampled positions whose values may come from elsewhere, if those can be looked up."""
        sample, none = self.sample, self.sample.positions[:0]
        # Zeros match anywhere, and are often what a move leaves behind.
        is_nonzero = sample.actual != 0
        wrong = sample.positions[is_wrong := self.wrong & is_nonzero]
        least = max(thresholds.FEWEST_ERRORS, thresholds.SCATTER * int(is_nonzero.sum()))
        if not self.operands.is_whole or self.band or len(wrong) < least:
            return none
        if sample.keeps_expected(is_wrong):
            # Then a value can only have come from one like it, as neighbours are in smooth data.
            strides = wrong.new_tensor(row_major_strides(self.shape))[:, None]
            beside = (sample.positions[: thresholds.PAIRS_PER_LENGTH] + strides) % math.prod(
                self.shape
            )
            apart = (
                read_wide(self.operands, beside)[1] - sample.expected[: thresholds.PAIRS_PER_LENGTH]
            )
            if not usual(apart.abs()).min() < thresholds.SMOOTH * sample.variety:
                return none
        return wrong

    def wide(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(wide_dtype(self.operands.actual.dtype, self.operands.expected.dtype))

    def expected_at(self, positions: torch.Tensor) -> torch.Tensor:
        return self.operands.take(self.operands.expected, positions)

    def exceptions(
        self, pairs: Pairs, claimed: torch.Tensor, evidence: float = math.inf
    ) -> int | None:
        """Returns how often actual differs from the `claimed` values, or None if the claim fails.

        `evidence` is what each explained error is worth in nats, if it might be explained by luck.
        """
        tolerance = Tolerance(*self.matching, True, False, pairs.mask)
        close = [isclose(pairs.actual, x, *tolerance) for x in (claimed, pairs.expected)]
        left, errors = torch.stack(close).logical_not_().sum(1).tolist()
        holds = self.is_explained(left, errors) and (errors - left) * evidence > thresholds.EVIDENCE
        return left if holds else None

    def is_explained(self, exceptions: int, errors: float) -> bool:
        """Whether a claim with so many exceptions still explains nearly all of the errors."""
        is_enough = errors - exceptions >= thresholds.FEWEST_ERRORS
        return is_enough and exceptions <= thresholds.EXCEPTIONS * errors

    @cached_property
    def evidence(self) -> float:
        """The nats that one matching value is worth, since others match by luck."""
        sample, (rtol, atol) = self.sample, self.matching
        lucky = (sample.actual.roll(1) - sample.expected).abs() <= sample.size * rtol + atol
        return math.log((sample.count + 1) / (int(lucky.count_nonzero()) + 1))

    def where(self, boxes: Sequence[Box] | None = None) -> str:
        """Words where a claim holds, to end it with. By default that is in all of the area."""
        boxes = self.boxes if boxes is None else list(boxes)
        if self.is_the_place and boxes == self.boxes:
            return " there"
        return "" if boxes == [self.operands.box] else f" in {self.namer.boxes(boxes)}"

    def claim(self, how: str) -> str:
        return f"{self.actual_name} is {self.expected_name} {how}"

    def ending(self, exceptions: int, boxes: Sequence[Box] | None = None, size: int = 0) -> str:
        """Words the end of a claim: where it holds, its exceptions, and whether it was sampled.

        The claim is about `size` elements, by default about all those of the boxes.
        """
        size = size or sum(map(volume, self.boxes if boxes is None else boxes))
        partly = " (checked on a sample)" * (size > thresholds.CHECKED or self.band is not None)
        return f"{self.where(boxes)}{but_for(exceptions)}{partly}"
