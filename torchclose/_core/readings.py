"""Brings the operators' small results to the host, with one wait for each device."""

from collections import defaultdict
from collections.abc import Sequence

import torch


def on_host(results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns the tensors on the CPU, in order. Those of one device travel in one copy."""
    positions = defaultdict(list)
    for position, result in enumerate(results):
        if not result.is_cpu:
            positions[result.device].append(position)
    arrived = list(results)
    for own in positions.values():
        packed = [results[at].contiguous().view(-1).view(torch.uint8) for at in own]
        parts = torch.cat(packed).cpu().split([len(x) for x in packed])
        for at, part in zip(own, parts, strict=True):
            # The copy is aligned for its dtype.
            arrived[at] = part.clone().view(results[at].dtype).view(results[at].shape)
    return arrived
