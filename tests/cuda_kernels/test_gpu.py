"""What only a GPU can show: graphs, streams, no host sync and no extra memory."""

import itertools
import random

import pytest
import torch
from hypothesis import given
from support import generate
from support.agreement import assert_same_as_cpu, ordinary_problem
from support.backends import Operators

import torchclose
from torchclose._core import accuracy

ops = torch.ops.torchclose
SIZES = [1000, 5_000_001]


def everything(a, b, **options):
    return (
        ops.allclose(a, b, **options),
        ops.isclose(a, b, **options),
        ops.compare(a, b, **options)[0],
    )


@pytest.mark.parametrize("extras", [False, True], ids=["plain", "mask_and_atol"])
@given(seed=generate.seeds)
def test_cpu_and_gpu_agree_at_the_boundary(gpu, extras, seed):
    problem = generate.random_problem(seed, extras=extras)
    here, there = Operators("cpu"), Operators(gpu)
    assert torch.equal(here.isclose(*problem), there.isclose(*problem))
    expected, found = here.compare(*problem), there.compare(*problem)
    for field in ("mismatches", "worst_index", "tolerance_used", "required_atol", "max_ulp"):
        assert getattr(found, field) == getattr(expected, field)


def test_cpu_and_gpu_agree_on_millions_of_pairs(gpu):
    for seed in range(40):
        problem = ordinary_problem(random.Random(seed), (5, 1003, 1100))
        assert_same_as_cpu(Operators(gpu), *problem)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_one_miss_among_many_steps_of_a_full_grid(device, is_transposed):
    """On an H100, allclose first looks for an early exit after 2^28 pairs of 16 bits."""
    shape = (1 << 15, 1 << 15) if device == "cuda" else (1 << 8, 1 << 8)
    a, b = (torch.ones(shape, dtype=torch.bfloat16, device=device) for _ in range(2))
    b = b.T if is_transposed else b
    assert ops.allclose(a, b)
    for position in (0, a.numel() // 3, a.numel() * 7 // 8, a.numel() - 1):
        a.view(-1)[position] = 2
        verdict, verdicts, counts = everything(a, b)
        assert not verdict and counts.tolist()[1:4] == [1, 0, position]
        assert verdicts.count_nonzero() == a.numel() - 1 and not verdicts.view(-1)[position]
        a.view(-1)[position] = 1


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("size", SIZES)
def test_graph_replay_sees_changed_inputs(gpu, size, step):
    a, b = (torch.ones(size * step, device=gpu)[::step] for _ in range(2))
    everything(a, b)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        verdict, mask, counts = everything(a, b)
    for value in (1, 2, 1, 2):
        a[-1] = value
        graph.replay()
        assert (verdict.item(), mask[-1].item(), counts[1].item()) == (
            value == 1,
            value == 1,
            value - 1,
        )


def test_two_streams_share_nothing(gpu):
    reference = torch.ones(SIZES[1], device=gpu)
    torch.cuda.synchronize()
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for turn in range(40):
        with torch.cuda.stream(streams[turn % 2]):
            a = reference.clone()
            a[-1:] += turn % 2  # seen only if the comparison waits on this stream
            results.append(everything(a, reference))
    torch.cuda.synchronize()
    assert [(bool(v), int(counts[1])) for v, _, counts in results] == [(True, 0), (False, 1)] * 20


@pytest.mark.parametrize("size", SIZES)
def test_no_host_sync(gpu, size):
    a, scalar = torch.ones(size, device=gpu), torch.tensor(1.0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [everything(a, b) for b in (a, scalar, a.half(), a[:1])]
        results += [everything(a, a, mask=x > 0, atol_tensor=x) for x in (a, scalar)]
        measured = accuracy.measure(a, scalar, a.half(), mask=a > 0)
        with pytest.raises(RuntimeError, match="synchroniz"):
            results[0][0].item()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(verdict for verdict, _, _ in results)
    assert measured.judged(measured.cells.cpu()).selected == size


def test_allclose_allocates_its_result_alone(gpu):
    a = torch.ones(3000, 3000, dtype=torch.complex64, device=gpu)
    extras = {"mask": a.real > 0, "atol_tensor": a.real[:, :1]}
    for b, options in itertools.product((a, a.T, a.conj(), a.real, a[0]), ({}, extras)):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        assert torchclose.allclose(a, b, **options)
        assert torch.cuda.max_memory_allocated() - before <= 512  # the allocator's smallest block


def test_two_devices(gpu):
    with pytest.raises(RuntimeError, match="one device, but got cuda:0 and cpu"):
        torchclose.allclose(torch.ones(2, device=gpu), torch.ones(2))
    torchclose.testing.assert_almost_equal(torch.ones(2, device=gpu), torch.ones(2))
