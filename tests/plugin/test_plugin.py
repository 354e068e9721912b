"""What --torchclose adds to the report of a failed test, and what it leaves alone."""

import re

import pytest
from support.process import run_python
from support.suites import SUITE, names_in, run_suite

pytestmark = pytest.mark.slow

SOURCE = (SUITE / "failures.py").read_text()


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    files = "failures.py", "passes.py", "taken_over.py"
    return run_suite(tmp_path_factory.mktemp("suite"), "--torchclose", *files)[1]


@pytest.fixture(scope="module")
def sections(reports):
    """For each test that is to fail, the titles and texts that the plugin added."""
    title = re.compile(r"^-+ torchclose: (.*?) -+$", re.M)
    return {name: title.split(reports[name])[1:] for name in names_in("failures.py")}


def test_without_flags_nothing_is_imported(pytester):
    pytester.makepyfile("""
        import sys
        def test_it():
            assert "_torchclose_pytest" in sys.modules
            assert not {"torch", "torchclose"} & set(sys.modules)
    """)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1)
    assert "took over" not in result.stdout.str()


def test_an_old_pluggy_can_load_the_plugin():
    run_python("""
        import pytest
        new = pytest.hookimpl
        def as_in_pluggy_1_0(hookwrapper=False, optionalhook=False, tryfirst=False, trylast=False):
            return new(None, hookwrapper, optionalhook, tryfirst, trylast)
        pytest.hookimpl = as_in_pluggy_1_0
        del pytest.Config, pytest.Parser, pytest.CallInfo  # as in pytest 6
        import _torchclose_pytest
    """)


@pytest.mark.parametrize("path", ["test_it.py", "test_it.py/report", "other.json", "."])
def test_a_bad_path_for_the_report_is_refused_before_the_run(pytester, path):
    files = (
        pytester.makepyfile(test_it="def test_it(): pass"),
        pytester.makefile(".json", other="{}"),
    )
    result = pytester.runpytest_subprocess("--torchclose-audit-json", path)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert len(result.stderr.str().strip().splitlines()) == 1 and not result.stdout.str()
    assert [x.read_text() for x in files] == ["def test_it(): pass", "{}"]


def test_a_full_disk_loses_neither_the_run_nor_the_earlier_report(pytester):
    report = pytester.makefile(".json", audit='{"format_version": 1, "sites": []}')
    pytester.makepyfile("""
        import os
        def full(_):
            raise OSError(28, "No space left on device")
        def test_it():
            os.fsync = full
    """)
    result = pytester.runpytest_subprocess("--torchclose-audit-json=audit.json")
    result.assert_outcomes(passed=1)
    assert result.ret and result.stderr.str().strip().endswith(f"on device: '{report}'")
    assert report.read_text() == '{"format_version": 1, "sites": []}'


@pytest.mark.parametrize("test", names_in("passes.py") + names_in("taken_over.py"))
def test_the_suite_sees_pytorchs_behaviour(reports, test):
    assert {report for name, report in reports.items() if name.split("[")[0] == test} == {None}


@pytest.mark.parametrize("test", re.findall(r"test_shown_\w+", SOURCE))
def test_the_comparison_that_failed_is_explained(sections, test):
    _, text = sections[test]
    assert "(3, 4): actual 1234, expected 26" in text


@pytest.mark.parametrize("test", re.findall(r"test_silent_\w+", SOURCE))
def test_an_expected_false_is_not_shown(sections, test):
    assert sections[test] == []


def test_the_title_names_the_call(sections):
    line = SOURCE.splitlines().index("    assert torch.equal(bad, good)") + 1
    assert sections["test_shown_equal"][0] == f"torch.equal at failures.py:{line}"


def test_figures_are_given_once(sections):
    assert "Mismatched elements: 1 / 35" in sections["test_shown_allclose"][1]
    assert "Mismatched elements: 1 / 28" in sections["test_shown_masked_array"][1]
    assert "Mismatched elements" not in sections["test_shown_assert_close"][1]


@pytest.mark.parametrize(
    ("test", "cause"),
    [
        ("test_large_and_changed", "changed in place"),
        ("test_shapes", "torch.Size([5, 7]) != torch.Size([7])"),
        ("test_unreadable", "longdouble"),
    ],
)
def test_without_figures_the_cause_is_named(sections, test, cause):
    assert cause in sections[test][1] and "Mismatched" not in sections[test][1]
