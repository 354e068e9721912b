"""compare_modules leaves no trace, and keeps each activation once."""

import contextlib
import copy
import gc
import io
import itertools
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest
import torch
from support.models import Apply, Cache, Decoder, blamed, chain, pure, scaled, twin
from torch import nn
from torch.overrides import TorchFunctionMode

from torchclose import compare_modules
from torchclose._modules.trace import progress

STATEFUL = {"runner", "tracer", "live", "compiled", "subject"}


def restless(m, x):
    m.steps += 1
    m.history.append(x)
    m.total += 1
    m.grown = torch.cat([m.grown, x[0]])
    m.made = x
    noise = random.random() + numpy.random.rand() + torch.rand(())
    return m.body(x.mul_(2) + m.table(torch.tensor(0)) + noise)


def restless_model():
    body = chain(fc=nn.Linear(16, 16), norm=nn.BatchNorm1d(16), drop=nn.Dropout(), last=nn.Tanh())
    table = nn.Embedding(2, 16, max_norm=1)
    model = Apply(restless, body=body, table=table, steps=0, history=[], total=torch.zeros(()))
    model.register_buffer("grown", torch.zeros(0))
    return model


def state_of(models, x):
    modules = [module for model in models for module in model.modules()]
    return (
        [{k: (v.dtype, v.tolist()) for k, v in m.state_dict().items()} for m in models],
        [(m.steps, len(m.history), m.total.item()) for m in models],
        [([*vars(m)], [*m._forward_hooks], [*m._forward_pre_hooks], m.training) for m in modules],
        (x.tolist(), random.getstate(), numpy.random.get_state()[1:3][1]),
        (torch.get_rng_state().tolist(), torch.is_grad_enabled()),
    )


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_both_models_see_the_same_state_and_leave_it(mode):
    with mode():
        model, x = restless_model(), torch.randn(8, 16)
        ports = twin(model), twin(scaled(model, "body.fc"), torch.bfloat16)
        before = state_of([model, *ports], x)
        assert compare_modules(ports[0], model, x)
        assert "body.fc" in blamed(compare_modules(ports[1], model, x))
        assert state_of([model, *ports], x) == before


@pytest.mark.parametrize("failing_run", range(5))
def test_nothing_is_left_after_an_exception(failing_run):
    runs = iter(range(9))

    def fail(*_):
        if next(runs) == failing_run:
            raise KeyboardInterrupt

    model, x = restless_model(), torch.randn(8, 16)
    model.body.fc.register_forward_hook(fail)
    port = twin(scaled(model, "body.fc"), torch.bfloat16)
    before = state_of([model, port], x)
    with pytest.raises(KeyboardInterrupt):
        compare_modules(port, model, x)
    assert state_of([model, port], x) == before


def test_tensor_from_outside_the_model_is_left():
    tables = torch.ones(4, 16), torch.zeros(4, 16)
    model = Apply(lambda m: m.fc(tables[0]), fc=nn.Linear(16, 16))
    assert blamed(compare_modules(twin(model, function=lambda m: m.fc(tables[1])), model)) == ["fc"]
    assert [table.unique().tolist() for table in tables] == [[1], [0]]


def test_pending_backward_pass_still_works():
    model, x = chain(fc=nn.Linear(16, 16), norm=nn.BatchNorm1d(16)), torch.randn(8, 16)
    loss = model(x).square().sum()
    assert not compare_modules(twin(scaled(model, "fc"), torch.bfloat16), model, x)
    assert torch.autograd.grad(loss, model.norm.weight)[0].all()


def test_cache_that_is_passed_in_follows_each_model_and_is_left():
    model, cache = Decoder(), Cache()
    model(torch.arange(5)[None], cache)
    inputs = {"tokens": torch.tensor([[7]]), "cache": cache}
    assert compare_modules(twin(model, torch.bfloat16), model, kwargs=inputs)
    assert [(x.shape[-2], x.dtype) for x in cache.keys.values()] == [(5, torch.float32)] * 3


def test_forgotten_eval_is_named():
    model = chain(fc=nn.Linear(16, 16), drop=nn.Dropout()).eval()
    result = compare_modules(copy.deepcopy(model).train(), model, torch.randn(8, 16))
    assert blamed(result) == ["drop"]
    assert "training mode only in the port" in str(result)


def test_each_activation_is_kept_once_and_none_in_the_result():
    def alive():
        tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor and x.numel() == 1237]
        return len({x.data_ptr() for x in tensors})

    counts, depth = [], 20
    layers = [chain(inner=chain(act=nn.Tanh(), same=nn.Identity())) for _ in range(depth)]
    model = nn.Sequential(*layers, pure(lambda x: counts.append(alive()) or x))
    result = compare_modules(model, model, torch.randn(1237))
    assert depth < max(counts) < depth + 10
    assert result
    assert alive() == 0


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.updates = lambda: is_terminal, threading.Semaphore(0)

    def flush(self):
        self.updates.release()

    def wait(self, x):
        """Until two more updates, of which the second is sure to be fresh."""
        while self.updates.acquire(blocking=False):
            pass
        for _ in range(2):
            self.updates.acquire(timeout=5 if self.isatty() else 0.005)
        return x


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_only_on_a_terminal(is_terminal, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY", 0)
    monkeypatch.setattr(progress, "_INTERVAL", 0.001)
    with contextlib.redirect_stderr(Screen(is_terminal)) as screen:
        model = chain(act=nn.Tanh(), slow=pure(screen.wait))
        compare_modules(model, model, torch.ones(2))
    for text in "running the reference", "checking the port, layer 2 of 3":
        assert (text in screen.getvalue()) == is_terminal
    assert screen.getvalue().endswith("\r\x1b[K") == is_terminal


@pytest.mark.slow
def test_interrupt_at_any_line_leaves_nothing():
    model, x = restless_model(), torch.randn(8, 16)
    port = twin(scaled(model, "body.fc"), torch.bfloat16)
    before = state_of([model, port], x)

    def run(stop):
        lines = itertools.count()

        def trace(frame, event, _):
            if event == "line" and next(lines) == stop:
                raise KeyboardInterrupt
            return trace if Path(frame.f_code.co_filename).stem in STATEFUL else None

        sys.settrace(trace)
        try:
            compare_modules(port, model, x, backward=True)
        finally:
            sys.settrace(None)
        return next(lines)

    for stop in random.Random(0).sample(range(run(None)), 8):
        with pytest.raises(KeyboardInterrupt):
            run(stop)
        assert state_of([model, port], x) == before
        assert torch.backends.mha.get_fastpath_enabled()


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_calls_of_other_threads_are_no_part_of_a_run():
    def forward(m, x):
        seen.append(in_a_thread(lambda: m.fc(-x)))
        return m.fc(x)

    model, x, seen = Apply(lambda m, x: m.fc(x), fc=nn.Linear(16, 16)), torch.randn(8, 16), []
    port = twin(model, function=forward)
    assert [layer.roundings for layer in compare_modules(port, model, x).layers] == [0, 0]
    assert all(torch.equal(y, port.fc(-x)) for y in seen)


def test_two_threads_share_a_reference():
    model = chain(fc=nn.Linear(16, 16), wait=pure(lambda x: time.sleep(0.001) or x.tanh()))
    ports = [twin(model), scaled(model, "fc")] * 2
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda port: compare_modules(port, model, torch.ones(8, 16)), ports)
    assert list(map(blamed, results)) == [[], ["fc"]] * 2
    assert not model.fc._forward_hooks


@pytest.mark.parametrize("gather", [list, torch.stack])
def test_work_is_linear_where_each_layer_takes_and_returns_the_whole_cache(gather):
    def layer(_, x, cache, at):
        cache[at].copy_(x)
        return x.tanh(), cache

    def forward(m, x):
        cache = gather([torch.zeros_like(x) for _ in m.layers])
        for at, one in enumerate(m.layers):
            x, cache = one(x, cache, at)
        return x

    class Copies(TorchFunctionMode):
        elements = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.elements += args[0].numel() if function is torch.Tensor.clone else 0
            return function(*args, **kwargs or {})

    def copied(depth):
        model = Apply(forward, layers=nn.ModuleList(Apply(layer) for _ in range(depth)))
        with Copies() as copies:
            assert compare_modules(model, model, torch.ones(4, 8))
        return copies.elements

    assert 0 < copied(40) < 5 * copied(10)
