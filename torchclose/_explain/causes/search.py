"""The order in which causes are tried: the more a cause says, the earlier, and noise last."""

from .. import thresholds
from ..boxes import volume
from ..explanation import Cause
from ..overview import Overview
from ..profile import COUNTS, NONFINITE
from ..wording import Names, PlaceNamer
from . import error_size, values
from .area import SearchArea
from .by_value import by_value, clipped
from .factors import factor_or_offset
from .named_moves import named_move
from .unnamed_moves import unnamed_move


def _exact(area: SearchArea) -> list[Cause]:
    """Returns the causes that say what each wrong element of the area is."""
    place = area.overview.place
    errors = place.hits if place and area.is_the_place else area.mismatches
    if errors < thresholds.FEWEST_ERRORS or not area.sample.count:
        return []
    if not (constant := values.constant(area)):
        found = values.garbage(area) or factor_or_offset(area) or named_move(area)
        return found or clipped(area) or by_value(area) or unnamed_move(area)
    if area.mismatches < thresholds.NEARLY_ALL * area.compared:
        return (clipped(area) or by_value(area)) + constant
    if not constant[0].value:
        return constant
    # Against a constant reference, a constant is a factor too.
    return clipped(area) + constant if area.sample.variety else constant + factor_or_offset(area)


def _area(overview: Overview, namer: PlaceNamer, names: Names) -> SearchArea | None:
    """Returns the area of the finite errors, or None if the place has mostly other mismatches."""
    place, operands = overview.place, overview.operands
    if place is None or (place.band and not operands.can_mask_diagonals):
        return SearchArea(overview, [operands.box], namer, names)
    if place.band:
        area = SearchArea(overview, place.boxes, namer, names)
        return area if area.total(*NONFINITE) < thresholds.MOST * area.mismatches else None
    largest = sorted(place.boxes, key=volume, reverse=True)[: thresholds.BOXES_JUDGED]
    boxes = [box for box in place.boxes if box in largest]
    if overview.root.total(*NONFINITE):
        counts = operands.profiles(boxes, COUNTS)
        boxes = [x.box for x in counts if x.total(*NONFINITE) < thresholds.MOST * x.mismatches]
    return SearchArea(overview, boxes, namer, names) if boxes else None


def finite_causes(overview: Overview, namer: PlaceNamer, names: Names) -> list[Cause]:
    """Returns the causes of the mismatches between finite values, with the likeliest first."""
    if not overview.notable.by_tolerance_used or not (area := _area(overview, namer, names)):
        return []
    found = _exact(area) or error_size.rounding(area)
    if not found and 1 < len(area.boxes) <= thresholds.FEW_BOXES:
        for box in sorted(area.boxes, key=volume, reverse=True)[: thresholds.BOXES_TRIED_ALONE]:
            found += _exact(SearchArea(overview, [box], namer, names))
    if not found and (overview.place or area.mismatches >= thresholds.FEWEST_ERRORS):
        found = error_size.trend(area) + error_size.bias(area) or error_size.noise(area)
    return found
