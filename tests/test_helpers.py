"""assert_almost_equal, check_numeric_gradient, and NumPy arrays as people have them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from timing import MIB, extra_memory

from torchclose.testing import assert_almost_equal, assert_close, check_numeric_gradient


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def in_a_record(array):
    records = np.zeros(array.shape, dtype=[("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


FORMS = {
    "read-only": read_only,
    "negative strides": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "Fortran order": np.asfortranarray,
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "unaligned": in_a_record,
    "broadcast": lambda x: np.broadcast_to(x, x.shape),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", ["f2", "f4", "i8", "c16"])
@pytest.mark.parametrize("check", [assert_close, assert_almost_equal])
def test_arrays_in_any_form(check, dtype, form):
    clean = np.arange(12).reshape(3, 4).astype(dtype)
    check(FORMS[form](clean), clean)
    wrong = clean.copy()
    wrong[2, 1] = 77
    with pytest.raises(AssertionError, match=r"at index \(2, 1\)"):
        check(FORMS[form](wrong), clean)


def test_a_read_only_array_is_not_copied():
    array = read_only(np.ones(1 << 23))
    assert extra_memory(lambda: assert_almost_equal(array, array)) < 4 * MIB
    assert not array.flags.writeable


@pytest.mark.parametrize(
    ("dtypes", "close", "far"),
    [
        ((torch.float16, torch.float64), 100 + 1.05, 100 + 1.15),
        ((torch.float64, torch.float32), 100.0105, 100.0115),
        ((torch.float64, torch.float64), 100.0009, 100.0011),
        ((torch.int32, torch.int64), 100, 101),
        ((torch.bfloat16, torch.float32), 105, 106),
    ],
)
def test_default_tolerances_are_the_looser_dtypes(device, dtypes, close, far):
    reference = torch.tensor([100], dtype=dtypes[1], device=device)
    assert_almost_equal(torch.tensor([close], dtype=dtypes[0]), reference)
    with pytest.raises(AssertionError):
        assert_almost_equal(torch.tensor([far], dtype=dtypes[0]), reference)


def test_almost_equal_mixes_broadcasts_and_names(device):
    tensor = torch.ones(2, 3, device=device)
    assert_almost_equal(tensor, np.ones(3))
    assert_almost_equal(np.float64(0.1), 0.1, 0, 0)
    assert_almost_equal([0.1, 0.2], np.array([0.1, 0.2]), 0, 0)
    assert_almost_equal(tensor * np.nan, np.nan, equal_nan=True)
    with pytest.raises(
        AssertionError, match=r"(?s)gpu and cpu are not close.*\(0, 2\): gpu 1, cpu 5"
    ):
        assert_almost_equal(tensor, np.array([1, 1, 5]), names=("gpu", "cpu"))
    with pytest.raises(
        TypeError, match="`b` to be a tensor, a numeric array or a number, but got str"
    ):
        assert_almost_equal(tensor, "one")


class WrongSecondGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return x * y

    @staticmethod
    def backward(ctx, gradient):
        x, y = ctx.saved_tensors
        return gradient * y.conj(), gradient * x.conj() * 1.25


FUNCTIONS = {
    "matmul": lambda x, y: x @ y.T,
    "softmax": lambda x, y: (x * y).softmax(-1),
    "layer norm": lambda x, y: F.layer_norm(x, (6,), y[0], y[1]),
    "several outputs": lambda x, y: {"sum": (x + y).tanh().sum(), "rest": [x.sin(), y.argmax()]},
    "mean": lambda x, y: F.mse_loss(x, y),
    "dropout": lambda x, y: F.dropout(x, 0.5) * y,
    "in place": lambda x, y: x.mul_(2) + y,
    "masked": lambda x, y: x.masked_fill(y > 9, -torch.inf).tril() + 100,
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_right_gradients_pass(device, name, dtype):
    check_numeric_gradient(FUNCTIONS[name], list(torch.randn(2, 4, 6, dtype=dtype, device=device)))


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (torch.float16, 1),
        (torch.float32, 1),
        (torch.float32, 1e-6),
        (torch.float64, 1),
        (torch.complex64, 1),
    ],
)
def test_the_wrong_input_is_named(dtype, scale):
    with pytest.raises(AssertionError, match="The gradient of input 1 is wrong"):
        check_numeric_gradient(
            lambda x, y: WrongSecondGradient.apply(x, y) * scale,
            list(torch.randn(2, 3, 4, dtype=dtype)),
        )


def test_a_gradient_check_leaves_no_trace():
    layer, x = torch.nn.Linear(3, 2), torch.randn(5, 3).T.contiguous().T.requires_grad_()
    x.grad = torch.ones_like(x)
    before, state = x.detach().clone(), torch.get_rng_state()
    with torch.no_grad():
        check_numeric_gradient(lambda x, p: F.dropout(layer(x), p), [x, 0.5])
    assert torch.equal(x, before) and x._version == 0 and (x.grad == 1).all()
    assert layer.weight.grad is None and torch.equal(torch.get_rng_state(), state)


def test_the_default_step():
    for dtype, step in ((torch.float16, 2**-6), (torch.float32, 2**-9), (torch.float64, 2**-14)):
        seen = set()
        check_numeric_gradient(
            lambda x, seen=seen: seen.add(x.item()) or x, torch.ones(1, dtype=dtype)
        )
        assert seen == {1 - step, 1, 1 + step}


def test_a_gradient_check_that_could_check_nothing_is_refused():
    with pytest.raises(ValueError, match="floating-point tensor among `inputs`"):
        check_numeric_gradient(torch.neg, torch.arange(3))
    with pytest.raises(ValueError, match="`fn` to return a floating-point tensor"):
        check_numeric_gradient(torch.argmax, torch.ones(3))
