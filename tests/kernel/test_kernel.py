"""check_kernel: the callables and arguments that it takes, and what it leaves behind."""

import collections
import copy
import ctypes
import dataclasses
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.gradients import altered, scaled
from support.kernels import failed_checks

from torchclose.testing import check_kernel

QUICK = ("layouts", "range")


def sample(*shape, dtype=torch.float32, device="cpu", grad=False):
    return torch.randn(shape or (4, 6)).to(device, dtype).requires_grad_(grad)


def all_but_the_last_row(x):
    out = torch.empty_like(x)
    out[:-1] = 2 * x[:-1]
    return out


def double(x):
    return 2 * x


def test_each_kind_of_fault_on_a_device(device):
    x = sample(device=device, dtype=torch.float16)
    assert (
        "never written in 6 of 24"
        in failed_checks(all_but_the_last_row, double, x, skip=QUICK)["memory"]
    )
    assert set(failed_checks(lambda x: x.mul_(2), double, x, skip=QUICK)) == {"memory"}

    def assumes_rows(x):
        return 2 * x.as_strided(x.shape, (6, 1)) if x.stride(0) else 2 * x

    assert "has padded rows" in failed_checks(assumes_rows, double, x, skip="range")["layouts"]
    found = failed_checks(
        lambda x: scaled(x, 3) * x / x * 2, double, x.requires_grad_(), skip="layouts"
    )
    assert set(found) >= {"gradients", "range"}


def test_one_error_lists_every_check_and_how_to_skip_a_variation():
    def kernel(x):
        return scaled(x.as_strided(x.shape, x.stride(), 0), 2).exp().log()

    x = sample(grad=True)
    with pytest.raises(AssertionError, match=r"skip=\('offset', 'large'\)\.$"):
        check_kernel(kernel, torch.clone, x, skip=("gradients", "shifted", "masked"))
    found = failed_checks(kernel, torch.clone, x)
    assert set(found) == {"gradients", "layouts", "range"}
    check_kernel(kernel, torch.clone, x, skip=("gradients", "offset", "range"))


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Held:
    w: torch.Tensor


@pytest.mark.parametrize(
    ("kernel", "reference", "text"),
    [
        (lambda x: (x,), lambda x: x, "the kernel returns a tuple"),
        (lambda x: (x,), lambda x: (x, x), "output 1 is missing"),
        (lambda x: (x, None), lambda x: (x, x), "output 1 is None"),
        (lambda x: {"a": x}, lambda x: {"b": x}, r"output 0['b'] is missing"),
        (lambda x: x[None], lambda x: x, "of shape [1, 4, 6]"),
        (lambda x: Held(-x), lambda x: {"w": x}, "output 0.w is wrong"),
        (lambda x: (x, 3), lambda x: (x, 4), "output 1 is wrong"),
        (lambda x: x.numpy() + 1, lambda x: x.numpy(), "output 0 is wrong"),
        (lambda x: x.argmin(1), lambda x: x.argmax(1), "output 0 is wrong"),
        (lambda x: x * torch.nan, lambda x: x * torch.nan, "cannot be judged"),
        (lambda x: Pair(x, x.argmax()), lambda x: [x, x.argmax()], None),
    ],
)
def test_the_structure_of_the_result(kernel, reference, text):
    found = failed_checks(kernel, reference, sample(), skip=QUICK)
    assert text in found.pop("accuracy") if text else True
    assert not found


def test_tensors_in_keywords_and_containers_are_named():
    def fn(x, *, held, factor=1):
        return x * scaled(held[0].w, factor)

    call = (sample(grad=True),), {"held": [Held(sample(grad=True))]}
    found = failed_checks(lambda x, held: fn(x, held=held, factor=2), fn, *call, skip=QUICK)
    assert found["gradients"].startswith("- the gradient of argument 'held'[0].w is wrong")


def test_an_output_that_lost_its_gradient():
    found = failed_checks(
        lambda x: (x + 1, x.detach()), lambda x: (x + 1, x), sample(grad=True), skip=QUICK
    )
    assert "output 1 does not require grad" in found["gradients"]
    found = failed_checks(lambda x: altered(x, lambda _: 1 / 0), torch.clone, sample(grad=True))
    assert "backward raised ZeroDivisionError" in found.pop("gradients") and not found


def test_a_gradient_that_nobody_computes_is_not_passed():
    found = failed_checks(torch.detach, torch.detach, sample(grad=True), skip=QUICK)
    assert "no gradient can be compared" in found["gradients"]
    check_kernel(torch.argmax, torch.argmax, sample(grad=True), skip=QUICK)


def test_a_workspace_that_is_not_cleared():
    workspace = torch.zeros(4, 6)
    found = failed_checks(lambda x: workspace.add_(x).clone(), torch.clone, sample(), skip="range")
    assert "after an earlier call on other values" in found.pop("accuracy") and not found


def test_a_result_that_is_kept_from_an_earlier_call():
    kept = {}
    found = failed_checks(lambda x: kept.setdefault(0, 2 * x), double, sample(), skip=QUICK)
    assert "after an earlier call on other values" in found["accuracy"] and not kept


def test_the_incoming_gradient_has_all_its_bits():
    kernel = lambda x: altered(x, lambda g: g.half().float())  # noqa: E731
    assert set(failed_checks(kernel, torch.clone, sample(grad=True), skip=QUICK)) == {"gradients"}


def test_faults_that_only_other_values_show():
    def norm(x):
        return x * (x.square().mean(1, True) + 1e-3).rsqrt()

    x = sample(4, 16, dtype=torch.float16)
    for kernel, reference, text in (
        (norm, lambda x: norm(x.float()).half(), "by 1024, output 0 is wrong"),
        (lambda x: x.amax(1).relu(), lambda x: x.amax(1), "added to argument 'x'"),
    ):
        assert text in failed_checks(kernel, reference, x, skip="layouts")["range"]


def test_what_an_output_argument_held_does_not_matter():
    def failures(kernel, out):
        return failed_checks(
            kernel, lambda x, out: out.copy_(2 * x), (x, out), mutates=[1], skip=QUICK
        )

    x = sample()
    assert (
        "argument 'out', after"
        in failures(lambda x, out: (out.copy_(3 * x), 2 * x)[1], 2 * x)["accuracy"]
    )
    assert "held before" in failures(lambda x, out: out.add_(2 * x), 0 * x)["memory"]
    check_kernel(torch.Tensor.add_, lambda a, b: a.copy_(a + b), (x, 2 * x), mutates=[0])


def test_a_layout_that_cannot_be_judged_is_dropped():
    norm = torch.nn.BatchNorm1d(8)
    check_kernel(norm, copy.deepcopy(norm), sample(6, 8, grad=True))


def test_a_copy_from_guard_to_guard():
    def kernel(x):
        out = x.new_empty(0).resize_(x.shape)
        ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes + 8)
        return out

    assert (
        "2 elements past the end"
        in failed_checks(kernel, torch.clone, sample(), skip=QUICK)["memory"]
    )


def test_arguments_that_may_be_written():
    def reference(x, out):
        out.copy_(2 * x)

    call = {"args": [sample()], "kwargs": {"out": sample()}, "mutates": ["out"]}
    check_kernel(lambda x, out: torch.mul(x, 2, out=out) is None or None, reference, **call)
    assert (
        "argument 'out', after" in failed_checks(lambda x, out: None, reference, **call)["accuracy"]
    )
    x = sample(grad=True)
    check_kernel(lambda x: x.mul_(2), double, x, mutates=(0,))
    assert set(failed_checks(lambda x: scaled(x, 2).mul_(2), double, x, mutates=(0,))) == {
        "gradients"
    }


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_modules(dtype):
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight, scaled(self.bias, 2))

    layer, wrong = torch.nn.Linear(6, 3, dtype=dtype), Doubled(6, 3, dtype=dtype)
    wrong.load_state_dict(layer.state_dict())
    check_kernel(copy.deepcopy(layer), layer, sample(dtype=dtype), skip=QUICK)
    found = failed_checks(wrong, layer, sample(dtype=dtype), skip=QUICK)
    assert found["gradients"].startswith("- the gradient of parameter 'bias' is wrong")
    assert layer.bias.grad is None and layer.bias.dtype == dtype


def test_allocations_inside_a_custom_operator():
    with torch.library._scoped_library("checked", "DEF") as library:
        library.define("double(Tensor x) -> Tensor")
        library.impl("double", all_but_the_last_row, "CPU")
        found = failed_checks(torch.ops.checked.double, double, sample(), skip=QUICK)
    assert "never written" in found["memory"]


@pytest.mark.slow
def test_a_compiled_function_runs_compiled():
    def backend(graph, _):
        return lambda x: (3 * x,)

    compiled = torch.compile(lambda x: 2 * x, backend=backend, fullgraph=True)
    assert "accuracy" in failed_checks(compiled, double, sample(), skip=QUICK)
    compiled = torch.compile(lambda x: x.sin() * 2, backend="aot_eager", fullgraph=True)
    check_kernel(compiled, lambda x: 2 * x.sin(), sample(grad=True), skip="layouts")


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_a_kernel_may_resize_what_it_allocates():
    check_kernel(lambda x: x.new_empty(1).resize_(x.shape).copy_(2 * x), double, sample())
    check_kernel(lambda x: torch.mul(x, 2, out=x.new_empty(1)), double, sample())


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.uint8, torch.complex64], ids=str)
def test_unwritten_elements_of_any_dtype(dtype):
    def kernel(x):
        out = torch.empty_like(x)
        out[1:] = x[1:]
        return out

    found = failed_checks(kernel, torch.clone, torch.zeros(5, dtype=dtype), skip=QUICK)
    assert "never written in 1 of 5 elements, at index (0,)" in found.pop("memory") and not found


@pytest.mark.parametrize(
    ("at", "place"), [(-1, "before the start"), (1, "in the gaps"), (7, "past the end")]
)
def test_a_write_beside_an_argument(at, place):
    def kernel(x):
        ctypes.c_float.from_address(x.data_ptr() + 4 * at).value = 0
        return 2 * x

    found = failed_checks(kernel, double, sample(8)[::2], skip=QUICK)
    assert f"1 element {place} of argument 'x'" in found["memory"]


def only(dtype, fn):
    def reference(x):
        return fn(x.view(torch.uint8).view(dtype)) if x.dtype == dtype else 1 / 0

    return reference


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_a_reference_with_no_more_precision(dtype):
    x, reference = (
        sample(16, 32, dtype=dtype),
        only(dtype, lambda x: x.exp() / x.exp().sum(1, True)),
    )
    check_kernel(lambda x: x.softmax(1), reference, x, skip="layouts")
    factor = 1 + 50 * torch.finfo(dtype).eps
    assert "accuracy" in failed_checks(lambda x: x.softmax(1) * factor, reference, x, skip=QUICK)


def test_a_reference_in_numpy():
    check_kernel(torch.sin, lambda x: torch.from_numpy(np.sin(x.numpy())), sample())


def test_a_cast_to_float8_is_part_of_the_reference():
    def quantized(x):
        return x.to(torch.float8_e4m3fn).to(x.dtype)

    assert "accuracy" in failed_checks(torch.clone, quantized, sample(), skip=QUICK)
    check_kernel(
        lambda x: x.to(torch.float8_e5m2), lambda x: x.float().to(torch.float8_e5m2), sample()
    )


def refusing(error):
    def kernel(x):
        if not x.is_contiguous():
            raise error
        return 2 * x

    return kernel


@pytest.mark.parametrize(
    "error",
    [RuntimeError("CUDA error: misaligned address"), torch.AcceleratorError("anything")],
    ids=["by its text", "by its type"],
)
def test_an_error_of_the_device_is_no_refusal(error):
    check_kernel(refusing(AssertionError("x must be contiguous")), double, sample())
    found = failed_checks(refusing(error), double, sample())
    assert (
        "when argument 'x' has padded rows" in found["layouts"] and str(error) in found["layouts"]
    )


def test_an_error_on_the_given_arguments_is_the_users():
    with pytest.raises(KeyError, match="mine"):
        check_kernel(refusing(KeyError("mine")), double, sample().T)


def test_arguments_and_generators_are_untouched(device):
    def kernel(x, generator, log):
        log.append(torch.rand((), generator=generator))
        return F.dropout(x.mul_(2))

    x, generator, log = sample(device=device, grad=True), torch.Generator().manual_seed(1), []
    before, own = x.detach().clone(), generator.get_state()
    torch.manual_seed(2)
    expected = torch.rand(3, device=device)
    torch.manual_seed(2)
    assert set(failed_checks(kernel, kernel, (x, generator, log), skip=QUICK)) == {"memory"}
    assert torch.equal(x, before) and x.grad is None and x._version == 0 and not log
    assert torch.equal(generator.get_state(), own)
    assert torch.equal(torch.rand(3, device=device), expected)


def test_the_calls_grow_with_the_arguments_and_no_faster():
    def calls_for(count):
        calls = []
        kernel = lambda *x: calls.append(None) or sum(x)  # noqa: E731
        check_kernel(kernel, lambda *x: sum(x), [sample() for _ in range(count)])
        return len(calls)

    two, three, five = map(calls_for, (2, 3, 5))
    assert five - three == 2 * (three - two) <= 26


def test_a_kernels_temporaries_are_freed_as_it_runs(monkeypatch):
    live, most, full = weakref.WeakSet(), [0], torch.full

    def counting(*args, **kwargs):
        tensor = full(*args, **kwargs)
        live.add(tensor.untyped_storage())
        most[0] = max(most[0], len(live))
        return tensor

    def kernel(x):
        for _ in range(30):
            x = x.clone()
        return x

    monkeypatch.setattr(torch, "full", counting)
    check_kernel(kernel, torch.clone, sample(), skip=QUICK)
    assert 2 < most[0] < 10


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"kernel": None}, TypeError, "`kernel` to be a function"),
        ({"reference": torch.autograd.Function}, TypeError, r"`reference` .*MyFunction\.apply"),
        ({"args": 3}, TypeError, "`args` to be a tuple"),
        ({"args": [{torch.ones(1)}]}, TypeError, r"\[0\] \(a set"),
        ({"args": [torch.ones(1, device="meta")]}, TypeError, "argument 'x' to have data"),
        ({"kwargs": {0: 1}}, TypeError, "`kwargs` to be a dict with strings"),
        ({"mutates": ["out"]}, ValueError, r"`mutates` to hold some of \[0, 'x'\], but got 'out'"),
        ({"skip": ["accuracy"]}, ValueError, "`skip` to hold some of .* but got 'accuracy'"),
        ({"baseline_factor": 0}, ValueError, "`baseline_factor` to be finite and above 0"),
        ({"kernel": lambda x: None, "reference": lambda x: None}, ValueError, "does neither"),
    ],
)
def test_bad_input_is_named(change, error, text):
    with pytest.raises(error, match=text):
        check_kernel(**{"kernel": double, "reference": double, "args": [sample()], **change})
