"""State comes back whole, after an error or an interrupt at any point."""

import contextlib
import itertools
import random
import sys

import numpy
import pytest
import torch
from torch import nn

from torchclose._running.state import restoring
from torchclose._torch.compiled import run_uncompiled


def facts(model, inputs):
    return (
        {name: (x.dtype, x.tolist()) for name, x in model.state_dict().items()},
        [(x.requires_grad, x.grad) for x in model.parameters()],
        [(m.training, len(m._forward_hooks), sorted(vars(m))) for m in model.modules()],
        repr(inputs),
        (torch.get_default_dtype(), torch.is_grad_enabled(), torch.backends.cudnn.benchmark),
        (torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()),
    )


def vandalize(state, model, inputs, then=lambda: None):
    state.save_tree((model, inputs))
    model(inputs[0]).sum().backward()
    model.double().eval().requires_grad_(False).register_forward_hook(print)
    model.added = torch.rand(1), random.random(), numpy.random.rand()
    inputs[0].mul_(2).t_()
    inputs[1][:] = 5
    inputs.append(None)
    torch.set_default_dtype(torch.float64)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    then()


@pytest.fixture
def scene():
    return nn.BatchNorm1d(2), [torch.rand(3, 2), numpy.ones(2)]


def test_after_an_error(scene):
    before = facts(*scene)
    with pytest.raises(ZeroDivisionError):
        restoring(vandalize, *scene, lambda: 1 / 0)
    assert facts(*scene) == before


def test_after_an_interrupt_at_any_call(scene):
    before = facts(*scene)
    for calls in itertools.count():
        left = [calls]

        def interrupt(frame, event, _, left=left):
            if frame.f_code.co_filename.endswith("state.py") and event in ("call", "c_return"):
                left[0] -= 1
                if left[0] < 0:
                    raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt):
            restoring(vandalize, *scene, lambda interrupt=interrupt: sys.setprofile(interrupt))
            sys.setprofile(None)
        assert facts(*scene) == before
        if left[0] >= 0:
            break
    assert calls > 50


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_compiled_code_stays_compiled_after_an_interrupt():
    compiled = torch.compile(lambda x: x + 1, backend=lambda *_: lambda x: [x + 2])

    def work(state, interrupt):
        sys.setprofile(interrupt)
        run_uncompiled(state.on_restore)
        sys.setprofile(None)
        return compiled(torch.zeros(()))

    for calls in itertools.count():
        left = iter(range(calls, -1, -1))

        def interrupt(*_, left=left):
            if not next(left):
                raise KeyboardInterrupt

        eager = None
        with contextlib.suppress(KeyboardInterrupt):
            eager = restoring(work, interrupt)
        assert compiled(torch.zeros(())) == 2
        if eager is not None:
            break
    assert eager == 1 and calls > 5


def test_generators_that_a_module_owns():
    def with_generators():
        model = nn.Identity()
        model.own = random.Random(1), numpy.random.default_rng(1), numpy.random.RandomState(1)
        return model

    def draw(model):
        return [generator.random() for generator in model.own]

    model = with_generators()
    restoring(lambda state: (state.save_tree(model), draw(model)))
    assert draw(model) == draw(with_generators())
