"""The audit of a suite whose comments name the sites that it must find."""

import json
import re

import pytest
import torch
from support.suites import SUITE, run_suite

pytestmark = pytest.mark.slow

NAMES = {
    (file, number): found[1]
    for file in ("audited.py", "wrappers.py")
    for number, line in enumerate((SUITE / file).read_text().splitlines(), 1)
    if (found := re.search(r"# site: (\S+)", line))
}


def audit(folder, *arguments):
    printed, reports = run_suite(folder, "--torchclose-audit-json=a/b.json", *arguments)
    assert [name for name, failure in reports.items() if failure] == ["test_fails"], printed
    report = json.loads((folder / "a/b.json").read_text())
    assert report["format_version"] == 2
    sites = (site for site in report["sites"] if site["file"] != "passes.py")
    return printed, {NAMES[site["file"], site["line"]]: site for site in sites}, report


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return audit(tmp_path_factory.mktemp("suite"), "audited.py", "passes.py")


@pytest.fixture(scope="module")
def sites(alone):
    return alone[1]


def having(sites, key):
    return {name: site[key] for name, site in sites.items() if site[key]}


def test_sites_are_the_lines_of_the_tests(sites):
    assert sites.keys() == set(NAMES.values())
    assert sites["compiled"]["calls"] == 4


def test_a_site_through_wrappers(sites):
    assert sites["wrapped"] == {
        "file": "audited.py",
        "line": sites["wrapped"]["line"],
        "calls": 3,
        "tolerances": [{"rtol": 0, "atol": 1}],
        "tolerance_used": 0.5,
        "required_atol": 0.5,
        "nonfinite_mismatches": 0,
        "warnings": {},
        "functions": ["torch.testing.assert_close"],
        "closest_test": "audited.py::test_wrapped[0.5]",
        "compared_at": "wrappers.py:9",
        "failures": 0,
        "meant_to_fail": 0,
        "unclear": 0,
        "without_figures": 0,
        "likely_flaky": False,
        "suggested_tolerance": None,
    }


@pytest.mark.parametrize("function", [name for name in NAMES.values() if "." in name])
def test_each_function_is_measured_once(sites, function):
    site = sites[function]
    assert (site["functions"], site["calls"], site["tolerance_used"]) == ([function], 1, 0.125)


def test_what_was_meant_to_fail_is_set_apart(sites):
    meant = "negated", "raises", "mixed", "xfail", "before_failure", "gradient_bad"
    assert having(sites, "meant_to_fail") == dict.fromkeys(meant, 1)
    assert having(sites, "failures") == {"failure": 1}
    assert [sites[name]["tolerance_used"] for name in ("negated", "mixed", "failure")] == [
        0,
        0.25,
        3,
    ]


def test_warnings(sites):
    warned = {name: name for name in ("zeros_would_pass", "compared_with_itself", "all_nan")}
    warned |= dict.fromkeys(
        ("nothing_compared", "empty_tree", "meta", "empty_mask"), "nothing_compared"
    )
    found = having(sites, "warnings")
    zeros = {"zeros_would_pass", "fraction", "other_rule", "other_rule_again"}
    assert {name for name in found if "zeros_would_pass" in found[name]} == zeros
    assert found.keys() == warned.keys() | zeros
    assert all(found[name] == {warned[name]: "audited.py::test_vacuous"} for name in warned)


def test_only_a_passing_site_near_its_limit_is_flaky(sites):
    flaky = {"flaky", "other_rule", "other_rule_again", "l2_first", "baseline"}
    assert having(sites, "likely_flaky").keys() == flaky


def test_a_suggested_tolerance_leaves_a_tenfold_margin(sites):
    ((name, suggested),) = having(sites, "suggested_tolerance").items()
    one = torch.ones((), dtype=torch.float64)
    assert name == "loose"
    assert torch.allclose(one + 10 * 2**-14, one, **suggested)
    assert not torch.allclose(one + 11 * 2**-14, one, **suggested)


def test_our_keywords_are_followed(sites):
    found = {
        name: ([pair["atol"] for pair in sites[name]["tolerances"]], sites[name]["tolerance_used"])
        for name in ("mask", "atol_tensor", "bounded_l2", "fraction", "l2", "l2_first", "baseline")
    }
    assert found == {
        "mask": ([0.5], 0.5),
        "atol_tensor": ([0.125, 0.5], 0.5),
        "bounded_l2": ([2], 0),
        "fraction": ([0.5], 16),
        "l2": ([], 2**-9),
        "l2_first": ([0], 0.875),
        "baseline": ([], 0.875),
    }
    assert sites["l2"]["required_atol"] == sites["baseline"]["required_atol"] == 0


def test_a_gradient_check_is_one_comparison(sites):
    assert having(sites, "without_figures") == {"gradient": 1, "gradient_bad": 1}
    assert sites["gradient"]["calls"] == 1


def test_what_is_left_alone_is_counted_as_not_measured(alone):
    assert alone[2]["not_measured"] == 8  # two under vmap, a subclass, and five under the profiler


def test_the_terminal_shows_every_kind_on_one_screen(alone, sites):
    printed, _, report = alone
    assert "- torchclose:" not in printed and "took over" not in printed
    lines = printed.partition("torchclose audit")[2].partition("\n=")[0].splitlines()[1:]
    calls, meant = (sum(x[key] for x in report["sites"]) for key in ("calls", "meant_to_fail"))
    assert lines[0] == (
        f"{calls} comparisons at {len(report['sites'])} sites, {meant} of them meant to fail, "
        "2 without figures; 8 more could not be measured."
    )
    assert "4 nothing compared, 1 all NaN, 5 likely flaky, 1 very loose." in lines[1]
    warnings = "zeros would pass", "with itself", "nothing is compared", "NaN everywhere"
    for finding in (*warnings, "failed, needs atol=3", "likely flaky"):
        assert any(finding in line for line in lines[2:])
    assert lines[-3:-1] == [
        f"audited.py:{sites['loose']['line']}: very loose, "
        "would pass with rtol=0.000306, atol=0.000306",
        "    2 calls with rtol=0.25, atol=0.25, 0.0122% used, in test_loose[6.103515625e-05]",
    ]
    assert len(lines) < 25 and re.match(r"and \d+ more", lines[-1])


def test_workers_and_taking_over_give_the_same_sites(sites, tmp_path):
    quick = "not compiled and not rule_stands and not TestPyTorchs"
    printed, found, report = audit(tmp_path, "audited.py", "-n", "2", "--torchclose", "-k", quick)
    found["module"]["calls"] //= 2  # each worker imports the file
    assert found == {name: sites[name] for name in found} and len(found) == len(sites) - 5
    assert report["not_measured"] == 2
    assert re.search(r"-+ torchclose: torch.allclose at audited.py", printed)
    assert re.search(r"torchclose took over [1-9]\d+ comparisons", printed)
