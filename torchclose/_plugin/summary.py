"""The audit on one screen: totals, and the sites that need attention."""

import itertools
from collections.abc import Callable
from typing import Any

from .._core.comparison import round_up
from .._core.text import counted, printable
from .findings import Findings
from .sites import WARNINGS, Site, loosest

_SITES_SHOWN = 10
_TEST_WIDTH = 70


def _warned(name: str) -> Callable[[Site], bool]:
    return lambda site: name in site.warnings


_KINDS: dict[str, Callable[[Site], object]] = {
    "failed": lambda site: site.failures,
    "never checked": _warned("result_dropped"),
    "unclear": lambda site: site.unclear,
    "zeros would pass": _warned("zeros_would_pass"),
    "a constant would pass": _warned("constant_would_pass"),
    "compared with itself": _warned("compared_with_itself"),
    "nothing compared": _warned("nothing_compared"),
    "all NaN": _warned("all_nan"),
    "shapes only broadcast": _warned("shapes_broadcast"),
    "likely flaky": Site.likely_flaky,
    "very loose": Site.suggestion,
}


def _looseness(site: Site) -> tuple[float, ...]:
    return (-max(loosest(list(site.tolerances))), site.tolerance_used)


def _findings(site: Site) -> list[str]:
    """Words what is wrong with a site, the gravest first."""
    findings = []
    if site.failures:
        # It may have failed on something else, such as a shape or a bound on the whole tensor.
        is_needed = any(atol < site.required_atol for _, atol in site.tolerances)
        need = f", needs atol={round_up(site.required_atol)}" * is_needed
        findings.append(
            "failed" + (" on a NaN or an infinity" if site.nonfinite_mismatches else need)
        )
    if site.unclear:
        findings.append("not close; the audit cannot tell whether the test meant that")
    findings += [text for name, text in WARNINGS.items() if name in site.warnings]
    if site.likely_flaky():
        findings.append("likely flaky")
    if suggestion := site.suggestion():
        findings.append(
            f"very loose, would pass with rtol={suggestion[0]:g}, atol={suggestion[1]:g}"
        )
    return findings


def _span(values: tuple[float, ...]) -> str:
    low, high = min(values), max(values)
    return f"{low:g}" if low == high else f"{low:g}..{high:g}"


def _site_lines(site: Site) -> list[str]:
    """Words one site in two lines: what is wrong there, and then its figures and its test."""
    facts = counted(site.calls - site.meant_to_fail, "call")
    if site.tolerances:
        rtols, atols = map(_span, zip(*site.tolerances, strict=True))
        facts += f" with rtol={rtols}, atol={atols}"
    is_dropped_miss = site.tolerance_used > 1 and "result_dropped" in site.warnings
    has_missed = site.failures or site.unclear or is_dropped_miss
    if not has_missed and (site.tolerance_used or site.tolerances - {(0, 0)}):
        facts += f", {100 * site.tolerance_used:.3g}% used"
    warned = [site.warnings[name] for name in WARNINGS if name in site.warnings]
    is_about_closest = site.failures or site.unclear or site.likely_flaky() or not warned
    test = site.closest[1] if site.closest and is_about_closest else warned[0]
    test = printable(test.removeprefix(f"{site.file}::"))
    if len(test) > _TEST_WIDTH:
        test = f"...{test[3 - _TEST_WIDTH :]}"
    return [
        f"{printable(site.file)}:{site.line}: {'; '.join(_findings(site))}",
        f"    {facts}, in {test}",
    ]


def _audit_lines(findings: Findings) -> list[str]:
    """Words the totals, and then up to `_SITES_SHOWN` sites that need attention."""
    sites, not_measured = findings.sites(), findings.not_measured
    calls, meant = sum(x.calls for x in sites), sum(x.meant_to_fail for x in sites)
    totals = f"{counted(calls, 'comparison')} at {counted(len(sites), 'site')}"
    totals += f", {meant} of them meant to fail" * (meant > 0)
    if without_figures := sum(x.without_figures for x in sites):
        totals += f", {without_figures} without figures"
    totals += f"; {not_measured} more could not be measured" * (not_measured > 0)
    groups = {name: [x for x in sites if has(x)] for name, has in _KINDS.items()}
    groups["very loose"].sort(key=_looseness)
    counts = [f"{len(group)} {name}" for name, group in groups.items() if group]
    if not counts:
        is_complete = sites and not findings.crashed_tests
        which = "None of the measured ones" if not_measured else "None"
        return [f"{totals}. {which} needs attention." if is_complete else f"{totals}."]
    # In turns, so that many sites of one kind do not hide the others.
    in_turns = itertools.chain(*itertools.zip_longest(*groups.values()))
    flagged = list(dict.fromkeys(id(site) for site in in_turns if site))
    shown = {
        id(x): x for group in groups.values() for x in group if id(x) in flagged[:_SITES_SHOWN]
    }
    lines = [f"{totals}.", f"Sites: {', '.join(counts)}."]
    lines += [line for site in shown.values() for line in _site_lines(site)]
    if more := len(flagged) - len(shown):
        lines.append(f"and {more} more; --torchclose-audit-json=FILE lists every site")
    return lines


def show(findings: Findings, terminal: Any, take_over: bool, audit: bool) -> None:
    """Writes the summary of each flag that is on to pytest's terminal reporter."""
    if audit:
        terminal.section("torchclose audit")
        for line in _audit_lines(findings):
            terminal.write_line(line)
        if crashed := findings.crashed_tests:
            terminal.write_line(
                "The audit is incomplete: it lacks the comparisons of "
                f"{counted(len(crashed), 'test')} that crashed, such as {printable(crashed[0])}."
            )
    if take_over:
        terminal.write_line(f"torchclose took over {counted(findings.taken_over, 'comparison')}")
