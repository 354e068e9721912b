"""An assertion goes one way: walk, prepare, measure, judge. What fails comes out as data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._core.judge import Outcome
from .._torch import adapter
from .._torch.adapter import ItemId
from .._torch.context import isolated
from ._accuracy_verdicts import CheckVerdict
from ._check import Check
from ._criteria import ELEMENTS_FAIL, Measurement, judge, measure
from ._leaf_options import NO_OPTIONS, LeafOptions
from ._numbers import number_verdicts
from ._prepare import Item, prepare
from ._readings import read
from ._request import Keywords

__tracebackhide__ = True

# PyTorch's pairing takes a frame for each level, and Python allows 1000 unless told otherwise.
MAX_DEPTH = 500


@dataclass(frozen=True)
class Failure:
    """An item that does not pass. It holds no text yet, and no copy of a tensor.

    If it has a `rejection`, it failed before its values were measured, as for differing shapes.
    Otherwise `verdict` is that of the first of its checks that failed.
    """

    item: Item
    verdict: CheckVerdict
    position: int = 0  # among the item's checks
    rejection: adapter.Rejection | None = None

    @property
    def id(self) -> ItemId:
        return self.item.id

    def check(self) -> Check:
        """Prepares the failed check again, since a tree's converted copies might not all fit."""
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
    """Pairs the leaves of two trees, in PyTorch's order, and reads no value of a tensor.

    It raises Rejection if the structures differ, and ValueError or TypeError if the trees are too
    deep, or if a keyword does not fit them.
    """
    extended = not request.judges_as_pytorch()
    items = []
    for pair in _pairs(actual, expected, extended, request):
        has_values = extended and isinstance(pair, adapter.TensorPair | adapter.NumberPair)
        options = LeafOptions.of(request, actual, pair.id) if has_values else NO_OPTIONS
        items.append(Item(pair, request, options))
    request.check_dims([x.pair for x in items if isinstance(x.pair, adapter.TensorPair)])
    return items


def failures(items: Sequence[Item]) -> list[Failure]:
    """Judges the items, and returns a Failure for each that does not pass, in their order.

    It waits once for each device. It raises ValueError if a pass would mean nothing.
    """
    verdicts = number_verdicts(items)
    measured = {at: _measured(item) for at, item in enumerate(items) if verdicts[at] is None}
    with isolated():
        read(x for each in measured.values() if isinstance(each, list) for x in each)
    found = (
        _judged(item, measured[at]) if at in measured else Failure(item, ELEMENTS_FAIL)
        for at, item in enumerate(items)
        if not verdicts[at]
    )
    return [failure for failure in found if failure]


def _measured(item: Item) -> list[Measurement] | adapter.Rejection:
    try:
        checks = prepare(item)
    except adapter.Rejection as rejection:
        return rejection.with_traceback(None)
    with isolated():
        return list(map(measure, checks))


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
