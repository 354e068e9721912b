"""Every test passes under --torchclose."""

import pytest
import torch
from conftest import imported_early
from torch.jit._script import script

one = torch.ones(2)
OUR_KEYWORDS = {
    "symmetric": True,
    "max_mismatch_fraction": 0.5,
    "dims": ["x"],
    "mask": one > 0,
    "baseline": one,
    "baseline_factor": 2.0,
    "max_relative_l2": 0.5,
}


def test_our_rule_decides():
    a, b = torch.tensor([256.0, -0.75]).bfloat16()
    assert not a.allclose(b, 0, 256.5)
    with pytest.raises(AssertionError, match="not close"):
        imported_early(a, b, rtol=0, atol=256.5)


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
