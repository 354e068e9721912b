"""The last step: failures become text. PyTorch's lines come first, and ours below them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from .._core.comparison import Comparison
from .._core.sharding import is_sharded
from .._core.text import printable
from .._core.trees import path_name
from .._explain.diagnosis import diagnose, excess, find_notable
from .._explain.notable import Notable
from .._torch import adapter
from .._torch.adapter import ItemId
from .._torch.context import isolated
from ._accuracy_verdicts import CheckVerdict
from ._check import Check
from ._criteria import comparison, locate, of_integers
from ._first_lines import count_line, first_lines
from ._pipeline import Failure

__tracebackhide__ = True

_ITEMS_SHOWN = 8
_NAME_WIDTH = 80
_SUMMARY_WIDTH = 120


class Wording(NamedTuple):
    """The texts of one failure. Unlike a Failure it holds no tensor, so ranks can exchange it.

    `summary` is its line in a list of failures. `opening` and `details` make its whole message.
    """

    id: ItemId
    kind: type[Exception] = AssertionError
    summary: str = ""
    opening: str = ""  # what PyTorch says too, where it gives the same verdict
    details: str = ""


class Message(NamedTuple):
    """An exception that is yet to be raised."""

    kind: type[Exception]
    opening: str
    details: str = ""
    takes_msg: bool = False

    @staticmethod
    def of_structure(rejection: adapter.Rejection) -> "Message":
        """Returns the message for trees that differ in structure, which `msg` does not replace."""
        return Message(rejection.type, adapter.with_item(rejection.msg, rejection.id))

    @property
    def text(self) -> str:
        return _paragraphs(self.opening, self.details)

    def error(self, msg: str | Callable[[str], str] | None = None) -> Exception:
        """Returns the exception, with the caller's `msg` applied as PyTorch would apply it."""
        if self.takes_msg and isinstance(msg, str):
            return self.kind(msg)
        return self.kind(msg(self.text) if self.takes_msg and callable(msg) else self.text)


def worded(failures: Sequence[Failure], explained: bool = True) -> list[Wording]:
    """Returns a Wording for each failure. On DTensors it makes collectives.

    Only the failures that a message lists get a summary. Only the first gets a diagnosis, and only
    if `explained` is set.
    """
    listed = [_wording(x, explained and not at) for at, x in enumerate(failures[:_ITEMS_SHOWN])]
    return listed + [Wording(failure.id) for failure in failures[_ITEMS_SHOWN:]]


def message(wordings: Sequence[Wording]) -> Message:
    """Joins one or more failures into a message: the first in full, and a short list of all."""
    first, details = wordings[0], wordings[0].details
    if len(wordings) > 1:
        shown = wordings if len(wordings) <= _ITEMS_SHOWN else wordings[: _ITEMS_SHOWN - 1]
        names = [_clipped(path_name(each.id), _NAME_WIDTH) for each in shown]
        lines = [f"{len(wordings)} items failed:"]
        for name, each in zip(names, shown, strict=True):
            summary = printable(" ".join(each.summary.split()))
            lines.append(f"  {name}: {_clipped(summary, _SUMMARY_WIDTH)}")
        if len(shown) < len(wordings):
            lines.append(f"  and {len(wordings) - len(shown)} more")
        details = _paragraphs("\n".join(lines), details and f"In {names[0]}:\n{details}")
    return Message(first.kind, adapter.with_item(first.opening, first.id), details, takes_msg=True)


def text_of_mismatch(check: Check) -> str:
    """Returns the message for a check that fails a tolerance of ours, and suggests no other."""
    with isolated():
        found = comparison(check.actual, check.expected, check.tolerance)
        notable, lines = _diagnosis(check, found, tolerance_was_given=False)
        return _paragraphs(_first_lines(check, found, notable), "\n".join(lines))


def _wording(failure: Failure, explained: bool) -> Wording:
    if rejection := failure.rejection:
        return Wording(failure.id, rejection.type, rejection.msg, rejection.msg)
    check, verdict = failure.check(), failure.verdict
    with isolated():
        if exact := of_integers(check):
            texts = _of_elements(exact, verdict, explained, _why_exact(check))
        elif verdict.elements_fail:
            texts = _of_elements(check, verdict, explained)
        else:
            texts = _of_the_whole(check, verdict, explained)
    return Wording(failure.id, AssertionError, *texts)


def _why_exact(check: Check) -> str:
    if check.baseline is not None:
        return "Integers are no sizes: each must equal that of `expected` or of `baseline`."
    return (
        "Integers are no sizes, so they must be equal. To bound their L2 error, cast them to float."
    )


def _of_elements(
    check: Check, verdict: CheckVerdict, explained: bool, *notes: str
) -> tuple[str, str, str]:
    """Returns the summary, opening and details for elements beyond their tolerance."""
    found = comparison(check.actual, check.expected, check.tolerance)
    if not check.shape and not check.diagnosed:  # two numbers
        opening = _first_lines(check, found, None)
        return opening, opening, "\n".join(notes)
    if not explained:
        return _summary(found), "", ""
    # No atol helps if the error of the whole is too large.
    notable, lines = _diagnosis(check, found, not (verdict.excesses or notes))
    details = "\n".join([*notes, *(x.line() for x in verdict.excesses), *lines])
    return _summary(found), _first_lines(check, found, notable), details


def _of_the_whole(check: Check, verdict: CheckVerdict, explained: bool) -> tuple[str, str, str]:
    """Returns the summary, opening and details for a failure of `baseline=` or of the L2 bound."""
    lines = [each.line() for each in verdict.excesses]
    summary = verdict.reason
    if verdict.nonfinite:
        lines.insert(0, f"{summary} (none allowed; the errors are those of the finite pairs)")
    if not explained:
        return summary, "", ""
    opening = _paragraphs(_heading(check), "\n".join(lines))
    if not (located_by := locate(check, verdict)):
        return summary, opening, ""
    tolerance, found = located_by
    located = (
        f"Located with rtol={tolerance.rtol:g}, atol={tolerance.atol:g}, "
        "which play no part in the verdict: these elements"
    )
    check = replace(check, tolerance=tolerance, identifier=located)
    notable, lines = _diagnosis(check, found, tolerance_was_given=False)
    return summary, opening, _paragraphs(_first_lines(check, found, notable), "\n".join(lines))


def _summary(found: Comparison) -> str:
    text = f"{found.mismatches} / {found.numel} mismatched"
    if found.nonfinite_mismatches:
        text += f", {found.nonfinite_mismatches} with a NaN or an infinity"
    if found.mismatches > found.nonfinite_mismatches:
        text += f", the worst {excess(found.tolerance_used)} at {found.worst_index}"
    return text


def _heading(check: Check) -> str:
    default, identifier = "Tensor-likes" if check.shape else "Scalars", check.identifier
    subject = identifier(default) if callable(identifier) else identifier or default
    return f"{subject} are not close!"


def _diagnosis(
    check: Check, found: Comparison, tolerance_was_given: bool
) -> tuple[Notable | None, list[str]]:
    if not check.diagnosed:
        return None, []
    try:
        diagnosis = diagnose(
            *(check.actual, check.expected, check.tolerance, found, check.names, check.dims),
            tolerance_was_given=tolerance_was_given,
        )
        return diagnosis.notable, list(diagnosis.lines)
    except Exception as error:  # the mismatch is what the caller must hear of
        return None, [printable(f"The diagnosis failed: {error!r:.200}")]


def _first_lines(check: Check, found: Comparison, notable: Notable | None) -> str:
    try:
        if notable is None and not is_sharded(check.actual):
            notable = find_notable(check.actual, check.expected, check.tolerance)
        if notable is not None:
            return first_lines(notable, check, found)
    except Exception:  # likewise; the memory may have run out
        pass
    return _paragraphs(_heading(check), count_line(found.mismatches, found.numel))


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _clipped(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."
