"""What the models get as arguments, and what they write to."""

import pytest
import torch
from support.models import Apply, blamed, chain, scaled, twin
from torch import nn

from torchclose import compare_modules, record

X = torch.randn(6, 16, generator=torch.Generator().manual_seed(1))

WRITES = {
    "args[1]": lambda m, y, cache, items: cache[:6].copy_(y),
    "args[2][0]": lambda m, y, cache, items: items.append(y),
    "state.total": lambda m, y, cache, items: m.total.add_(y),
    "state.made": lambda m, y, cache, items: setattr(m, "made", y),
}


def writing(write, gain=1):
    def forward(m, x, cache, items):
        write(m, gain * (y := m.fc(x)), cache, items)
        return y

    torch.manual_seed(0)
    model = Apply(forward, fc=nn.Linear(16, 16))
    model.register_buffer("total", torch.zeros(6, 16))
    return model


@pytest.mark.parametrize("is_recorded", [False, True])
@pytest.mark.parametrize("place", WRITES)
def test_what_the_reference_writes_is_judged(place, is_recorded, tmp_path):
    reference, args = writing(WRITES[place]), (X, torch.zeros(12, 16), [])
    if is_recorded:
        record(reference, reference := tmp_path / "run", args)
    assert compare_modules(writing(WRITES[place]).bfloat16(), reference, args)
    for port in writing(WRITES[place], gain=2), writing(lambda *_: None):
        result = compare_modules(port, reference, args)
        assert blamed(result) == [""]
        assert f"writes to {place}" in str(result)
    assert not args[1].any()
    assert args[2] == []


def test_state_pairs_under_another_name():
    args, reference = (X, None, None), writing(WRITES["state.total"])
    assert compare_modules(writing(WRITES["state.made"]), reference, args)
    assert not compare_modules(writing(WRITES["state.made"], gain=2), reference, args)


def test_table_that_the_reference_keeps_is_no_result():
    reference = writing(lambda m, *_: setattr(m, "table", torch.arange(6.0).cos()))
    assert compare_modules(writing(lambda *_: None), reference, (X, None, None))


def test_parameter_that_is_prepared_once_comes_back(tmp_path):
    def forward(m, x):
        if not m.is_ready:
            m.fc.weight.data.div_(2)
            m.is_ready = True
        return m.fc(x)

    model = Apply(forward, fc=nn.Linear(16, 16), is_ready=False)
    port, weight = twin(model, torch.bfloat16), model.fc.weight.detach().clone()
    assert compare_modules(port, model, X)
    record(model, tmp_path / "run", X)
    assert model.fc.weight.equal(weight)
    assert port.fc.weight.equal(weight.bfloat16())


def test_arguments_that_overlap_still_do():
    def forward(m, whole, part):
        before = part.clone()
        whole.mul_(2)
        return m.fc(before if m.is_stale else part)

    model = Apply(forward, fc=nn.Linear(16, 16), is_stale=False)
    assert compare_modules(twin(model, torch.bfloat16), model, (X, X[2:]))
    assert not compare_modules(twin(model, is_stale=True), model, (X, X[2:]))


def test_only_inputs_that_a_model_refuses_are_rounded_and_then_for_both():
    seen = set()

    def forward(m, x, time):
        seen.add((x.float().sum().item(), time.dtype, time[0].item()))
        angles = time.float()[:, None] * torch.linspace(0.1, 1, 16)
        return m.fc(x) + m.when(angles.sin().to(x.dtype))

    model = Apply(forward, fc=nn.Linear(16, 16), when=nn.Linear(16, 16))
    args, port = (X, torch.arange(4097.0, 4103.0)), twin(model, torch.bfloat16)
    assert compare_modules(port, model, args)
    assert blamed(compare_modules(scaled(port, "when", by=1.3), model, args)) == ["when"]
    assert (X.bfloat16().float().sum().item(), torch.float32, 4097) in seen
    plain = chain(fc=model.fc)
    assert compare_modules(twin(plain, torch.bfloat16), plain, X).layers[0].roundings < 1
    assert compare_modules(plain, twin(plain, torch.bfloat16), X)


@pytest.mark.slow
def test_compiled_port_that_has_used_up_its_recompilations_runs_compiled():
    def backend(graph, _):
        return lambda *args: [2 * x for x in graph(*args)]

    model = Apply(lambda m, x: m.fc(x), fc=nn.Linear(16, 16))
    port = torch.compile(twin(model), backend=backend, dynamic=False)
    for rows in range(7, 17):
        port(torch.ones(rows, 16))
    assert blamed(compare_modules(port, model, X)) == [""]
