"""What the audit knows of one line of a test."""

import enum
import math
from dataclasses import dataclass, field
from typing import Any

from .._core.comparison import round_up

# By their names in the JSON report, the gravest first.
WARNINGS = {
    "result_dropped": "the test never checks the result",
    "zeros_would_pass": "all zeros would pass",
    "constant_would_pass": "a constant would pass",
    "compared_with_itself": "a tensor is compared with itself",
    "nothing_compared": "nothing is compared",
    "all_nan": "both sides are NaN everywhere",
    "shapes_broadcast": "the shapes differ, and pass only by broadcasting",
}
# A site with any other warning has no figures from which to suggest a tolerance.
_WARNINGS_WITH_ADVICE = {"zeros_would_pass", "constant_would_pass", "shapes_broadcast"}
FLAKY_SHARE = 0.8  # of its tolerance: a call that uses more may fail on another machine
MARGIN = 10  # a suggested tolerance is this many times what the calls needed
_LOOSE_SHARE = 0.01  # of its tolerance: a site that uses less is very loose

Tolerances = tuple[float, float]  # rtol and atol
NO_ADVICE = math.inf, math.inf


class CallOutcome(enum.Enum):
    """What became of a comparison's verdict, where that was not simply a pass."""

    FAILED = enum.auto()  # the test failed on it
    MEANT = enum.auto()  # the test wanted it to fail
    DROPPED = enum.auto()  # the test never checks it
    UNCLEAR = enum.auto()  # it failed, and the source does not show whether that was meant


@dataclass
class Site:
    """The counts, figures and warnings of all comparisons that one line of a test led to.

    `tolerance_used` and `required_atol` are the largest of any call. `as_json` gives the site as
    the report has it.
    """

    file: str
    line: int
    calls: int = 0
    failures: int = 0
    meant_to_fail: int = 0
    unclear: int = 0
    without_figures: int = 0
    functions: set[str] = field(default_factory=set)
    tolerances: set[Tolerances] = field(default_factory=set)
    tolerance_used: float = 0.0
    required_atol: float = 0.0
    nonfinite_mismatches: int = 0
    # Of the call that came closest to failing: minus its share used, its test, and its own line.
    closest: tuple[float, str, str] | None = None
    warnings: dict[str, str] = field(default_factory=dict)  # the first test that drew each
    near_limit: bool = False
    sufficient: Tolerances = (0.0, 0.0)  # every call passes under them with the margin

    def merge(self, other: "Site") -> None:
        """Adds the calls of another site of the same line. The order of merging does not matter."""
        self.calls += other.calls
        self.failures += other.failures
        self.meant_to_fail += other.meant_to_fail
        self.unclear += other.unclear
        self.without_figures += other.without_figures
        self.functions |= other.functions
        self.tolerances |= other.tolerances
        self.tolerance_used = max(self.tolerance_used, other.tolerance_used)
        self.required_atol = max(self.required_atol, other.required_atol)
        self.nonfinite_mismatches += other.nonfinite_mismatches
        self.closest = min(filter(None, (self.closest, other.closest)), default=None)
        for name, test in other.warnings.items():
            self.warnings[name] = min(test, self.warnings.get(name, test))
        self.near_limit |= other.near_limit
        self.sufficient = loosest([self.sufficient, other.sufficient])

    def with_outcome(self, outcome: CallOutcome) -> "Site":
        """Gives all of its calls that outcome, and returns the site to report, which may be itself.

        Calls that were meant to fail lose their figures, which say nothing of the test.
        """
        if outcome is not CallOutcome.MEANT:
            self.failures = self.calls * (outcome is CallOutcome.FAILED)
            self.unclear = self.calls * (outcome is CallOutcome.UNCLEAR)
            if outcome is CallOutcome.DROPPED and self.closest:
                self.warnings["result_dropped"] = self.closest[1]
            return self
        return Site(
            self.file,
            self.line,
            self.calls,
            meant_to_fail=self.calls,
            without_figures=self.without_figures,
            functions=self.functions,
            tolerances=self.tolerances,
        )

    def likely_flaky(self) -> bool:
        return self.near_limit and not self.failures

    def suggestion(self) -> Tolerances | None:
        """Suggests an rtol and an atol if the site is very loose and its calls show their need."""
        is_vacuous = self.warnings.keys() - _WARNINGS_WITH_ADVICE
        is_telling = self.closest and self.tolerances and not is_vacuous
        if not is_telling or self.failures or self.unclear or self.tolerance_used >= _LOOSE_SHARE:
            return None
        pairs = list(zip(self.sufficient, loosest(list(self.tolerances)), strict=True))
        if math.inf in self.sufficient or not any(MARGIN * new < old for new, old in pairs):
            return None
        rtol, atol = (min(float(round_up(new)), old) for new, old in pairs)
        return rtol, atol

    def as_json(self) -> dict[str, Any]:
        def named(pair: Tolerances) -> dict[str, float]:
            return {"rtol": pair[0], "atol": pair[1]}

        _, test, compared_at = self.closest or (0, None, None)
        suggestion = self.suggestion()
        return {
            "file": self.file,
            "line": self.line,
            "calls": self.calls,
            "tolerances": [named(pair) for pair in sorted(self.tolerances)],
            "tolerance_used": self.tolerance_used,
            "required_atol": self.required_atol,
            "nonfinite_mismatches": self.nonfinite_mismatches,
            "warnings": {name: self.warnings[name] for name in WARNINGS if name in self.warnings},
            "functions": sorted(self.functions),
            "closest_test": test,
            "compared_at": compared_at,
            "failures": self.failures,
            "meant_to_fail": self.meant_to_fail,
            "unclear": self.unclear,
            "without_figures": self.without_figures,
            "likely_flaky": self.likely_flaky(),
            "suggested_tolerance": suggestion and named(suggestion),
        }


def loosest(pairs: list[Tolerances]) -> Tolerances:
    """Gives the largest rtol and the largest atol."""
    rtols, atols = zip(*pairs, strict=True)
    return max(rtols), max(atols)
