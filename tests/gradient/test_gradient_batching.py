"""Passes are replayed under vmap, yet the verdict is about the code that plain calls run."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from support.gradients import altered, outcome, scaled

from torchclose._core.judge import gradient as limits
from torchclose._running.subject import Subject

SIZE = 64


def point(dtype=torch.float64):
    return torch.linspace(0.5, 2, SIZE, dtype=dtype).view(8, 8).clone().requires_grad_()


def counted(fn, passes):
    """`fn`, which notes for each forward and backward pass whether it runs outside vmap."""

    def note(x):
        passes.append(not torch._C._functorch.is_batchedtensor(x))
        return x

    return lambda x: altered(fn(note(x)), note)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("fn", [torch.tanh, lambda x: x.softmax(0) @ x, F.hardswish])
def test_a_function_of_operators_is_called_a_few_times_and_never_under_vmap(fn, dtype):
    passes = []
    assert outcome(counted(fn, passes), point(dtype)) == "passed"
    # Narrow backward passes are replayed only if their bits stay the same.
    assert 4 < len(passes) < (SIZE // 2 if dtype == torch.float64 else 2 * SIZE) and all(passes)


def test_calls_that_change_nothing_need_no_rewind(monkeypatch):
    rewinds, rewind = [], Subject.rewind
    monkeypatch.setattr(Subject, "rewind", lambda self: rewinds.append(None) or rewind(self))
    assert outcome(lambda x: x.sin() if x.sum() > 0 else x, point()) == "passed"
    assert 0 < len(rewinds) < SIZE // 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_one_wrong_entry_is_found(dtype, device):
    mask = torch.ones(8, 8, dtype=dtype, device=device)
    mask[5, 3] = 1.1
    x = point(dtype).detach().to(device)
    assert outcome(lambda x: altered(x, mask.mul).sin(), x) == "blamed"


class RightOnlyUnderVmap(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return 2 * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient

    @staticmethod
    def vmap(info, dims, x):
        return x.clone(), dims[0]


@torch.library.custom_op("gradient_test::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_autograd(lambda ctx, gradient: gradient)
twice.register_vmap(lambda info, dims, x: pytest.fail("a user's rule for vmap has run"))


def unseen(change):
    """Copies a tensor by an operator, and then changes the copy without one."""

    def apply(x):
        copy = x.clone()
        change(copy.detach().numpy().reshape(-1))
        return copy

    return apply


def double_one(values):
    values[37] *= 2


def clip(values):
    values[1:] = values[1:].clip(-1, 1)


def double_if_sparse(values):
    values *= 1 if values.all() else 2


def double_if_only_one(values):
    values *= 2 if values.nonzero()[0].tolist() == [37] else 1


def jump_if_only_one_moved(values):
    values += (values > point().detach().numpy().ravel()).nonzero()[0].tolist() == [37]


# Under vmap, or in a replay that was trusted, each would show a right gradient.
HIDDEN_FAULTS = {
    "a rule of a Function": lambda x, _: RightOnlyUnderVmap.apply(x),
    "a rule of an operator": lambda x, _: twice(x),
    "forward": lambda x, _: unseen(double_one)(x),
    "forward of a small output": lambda x, _: torch.cat([x + 1e8, 1e-2 * unseen(double_one)(x)]),
    "forward beside a large offset": lambda x, _: x + 1e4 + 1e-4 * x.tolist()[0][5],
    "forward for one step": lambda x, _: unseen(jump_if_only_one_moved)(x),
    "backward for one row": lambda x, _: altered(x, unseen(double_if_only_one)),
    "backward that clips": lambda x, _: altered(x, unseen(clip)),
    "backward of one output": lambda x, _: altered(x, unseen(double_if_sparse)),
    "a view from beforehand": lambda x, view: (x + view).softmax(0),
}


@pytest.mark.parametrize("name", HIDDEN_FAULTS)
def test_a_fault_that_a_replay_would_hide_is_found(name):
    x = point()
    view = x.detach().T
    verdicts = ["blamed", "refused"] if "one step" in name else ["blamed"]  # that one is a jump
    assert outcome(lambda x: HIDDEN_FAULTS[name](x, view), x) in verdicts


def test_what_cannot_be_batched_is_checked_plainly_and_quietly():
    total, weight = torch.zeros(8, dtype=torch.float64), torch.ones(1, dtype=torch.float64)
    functions = (
        lambda x: F.dropout(x, 0.5),
        lambda x: x.sin() if x.sum() > 0 else x,
        lambda x: x * total.add_(1),
        lambda x: x * weight.unsqueeze_(0).flatten(),
        lambda x: torch.renorm(x, 2, 0, 1.0),
    )
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for fn in functions:
            assert outcome(fn, point()) == "passed"
        assert outcome(lambda x: F.dropout(scaled(x, 2), 0.5), point()) == "blamed"
    assert not seen and not total.any() and weight.shape == (1,)


def test_a_batch_stays_within_its_memory(monkeypatch):
    sizes, vmap, inner = [], torch.vmap, 2 * SIZE * SIZE
    monkeypatch.setattr(limits, "MOST_BATCHED_ELEMENTS", 20 * inner)
    monkeypatch.setattr(torch, "vmap", lambda f: lambda x: sizes.append(len(x)) or vmap(f)(x))
    assert outcome(lambda x: (x.view(-1, 1) * x.view(-1)).sin().sum(0), point()) == "passed"
    assert 2 < max(sizes) <= 20
