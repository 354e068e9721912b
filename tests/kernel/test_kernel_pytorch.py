"""check_kernel on PyTorch's own functions, each against a formula."""

import math

import pytest
import torch
import torch.nn.functional as F

from torchclose.testing import check_kernel

X, ROW, LABELS, IMAGE, HEADS = (12, 40), (40,), "labels", (2, 4, 8, 8), (2, 2, 12, 16)


def normalized(x, dims):
    centred = x - x.mean(dims, keepdim=True)
    return centred * (centred.square().mean(dims, keepdim=True) + 1e-5).rsqrt()


def log_softmax(x):
    shifted = x - x.amax(-1, keepdim=True).detach()
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


def attention(q, k, v, bias=0):
    return (q @ k.mT / 4 + bias).softmax(-1) @ v


def causal(q, k, v):
    return attention(q, k, v, q.new_full((12, 12), -math.inf).triu(1))


def convolution(x, w):
    return (w.flatten(1) @ F.unfold(x, 3)).unflatten(-1, (6, 6))


def windows(x):
    return x.unflatten(3, (4, 2)).unflatten(2, (4, 2)).transpose(3, 4).flatten(-2)


FUNCTIONS = {
    "softmax": (lambda x: x.softmax(-1), lambda x: log_softmax(x).exp(), X),
    "log_softmax": (lambda x: x.log_softmax(-1), log_softmax, X),
    "logsumexp": (lambda x: x.logsumexp(-1), lambda x: (x - log_softmax(x)).mean(-1), X),
    "layer_norm": (
        lambda x, w, b: F.layer_norm(x, ROW, w, b),
        lambda x, w, b: normalized(x, -1) * w + b,
        *(X, ROW, ROW),
    ),
    "rms_norm": (
        lambda x, w: F.rms_norm(x, ROW, w, 1e-5),
        lambda x, w: (x.float() * (x.float().square().mean(-1, True) + 1e-5).rsqrt()).to(x) * w,
        *(X, ROW),
    ),
    "group_norm": (lambda x: F.group_norm(x, 1), lambda x: normalized(x, (1, 2, 3)), IMAGE),
    "batch_norm": (
        lambda x: F.batch_norm(x, None, None, training=True),
        lambda x: normalized(x, (0, 2, 3)),
        IMAGE,
    ),
    "gelu": (F.gelu, lambda x: x / 2 * (1 + (x / 2**0.5).erf()), X),
    "silu": (F.silu, lambda x: x * x.sigmoid(), X),
    "mish": (F.mish, lambda x: x * F.softplus(x).tanh(), X),
    "elu": (F.elu, lambda x: x.where(x > 0, x.clamp(max=0).expm1()), X),
    "leaky_relu": (F.leaky_relu, lambda x: x.where(x > 0, x * 0.01), X),
    "softplus": (F.softplus, lambda x: x.exp().log1p(), X),
    "logsigmoid": (F.logsigmoid, lambda x: x.sigmoid().log(), X),
    "sigmoid": (torch.sigmoid, lambda x: 1 / (1 + (-x).exp()), X),
    "tanh": (torch.tanh, lambda x: 2 * (2 * x).sigmoid() - 1, X),
    "glu": (F.glu, lambda x: x[:, :20] * x[:, 20:].sigmoid(), X),
    "linear": (F.linear, lambda x, w, b: x @ w.T + b, X, (24, 40), (24,)),
    "matmul": (torch.matmul, lambda a, b: (a[..., None] * b).sum(1), X, (40, 24)),
    "addcmul": (torch.addcmul, lambda a, b, c: a + b * c, X, X, ROW),
    "lerp": (lambda a, b: a.lerp(b, 0.3), lambda a, b: a + 0.3 * (b - a), X, X),
    "attention": (F.scaled_dot_product_attention, attention, HEADS, HEADS, HEADS),
    "causal attention": (
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=True),
        causal,
        *(HEADS, HEADS, HEADS),
    ),
    "conv2d": (F.conv2d, convolution, IMAGE, (5, 4, 3, 3)),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 2), lambda x: windows(x).mean(-1), IMAGE),
    "max_pool2d": (lambda x: F.max_pool2d(x, 2), lambda x: windows(x).max(-1)[0], IMAGE),
    "cross_entropy": (
        F.cross_entropy,
        lambda x, labels: -log_softmax(x).gather(1, labels[:, None]).mean(),
        *(X, LABELS),
    ),
    "mse_loss": (F.mse_loss, lambda a, b: (a - b).square().mean(), X, X),
    "embedding": (F.embedding, lambda labels, w: w[labels], LABELS, (40, 8)),
    "var": (lambda x: x.var(1), lambda x: (x - x.mean(1, True)).square().sum(1) / 39, X),
    "norm": (lambda x: x.norm(dim=1), lambda x: x.square().sum(1).sqrt(), X),
    "mean": (torch.mean, lambda x: x.sum() / x.numel(), X),
    "cumsum": (lambda x: x.cumsum(1), lambda x: x @ x.new_ones(40, 40).triu(), X),
    "dropout": (F.dropout, lambda x: x * F.dropout(torch.ones_like(x)), X),
}


def check(name, dtype, seed, device="cpu", **options):
    torch.manual_seed(seed)
    kernel, reference, *shapes = FUNCTIONS[name]
    args = [
        torch.randint(40, (12,), device=device)
        if shape == LABELS
        else torch.randn(shape).to(device, dtype).requires_grad_()
        for shape in shapes
    ]
    check_kernel(kernel, reference, args, **options)


DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_in_one_dtype(name):
    check(name, DTYPES[list(FUNCTIONS).index(name) % 3], 0)


@pytest.mark.parametrize("name", ["rms_norm", "cross_entropy", "glu"])
def test_on_a_device(name, device):
    for dtype in (torch.float16, torch.float32):
        check(name, dtype, 1, device)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_in_each_dtype_over_five_seeds(name, dtype):
    for seed in range(5):
        check(name, dtype, seed)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_attention_that_is_long_enough_to_be_tiled(dtype):
    def reference(q, k, v):
        return ((q.float() @ k.float().mT / 8).softmax(-1) @ v.float()).to(dtype)

    args = [torch.randn(1, 4, 256, 64).to(dtype).requires_grad_() for _ in range(3)]
    check_kernel(F.scaled_dot_product_attention, reference, args, skip=("layouts", "memory"))
