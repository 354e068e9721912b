"""Where compare_modules puts the arguments, and what it allows on a device."""

import pytest
import torch
from support.models import Apply, blamed, chain, mlp, scaled, twin
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence

from torchclose import compare_modules

X = torch.randn(2, 4, 16, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("is_on_device", [False, True])
def test_lengths_stay_on_the_host(is_on_device, device):
    def forward(m, scale, x, shift, lengths):
        packed = pack_padded_sequence(x + shift[:, None], lengths, batch_first=True)
        return m.fc(packed.data) * scale

    model = Apply(forward, fc=nn.Linear(16, 4))
    x, shift = (y.to(device if is_on_device else "cpu") for y in (X, torch.arange(4)))
    args = torch.tensor(2.0), x, shift, torch.tensor([4, 2])
    assert blamed(compare_modules(scaled(model, "fc").to(device), model, args)) == ["fc"]


def test_batch_sizes_stay_on_the_host(device):
    def forward(m, packed):
        assert packed.batch_sizes.is_cpu
        return m.fc(packed.data)

    model = Apply(forward, fc=nn.Linear(16, 4))
    assert compare_modules(twin(model).to(device), model, pack_sequence([X[0], X[1, :3]]))


def test_reference_in_float64_on_the_host(device):
    model = twin(mlp(), torch.float64)
    port = scaled(twin(model, torch.float32), "up").to(device)
    assert blamed(compare_modules(port, model, X.double(), backward=True)) == ["up"]


def test_only_convolutions_are_allowed_tf32(device):
    model = chain(conv=nn.Conv1d(4, 8, 3), fc=nn.Linear(14, 16))
    port = twin(model).to(device)
    assert compare_modules(port, model, X)
    assert blamed(compare_modules(scaled(port, "fc", by=1.0005), model, X)) == ["fc"]
    assert blamed(compare_modules(scaled(port, "conv", by=1.05), model, X)) == ["conv"]
