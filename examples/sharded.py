"""Compares two sharded tensors without gathering them.

torchrun --nproc-per-node=2 examples/sharded.py
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import torchclose

has_gpu_for_each_rank = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
mesh = init_device_mesh(
    "cuda" if has_gpu_for_each_rank else "cpu", (int(os.environ["WORLD_SIZE"]),)
)

expected = torch.randn(1024, 64)
actual = expected.clone()
actual[1000, 7] += 1  # lands in the last rank's shard

found = torchclose.compare(*(distribute_tensor(x, mesh, [Shard(0)]) for x in (actual, expected)))
print(f"rank {dist.get_rank()}: {found.mismatches} mismatch at {found.worst_index}\n", end="")
dist.barrier()  # Gloo aborts if Python exits while it still frees a collective's tensors
dist.destroy_process_group()
