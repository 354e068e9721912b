"""Judges the Python numbers of a tree together, since an operator call for each would be slow."""

from collections import defaultdict
from collections.abc import Sequence

from .._core.arrays import tensor_of_numbers
from .._core.operators import isclose
from .._torch.context import isolated
from ._check import EVERY_ELEMENT
from ._leaf_options import NO_OPTIONS
from ._prepare import Item

__tracebackhide__ = True


def number_verdicts(items: Sequence[Item]) -> list[bool | None]:
    """Returns for each item whether it passes, or None if the item needs checks of its own.

    Equal numbers of one type pass any criterion. Other numbers are judged here if only a tolerance
    applies to them, by one operator call for each pair of types. That is the rule by which a single
    pair is judged, so a verdict does not depend on what else the tree holds.
    """
    verdicts: list[bool | None] = [None] * len(items)
    groups = defaultdict(list)
    for position, item in enumerate(items):
        if item.options is not NO_OPTIONS or not item.has_readable_numbers():
            continue
        actual, expected = item.pair.actual, item.pair.expected
        if type(actual) is type(expected) and actual == expected:
            verdicts[position] = True
        else:
            # These three determine the tolerance.
            groups[type(actual), type(expected), id(item.request)].append(position)
    for positions in groups.values():
        first = items[positions[0]]
        if first.request.criteria != EVERY_ELEMENT:
            continue
        with isolated():
            of_actual = tensor_of_numbers([items[at].pair.actual for at in positions])
            of_expected = tensor_of_numbers([items[at].pair.expected for at in positions])
            are_close = isclose(of_actual, of_expected, *first.tolerance()).tolist()
        for position, is_close in zip(positions, are_close, strict=True):
            verdicts[position] = is_close
    return verdicts
