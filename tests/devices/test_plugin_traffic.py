"""The pytest flags on a device. The suite runs in this process, where the device is."""

import pytest
from support.strict import only_with_kernels, only_without_kernels

from torchclose._torch import host

FAILING_SUITE = """
import torch

def test_it():
    x = torch.rand(64, 64).to("strict") + 1
    torch.testing.assert_close(x * 1, x)
    assert torch.allclose(x * 2, x)
"""
SUITE = """
import torch
from support.strict import traffic

def test_it(found):
    def count(name, check, *operands, **options):
        with traffic() as found[name]:
            check(*operands, **options)

    x = torch.rand(512, 512).to("strict")
    count("tensor", torch.testing.assert_close, x, x.clone())
    count("20 leaves", torch.testing.assert_close, list(x[:20]), list(x[:20].clone()))
    count("0-d on the host", torch.allclose, x * 0, torch.tensor(0.0))
    assert not torch.allclose(x, x + 1)
"""


@pytest.fixture
def waits_under(tmp_path, request):
    counts = {}

    class Sharing:
        @pytest.fixture
        def found(self):
            return counts

    def waits_under(flag):
        suite = tmp_path / f"test_{abs(hash(request.node.nodeid))}.py"
        suite.write_text(SUITE)
        assert pytest.main([flag, "-p", "no:cacheprovider", str(suite)], plugins=[Sharing()]) == 0
        assert max(each.bytes_to_host for each in counts.values()) < 10_000
        return [each.waits for each in counts.values()]

    return waits_under


@only_with_kernels
def test_a_comparison_that_is_taken_over_waits_once(strict, waits_under):
    assert waits_under("--torchclose") == [1, 1, 1]


@only_with_kernels
def test_the_audit_adds_one_wait_to_each_comparison(strict, waits_under):
    assert waits_under("--torchclose-audit") == [2, 21, 2]


@only_without_kernels
def test_the_audit_adds_no_wait_on_a_device_without_a_kernel(strict, waits_under):
    assert waits_under("--torchclose-audit") == [1, 20, 1]


@only_without_kernels
def test_a_device_without_a_kernel_is_served_through_the_host(strict, tmp_path, request, capsys):
    suite = tmp_path / f"test_{abs(hash(request.node.nodeid))}.py"
    suite.write_text(FAILING_SUITE)
    host._warn_once.cache_clear()
    assert (
        pytest.main(["--torchclose", "-Werror::UserWarning", "-pno:cacheprovider", str(suite)]) == 1
    )
    printed = capsys.readouterr().out
    assert "actual is 2 times expected" in printed and "took over 2 comparisons" in printed
