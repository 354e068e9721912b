"""What each feature must get right where tensors are not all on the host."""

import copy

import pytest
import torch
from support.outcomes import outcome
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import torchclose
from torchclose.testing import assert_almost_equal, assert_close, check_numeric_gradient


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(4, 8), nn.Linear(8, 3)

    def forward(self, x, lengths):
        return self.head(pad_packed_sequence(self.rnn(pack_padded_sequence(x, lengths))[0])[0])


class Scaled(nn.Linear):
    def forward(self, scale, x):
        return super().forward(x) * scale


def wrong_layers(*args, **options):
    return [layer.name for layer in torchclose.compare_modules(*args, **options).wrong]


@pytest.mark.parametrize("reference_on_host", [False, True])
def test_lengths_and_batch_sizes_stay_on_the_host(device, reference_on_host):
    reference = Recurrent().to("cpu" if reference_on_host else device)
    port = copy.deepcopy(reference).to(device)
    x, lengths = torch.randn(5, 2, 4).to(reference.head.bias.device), torch.tensor([5, 3])
    assert wrong_layers(port, reference, [x, lengths]) == []
    assert wrong_layers(port.rnn, reference.rnn, [pack_padded_sequence(x, lengths)]) == []
    port.head.bias.data += 1
    assert wrong_layers(port, reference, [x, lengths]) == ["head"]


def test_a_scalar_on_the_host_does_not_choose_the_device(device):
    reference = Scaled(4, 4)
    port = copy.deepcopy(reference).to(device)
    for x in (torch.randn(3, 4), torch.randn(3, 4).to(device)):
        assert wrong_layers(port, reference.to(x.device), [torch.tensor(2.0), x]) == []


def test_tf32_in_a_convolution_is_no_fault_and_hides_none(device):
    reference = nn.Sequential(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Conv2d(16, 4, 3))
    port, x = copy.deepcopy(reference).to(device), torch.randn(2, 8, 12, 12)
    assert wrong_layers(port, reference, [x]) == []
    port[2].weight.data *= 1.05
    assert wrong_layers(port, reference, [x]) == ["2"]


class SteeperBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient * 1.1)


@pytest.mark.parametrize("fast_mode", [False, True])
@pytest.mark.parametrize("name", ["convolution", "output on the host"])
def test_the_gradient_check(device, name, fast_mode):
    weight = torch.randn(4, 3, 3).to(device)
    function = {
        "convolution": lambda x: torch.conv1d(x, weight),
        "output on the host": lambda x: x.tanh().cpu(),
    }[name]
    x = torch.randn(1, 3, 6).to(device)
    check_numeric_gradient(function, [x], fast_mode=fast_mode)
    with pytest.raises(AssertionError):
        check_numeric_gradient(
            lambda x: function(SteeperBackward.apply(x)), [x], fast_mode=fast_mode
        )


def test_a_python_number_beside_a_tensor(device):
    x = torch.full((), 0.1).to(device)
    assert_almost_equal(x, 0.1)
    assert_almost_equal(0.1, x.expand(3))
    assert outcome(assert_almost_equal, x.expand(3), 0.2)[0] is AssertionError
    wide = torch.tensor(0.1, dtype=torch.float64)
    assert_close(x, wide, check_device=False, check_dtype=False)
    assert torchclose.allclose(x.expand(3), wide) and torchclose.compare(wide, x).mismatches == 0
    assert torchclose.explain(x.expand(3), wide * 2).comparison.mismatches == 3


def test_a_float64_reference_on_the_host(device):
    expected = torch.randn(40, 50, dtype=torch.float64)
    actual, loose = expected.float().to(device), {"check_device": False, "check_dtype": False}
    assert_close(actual, expected, **loose)
    assert_close(actual, expected, baseline=actual, **loose)
    assert_almost_equal(actual, expected.numpy())
    assert outcome(assert_close, actual + 1, expected, **loose)[0] is AssertionError
