"""DTensors, on real gloo processes over loopback."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from support.process import ROOT, run_python

pytestmark = pytest.mark.slow

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks(ranks, tmp_path):
    script = ROOT / "tests/support/sharded_ranks.py"
    logs = [tmp_path / f"rank{rank}.log" for rank in range(ranks)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as output:
                command = [sys.executable, script, tmp_path / "store", str(rank), str(ranks)]
                processes.append(
                    subprocess.Popen(
                        command, stdout=output, stderr=output, env=os.environ | LOOPBACK
                    )
                )
        for process in processes:
            process.wait(timeout=600)
    finally:
        for process in processes:
            process.kill()
    texts = [log.read_text() for log in logs]
    assert all("all scenarios passed" in text for text in texts), "\n".join(texts)


def test_dtensor_may_be_imported_after_torchclose(tmp_path):
    code = """
        import sys, torch, torchclose
        assert "torch.distributed.tensor" not in sys.modules
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=0, world_size=1)
        a = distribute_tensor(torch.ones(3), init_device_mesh("cpu", (1,)), [Shard(0)])
        loose = torch.ops.torchclose.allclose(a, a + 1, atol=2.0)
        print(bool(loose), bool(torchclose.allclose(a, a + 1)))
    """
    assert run_python(code, tmp_path / "store", env=LOOPBACK).endswith("True False\n")


@pytest.mark.parametrize(
    ("served", "mesh_device", "sent_from"),
    [
        ("meta:nccl", "meta", "meta"),
        ("meta:nccl", "cpu", "meta"),
        ("meta:nccl,cpu:gloo", "cpu", "cpu"),
    ],
)
def test_an_offloaded_shard_is_sent_from_a_device_that_the_group_serves(
    monkeypatch, served, mesh_device, sent_from
):
    """The meta device stands in for a GPU."""
    from torchclose._torch.sharded.transfer import _sendable

    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda _: served)
    sent = _sendable(torch.ones(1), SimpleNamespace(device_type=mesh_device), None)
    assert sent.device.type == sent_from


def test_the_torchrun_example():
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    command = [sys.executable, *launcher, ROOT / "examples/sharded.py"]
    output = subprocess.check_output(command, text=True, timeout=300, env=os.environ | LOOPBACK)
    assert output.count("1 mismatch at (1000, 7)") == 2
