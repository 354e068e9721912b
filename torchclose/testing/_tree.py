"""Judges the leaves of a tree together, and words what fails."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._core.text import printable
from .._torch import adapter
from .._torch.adapter import ItemId
from .._torch.context import isolated
from ._check import Check, read
from ._companions import item_name
from ._leaves import Leaf

__tracebackhide__ = True

_ITEMS_SHOWN = 8
_NAME_WIDTH = 80
_SUMMARY_WIDTH = 120


class Report(NamedTuple):
    """An exception that is yet to be raised."""

    kind: type[Exception]
    text: str
    takes_msg: bool = False

    @staticmethod
    def of_structure(rejection: adapter.Rejection) -> "Report":
        """As in PyTorch, `msg` does not apply to it."""
        return Report(rejection.type, adapter.with_item(rejection.msg, rejection.id))

    def error(self, msg: str | Callable[[str], str] | None) -> Exception:
        if self.takes_msg and isinstance(msg, str):
            return self.kind(msg)
        return self.kind(msg(self.text) if self.takes_msg and callable(msg) else self.text)


@dataclass(frozen=True)
class Finding:
    id: ItemId
    kind: type[Exception]
    summary: str
    first_lines: str
    our_lines: str = ""

    @staticmethod
    def of(rejection: adapter.Rejection) -> "Finding":
        return Finding(rejection.id, rejection.type, rejection.msg, rejection.msg)


def hold(groups: Iterable[Iterable[Check]]) -> list[bool]:
    """Whether all checks of each group hold. It waits once for each device, and keeps no check."""
    verdicts, measured, judges = [], [], []
    for group, checks in enumerate(groups):
        verdicts.append(True)
        for check in checks:
            with isolated():
                measured.append(check.measure())
            judges.append((group, check.criteria, check.dtype))
    with isolated():
        for (group, criteria, dtype), readings in zip(judges, read(measured), strict=True):
            verdicts[group] &= criteria.hold(readings, dtype)
    return verdicts


def suspects(leaves: Sequence[Leaf]) -> list[Leaf]:
    """Those that do not pass."""
    rejected = set()

    def checks(position: int) -> list[Check]:
        try:
            return [] if leaves[position].has_equal_numbers() else leaves[position].checks()
        except adapter.Rejection:
            rejected.add(position)
            return []

    verdicts = hold(map(checks, range(len(leaves))))
    return [leaf for at, leaf in enumerate(leaves) if at in rejected or not verdicts[at]]


def _finding(leaf: Leaf, explained: bool) -> Finding | None:
    try:
        checks = leaf.checks()
    except adapter.Rejection as rejection:
        return Finding.of(rejection)
    with isolated():
        for check in checks:
            try:
                failure = check.failure()
            except ValueError as error:
                raise ValueError(adapter.with_item(str(error), leaf.pair.id)) from None
            if failure:
                lines = failure.explain() if explained else ("", "")
                return Finding(leaf.pair.id, AssertionError, failure.summary(), *lines)
    return None


def findings(failing: Iterable[Leaf], explained: bool = True) -> list[Finding]:
    """Only the first gets more than a summary, and only those that a report shows get that."""
    found: list[Finding] = []
    for leaf in failing:
        if len(found) >= _ITEMS_SHOWN:
            found.append(Finding(leaf.pair.id, AssertionError, "", ""))
        elif finding := _finding(leaf, explained and not found):
            found.append(finding)
    return found


def _clipped(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def report(found: Sequence[Finding]) -> Report:
    first = found[0]
    paragraphs = [adapter.with_item(first.first_lines, first.id), first.our_lines]
    if len(found) > 1:
        shown = found if len(found) <= _ITEMS_SHOWN else found[: _ITEMS_SHOWN - 1]
        names = [_clipped(item_name(each.id), _NAME_WIDTH) for each in shown]
        lines = [f"{len(found)} items failed:"]
        for name, each in zip(names, shown, strict=True):
            summary = printable(" ".join(each.summary.split()))
            lines.append(f"  {name}: {_clipped(summary, _SUMMARY_WIDTH)}")
        if len(shown) < len(found):
            lines.append(f"  and {len(found) - len(shown)} more")
        paragraphs[1:] = [
            "\n".join(lines),
            first.our_lines and f"In {names[0]}:\n{first.our_lines}",
        ]
    return Report(first.kind, "\n\n".join(filter(None, paragraphs)), takes_msg=True)
