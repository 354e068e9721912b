"""How often the host waits for a device, and how many bytes come back."""

import math
from types import SimpleNamespace

import pytest
import torch
from support.outcomes import message
from support.strict import only_with_kernels, only_without_kernels, traffic

import torchclose
from torchclose._core import accuracy
from torchclose.testing import assert_almost_equal, assert_close, check_numeric_gradient
from torchclose.testing._readings import read

SHAPE = (768, 1024)
BYTES = 4 * math.prod(SHAPE)


def pair():
    expected = torch.randn(SHAPE)
    return (expected * (1 + 1e-7)).to("strict"), expected.to("strict")


def assert_within(counts, waits, size):
    assert counts.waits <= waits and counts.bytes_to_host <= size, (
        f"{counts.waits} waits and {counts.bytes_to_host} B:\n{counts}"
    )


PASSES = {
    "plain": lambda a, b: assert_close(a, b),
    "mask": lambda a, b: assert_close(a, b, mask=b > 0),
    "mask on the host": lambda a, b: assert_close(
        a, b, mask=torch.rand(SHAPE) < 0.5, check_device=False
    ),
    "tensor atol": lambda a, b: assert_close(a, b, rtol=0, atol=b.abs()),
    "baseline": lambda a, b: assert_close(a, b, baseline=a),
    "relative L2": lambda a, b: assert_close(a, b, max_relative_l2=0.01),
    "mismatch fraction": lambda a, b: assert_close(a, b, max_mismatch_fraction=0.01),
    "expected on the host": lambda a, b: assert_close(
        b * 0, torch.zeros(SHAPE), check_device=False
    ),
    "actual on the host": lambda a, b: assert_close(torch.zeros(SHAPE), b * 0, check_device=False),
    "almost equal": lambda a, b: assert_almost_equal(a, b),
}


@only_with_kernels
@pytest.mark.parametrize("call", PASSES)
def test_a_pass_waits_once(strict, call):
    a, b = pair()
    with traffic() as counts:
        PASSES[call](a, b)
    assert_within(counts, 1, 200_000 if call in ("baseline", "relative L2") else 200)


@only_with_kernels
@pytest.mark.parametrize(
    "name", ["", "mask", "baseline", "max_relative_l2", "max_mismatch_fraction"]
)
def test_a_passing_tree_waits_once(strict, name):
    tree = {f"layer{i}": [torch.rand(i + 1, 3).to("strict"), i] for i in range(40)}
    values = {"mask": torch.ones(3, dtype=torch.bool, device="strict"), "baseline": tree}
    with traffic() as counts:
        assert_close(tree, tree, **({name: values.get(name, 0.01)} if name else {}))
    assert counts.waits == 1, str(counts)
    with traffic() as counts:
        for leaf, _ in tree.values():
            assert_close(leaf, leaf)
    assert counts.waits == 40


@only_with_kernels
def test_measuring_accuracy_waits_only_to_read(strict):
    x, number = torch.rand(SHAPE, device="strict"), torch.tensor(1.0)
    with traffic() as counts:
        measured = SimpleNamespace(
            masked=accuracy.measure(x, number, x, mask=number > 0), bare=accuracy.measure(number, x)
        )
        assert counts.waits == counts.bytes_to_device == 0, str(counts)
        read([measured])
    assert counts.waits == 1, str(counts)


@only_without_kernels
def test_without_a_kernel_the_search_for_a_fill_copies_only_a_sample(strict, monkeypatch):
    monkeypatch.setattr("torchclose._core.fold.PIECE_ELEMENTS", 100_000)
    a, b = pair()
    with traffic() as counts:
        accuracy.accuracy_of(a, b)
    assert counts.bytes_to_host == 2 * (BYTES + 4 * 1024)


@only_with_kernels
@pytest.mark.parametrize("where", ["strict", "cpu"])
def test_a_failure_brings_back_only_small_results(strict, where):
    a, b = pair()
    a[64:128, 128:192] = 0
    b = b.to(where)
    with traffic() as counts:
        assert "64:128, 128:192" in message(a, b, check_device=False)
    assert_within(counts, 10, 50_000)


@only_without_kernels
@pytest.mark.parametrize("call", ["plain", "relative L2", "baseline"])
def test_without_a_kernel_each_fold_copies_its_operands_once(strict, call):
    a, b = pair()
    with traffic() as counts:
        PASSES[call](a, b)
    copies = 3 if call == "baseline" else 2
    # The operator's verdict goes to the device, and comes back.
    assert_within(counts, copies + 2 * (call == "plain"), copies * BYTES + 8)


@only_without_kernels
def test_without_a_kernel_a_failure_of_any_size_gets_the_whole_diagnosis(strict, monkeypatch):
    a, b = pair()
    a[64:128, 128:192] *= 2
    on_the_cpu = message(a.cpu(), b.cpu())
    monkeypatch.setattr("torchclose._core.fold.PIECE_ELEMENTS", 100_000)
    with traffic() as counts:
        assert message(a, b) == on_the_cpu
    assert counts.largest_copy <= 4 * 100_000
    assert_within(counts, 200, 10 * BYTES)


@only_with_kernels
@pytest.mark.parametrize("output_on", ["strict", "cpu"])
def test_the_fast_gradient_check_leaves_its_input_on_the_device(strict, output_on):
    x = torch.randn(SHAPE).to("strict")
    with traffic() as counts:
        check_numeric_gradient(lambda x: x.sin().sum(0).to(output_on), [x], fast_mode=True)
    assert_within(counts, 500, BYTES // 2)


@only_with_kernels
def test_a_port_on_the_device_stays_there(strict):
    def model():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(16, 512), torch.nn.GELU()).to("strict")

    port, reference, x = model().half(), model(), torch.randn(2048, 16).to("strict")
    with traffic() as counts:
        assert torchclose.compare_modules(port, reference, [x])
    assert_within(counts, 60, 2048 * 512)
