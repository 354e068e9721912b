"""fast_mode, which steps all elements at once, and halves their range to find a wrong one."""

import math
from contextlib import suppress

import torch

from . import messages
from .differences import Slopes, random_shares
from .rows import Numeric, Rows
from .subject import Analytic, InputCheck
from .verdict import Judgement, largest

__tracebackhide__ = True

# A search may end at a kink, or at an error within the tolerance. The next leaves that out.
_SEARCHES = 3


class _Bisection:
    """Compares sums over elements as sharply as rounding allows: rtol would hide one in many."""

    def __init__(self, subject: InputCheck) -> None:
        self._subject = subject
        wide = subject.analytic.wide.get(subject.entry)
        self._gradient = subject.given if wide is None else wide
        self._eps = (
            subject.reference.rounding if wide is None else subject.reference.precision
        ).eps
        self.steps = subject.differences.steps
        self.shares = random_shares(len(self.steps), 2, self.steps.device)

    def measure(self, where: slice) -> tuple[torch.Tensor, torch.Tensor]:
        """How far each row is from autograd's, and how much of that may be no error."""
        subject = self._subject
        numeric = subject.rows.project(subject.differences.refined(where, self.shares[where]))
        terms = self._gradient[:, where] * (self.steps[where] * self.shares[where])
        slack = numeric.noise + numeric.spread + 4 * self._eps * terms.norm(dim=1)
        return terms.sum(1) - numeric.value, slack

    def descend(self, row: int, gap: float) -> int:
        start, stop = 0, len(self.steps)
        while stop - start > 1:
            middle = (start + stop) // 2
            left = (
                float(self.measure(slice(start, middle))[0][row])
                if self.shares[start:middle].any()
                else 0.0
            )
            if not math.isfinite(left) or abs(left) >= abs(gap - left):
                stop, gap = middle, left
            else:
                start, gap = middle, gap - left
        return start

    def typical(self) -> float:
        """What one element adds to the first row, where it adds anything."""
        terms = self._gradient[0] * self.steps
        return float(terms.norm()) / math.sqrt(max(int(terms.count_nonzero()), 1))


def _enforce(subject: InputCheck, element: int, slopes: Slopes) -> None:
    column = Numeric(*(part[:, None] for part in subject.in_rows(element, slopes)))
    Judgement(subject, slice(element, element + 1), column).enforce(whole=False)


def _check_element(
    subject: InputCheck, element: int, is_suspect: bool
) -> list[messages.CannotTell]:
    """A refusal is returned, so that the search can go on to an element that is wrong."""
    slopes, refusals = subject.differences.refined(slice(element, element + 1), 1.0), []
    try:
        _enforce(subject, element, slopes)
    except messages.CannotTell as refusal:
        refusals.append(refusal)
    # Its error may hide in the noise of the outputs that it does not move, or behind large ones.
    moved = slopes.value.nan_to_num(0, 0, 0) != 0
    if (refusals or is_suspect) and moved.any():
        rows = Rows(subject.function, slopes.value, 1, among=moved, ratio=4)
        analytic = Analytic(subject.function, subject.reference, rows)
        with suppress(messages.CannotTell):
            closer = InputCheck(subject.entry, subject.settings, analytic, subject.differences)
            _enforce(closer, element, slopes)
    return refusals


def _check_against_wide(subject: InputCheck, wide: torch.Tensor) -> None:
    """The search has checked the backward in more precision. This is the step to the user's."""
    size, exact = wide.abs(), torch.zeros_like(wide)
    size[0] = size[0].maximum(wide[1:].norm(dim=0))
    verdict = Judgement(subject, slice(None), Numeric(wide, size, exact, exact, exact))
    against = f"autograd in {subject.reference.precision.name}"
    verdict.enforce(whole=largest(wide) > subject.negligible, against=against)


def check_by_bisection(subject: InputCheck) -> None:
    subject.differences.measure_noise(subject.rows.sloped(subject.given))
    # A fault of the whole gradient shows best in its largest element, or in one that is NaN.
    refusals = _check_element(subject, int(subject.given[0].abs().argmax()), is_suspect=False)
    search = _Bisection(subject)
    gaps, slacks = search.measure(slice(None))
    for _ in range(_SEARCHES):
        if (gaps.abs() <= slacks).all():
            break
        row = int((gaps.abs() / slacks).nan_to_num(torch.inf).where(gaps != 0, 0).argmax())
        element = search.descend(row, float(gaps[row]))
        refusals += _check_element(subject, element, is_suspect=True)
        search.shares[element] = 0
        gaps, slacks = search.measure(slice(None))
    step, count = float(search.steps.min()), len(search.steps)
    visible = max(search.typical() / 2, subject.negligible * step)
    if subject.settings.atol is not None:
        visible = max(visible, subject.settings.atol * step * math.sqrt(count))
    if not float(gaps[0].abs().maximum(slacks[0])) <= visible:
        refusals.append(messages.cannot_tell(subject, messages.CROWDED))
    if refusals:
        raise refusals[0]
    if subject.analytic.wide:
        _check_against_wide(subject, subject.analytic.wide[subject.entry])
