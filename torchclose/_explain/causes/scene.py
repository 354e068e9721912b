"""The boxes in which a cause is sought, and what is known of them."""

from collections.abc import Sequence
from functools import cached_property

from ..boxes import Box, hull, volume
from ..profile import Levels, Profile, Request, Term
from ..regions import Part, steps
from ..sample import Sample
from ..survey import Survey
from ..wording import Geography, Names, but_for

# With fewer mismatches, some cause fits by accident.
MIN_MISMATCHES = 4


class Scene:
    def __init__(
        self, survey: Survey, boxes: Sequence[Box], geography: Geography, names: Names
    ) -> None:
        self.survey, self.boxes, self.geography = survey, list(boxes), geography
        self.operands, self.precision = survey.operands, survey.precision
        self.actual_name, self.expected_name = names
        self.hull = hull(boxes)
        self.is_everywhere = self.boxes == [self.operands.box]
        self.is_most = 2 * sum(map(volume, boxes)) > volume(self.operands.box)
        self._sums: dict[Box, Profile] = {}

    @cached_property
    def sample(self) -> Sample:
        return self.survey.sample if self.is_everywhere else Sample(self.operands, self.boxes)

    @cached_property
    def profiles(self) -> list[Profile]:
        if self.is_everywhere:
            return [self.survey.root]
        return [self.operands.profile(box) for box in self.boxes]

    def total(self, *terms: Term) -> int:
        return int(sum(profile.total(*terms) for profile in self.profiles))

    @cached_property
    def mismatches(self) -> int:
        return self.total(Term.MISMATCHES)

    @cached_property
    def compared(self) -> int:
        return sum(profile.compared for profile in self.profiles)

    @property
    def levels(self) -> Levels:
        return Levels(self.sample.typical, wild=self.sample.wild)

    def sums(self, box: Box) -> Profile:
        """Of the errors that are no strays, along each dimension of a box."""
        if box == self.operands.box and self.is_most and self.survey.has_sums:
            return self.survey.root
        if box not in self._sums:
            request = Request(along_dims=True, sums=True, levels=self.levels)
            self._sums[box] = self.operands.profile(box, request)
        return self._sums[box]

    def excuses(self, exceptions: int, mismatches: int | None = None) -> bool:
        """Whether a claim with so many exceptions still explains nearly all."""
        mismatches = self.mismatches if mismatches is None else mismatches
        return mismatches - exceptions >= MIN_MISMATCHES and exceptions <= 0.12 * mismatches

    def claim(self, how: str, exceptions: int) -> str:
        return f"{self.actual_name} is {self.expected_name} {how}{but_for(exceptions)}"

    def where(self, boxes: Sequence[Box] | None = None) -> str:
        """To end a claim with; by default, one about all the boxes."""
        boxes = self.boxes if boxes is None else list(boxes)
        if boxes == [self.operands.box]:
            return ""
        if self.survey.place and boxes == self.survey.place.boxes and not self.survey.place.band:
            return " there"
        return f" in {self.geography.place(boxes)}"


class BandScene(Scene):
    """Some diagonals of a box, which a mask singles out."""

    def __init__(self, survey: Survey, band: Part, geography: Geography, names: Names) -> None:
        super().__init__(survey, [band.box], geography, names)
        assert band.diagonals is not None
        self._band = band
        self.is_everywhere = self.is_most = False
        self.operands = survey.operands.on_diagonals(band.diagonals)

    @cached_property
    def sample(self) -> Sample:
        rows = steps(self._band, len(self.hull[-2]))
        return Sample(self.operands, rows[:: max(len(rows) // 48, 1)])

    def where(self, boxes: Sequence[Box] | None = None) -> str:
        return " there"
