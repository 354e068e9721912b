"""A small operator test suite as kernel authors write them. It knows nothing of torchclose."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

pytestmark = [
    pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str),
    pytest.mark.parametrize("shape", [(7, 64), (512, 1024), (2048, 4096), (8192, 4096)], ids=str),
]


@pytest.fixture
def x(shape: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
    torch.manual_seed(0)
    return torch.rand(shape).mul_(4).sub_(2).to(dtype)


def test_silu(x: torch.Tensor) -> None:
    assert_close(F.silu(x), x * x.sigmoid())


def test_softmax(x: torch.Tensor) -> None:
    powers = x.float().exp()
    assert_close(x.softmax(-1), powers.div_(powers.sum(-1, keepdim=True)).to(x.dtype))


def test_rms_norm(x: torch.Tensor) -> None:
    scale = x.float().square().mean(-1, keepdim=True).add(1e-6).rsqrt()
    assert_close(F.rms_norm(x, x.shape[-1:], eps=1e-6), (x * scale).to(x.dtype))


def test_residual_add(x: torch.Tensor) -> None:
    assert torch.allclose(torch.add(x, x[0], alpha=2), x + 2 * x[0], rtol=1e-2, atol=1e-3)


def test_low_rank_linear(x: torch.Tensor) -> None:
    left, weight = x[:, :16], x[:4].T.repeat(1, 4)
    expected = (left.float() @ weight.float().T).to(x.dtype)
    assert_close(F.linear(left, weight), expected, rtol=2e-2, atol=1e-3)
