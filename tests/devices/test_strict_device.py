"""The emulated device computes as the CPU does, and refuses and counts what it should."""

import copy

import pytest
import torch
from support.strict import traffic

import torchclose


def test_a_mix_of_devices_is_refused_where_cuda_refuses_it(strict):
    x, here = torch.ones(3, device="strict"), torch.ones(3)
    for mixed in (
        lambda: x + here,
        lambda: x + x.to("strict:1"),
        lambda: here[x > 0],
        lambda: torch.stack([x[0], here[0]]),
        lambda: here[0].add_(x[0]),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(3, device="strict", generator=torch.Generator())
    with pytest.raises(TypeError):
        x.numpy()
    assert (x + here[0])[here > 0].tolist() == [2, 2, 2]


def test_only_the_mode_without_float64_refuses_it(strict):
    x = torch.ones(3, device="strict")
    if strict.has_float64:
        assert x.double().dtype == torch.float64
    else:
        with pytest.raises(TypeError, match="float64"):
            x.sum(dtype=torch.float64)


def test_views_and_changes_in_place(strict):
    x = torch.zeros(2, 3, device="strict")
    row = x[1]
    row += 1
    torch.cat([x, x], out=(grown := x.new_empty(0)))
    assert row.untyped_storage().data_ptr() == x.untyped_storage().data_ptr()
    assert grown.T.tolist() == [[0, 1, 0, 1]] * 3


def test_traffic_is_counted(strict):
    with traffic() as counts:
        x = torch.ones(100).to("strict")
        torch.ones(100).to("strict", non_blocking=True)
        (x * 2).sum().item(), x.cpu(), x[x > 0], x.nonzero()
    assert (counts.waits, counts.bytes_to_host, counts.bytes_to_device) == (5, 424, 800)


def test_only_the_mode_with_kernels_compares_on_the_device(strict):
    x = torch.ones(100, device="strict")
    with traffic() as counts:
        verdict = torchclose.allclose(x, x + 1)
    assert verdict.device == x.device and not verdict
    assert counts.bytes_to_host == (0 if strict.has_kernels else 800)


def test_it_has_generators_of_its_own(strict):
    host, state = torch.get_rng_state(), torch.strict.get_rng_state()
    first, second = (torch.rand(4, device="strict").tolist() for _ in range(2))
    torch.strict.set_rng_state(state)
    seeded = [torch.Generator("strict").manual_seed(5) for _ in range(2)]
    assert torch.equal(*(torch.rand(4, device="strict", generator=each) for each in seeded))
    assert torch.rand(4, device="strict").tolist() == first != second
    assert torch.equal(torch.get_rng_state(), host)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_layers_and_their_gradients_are_the_cpus(strict, kind):
    def results(layer, x):
        output = layer(x)[0]
        return [output, *torch.autograd.grad(output.square().sum(), [*layer.parameters()])]

    layer, x = kind(3, 4, 2), torch.randn(2, 3, 3)
    found = results(copy.deepcopy(layer).to("strict"), x.to("strict"))
    torch.testing.assert_close([each.cpu() for each in found], results(layer, x))


def test_convolutions_use_tf32_as_on_cuda(strict):
    x = torch.full((1, 1, 1), 1 + 2**-12, device="strict")
    assert (torch.conv1d(x, x).item() == 1) == strict.has_kernels
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert torch.conv1d(x, x).item() > 1


def test_a_slice_of_a_storage(strict):
    whole = torch.zeros(4, device="strict")
    whole.new_empty(0).set_(whole.untyped_storage()[4:12]).add_(1)[0].add_(1)
    assert whole.tolist() == [0, 2, 1, 0]
