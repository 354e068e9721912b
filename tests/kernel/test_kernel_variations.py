"""What check_kernel varies, the name of each variation, and the form of its message."""

import copy
import signal
import subprocess
import sys
import traceback

import pytest
import torch
import torch.nn.functional as F
from support.gradients import altered
from support.kernels import failed_checks

from torchclose.testing import check_kernel


def double(x):
    return 2 * x


def norm(eps=1e-5, one_pass=False):
    def kernel(x):
        wide = x.float()
        mean = wide.mean(-1, keepdim=True)
        squares = wide.square() - mean * mean if one_pass else (wide - mean).square()
        return ((wide - mean) * (squares.mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)

    return kernel


def layer_norm(x):
    return F.layer_norm(x, x.shape[-1:])


def softmax(x):
    return x.softmax(-1)


def softmax_in_blocks(x):
    """Its running maximum is -inf after a block that is all masked."""
    top, total = x[:, :16].amax(1, True), 0
    for block in x.split(16, 1):
        new = top.maximum(block.amax(1, True))
        top, total = new, total * (top - new).exp() + (block - new).exp().sum(1, True)
    return (x - top).exp() / total


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, incoming):
        x, weight = ctx.saved_tensors
        return (incoming @ weight, incoming.T @ x) if ctx.needs_input_grad[0] else (None, None)


class SavesGlobally(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        SavesGlobally.result = x.exp()
        return x.exp()

    @staticmethod
    def backward(ctx, incoming):
        return incoming * SavesGlobally.result


def needs_a_dense_gradient(x):
    def backward(incoming):
        assert 0 not in incoming.stride()
        return incoming

    return altered(2 * x, backward)


def counts_unwritten_columns(x):
    padded = x.new_empty(len(x), 44)
    padded[:, :40] = x
    return (padded > 0).sum(1).to(x.dtype)


def exp(x):
    return x.float().exp().to(x.dtype)


X = torch.randn(6, 40, generator=torch.Generator().manual_seed(0))
BUFFER, TOTAL = torch.empty(6, 40), torch.zeros(40)


def leaf():
    return X.clone().requires_grad_()


# A kernel that only this variation shows to be wrong, its reference, and their arguments.
FAULTS = {
    "frozen": (Linear.apply, F.linear, lambda: (leaf(), leaf())),
    "shifted": (norm(one_pass=True), layer_norm, X.clone),
    "small": (norm(eps=1e-6), layer_norm, X.bfloat16),
    "masked": (softmax_in_blocks, softmax, X.clone),
    "overlap": (SavesGlobally.apply, torch.exp, leaf),
    "repeat": (lambda x: TOTAL.add_(x.sum(0)).clone(), lambda x: x.sum(0), X.clone),
    "expanded": (needs_a_dense_gradient, double, leaf),
    "incoming_gradient": (
        lambda x: altered(x, lambda g: g.contiguous().mul_(2)),
        lambda x: altered(x, double),
        leaf,
    ),
    "aliasing": (lambda x: x, torch.clone, X.clone),
    "uninitialized": (counts_unwritten_columns, lambda x: (x > 0).sum(1).to(x.dtype), X.bfloat16),
}


@pytest.mark.parametrize("name", FAULTS)
def test_each_variation_has_a_name_that_leaves_it_out(name):
    kernel, reference, args = FAULTS[name]
    with pytest.raises(AssertionError, match=rf"skip=\('{name}',\)\.$") as failure:
        check_kernel(kernel, reference, args())
    assert len(str(failure.value).splitlines()) <= 12
    check_kernel(kernel, reference, args(), skip=name)


def test_confident_logits():
    def kernel(x):
        return (x.softmax(-1) + 1e-9).log()

    skip = ("layouts", "large", "masked")
    found = failed_checks(kernel, lambda x: x.log_softmax(-1), X.bfloat16(), skip=skip)
    assert "added to the largest element in each row" in found.pop("range") and not found


def test_right_kernels_pass_on_the_same_values():
    for x in X, X.bfloat16():
        check_kernel(norm(), layer_norm, x.clone().requires_grad_(), skip="layouts")


def test_an_output_buffer_that_two_calls_share():
    found = failed_checks(lambda x: torch.mul(x, 2, out=BUFFER), double, X, skip="layouts")
    assert "a second call on other values" in found.pop("accuracy") and not found


def test_a_parameter_is_frozen_too_and_thaws():
    class Fused(torch.nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight, self.bias if self.weight.requires_grad else None)

    reference, kernel = torch.nn.Linear(40, 3), Fused(40, 3)
    kernel.load_state_dict(reference.state_dict())
    found = failed_checks(kernel, reference, X, skip=("layouts", "range"))
    assert "when parameter 'weight' does not require grad" in found["gradients"]
    assert kernel.weight.requires_grad
    check_kernel(copy.deepcopy(reference), reference, X, skip=("layouts", "range"))


def test_nobody_is_blamed_where_the_reference_overflows():
    def kernel(x):  # an overflow anywhere in a row spoils all of it
        return (x.float().exp() @ torch.eye(40)).half()

    check_kernel(kernel, exp, X.half(), skip=("layouts", "masked"))


def test_made_up_values_keep_a_triangle_and_a_symmetry():
    lower = torch.randn(20, 20).tril()
    check_kernel(lambda a: a.tril() * 3, lambda a: a * 3, lower, skip=("layouts", "masked"))
    halves = torch.randn(6, 10).repeat(1, 2)
    check_kernel(
        lambda x: x[:, :10].sin().repeat(1, 2), torch.sin, halves, skip=("layouts", "masked")
    )


def test_a_layout_that_only_the_reference_refuses():
    def kernel(x):
        return 2 * x.as_strided((x.numel(),), (1,))

    found = failed_checks(kernel, lambda x: 2 * x.view(-1), X, skip=("range", "expanded"))
    assert "padded rows" in found["layouts"]


def test_a_path_for_arguments_that_all_lie_alike():
    def kernel(a, b):
        return a - b if a.stride() == b.stride() == (1, 6) else a + b

    assert (
        "when each argument"
        in failed_checks(kernel, torch.add, (X, 2 * X), skip="range")["layouts"]
    )


def test_one_fault_is_said_once():
    def kernel(left, right):
        flat = (x.as_strided(x.shape, (40, 1), 0) if x.stride(0) else x for x in (left, right))
        return sum(flat)

    text = failed_checks(kernel, torch.add, (X, 2 * X))["layouts"]
    assert text.count("is wrong") == 1 and "argument 'left' has padded rows" in text
    assert "more ways" in text and "atol" not in text


def test_an_error_in_the_backward_keeps_its_traceback():
    def launch_backward(incoming):
        raise KeyError

    with pytest.raises(AssertionError, match="backward raised KeyError") as failure:
        check_kernel(lambda x: altered(x, launch_backward), torch.clone, leaf())
    assert "in launch_backward" in "".join(traceback.format_exception(failure.value))


def test_the_offset_comes_last():
    offsets = []
    check_kernel(
        lambda x: offsets.append(x.storage_offset()) or 2 * x, double, X, deterministic=True
    )
    assert offsets[-1] == 1 and not any(offsets[:-1])


@pytest.mark.slow
def test_a_crash_names_the_variation():
    code = """if True:
        import resource, signal, torch
        from torchclose.testing import check_kernel
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        def kernel(rows):
            return signal.raise_signal(signal.SIGSEGV) if rows.data_ptr() % 16 else 2 * rows
        check_kernel(kernel, lambda x: 2 * x, torch.ones(8, 8))
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == -signal.SIGSEGV
    assert "when argument 'rows' starts at an odd offset, which skip=('offset',)" in done.stderr


def test_a_copy_to_the_host_that_has_not_arrived(device):
    def kernel(x, counts):
        on_host = counts.to("cpu", non_blocking=True)
        if x.device.type != "cpu":
            torch.accelerator.synchronize() if x.is_cuda else x.cpu()
        return x * int(on_host.sum())

    args = X.to(device), torch.tensor([3, 5]).to(device)
    check_kernel(kernel, lambda x, counts: x * counts.sum(), args, skip=("layouts", "range"))


def test_cuda_graphs(gpu):
    compiled = torch.compile(lambda x: x.cos() * 2, backend="cudagraphs")
    check_kernel(compiled, lambda x: x.cos() * 2, X.to(gpu))
