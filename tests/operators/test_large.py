"""One bad last element among 5 billion. It needs 5 GB of memory, or 20 GB on a GPU."""

import mmap

import pytest
import torch

import torchclose

pytestmark = pytest.mark.large

COUNT = 5_000_000_000


def zeros(count, device):
    if device == "cuda":
        return torch.zeros(count, dtype=torch.uint8, device=device)
    # Pages that are only read take no memory.
    return torch.frombuffer(mmap.mmap(-1, count, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)


@pytest.mark.parametrize("layout", ["contiguous", "every second", "transposed", "broadcast"])
def test_the_last_of_five_billion(device, layout):
    shape = (50_000, 100_000)
    a = zeros(2 * COUNT, device)[::2] if layout == "every second" else zeros(COUNT, device)
    a, b = a.view(shape), zeros(COUNT, device)
    b = {"transposed": b.view(shape[::-1]).T, "broadcast": b[: shape[1]]}.get(layout, b.view(shape))
    assert torchclose.allclose(a, b, 0, 0)
    a[-1, -1] = 1
    assert not torchclose.allclose(a, b, 0, 0)
    found = torchclose.compare(a, b)
    assert (found.numel, found.mismatches, found.worst_index) == (COUNT, 1, (49_999, 99_999))
    mask = torchclose.isclose(a, b, 0, 0).view(-1)
    assert mask[:-1].all() and not mask[-1]
