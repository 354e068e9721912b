"""What each rank runs for test_sharded.py. Results are held to those on the whole tensors."""

import itertools
import math
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import torchclose
from torchclose.testing import assert_close


def spread(tensor, mesh, placements):
    plain = [Replicate() if p.is_partial() else p for p in placements]
    result = distribute_tensor(tensor, mesh, plain, src_data_rank=None)
    local = result.to_local().clone()
    for dim, placement in enumerate(placements):
        if placement.is_partial():
            local /= mesh.size(dim)  # exact: the sizes are powers of two
    return DTensor.from_local(local, mesh, placements, shape=result.shape, stride=result.stride())


def on_every_rank(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    assert values == [value] * len(values)
    return value


def message(actual, expected):
    with pytest.raises(AssertionError) as failure:
        assert_close(actual, expected)
    return on_every_rank(str(failure.value))


def assert_same(found, expected):
    for field, value in vars(expected).items():
        is_sum = field in ("relative_l2", "cosine")
        assert getattr(found, field) == (pytest.approx(value) if is_sum else value), field
    on_every_rank(found)


def check(a, b, whole_a, whole_b):
    expected = torchclose.compare(whole_a, whole_b, rtol=0, atol=0.5)
    assert_same(torchclose.compare(a, b, rtol=0, atol=0.5), expected)
    mask = torch.isclose(whole_a, whole_b, 0, 0.5)
    assert bool(torchclose.allclose(a, b, 0, 0.5)) == mask.all()
    assert torch.equal(torchclose.isclose(a, b, 0, 0.5).full_tensor(), mask)


def pair(*shape):
    b = torch.randint(1, 9, shape).float()
    a = b + 0.25
    a.view(-1)[[-1, a.numel() // 2]] += 4
    a.view(-1)[0] = math.nan
    return a, b


def placements(meshes):
    kinds = [Shard(0), Shard(1), Replicate(), Partial()]
    for mesh in meshes:
        choices = list(itertools.product(kinds, repeat=mesh.ndim))
        mixes = list(itertools.product(choices, repeat=2))
        for left, right in mixes if mesh.ndim == 1 else mixes[::17] + mixes[3::11]:
            for shape in [(5, 7), (1, 3)]:  # uneven, and with empty shards
                a, b = pair(*shape)
                check(spread(a, mesh, left), spread(b, mesh, right), a, b)


def broadcasting_and_passing(meshes):
    mesh = meshes[0]
    a, b = pair(6, 5)
    for whole, placement in [
        (b[0], Replicate()),
        (b[0], Shard(0)),
        (b[:1], Shard(0)),
        (b[:, :1], Shard(0)),
    ]:
        check(spread(a, mesh, [Shard(0)]), spread(whole, mesh, [placement]), a, whole)
    check(spread(a, mesh, [Shard(1)]), torch.tensor(3.0), a, torch.tensor(3.0))
    check(spread(b + 0.25, mesh, [Shard(0)]), spread(b, mesh, [Shard(0)]), b + 0.25, b)
    check(spread(b[:0], mesh, [Shard(0)]), spread(b[:0], mesh, [Shard(0)]), b[:0], b[:0])


def masks_and_atols(meshes):
    a, b = pair(5, 7)
    for mesh, own in itertools.product(meshes, [(5, 1), (7,), (5, 7)]):
        mask, atol = torch.rand(own) < 0.7, torch.randint(3, own) / 4
        close = ((a - b).abs() <= atol) | ~mask
        expected = torchclose.compare(a, b, rtol=0, atol=atol, mask=mask)
        for left, right, beside in [
            (Shard(0), Shard(0), Shard(0)),
            (Shard(0), Shard(1), Replicate()),
            (Shard(1), Shard(1), Shard(0)),
            (Replicate(), Replicate(), Shard(0)),
        ]:
            x, y, m, t = (
                spread(whole, mesh, [placement] * mesh.ndim)
                for whole, placement in ((a, left), (b, right), (mask, beside), (atol, beside))
            )
            assert_same(torchclose.compare(x, y, rtol=0, atol=t, mask=m), expected)
            verdicts = torchclose.isclose(x, y, 0, mask=m, atol_tensor=t)
            assert torch.equal(verdicts.full_tensor(), close)
            assert bool(torchclose.allclose(x, y, 0, mask=m, atol_tensor=t)) == close.all()
            assert torchclose.allclose(x, y, 0, mask=m & verdicts & (x == x), atol_tensor=t)


def dtypes_that_no_backend_sends(meshes):
    b = torch.randint(1, 5, (5, 7))
    a = b.clone()
    a[3, 4] += 2
    for dtype in (torch.int16, torch.uint16, torch.bool, torch.float8_e4m3fn, torch.complex64):
        x, y = (t.to(dtype) for t in (a - b, b - b))
        expected = torchclose.compare(x, y)
        assert expected.mismatches == 1
        for other in (Shard(0), Shard(1), Replicate()):
            sharded = spread(x, meshes[0], [Shard(0)]), spread(y, meshes[0], [other])
            assert_same(torchclose.compare(*sharded), expected)
    share = DTensor.from_local(a.short(), meshes[0], [Partial()])
    total = spread(a.short() * meshes[0].size(), meshes[0], [Shard(0)])
    assert torchclose.allclose(share, total, 0, 0)


def compiled(meshes):
    def checks(a, b, mask):
        return (
            torchclose.allclose(a, b, 0, 0.5, mask=mask),
            torchclose.isclose(a, b, 0, 0.5, mask=mask),
            torch.ops.torchclose.compare(a, b, 0, 0.5, mask=mask)[0],
        )

    mesh, (a, b) = meshes[-1], pair(5, 7)
    function = torch.compile(checks, fullgraph=True, backend="aot_eager")
    for mask in (a == a, a - b < 1):
        whole = zip((a, b, mask), (0, 1, 0), strict=True)
        found = function(*(spread(x, mesh, [Shard(dim)] * mesh.ndim) for x, dim in whole))
        assert [x.full_tensor().tolist() for x in found] == [x.tolist() for x in checks(a, b, mask)]


def traffic(meshes):
    for mesh in meshes:
        for kinds in itertools.product([Shard(0), Replicate()], repeat=mesh.ndim):
            a = spread(torch.ones(4000, 8), mesh, kinds)
            calls = {
                torchclose.allclose: 1,
                torchclose.compare: 1,
                assert_close: 1,
                torchclose.isclose: 0,
            }
            for function, per_dim in calls.items():
                with torch.profiler.profile(record_shapes=True) as profile:
                    function(a, a)
                sent = [e.input_shapes[0] for e in profile.events() if e.name.startswith("gloo:")]
                assert len(sent) == per_dim * mesh.ndim, (function, sent)
                assert all(math.prod(shape) < 100 for shape in sent)


def one_wrong_replica(meshes):
    for mesh in meshes:
        kinds = [Replicate(), Shard(0)][: mesh.ndim]
        for other in (kinds, [Shard(1), Shard(0)][: mesh.ndim]):
            a, b = spread(torch.ones(8, 8), mesh, kinds), spread(torch.ones(8, 8), mesh, other)
            if dist.get_rank() == dist.get_world_size() - 1:
                a.to_local()[-1, 0] = 5
            assert not torchclose.allclose(a, b)
            found = on_every_rank(torchclose.compare(a, b))
            assert (found.numel, found.mismatches, found.worst_index) == (64, 1, (7, 0))
            assert "Greatest absolute difference: 4.0 at index (7, 0)" in message(a, b)


def messages(meshes):
    shifted, b = (x + 100 for x in pair(9, 5))  # no atol is suggested that would pass zeros
    stray = b.clone()
    shifted[0, 0] = stray[0, 0] = 99
    for mesh in meshes:
        for a, line in [(shifted, "What: actual is expected plus 0.25"), (stray, "Would pass")]:
            x, y = (spread(t, mesh, [Shard(0), Shard(1)][: mesh.ndim]) for t in (a, b))
            text = message({"step": 1, "w": x}, {"step": 1, "w": y})
            assert message({"step": 1, "w": a}, {"step": 1, "w": b}).startswith(text)
            assert line in text


def fsdp(meshes):
    for mesh in meshes:
        models = []
        for damaged in (False, True):
            torch.manual_seed(1)
            model = torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.Linear(12, 3))
            model[0].weight.data[7, 2] += damaged
            if mesh.ndim == 2:
                parallelize_module(model, mesh["tp"], {"0": ColwiseParallel()})
                fully_shard(model[0], mesh=mesh["dp"])
            else:
                fully_shard(model, mesh=mesh)
            models.append(model)
        assert_close(list(models[0].parameters()), list(models[0].parameters()))
        text = message(models[1].state_dict(), models[0].state_dict())
        assert "at index (7, 2)" in text and "['0.weight']" in text
        assert torchclose.compare(models[1][0].weight, models[0][0].weight).worst_index == (7, 2)


def strided_shards(meshes):
    for position in range(11):
        a, b = torch.zeros(11), torch.zeros(11)
        a[position] = 1
        x, y = (spread(t, meshes[0], [_StridedShard(0, split_factor=2)]) for t in (a, b))
        assert torchclose.compare(x, y).worst_index == (position,)


def errors(meshes):
    backwards = DeviceMesh("cpu", list(reversed(range(dist.get_world_size()))))
    a = spread(torch.ones(4), meshes[0], [Replicate()])
    b = DTensor.from_local(torch.ones(4), backwards, [Replicate()])
    for function in (torchclose.allclose, torchclose.isclose, torchclose.compare, assert_close):
        with pytest.raises(RuntimeError, match="on one device mesh, but got"):
            function(a, b)
    with pytest.raises(RuntimeError, match="`b` to be a DTensor"):
        torchclose.allclose(a, torch.ones(4))
    with pytest.raises(RuntimeError, match="`mask` to be a DTensor"):
        torchclose.allclose(a, a, mask=torch.ones(4).bool())
    with pytest.raises(RuntimeError, match="`mask` to have the dtype bool"):
        torchclose.allclose(a, a, mask=a)
    with pytest.raises(TypeError, match="DTensor to a non-DTensor"):
        assert_close(a, torch.ones(4))
    with pytest.raises(RuntimeError, match=r"broadcast, but got \[4\] and \[3\]"):
        torchclose.allclose(a, spread(torch.ones(3), meshes[0], [Shard(0)]))


if __name__ == "__main__":
    store, rank, ranks = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), ranks, rank)
    meshes = [init_device_mesh("cpu", (ranks,))]
    if ranks == 4:
        meshes.append(init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")))
    scenarios = [placements, broadcasting_and_passing, traffic, one_wrong_replica]
    scenarios += [masks_and_atols, dtypes_that_no_backend_sends, compiled]
    for scenario in [*scenarios, messages, fsdp, strided_shards, errors]:
        scenario(meshes)
    dist.barrier()
    dist.destroy_process_group()
    print("all scenarios passed")
