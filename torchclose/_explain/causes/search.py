"""The order in which causes are tried: the more a cause says, the earlier."""

from collections.abc import Iterator

from ..boxes import Box, volume
from ..explanation import Cause
from ..profile import NONFINITE
from ..regions import Part
from ..survey import Survey
from ..wording import Geography, Names
from . import affine, layouts, slices, spread, values
from .matching import Matcher
from .scene import MIN_MISMATCHES, BandScene, Scene

# Each box costs some operator calls for each claim that is checked.
_MAX_BOXES = 32
_MAX_TRIED_ALONE = 2


def _moves(scene: Scene) -> list[Cause]:
    if not scene.operands.is_whole or not scene.hull:
        return []
    matcher = Matcher(scene)
    if len(matcher.wrong) < MIN_MISMATCHES:
        return []
    return layouts.layout(matcher) or slices.moved_slices(matcher) or layouts.stride(matcher)


def _exact(scene: Scene, example: complex, with_moves: bool = True) -> Iterator[list[Cause]]:
    if scene.mismatches >= MIN_MISMATCHES:
        constant = values.constant(scene, example)
        # Against a constant reference, a constant is a factor too.
        is_flat = len({point.expected for point in scene.sample.points}) == 1
        yield constant + (
            affine.factor_or_offset(scene) if constant and constant[0].value and is_flat else []
        )
        yield values.garbage(scene)
        yield affine.factor_or_offset(scene)
        yield _moves(scene) if with_moves else []


def _finite_boxes(survey: Survey, boxes: list[Box]) -> list[Box]:
    if not survey.root.total(*NONFINITE):
        return boxes
    profiles = [survey.operands.profile(box) for box in boxes]
    return [p.box for p in profiles if p.total(*NONFINITE) < 0.8 * p.mismatches]


def _band_causes(
    survey: Survey, band: Part, geography: Geography, names: Names, example: complex
) -> list[Cause]:
    if not survey.operands.can_mask_diagonals:
        return values.constant(Scene(survey, [survey.operands.box], geography, names), example)
    scene = BandScene(survey, band, geography, names)
    if scene.total(*NONFINITE) >= 0.8 * scene.mismatches:
        return []
    found = values.constant(scene, example) or values.garbage(scene)
    return (
        found or affine.one_number(scene) or spread.rounding_or_bias(scene) or spread.noise(scene)
    )


def finite_causes(
    survey: Survey, geography: Geography, names: Names, example: complex
) -> list[Cause]:
    """`example` is a value that actual has at two of the worst mismatches, or 0."""
    place, whole = survey.place, [survey.operands.box]
    if place and place.band:
        return _band_causes(survey, place.band, geography, names, example)
    boxes = whole if place is None else place.boxes
    if len(boxes) > _MAX_BOXES:
        largest = sorted(boxes, key=volume, reverse=True)[:_MAX_BOXES]
        boxes = [box for box in boxes if box in largest]
    if boxes is not whole and not (boxes := _finite_boxes(survey, boxes)):
        return []
    scene = Scene(survey, boxes, geography, names)
    found = next(filter(None, _exact(scene, example)), None) or spread.rounding_or_bias(scene)
    if not found and 1 < len(boxes) <= 4:
        largest = sorted(boxes, key=volume, reverse=True)[:_MAX_TRIED_ALONE]
        for box in largest:
            # Looking for moves takes the most operator calls.
            tries = _exact(Scene(survey, [box], geography, names), example, box == largest[0])
            found += next(filter(None, tries), [])
    if not found and scene.mismatches >= MIN_MISMATCHES:
        # Averaged over whole rows, the steps between full boxes would look like a slope.
        is_stepped = len(boxes) > 1 and scene.mismatches > 0.9 * scene.compared
        found = ([] if is_stepped else spread.trend(scene)) or spread.noise(scene)
    return found
