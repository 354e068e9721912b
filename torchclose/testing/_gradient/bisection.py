"""fast_mode, which steps all elements at once, and halves their range to find a wrong one."""

import math

import torch

from ..._core.judge import RIGHT, Outcome, Verdict
from ..._core.judge import gradient as limits
from . import messages, refusals
from .analytic import Analytic, InputCheck
from .differences import Slopes
from .rows import Numeric, Rows
from .verdict import EVERY, Judgement, largest

__tracebackhide__ = True


def worst(verdicts: list[Verdict]) -> Verdict:
    """Returns the first wrong verdict, which says more than any doubt, or else the first doubt."""
    failed = [x for x in verdicts if not x]
    return min(failed, key=lambda x: x.outcome is not Outcome.WRONG, default=RIGHT)


class _Bisection:
    """Compares sums over elements as sharply as rounding allows: rtol would hide one in many."""

    def __init__(self, check: InputCheck) -> None:
        self._check = check
        wide = check.analytic.wide.get(check.entry)
        self._gradient = check.given if wide is None else wide
        self._eps = (check.reference.rounding if wide is None else check.reference.precision).eps
        self.steps, self.shares = check.differences.steps, check.differences.shares

    def gaps(self, where: slice, slopes: Slopes) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns how far each row is from autograd's, and how much of that may be no error.

        The `slopes` are along the elements in `where`, each moved by its share of its step.
        """
        numeric = Numeric(*(part[:, 0] for part in self._check.rows.project(slopes)))
        terms = self._gradient[:, where] * (self.steps[where] * self.shares[where])
        rounding = limits.ROUNDINGS_OF_TERM * self._eps * terms.norm(dim=1)
        return terms.sum(1) - numeric.value, numeric.noise + numeric.spread + rounding

    def measure(self, where: slice) -> tuple[torch.Tensor, torch.Tensor]:
        """Steps the elements in `where`, and returns their `gaps`."""
        return self.gaps(where, self._check.differences.refined(where, self.shares[where]))

    def leave_out(self, element: int) -> None:
        """Later steps do not move this element."""
        self.shares = self.shares.clone()
        self.shares[element] = 0

    def descend(self, row: int, gap: float) -> int:
        """Halves the elements until one is left, keeping the half with more of the row's `gap`."""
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
        """Returns what a typical element adds to the first row, among those that add anything."""
        terms = self._gradient[0] * self.steps
        return float(terms.norm()) / math.sqrt(max(int(terms.count_nonzero()), 1))

    def is_plainly_right(self) -> bool:
        """Whether the first step agrees so sharply that one element beyond rtol would show."""
        check = self._check
        gaps, slacks = self.gaps(EVERY, check.differences.of_all_elements)
        rtol = min(check.rtol, check.defaults.rtol)
        return bool((gaps.abs() <= slacks).all()) and float(slacks[0]) < rtol * self.typical()


def _judge_element(check: InputCheck, element: slice, slopes: Slopes) -> Verdict:
    return Judgement(check, element, check.in_rows(element, slopes)).verdict(must_resolve=False)


def _check_element(check: InputCheck, index: int, is_suspect: bool) -> Verdict:
    """Steps one element alone and judges it, more closely if a search has ended there."""
    element = slice(index, index + 1)
    slopes = check.differences.refined(element, 1.0)
    verdict = _judge_element(check, element, slopes)
    # Its error may hide in the noise of the outputs that it does not move, or behind large ones.
    moved = slopes.value.nan_to_num(0, 0, 0) != 0
    if verdict.outcome is not Outcome.WRONG and (is_suspect or not verdict) and moved.any():
        rows = Rows(check.function, slopes.value, 1, moved, limits.CLOSE_BAND_RATIO)
        analytic = Analytic(check.function, check.reference, rows)
        closer = InputCheck(check.entry, check.settings, analytic, check.differences)
        if (second := _judge_element(closer, element, slopes)).outcome is Outcome.WRONG:
            return second
    return verdict


def _search(check: InputCheck, search: _Bisection) -> Verdict:
    """Judges the elements at which searches end, and whether a wrong one could have hidden."""
    check.differences.measure_noise(check.rows.sloped(check.given))
    # A fault of the whole gradient shows best in its largest element, or in one that is NaN.
    verdict = _check_element(check, int(check.given[0].abs().argmax()), is_suspect=False)
    if verdict.outcome is Outcome.WRONG:
        return verdict
    gaps, slacks = search.measure(EVERY)
    for _ in range(limits.SEARCHES):
        if (gaps.abs() <= slacks).all():
            break
        row = int((gaps.abs() / slacks).nan_to_num(torch.inf).where(gaps != 0, 0).argmax())
        element = search.descend(row, float(gaps[row]))
        verdict = worst([verdict, _check_element(check, element, is_suspect=True)])
        if verdict.outcome is Outcome.WRONG:
            return verdict
        search.leave_out(element)
        gaps, slacks = search.measure(EVERY)
    harmless = max(check.negligible, check.settings.atol or 0.0) * float(search.steps.min())
    visible = max(search.typical() / limits.VISIBLE, harmless)
    if verdict and not float(gaps[0].abs().maximum(slacks[0])) <= visible:
        return messages.cannot_tell(check, refusals.CROWDED)
    return verdict


def _against_wide(check: InputCheck, wide: torch.Tensor) -> Verdict:
    """Judges the user's backward against the `wide` one, which the search has found right."""
    size, exact = wide.abs(), torch.zeros_like(wide)
    size[0] = size[0].maximum(wide[1:].norm(dim=0))
    judgement = Judgement(check, EVERY, Numeric(wide, size, exact, exact, exact))
    against = f"autograd in {check.reference.precision.name}"
    return judgement.verdict(must_resolve=largest(wide) > check.negligible, against=against)


def check_by_bisection(check: InputCheck) -> Verdict:
    """Judges one input by a number of calls that grows with the logarithm of its size."""
    search = _Bisection(check)
    verdict = RIGHT if search.is_plainly_right() else _search(check, search)
    if verdict and check.analytic.wide:
        return _against_wide(check, check.analytic.wide[check.entry])
    return verdict
