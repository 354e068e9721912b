"""check_numeric_gradient."""

import pytest
import torch
import torch.nn.functional as F

from torchclose.testing import check_numeric_gradient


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
