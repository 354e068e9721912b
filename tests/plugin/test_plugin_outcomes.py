"""What the audit makes of a comparison that did not pass, and that no finding gets lost."""

import json
import re

import pytest
from support.suites import SUITE, run_suite

pytestmark = pytest.mark.slow


def outcomes_of(site):
    found = {
        "dropped": "result_dropped" in site["warnings"],
        "broadcast": "shapes_broadcast" in site["warnings"],
        "nothing": "nothing_compared" in site["warnings"],
        "meant": site["meant_to_fail"],
        "failed": site["failures"],
        "unclear": site["unclear"],
    }
    return [name for name, holds in found.items() if holds]


def test_each_comparison_gets_its_outcome(tmp_path):
    printed, _ = run_suite(tmp_path, "--torchclose-audit-json=audit.json", "outcomes.py")
    sites = json.loads((tmp_path / "audit.json").read_text())["sites"]
    assert {site["line"]: outcomes_of(site) for site in sites if outcomes_of(site)} == {
        number: [found[1]]
        for number, line in enumerate((SUITE / "outcomes.py").read_text().splitlines(), 1)
        if (found := re.search(r"# outcome: (\w+)", line))
    }
    for finding in ("never checks", "cannot tell whether", "only by broadcasting"):
        assert finding in printed


def test_what_would_pass_in_place_of_the_result(tmp_path):
    _, reports = run_suite(tmp_path, "--torchclose-audit-json=audit.json", "stand_ins.py")
    assert not any(reports.values())
    sites = json.loads((tmp_path / "audit.json").read_text())["sites"]
    assert {site["line"]: list(site["warnings"]) for site in sites if site["warnings"]} == {
        number: [found[1]]
        for number, line in enumerate((SUITE / "stand_ins.py").read_text().splitlines(), 1)
        if (found := re.search(r"# warning: (\w+)", line))
    }
    of_zeros = [x for x in sites if x["closest_test"].endswith("test_a_result_of_zeros")]
    assert {x["suggested_tolerance"] for x in of_zeros} == {None}


def test_torch_is_the_suites_to_import_and_a_crash_loses_only_its_own_test(pytester):
    pytester.makeconftest("""
        import sys
        from numpy.testing import assert_allclose
        assert "torch" not in sys.modules
    """)
    pytester.makepyfile(
        test_it="""
        import os
        import conftest

        def test_zeros_would_pass():
            from torchclose.testing import assert_close
            assert_close([0.0], [1e-8])
            conftest.assert_allclose(1.0, 1.0)

        def test_crash():
            os._exit(1)
    """
    )
    flags = "-n1", "--max-worker-restart=0", "--torchclose-audit-json=audit.json"
    result = pytester.runpytest_subprocess(*flags)
    result.assert_outcomes(passed=1, failed=1)
    report = json.loads((pytester.path / "audit.json").read_text())
    warned = {x["line"]: list(x["warnings"]) for x in report["sites"]}
    assert warned == {6: ["zeros_would_pass"], 7: []}
    assert report["crashed_tests"] == ["test_it.py::test_crash"]
    assert "The audit is incomplete" in result.stdout.str()
