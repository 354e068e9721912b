"""Devices without a kernel. PyTorch's lazy device, which is in every build, stands in for them."""

import math
import warnings

import pytest
import torch
import torch._lazy.ts_backend
from support.outcomes import message, outcome

import torchclose
from torchclose._core import devices
from torchclose._core.comparison import read_statistics
from torchclose._core.library import BUILD
from torchclose._torch import host
from torchclose.testing import assert_almost_equal, assert_close

pytestmark = pytest.mark.filterwarnings("ignore:torchclose has no kernel")


@pytest.fixture(scope="module", autouse=True)
def _lazy_device():
    torch._lazy.ts_backend.init()


@pytest.fixture
def copies(monkeypatch):
    """The sizes of what is copied to the host, in pieces of at most 16 elements."""
    sizes, to_host = [], torch.Tensor.cpu
    monkeypatch.setattr("torchclose._core.fold.PIECE_ELEMENTS", 16)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: sizes.append(x.numel()) or to_host(x))
    return sizes


def pair():
    expected = torch.rand(3, 4, 7) + 1
    actual = expected.clone()
    actual[0, 1, 2], actual[1, 3, 6], actual[2, 2, 5] = 0.5, 9, math.inf
    return actual, expected


def test_the_operators(copies):
    actual, expected = pair()
    mask = torch.arange(4)[:, None] != 2
    a, b, on_device = (x.to("lazy") for x in (actual, expected, mask))
    assert torchclose.allclose(b, b) and not torchclose.allclose(a, b)
    verdicts = torchclose.isclose(a, b[0], atol=0.25)
    assert verdicts.device == a.device
    assert torch.equal(verdicts.to("cpu"), torch.isclose(actual, expected[0], atol=0.25))
    found = torchclose.compare(a, b, mask=on_device)
    assert (found.numel, found.mismatches, found.worst_index) == (63, 2, (1, 3, 6))
    error = (actual - expected).masked_select(mask).norm() / expected.masked_select(mask).norm()
    assert found.relative_l2 == pytest.approx(error.item())
    assert torchclose.compare(a[:0], b[:0]).numel == 0
    assert 0 < max(copies) <= 16
    with pytest.raises(RuntimeError, match="to broadcast"):
        torchclose.allclose(a, b[:2])
    with pytest.raises(RuntimeError, match="`b` on lazy"):
        torchclose.allclose(a, expected)


def test_a_large_failure_keeps_pytorchs_lines(copies):
    actual, expected = pair()
    a, b = actual.to("lazy"), expected.to("lazy")
    assert_close({"x": b}, {"x": b})
    assert_close(b, b, baseline=b)
    assert_almost_equal(b, expected.numpy())
    assert message(a, b).startswith(outcome(torch.testing.assert_close, actual, expected)[1])
    assert "3 / 84" in outcome(assert_almost_equal, a, b)[1]
    assert 0 < max(copies) <= 16


def test_a_small_failure_gets_the_whole_message():
    actual, expected = pair()
    assert message(actual.to("lazy"), expected.to("lazy")) == message(actual, expected)


def test_there_is_one_warning():
    host._warn_once.cache_clear()
    a = torch.ones(3).to("lazy")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(a, a)
        assert_close([a, a], [a, a])
        torchclose.compare(a, a)
    (warning,) = caught
    assert "no kernel for this lazy device" in str(warning.message)
    assert "fast path" in str(warning.message)


@pytest.mark.skipif(
    torch.cuda.is_available() or not BUILD.CUDA_ARCHITECTURES, reason="needs kernels and no GPU"
)
def test_the_cuda_kernels_hand_over_to_the_host_where_they_cannot_run():
    """With no driver they run nowhere, so tensors on the CPU can stand in for a card's."""
    actual, expected = pair()

    def as_on_cuda(name):
        cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
        return getattr(torch.ops.torchclose, name).default.redispatch(cuda, actual, expected)

    assert "driver" in torch.ops.torchclose._why_on_host(torch.device("cpu"))
    assert as_on_cuda("allclose").item() is False
    assert torch.equal(as_on_cuda("isclose"), torch.isclose(actual, expected))
    assert read_statistics(*as_on_cuda("compare"), actual, expected).mismatches == 3


@pytest.mark.parametrize(
    ("built_for", "hip", "of_cuda", "cause"),
    [
        ("9.0", None, "", None),
        ("9.0", None, "no kernel image", "is for 9.0, and CUDA says: no kernel image"),
        ("", None, "", "CPU-only"),
        ("9.0", "7.0", "", "NVIDIA"),
    ],
)
def test_why_a_card_has_no_kernel(built_for, hip, of_cuda, cause, monkeypatch):
    monkeypatch.setattr(BUILD, "CUDA_ARCHITECTURES", built_for)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.ops.torchclose, "_why_on_host", lambda _: of_cuda, raising=False)
    found = devices.why_no_kernel.__wrapped__(torch.device("cuda", 0))
    assert found is None if cause is None else cause in found
