"""DTensors on NCCL, with one rank. The rehearsal on gloo shows only that the tests are sound."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh

import torchclose
from torchclose.testing import assert_close

WRONG = (3, 5)


@pytest.fixture
def mesh(device, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    if device == "cuda":
        torch.cuda.set_device(0)
    backend = {"cpu": "gloo", "cuda": "nccl"}[device]
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh(device, (1,))
    dist.destroy_process_group()


def pair(mesh, dtype=torch.float32, placements=None):
    b = torch.arange(35).view(5, 7)
    a = b.clone()
    a[WRONG] += 20
    return [
        DTensor.from_local(x.to(mesh.device_type, dtype), mesh, [placement])
        for x, placement in zip((a, b), placements or [Shard(0)] * 2, strict=True)
    ]


def check(a, b):
    assert torchclose.allclose(b, b) and not torchclose.allclose(a, b)
    assert torchclose.isclose(a, b).to_local().logical_not().nonzero().tolist() == [list(WRONG)]
    found = torchclose.compare(a, b)
    assert (found.numel, found.mismatches, found.worst_index) == (35, 1, WRONG)
    assert_close(b, b)
    with pytest.raises(AssertionError, match=r"absolute difference: 20(\.0)? at index \(3, 5\)"):
        assert_close(a, b)


def test_placements(mesh):
    for placements in itertools.product([Shard(0), Shard(1), Replicate(), Partial()], repeat=2):
        check(*pair(mesh, placements=placements))


def test_dtypes(mesh):
    for dtype in (torch.bfloat16, torch.float64, torch.complex64, torch.uint8, torch.int16):
        check(*pair(mesh, dtype))
        check(*pair(mesh, dtype, [Shard(0), Shard(1)]))


def test_shards_offloaded_to_the_cpu(mesh):
    check(*(tensor.cpu() for tensor in pair(mesh)))


def test_compiled(mesh):
    a, b = pair(mesh)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def judge(a, b):
        return (
            torchclose.allclose(a, b),
            torchclose.isclose(a, b),
            torch.ops.torchclose.compare(a, b)[0],
        )

    for actual, mismatches in [(b.clone(), 0), (a, 1)]:
        verdict, verdicts, counts = (x.to_local() for x in judge(actual, b))
        assert (bool(verdict), (~verdicts).sum(), counts[1]) == (
            not mismatches,
            mismatches,
            mismatches,
        )


def test_a_state_dict_of_sharded_weights_and_plain_buffers(mesh):
    def state_dict(damage):
        torch.manual_seed(1)
        model = torch.nn.Sequential(torch.nn.Linear(7, 5), torch.nn.BatchNorm1d(5))
        model[0].weight.data[WRONG] += damage
        return fully_shard(model, mesh=mesh).state_dict()

    assert_close(state_dict(0), state_dict(0))
    with pytest.raises(AssertionError, match=r"(?s)at index \(3, 5\).*\['0.weight'\]"):
        assert_close(state_dict(1), state_dict(0))
