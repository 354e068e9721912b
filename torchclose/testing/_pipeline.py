"""An assertion goes one way: walk, prepare, measure, judge. What fails comes out as data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._core.judge import Outcome
from .._torch import adapter
from .._torch.adapter import ItemId
from .._torch.context import isolated
from ._check import Check
from ._companions import NO_COMPANIONS, Companions
from ._criteria import ELEMENTS_FAIL, Measurement, judge, measure
from ._objections import Ruling
from ._prepare import Item, prepare
from ._readings import read
from ._request import Keywords

__tracebackhide__ = True

# PyTorch's pairing takes a frame for each level, and Python allows 1000 unless told otherwise.
MAX_DEPTH = 500


@dataclass(frozen=True)
class Failure:
    """An item that does not pass, for its values or, if it has a `rejection`, before them."""

    item: Item
    verdict: Ruling
    position: int = 0  # among the item's checks
    rejection: adapter.Rejection | None = None

    @property
    def id(self) -> ItemId:
        return self.item.id

    def check(self) -> Check:
        """Prepared again, since a tree's converted copies might not all fit in memory."""
        return prepare(self.item)[self.position]


def _pairs(actual: Any, expected: Any, extended: bool, request: Keywords) -> list[Any]:
    try:
        pairs = list(adapter.pairs(actual, expected, extended, **request.pytorch_options()))
        if all(len(pair.id) <= MAX_DEPTH for pair in pairs):
            return pairs
    except RecursionError:
        pass
    raise ValueError(
        f"torchclose: expected `actual` and `expected` nested at most {MAX_DEPTH} deep and within "
        "Python's recursion limit, but got a deeper tree, or one that holds itself"
    )


def walk(actual: Any, expected: Any, request: Keywords) -> list[Item]:
    """Pairs the leaves of two trees. Raises Rejection if their structures differ."""
    extended = not request.judges_as_pytorch()
    items = []
    for pair in _pairs(actual, expected, extended, request):
        has_values = extended and isinstance(pair, adapter.TensorPair | adapter.NumberPair)
        companions = Companions.of(request, actual, pair.id) if has_values else NO_COMPANIONS
        items.append(Item(pair, request, companions))
    request.check_dims([x.pair for x in items if isinstance(x.pair, adapter.TensorPair)])
    return items


def failures(items: Sequence[Item]) -> list[Failure]:
    """In the order of the items. It waits once for each device."""
    measured: list[list[Measurement] | adapter.Rejection] = []
    for item in items:
        try:
            checks = [] if item.has_equal_numbers() else prepare(item)
        except adapter.Rejection as rejection:
            measured.append(rejection.with_traceback(None))
        else:
            with isolated():
                measured.append(list(map(measure, checks)))
    with isolated():
        read(x for each in measured if isinstance(each, list) for x in each)
    return [failure for pair in zip(items, measured, strict=True) if (failure := _judged(*pair))]


def _judged(item: Item, measured: list[Measurement] | adapter.Rejection) -> Failure | None:
    if not isinstance(measured, list):
        return Failure(item, ELEMENTS_FAIL, rejection=measured)
    for position, measurement in enumerate(measured):
        verdict = judge(measurement)
        if verdict.outcome is Outcome.CANNOT_TELL:
            raise ValueError(adapter.with_item(f"torchclose: {verdict.reason}", item.id))
        if not verdict:
            return Failure(item, verdict, position)
    return None
