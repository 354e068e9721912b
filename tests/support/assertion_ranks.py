"""What the ranks run for test_assert_close_sharded.py. They are forked, to import once."""

import math
import multiprocessing
import sys
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from torchclose import explain
from torchclose._plugin.audit import Audit
from torchclose._plugin.findings import Findings
from torchclose._plugin.intercept import Interceptor
from torchclose._plugin.tracker import ComparisonTracker
from torchclose.testing import assert_close

RANKS = 4
ONES = torch.ones(6, 4)


def spread(tensor, mesh, *placements):
    placements = placements or [Shard(dim) for dim in range(mesh.ndim)]
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def agreed(actual, expected, same_text=True, **options):
    """The outcome, once it is known to be that of every rank."""
    try:
        assert_close(actual, expected, **options)
        kind, text = None, ""
    except Exception as error:
        kind, text = type(error), str(error)
    outcomes = [None] * RANKS
    dist.all_gather_object(outcomes, (kind, text * same_text))
    assert outcomes == outcomes[:1] * RANKS, outcomes
    assert "The diagnosis failed" not in text, text
    return kind, text


def fails(actual, expected, *words, kind=AssertionError, **options):
    found, text = agreed(actual, expected, **options)
    assert found is kind and all(word in text for word in words), (found, text)


def one_rank_differs(mesh):
    is_odd = dist.get_rank() == 2
    right, wrong = spread(ONES, mesh), spread(ONES.index_fill(0, torch.tensor(5), 2), mesh)
    tree = {"buffer": ONES, "step": 3, "weight": right}
    assert agreed(tree, tree) == (None, "")

    def on_one_rank(**changes):
        return tree | changes if is_odd else tree

    fails(on_one_rank(buffer=-ONES), tree, "['buffer']", "rank 2")
    fails(on_one_rank(buffer=-ONES) | {"weight": wrong}, tree, "2 items", "['weight']: 4 / 24")
    fails(on_one_rank(step=4), tree, "['step']", "rank 2")
    fails(on_one_rank(extra=1), tree, "keys of the mappings", "rank 2")
    fails(on_one_rank(weight=right.double()), tree, "'dtype'", "rank 2")
    fails(on_one_rank(weight=ONES), tree, "non-DTensor", kind=TypeError)
    fails(on_one_rank(step="3"), tree, "No comparison pair", kind=TypeError)
    fails(on_one_rank(extra=wrong), on_one_rank(extra=right), "every rank", kind=ValueError)
    fails(right.double() if is_odd else right, right, "'dtype'")
    short = right.to_local()[: None if not is_odd else 1]
    short = DTensor.from_local(short, mesh, right.placements, shape=right.shape, stride=(4, 1))
    fails(short, right, "shapes of the shards")
    fails(wrong, right, same_text=False, msg="mine" if is_odd else None)


def other_criteria(mesh):
    off = ONES.clone()
    off[5, 3] = 1.5
    actual, expected, keep = spread(off, mesh), spread(ONES, mesh), spread(off == 1, mesh)
    replicated = spread(ONES, mesh, *[Replicate()] * mesh.ndim)
    assert agreed({"w": expected}, {"w": replicated}) == (None, "")
    fails({"w": actual}, {"w": replicated}, "at index (5, 3)")
    assert agreed(actual, expected, mask=keep) == (None, "")
    fails(actual, expected, "1 / 1", "(5, 3)", mask=spread(off != 1, mesh))
    fails(actual, expected, "`mask`", kind=ValueError, mask=spread(off < 0, mesh))
    assert agreed(actual, expected, rtol=0, atol=spread(off - 1, mesh)) == (None, "")
    fails(actual, expected, "1 / 24", "(5, 3)", rtol=0, atol=spread((off - 1).flip(0), mesh))
    l2 = 0.5 / math.sqrt(24)
    assert agreed(actual, expected, max_relative_l2=l2 * 1.01) == (None, "")
    fails(actual, expected, "(5, 3)", max_relative_l2=l2 * 0.99)
    plain = spread(ONES.index_put([torch.tensor(0)] * 2, torch.tensor(1.125)), mesh)
    options = {"baseline": {"w": plain, "b": ONES}}
    trees = {"w": actual, "b": ONES}, {"w": expected.double(), "b": ONES}
    assert agreed(*trees, baseline_factor=4.1, **options) == (None, "")
    fails(*trees, "4x the baseline's (0.125;", "(5, 3)", **options)
    exact = torch.ones(40, 44).index_fill(0, torch.tensor(0), 2**20)
    rough = exact * (1 + 2**-10)
    unwritten = spread(rough.index_fill(0, torch.tensor(37), 0), mesh)
    fails(unwritten, spread(exact, mesh), "the slice [37, :]: 1,", baseline=spread(rough, mesh))
    scores, future = torch.linspace(-1, 1, 40 * 44).view(40, 44), exact.triu(1) > 0
    filled = (spread(x.masked_fill(future, -100), mesh) for x in (scores * 0, scores))
    fails(*filled, f"without the {future.sum()} elements", max_relative_l2=0.05)
    ids, tie, wrong = (spread(x.long(), mesh) for x in (ONES * 100, off * 100, ONES * 101))
    assert agreed(tie, ids, baseline=tie) == (None, "")
    fails(wrong, ids, "24 / 24", baseline=tie)
    fails(actual, expected, "`baseline` to be a DTensor", kind=TypeError, baseline=ONES)


def dtypes_that_gloo_lacks(mesh):
    for dtype in (torch.int16, torch.uint32, torch.float8_e4m3fn):
        right, wrong = (spread(x.to(dtype), mesh) for x in (ONES, ONES.tril(2)))
        replicated = spread(ONES.to(dtype), mesh, *[Replicate()] * mesh.ndim)
        for expected in (right, replicated):
            assert agreed({"w": right}, {"w": expected}) == (None, "")
            fails({"w": wrong}, {"w": expected}, "1 / 24", "(0, 3)")


def regions_and_causes(mesh):
    torch.manual_seed(0)
    expected = torch.rand(50, 43) + 1
    numbers = torch.rand(43) + 1
    bugs = {"zero": lambda x: x * 0, "factor": lambda x: x * 3, "offset_along": numbers[10:40].add}
    for kind, bug in bugs.items():
        actual = expected.clone()
        actual[8:41, 10:40] = bug(expected[8:41, 10:40])
        actual[0, 0] = 9
        for placements in ((), [Replicate()] * (mesh.ndim - 1) + [Shard(1)]):
            a, b = (spread(x, mesh, *placements) for x in (actual, expected))
            explanation = explain(a, b)
            assert explanation.regions == ((slice(8, 41), slice(10, 40)),)
            assert [cause.kind for cause in explanation.causes] == [kind]
            fails(a, b, str(explanation))


def submeshes(mesh):
    tree = {name: spread(ONES, mesh[name]) for name in mesh.mesh_dim_names}
    assert agreed(tree, tree) == (None, "")
    for name in tree:
        wrong = tree | {name: tree[name] * (2 if dist.get_rank() == 3 else 1)}
        fails(wrong, tree, f"['{name}']", "12 / 24")
        fails(tree | {name: tree[name].double()} if dist.get_rank() == 3 else tree, tree, "'dtype'")


def a_passing_state_dict_needs_one_collective(mesh):
    tree = {"plain": ONES, **{str(i): spread(ONES, mesh) for i in range(9)}}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_close(tree, tree)
    assert sum(event.name.startswith("gloo:") for event in profile.events()) == mesh.ndim


def the_plugin_adds_no_collective(mesh):
    replica = spread(ONES, mesh, Replicate())
    tracker = ComparisonTracker(explains=True, audit=Audit(Path.cwd(), findings := Findings()))
    with ExitStack() as undo:
        Interceptor(True, tracker, findings, undo)
        if dist.get_rank() == 0:
            torch.testing.assert_close({"w": [replica], "b": ONES}, {"w": [replica], "b": ONES})
            torch.testing.assert_close(actual=replica, expected=replica)
    assert findings.taken_over == 0
    assert agreed(replica, replica) == (None, "")


def run(store, rank):
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), RANKS, rank)
    line = init_device_mesh("cpu", (RANKS,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for mesh in (line, grid):
        one_rank_differs(mesh)
        other_criteria(mesh)
        regions_and_causes(mesh)
        a_passing_state_dict_needs_one_collective(mesh)
    submeshes(grid)
    dtypes_that_gloo_lacks(line)
    the_plugin_adds_no_collective(line)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=run, args=(sys.argv[1], rank)) for rank in range(RANKS)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    print([process.exitcode for process in processes])
