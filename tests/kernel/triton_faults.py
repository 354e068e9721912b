"""Three Triton kernels with planted faults, under the interpreter. Prints the outcomes as JSON.

It needs a process of its own, since Triton chooses the interpreter when it is imported.
"""

import json
import os
import sys
from functools import partial

os.environ["TRITON_INTERPRET"] = "1"

import torch
import triton
import triton.language as tl
from support.kernels import failed_checks


@triton.jit
def softmax_kernel(x, out, row_stride, n, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside = columns < n
    if FAULT == "unmasked maximum":
        values = tl.load(x + row * row_stride + columns).to(tl.float32)
        values = values * inside + tl.where(inside, 0.0, -float("inf"))
    else:
        other = 0.0 if FAULT == "pads with zeros" else -float("inf")
        values = tl.load(x + row * row_stride + columns, inside, other).to(tl.float32)
    powers = tl.exp(values if FAULT == "keeps the maximum" else values - tl.max(values))
    result = powers / tl.sum(powers)
    tl.store(out + row * n + columns, result, inside | (FAULT == "unmasked store"))
    if FAULT == "scratches its input":
        tl.store(x + row * row_stride + columns, powers, inside)


def softmax(x, fault):
    if fault != "ignores the inner stride" and x.stride(1) != 1:
        raise ValueError("the rows must be dense")
    out, (rows, n) = x.new_empty(x.shape), x.shape
    stride = n if fault == "ignores the row stride" else x.stride(0)
    if fault == "ignores the offset":
        x = x.as_strided(x.shape, x.stride(), 0)
    if fault == "mishandles expansion":
        stride = stride or n
    softmax_kernel[(rows - (fault == "short grid"),)](x, out, stride, n, 32, fault)
    return out.float() if fault == "wrong dtype" else out


@triton.jit
def column_sums_kernel(x, out, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    values = tl.load(x + tl.program_id(0) * n + columns, columns < n)
    tl.atomic_add(out + columns, values, columns < n)


def column_sums(x, fault, calls=[]):  # noqa: B006
    out = (x.new_empty if fault == "adds to fresh memory" else x.new_zeros)(x.shape[1])
    calls.append(None)
    if fault == "order varies":  # as the blocks of a GPU finish in any order
        x = x.roll(len(calls), 0)
    column_sums_kernel[(len(x),)](x.contiguous(), out, x.shape[1], 32)
    return out


@triton.jit
def scale_backward_kernel(g, x, w, dx, dw, rows, n, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside, total = columns < n, tl.zeros((BLOCK,), tl.float32)
    weight = tl.load(w + columns, inside).to(tl.float32)
    for row in tl.static_range(rows - (FAULT == "drops a row")):
        incoming = tl.load(g + row * n + columns, inside).to(tl.float32)
        total += incoming * tl.load(x + row * n + columns, inside)
    for row in tl.static_range(rows):
        incoming = tl.load(g + row * n + columns, inside).to(tl.float32)
        factor = 1.0 if FAULT == "ignores the incoming gradient" else incoming
        tl.store(dx + row * n + columns, factor * weight, inside)
    tl.store(dw + columns, total, inside)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, fault):
        ctx.save_for_backward(x.contiguous(), w.contiguous())
        ctx.fault = fault
        return x * w

    @staticmethod
    def backward(ctx, g):
        (x, w), fault = ctx.saved_tensors, ctx.fault
        g = g if fault == "assumes a dense incoming gradient" else g.contiguous()
        dx = g if fault == "reuses the incoming gradient" else torch.empty_like(x)
        dw = torch.empty_like(w)
        scale_backward_kernel[(1,)](g, x, w, dx, dw, *map(tl.constexpr, x.shape), 32, fault)
        return dx, dw, None


def outcome(kernel, fault):
    torch.manual_seed(0)
    x, w = torch.randn(3, 20).half(), torch.randn(20).half()
    if kernel == "softmax":
        return failed_checks(partial(softmax, fault=fault), lambda x: x.softmax(1), (x,))
    if kernel == "column sums":
        sums = partial(column_sums, fault=fault)
        return failed_checks(sums, lambda x: x.sum(0), (torch.randn(5, 20),), deterministic=True)
    args = x.requires_grad_(), w.requires_grad_()
    return failed_checks(lambda x, w: Scale.apply(x, w, fault), torch.mul, args)


if __name__ == "__main__":
    print(json.dumps([outcome(*case) for case in json.loads(sys.argv[1])]))
