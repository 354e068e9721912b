"""check_numeric_gradient on the samples of PyTorch's op_db. It prints its counts under `-s`."""

import itertools
from collections import Counter

import pytest
import torch
from support.gradients import outcome, scaled
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore")]

SAMPLES, MOST_INPUTS, MOST_OUTPUTS = 3, 64, 128


class Case:
    """A sample, as a function of its tensors that require grad."""

    def __init__(self, op, sample):
        self._op, self._select = op, sample.output_process_fn_grad
        self._leaves, self._structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.inputs = [x for x in self._leaves if getattr(x, "requires_grad", False)]

    def __call__(self, *inputs):
        inputs = iter(inputs)
        leaves = [next(inputs) if getattr(x, "requires_grad", False) else x for x in self._leaves]
        first, args, kwargs = tree_unflatten(leaves, self._structure)
        return self._select(self._op.gradcheck_wrapper(self._op.op, first, *args, **kwargs))

    def is_usable(self):
        """Small, with a finite result and a backward that runs."""
        if not 0 < sum(x.numel() for x in self.inputs) <= MOST_INPUTS:
            return False
        try:
            outputs = self._outputs(self.inputs)
            self._gradients(self.inputs)
        except RuntimeError:
            return False
        count = sum(x.numel() for x in outputs)
        return 0 < count <= MOST_OUTPUTS and all(x.isfinite().all() for x in outputs)

    def _outputs(self, inputs):
        outputs = tree_leaves(self(*inputs))
        return [x.to_dense() for x in outputs if getattr(x, "requires_grad", False)]

    def _gradients(self, inputs):
        outputs = self._outputs(inputs)
        weights = [torch.randn_like(x) for x in outputs]
        return torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)

    def doubled(self):
        """With twice the gradient for the first input that has more than rounding errors."""
        try:
            gradients = self._gradients([x.detach().double().requires_grad_() for x in self.inputs])
        except RuntimeError:  # The sample has other tensors, of its own dtype.
            gradients = self._gradients(self.inputs)
        for i, gradient in enumerate(gradients):
            if (gradient.to_dense().abs() > 1e-5).any():
                return lambda *x, i=i: self(*x[:i], scaled(x[i], 2), *x[i + 1 :])
        return None

    def fails_gradcheck(self):
        """In float64. A few of PyTorch's own gradients are wrong on these samples."""
        inputs = [x.detach().double().requires_grad_() for x in self.inputs]
        try:
            return not torch.autograd.gradcheck(
                lambda *x: self._outputs(x), inputs, raise_exception=False, masked=True
            )
        except RuntimeError:  # The sample has other tensors, of its own dtype.
            return False


def cases(op, dtype):
    if not (op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")):
        return []
    # One reads memory beside its input, and the other's gradient is zero by definition.
    if op.full_name in ("as_strided.partial_views", "normal", "normal.number_mean"):
        return []
    torch.manual_seed(0)
    samples = itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=True), 20)
    usable = [case for case in (Case(op, sample) for sample in samples) if case.is_usable()]
    return usable[:: max(1, len(usable) // SAMPLES)][:SAMPLES]


@pytest.mark.parametrize(
    ("dtype", "most_blamed", "most_refused"),
    [(torch.float64, 0, 0), (torch.float32, 0.005, 0.02), (torch.bfloat16, 0.01, 0.25)],
    ids=["float64", "float32", "bfloat16"],
)
def test_op_db(dtype, most_blamed, most_refused):
    from torch.testing._internal.common_methods_invocations import op_db

    right, doubled = Counter(), Counter()
    for op in op_db:
        for case in cases(op, dtype):
            found = outcome(case, case.inputs)
            if found == "blamed" and case.fails_gradcheck():
                found = "failed by gradcheck too"
            wrong = case.doubled()
            found_doubled = outcome(wrong, case.inputs) if wrong else "no gradient"
            right[found] += 1
            doubled[found_doubled] += 1
            if found != "passed" or found_doubled in ("passed", "refused"):
                print(f"{op.full_name}: {found}; doubled: {found_doubled}")
    print(f"{dtype}: right {dict(right)}; doubled {dict(doubled)}")
    assert right.total() > 900 and doubled["passed"] == 0
    assert right["blamed"] <= most_blamed * right.total()
    assert right["refused"] <= most_refused * right.total()
