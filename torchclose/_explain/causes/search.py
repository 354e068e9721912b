"""The order in which causes are tried: the more a cause says, the earlier, and noise last."""

from .. import thresholds
from ..boxes import volume
from ..explanation import Cause
from ..profile import COUNTS, NONFINITE
from ..survey import Survey
from ..wording import Geography, Names
from . import spread, values
from .by_value import by_value, clipped
from .moved import moved
from .moves import named_move
from .numbers import factor_or_offset
from .scene import Scene


def _exact(scene: Scene) -> list[Cause]:
    """Those that say what each wrong element is."""
    place = scene.survey.place
    errors = place.hits if place and scene.is_the_place else scene.mismatches
    if errors < thresholds.FEWEST_ERRORS or not scene.sample.count:
        return []
    if not (constant := values.constant(scene)):
        found = values.garbage(scene) or factor_or_offset(scene) or named_move(scene)
        return found or clipped(scene) or by_value(scene) or moved(scene)
    if scene.mismatches < thresholds.NEARLY_ALL * scene.compared:
        return (clipped(scene) or by_value(scene)) + constant
    if not constant[0].value:
        return constant
    # Against a constant reference, a constant is a factor too.
    return clipped(scene) + constant if scene.sample.variety else constant + factor_or_offset(scene)


def _scene(survey: Survey, geography: Geography, names: Names) -> Scene | None:
    """Where the finite errors are."""
    place, operands = survey.place, survey.operands
    if place is None or (place.band and not operands.can_mask_diagonals):
        return Scene(survey, [operands.box], geography, names)
    if place.band:
        scene = Scene(survey, place.boxes, geography, names)
        return scene if scene.total(*NONFINITE) < thresholds.MOST * scene.mismatches else None
    largest = sorted(place.boxes, key=volume, reverse=True)[: thresholds.BOXES_JUDGED]
    boxes = [box for box in place.boxes if box in largest]
    if survey.root.total(*NONFINITE):
        counts = operands.profiles(boxes, COUNTS)
        boxes = [x.box for x in counts if x.total(*NONFINITE) < thresholds.MOST * x.mismatches]
    return Scene(survey, boxes, geography, names) if boxes else None


def finite_causes(survey: Survey, geography: Geography, names: Names) -> list[Cause]:
    if not survey.notable.by_tolerance_used or not (scene := _scene(survey, geography, names)):
        return []
    found = _exact(scene) or spread.rounding(scene)
    if not found and 1 < len(scene.boxes) <= thresholds.FEW_BOXES:
        for box in sorted(scene.boxes, key=volume, reverse=True)[: thresholds.BOXES_TRIED_ALONE]:
            found += _exact(Scene(survey, [box], geography, names))
    if not found and (survey.place or scene.mismatches >= thresholds.FEWEST_ERRORS):
        found = spread.trend(scene) + spread.bias(scene) or spread.noise(scene)
    return found
