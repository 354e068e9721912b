"""Functions with a planted fault in their backward, and the outcome of a check as a word."""

import torch

from torchclose.testing import check_numeric_gradient


class _Altered(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, alter):
        ctx.alter = alter
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.alter(gradient), None


def altered(x, alter):
    """The identity, whose backward applies `alter`."""
    return _Altered.apply(x, alter)


def scaled(x, factor):
    return altered(x, lambda gradient: gradient * factor)


def outcome(fn, inputs, **options):
    try:
        check_numeric_gradient(fn, inputs, **options)
    except AssertionError as error:
        if not str(error).startswith("The gradient of "):
            raise
        return "blamed"
    except RuntimeError as error:
        if not str(error).startswith("torchclose: cannot tell"):
            raise
        return "refused"
    return "passed"
