"""The pytest flags, on small suites in processes of their own."""

import json

import pytest

SUITE = """
import pytest, torch
from torch import allclose
from torch.testing import assert_close
from conftest import imported_early

def test_by_name():
    assert_close(torch.ones(3) + 0.25, torch.ones(3), rtol=0, atol=0.5)
    assert allclose(torch.ones(3), torch.ones(3) + 0.75, 0, 1) is True

@pytest.mark.parametrize("atol", [1.0, 2.0])
def test_nested(atol):
    imported_early(*({"a": torch.full((2,), x), "n": 8.0} for x in (9.0, 9.125)), rtol=0, atol=atol)

def test_softmax():
    probabilities = torch.zeros(400_000).softmax(0)
    torch.testing.assert_close(probabilities, probabilities)

def test_zero_reference():
    torch.testing.assert_close(torch.zeros(2), torch.zeros(2))

def test_fails():
    torch.testing.assert_close(torch.zeros(9, 9), torch.ones(9, 9), rtol=0, atol=0.5)
"""


@pytest.fixture
def suite(pytester):
    pytester.makeconftest("from torch.testing import assert_close as imported_early")
    pytester.makepyfile(test_suite=SUITE)
    return pytester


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


@pytest.mark.parametrize("workers", [[], ["-n", "2"]], ids=["alone", "xdist"])
def test_taking_over_with_an_audit(suite, workers):
    result = suite.runpytest_subprocess(
        "--torchclose", "--torchclose-audit-json=out/a.json", *workers
    )
    result.assert_outcomes(passed=5, failed=1)
    result.stdout.fnmatch_lines(
        [
            "*Worst elements:",
            "test_suite.py:16 * 1 * 1.3e-06 * 1e-05 * 0% * 0  WARNING: all zeros would pass",
            "test_suite.py:22 * 200% * 1",
            "test_suite.py:12 * 2 * 0 * 1..2 * 12.5% * 0.125",
            "torchclose took over 7 comparisons",
        ]
    )
    report = json.loads((suite.path / "out/a.json").read_text())
    assert report["format_version"] == 1
    assert [site["line"] for site in report["sites"]] == [16, 22, 8, 7, 12, 19]
    assert report["sites"][3] == {
        "file": "test_suite.py",
        "line": 7,
        "calls": 1,
        "tolerances": [{"rtol": 0, "atol": 0.5}],
        "tolerance_used": 0.5,
        "required_atol": 0.25,
        "nonfinite_mismatches": 0,
        "zeros_would_pass": False,
    }


def test_an_audit_changes_no_outcome(pytester):
    pytester.makepyfile("""
        import torch, torchclose
        from torchclose.testing import assert_close
        def test_pytorchs_wrong_verdict_stands():
            a, b = torch.tensor([256.0]).bfloat16(), torch.tensor([-0.75]).bfloat16()
            assert torch.allclose(a, b, 0, 256.5)
            torch.testing.assert_close(a, b, rtol=0, atol=256.5)
            assert_close(a, a)
            assert torch.autograd.gradcheck(torch.sin, torch.ones(2).double().requires_grad_())
        def test_fails():
            torch.testing.assert_close(torch.zeros(2), torch.ones(2))
    """)
    result = pytester.runpytest_subprocess("--torchclose-audit")
    result.assert_outcomes(passed=1, failed=1)
    sites = [line.split()[0].split(":")[1] for line in result.outlines if "%  " in line]
    assert sorted(sites) == ["10", "5", "6", "7"]
    assert "Worst elements" not in result.stdout.str() and "took over" not in result.stdout.str()


def test_what_is_taken_over_still_behaves_as_pytorch(pytester):
    pytester.makepyfile("""
        import pytest, torch
        from torch.jit._script import script
        one = torch.ones(2)
        OUR_KEYWORDS = dict(
            symmetric=True, max_mismatch_fraction=0.5, dims=["x"], mask=one > 0, baseline=one,
            baseline_factor=2.0, max_relative_l2=0.5,
        )

        def test_our_rule_decides():
            a, b = torch.tensor([256.0, -0.75]).bfloat16()
            assert not a.allclose(b, 0, 256.5)

        def test_errors():
            with pytest.raises(RuntimeError, match="Float did not match Double"):
                torch.allclose(one, one.double())
            with pytest.raises(RuntimeError, match="rtol must be greater than or equal to zero"):
                torch.allclose(one, one, rtol=-1)
            with pytest.raises(RuntimeError, match="The size of tensor a"):
                torch.allclose(one, torch.ones(3))
            with pytest.raises(TypeError, match="must be Tensor"):
                torch.allclose(one, 1.0)
            for name in OUR_KEYWORDS:
                with pytest.raises(TypeError, match="unexpected keyword"):
                    torch.testing.assert_close(one, one, **{name: OUR_KEYWORDS[name]})
            with pytest.raises(RuntimeError, match="unexpected exception"):
                torch.testing.assert_close(one, one, rtol=0, atol=one)
            with pytest.raises(RuntimeError, match="unexpected exception"):
                torch.testing.assert_close(one, one, rtol=-1, atol=0)

        def branch(a, b):
            return a + 1 if torch.allclose(a, b) else a - 1

        @pytest.mark.parametrize("wrap", [script, torch.compile(backend="aot_eager")])
        def test_compiled(wrap):
            assert wrap(branch)(one, one).tolist() == [2, 2]
            assert wrap(branch)(one, -one).tolist() == [0, 0]

        def test_assert_close_under_compile():
            @torch.compile(backend="aot_eager")
            def checked(a, b):
                torch.testing.assert_close(a + 1, b)
                return a * 3
            assert checked(one, one + 1).tolist() == [3, 3]
            with pytest.raises(AssertionError, match="not close"):
                checked(one, one)
    """)
    result = pytester.runpytest_subprocess("--torchclose", "--torchclose-audit-json=a.json")
    result.assert_outcomes(passed=5)
    sites = json.loads((pytester.path / "a.json").read_text())["sites"]
    assert all(site["file"].startswith("test_what") for site in sites)
    source = (pytester.path / sites[0]["file"]).read_text().splitlines()
    lines = {source[site["line"] - 1].strip() for site in sites}
    assert "assert wrap(branch)(one, one).tolist() == [2, 2]" in lines
    assert not any("OUR_KEYWORDS" in line for line in lines)


def test_the_audit_follows_our_own_keywords(pytester):
    pytester.makepyfile("""
        import torch
        from torchclose.testing import assert_close
        one, off = torch.ones(4), torch.tensor([1.25, 1, 1, 9])
        some, atol = off < 2, torch.tensor([0.5, 0.125, 0.25, 99])
        def test_it():
            assert_close(off, one, rtol=0, atol=0.5, mask=some)
            assert_close(off, one, rtol=0, atol=atol, mask=some)
            assert_close(one, one, rtol=0, atol=2, max_relative_l2=0.1)
            assert_close(one, one, rtol=0, atol=0, max_mismatch_fraction=1)
            assert_close(one * 1.01, one, max_relative_l2=0.1)
            assert_close(one * 1.01, one, baseline=one * 1.01)
    """)
    pytester.runpytest_subprocess("--torchclose-audit-json=a.json").assert_outcomes(passed=1)
    sites = json.loads((pytester.path / "a.json").read_text())["sites"]
    found = {
        site["line"]: (
            [pair["atol"] for pair in site["tolerances"]],
            site["tolerance_used"],
            site["zeros_would_pass"],
        )
        for site in sites
    }
    assert found == {
        6: ([0.5], 0.5, False),
        7: ([0.125, 0.5], 0.5, False),
        8: ([2], 0, False),
        9: ([0], 0, True),
    }
